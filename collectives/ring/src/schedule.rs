//! Who follows whom, and which elements each field covers.

use std::ops::Range;
use std::sync::Arc;

use rondel_status::{Result, ensure};

/// The limit on `ranks × subdivisions`.
const MAX_FIELDS: usize = 1 << 20;

/// TensorFlow starts each field on a multiple of this many bytes.
const TENSORFLOW_ALIGNMENT: usize = 64;

/// TensorFlow adds subdivisions until a field is no larger than this.
const TENSORFLOW_FIELD_BYTES: usize = 4 << 20;

/// One order of the ranks for each subdivision. Clones share the orders.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rings {
    size: usize,
    orders: Arc<[usize]>,
}

impl Rings {
    /// Makes one subdivision for each offset. `hosts` counts the ranks on each host, in rank order.
    ///
    /// A host's ranks stay adjacent, so a ring enters and leaves each host once. Within the host
    /// they are rotated by the offset's magnitude, after being reversed if it is negative.
    pub fn new(hosts: &[usize], offsets: &[i64]) -> Result<Self> {
        let size = hosts.iter().fold(0usize, |sum, &count| sum.saturating_add(count));
        ensure!(
            (1..=MAX_FIELDS).contains(&size.saturating_mul(offsets.len())),
            InvalidArgument,
            "a ring needs from 1 to {MAX_FIELDS} fields, not {size} ranks times {} subdivisions",
            offsets.len()
        );
        let mut orders = Vec::with_capacity(size * offsets.len());
        for &offset in offsets {
            let mut first = 0;
            for &count in hosts.iter().filter(|&&count| count > 0) {
                let start = orders.len();
                orders.extend(first..first + count);
                if offset < 0 {
                    orders[start..].reverse();
                }
                orders[start..].rotate_left((offset.unsigned_abs() % count as u64) as usize);
                first += count;
            }
        }
        Ok(Self { size, orders: orders.into() })
    }

    /// The offsets that TensorFlow picks for a tensor of `bytes` when it may use `per_device`
    /// subdivisions for each of a host's devices.
    pub fn tensorflow_offsets(hosts: &[usize], bytes: usize, per_device: usize) -> Vec<i64> {
        let size = hosts.iter().sum::<usize>().max(1);
        let per_host = size / hosts.len().max(1);
        let limit = per_device.saturating_mul(per_host);
        let count = (1..limit)
            .find(|count| bytes / (size * count) <= TENSORFLOW_FIELD_BYTES)
            .unwrap_or(limit.max(1));
        let stride = (per_host / count).max(1) as i64;
        (0..count as i64).map(|i| if i % 2 == 0 { i * stride } else { -i * stride }).collect()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The number of subdivisions.
    pub fn subdivisions(&self) -> usize {
        self.orders.len() / self.size
    }

    /// The rank at each position of a subdivision.
    pub fn order(&self, subdivision: usize) -> &[usize] {
        &self.orders[subdivision * self.size..][..self.size]
    }
}

/// How elements are dealt to fields. Either way the last fields may be short or empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cut {
    /// Each field takes its share, rounded up.
    Even,
    /// As TensorFlow cuts: the share is raised to the next multiple of 64 bytes, even if it is one
    /// already.
    TensorFlow {
        /// The size of an element in bytes.
        element_size: usize,
    },
}

/// The fields of one tensor. Field `f` belongs to subdivision `f % subdivisions`, and starts its
/// first pass at position `f / subdivisions`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schedule {
    rings: Rings,
    len: usize,
    field_len: usize,
}

impl Schedule {
    /// Cuts `len` elements into fields.
    pub fn new(rings: Rings, len: usize, cut: Cut) -> Self {
        let share = len.div_ceil(rings.orders.len());
        let field_len = match cut {
            Cut::TensorFlow { element_size: size @ 1..TENSORFLOW_ALIGNMENT } => {
                (share + 1).next_multiple_of(TENSORFLOW_ALIGNMENT / size)
            }
            _ => share,
        };
        Self { rings, len, field_len }
    }

    /// The orders of the ranks.
    pub fn rings(&self) -> &Rings {
        &self.rings
    }

    /// The number of fields, empty ones included.
    pub fn fields(&self) -> usize {
        self.rings.orders.len()
    }

    /// The elements of a field.
    pub fn range(&self, field: usize) -> Range<usize> {
        (field * self.field_len).min(self.len)..((field + 1) * self.field_len).min(self.len)
    }
}
