//! Parts of partitioned tensors.

use std::ops::Range;
use std::str::FromStr;

use rondel_status::{Result, Status, ensure, status};
use rondel_tensor::{Shape, Tensor};

use crate::schema::{extent, tensor_slice};
use crate::wire::{self, Writer};

/// A box within a tensor. It parses as TensorFlow's savers write it: the whole shape, then for each
/// axis `start,length` or `-` for all. So `"4 6 0,2:-"` is the first two rows of a 4 by 6 tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    whole: Shape,
    /// `None` is a whole axis, which is stored differently from a range that covers it.
    ranges: Vec<Option<Range<usize>>>,
}

impl Slice {
    fn new(whole: Shape, ranges: Vec<Option<Range<usize>>>) -> Result<Self> {
        whole.checked_elements()?;
        let inside = ranges
            .iter()
            .zip(&*whole)
            .all(|(range, &size)| range.as_ref().is_none_or(|it| it.end <= size));
        ensure!(
            inside && ranges.len() == whole.rank(),
            InvalidArgument,
            "a slice does not fit the shape {whole}"
        );
        Ok(Self { whole, ranges })
    }

    pub(super) fn all(whole: &Shape) -> Self {
        Self { whole: whole.clone(), ranges: vec![None; whole.rank()] }
    }

    /// The shape of the tensor that it is part of.
    pub fn whole(&self) -> &Shape {
        &self.whole
    }

    /// The shape of the part.
    pub fn shape(&self) -> Shape {
        self.bounds().map(|range| range.len()).collect()
    }

    fn bounds(&self) -> impl Iterator<Item = Range<usize>> {
        self.ranges.iter().zip(&*self.whole).map(|(range, &size)| range.clone().unwrap_or(0..size))
    }

    pub(super) fn overlap(&self, other: &Self) -> Self {
        let common =
            |(a, b): (Range<usize>, Range<usize>)| Some(a.start.max(b.start)..a.end.min(b.end));
        Self {
            whole: self.whole.clone(),
            ranges: self.bounds().zip(other.bounds()).map(common).collect(),
        }
    }

    /// Copies the elements that `source`, which holds this slice, shares with `target`, which holds
    /// `other`.
    pub(super) fn copy(&self, source: &Tensor, other: &Self, target: &mut Tensor) -> Result<()> {
        let common = self.overlap(other);
        let shape = common.shape();
        let run = shape.last().copied().unwrap_or(1);
        for first in (0..shape.elements()).step_by(run.max(1)) {
            let offset = |within: &Self| {
                let mut span = shape.elements();
                let mut offset = 0;
                for (common, within) in common.bounds().zip(within.bounds()) {
                    span /= common.len();
                    offset = offset * within.len() + common.start + first / span % common.len()
                        - within.start;
                }
                offset
            };
            let from = offset(self);
            let to = offset(other);
            match source.dtype().size() {
                Some(size) => target.as_bytes_mut()?[to * size..][..run * size]
                    .copy_from_slice(&source.as_bytes()?[from * size..][..run * size]),
                None => target.as_mut_strings()?[to..][..run]
                    .clone_from_slice(&source.as_strings()?[from..][..run]),
            }
        }
        Ok(())
    }

    /// From a `TensorSliceProto`.
    pub(super) fn decode(message: &[u8], whole: &Shape) -> Result<Self> {
        let range = |axis| -> Result<_> {
            let start = wire::int(axis, extent::START)? as usize;
            let len = wire::int(axis, extent::LENGTH)? as usize;
            let bounded = wire::fields(axis).flatten().any(|(number, _)| number == extent::LENGTH);
            Ok(bounded.then(|| start..start.saturating_add(len)))
        };
        let extents = wire::repeated(message, tensor_slice::EXTENT).take(Shape::MAX_RANK + 1);
        Self::new(whole.clone(), extents.map(|axis| range(axis?)).collect::<Result<_>>()?)
    }

    pub(super) fn encode(&self, out: &mut Writer) {
        for range in &self.ranges {
            out.message(tensor_slice::EXTENT, |out| {
                if let Some(range) = range {
                    out.int(extent::START, range.start as i64);
                    out.int(extent::LENGTH, range.len() as i64);
                }
            });
        }
    }

    /// The key of this slice of the tensor `name`, in TensorFlow's order-preserving code.
    pub(super) fn key(&self, name: &[u8]) -> Vec<u8> {
        let mut key = vec![0];
        for &byte in name {
            key.push(byte);
            if matches!(byte, 0 | 0xff) {
                key.push(!byte);
            }
        }
        key.extend([0, 1]);
        // The rank, after the number of bytes that it takes.
        match self.ranges.len() {
            0 => key.push(0),
            rank => key.extend([1, rank as u8]),
        }
        for range in &self.ranges {
            let Some(range) = range else {
                key.extend([0x80, 0x7f]); // Start 0, length -1.
                continue;
            };
            for number in [range.start as u128, range.len() as u128] {
                // As many leading ones as there are bytes, a zero, and the number.
                let len = (u128::BITS - number.leading_zeros()) as usize / 7 + 1;
                key.extend(&(number | ((1 << len) - 1) << (7 * len)).to_be_bytes()[16 - len..]);
            }
        }
        key
    }
}

impl FromStr for Slice {
    type Err = Status;

    fn from_str(text: &str) -> Result<Self> {
        let range = |text: &str| {
            let Some((start, len)) = text.split_once(',') else {
                return (text == "-").then_some(None);
            };
            let start: usize = start.parse().ok()?;
            Some(Some(start..start.checked_add(len.parse().ok()?)?))
        };
        let parts = text.trim().rsplit_once(' ').and_then(|(dims, ranges)| {
            let whole =
                dims.split_whitespace().map(|dim| dim.parse().ok()).collect::<Option<_>>()?;
            Some((whole, ranges.split(':').map(range).collect::<Option<_>>()?))
        });
        let (whole, ranges) =
            parts.ok_or_else(|| status!(InvalidArgument, "{text:?} is not a shape and a slice"))?;
        Self::new(whole, ranges)
    }
}
