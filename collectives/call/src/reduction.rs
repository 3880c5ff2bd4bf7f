//! How the ranks' elements become one.

use std::str::FromStr;

use rondel_simd::{ElementType, Merge, Reducer};
use rondel_status::{Result, Status, bail};

/// How the ranks' elements become one. Integers wrap around, and a NaN wins in `Min` and `Max`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ReduceOp {
    /// The sum.
    Sum,
    /// The sum, divided once by the number of ranks. Integers round towards zero.
    Mean,
    /// The product.
    Product,
    /// The minimum.
    Min,
    /// The maximum.
    Max,
}

impl ReduceOp {
    /// Every op. An op's index is its value as an integer.
    pub const ALL: [Self; 5] = [Self::Sum, Self::Mean, Self::Product, Self::Min, Self::Max];

    /// What it does to two elements.
    #[inline]
    pub fn merge(self) -> Merge {
        match self {
            Self::Sum | Self::Mean => Merge::Sum,
            Self::Product => Merge::Product,
            Self::Min => Merge::Min,
            Self::Max => Merge::Max,
        }
    }

    /// What it finally divides by, among `size` ranks.
    #[inline]
    pub fn divisor(self, size: usize) -> u32 {
        if self == Self::Mean { size as u32 } else { 1 }
    }
}

/// How reductions are computed. All ranks must make the same choice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// The fastest for the size and the hosts. The order of additions, and so the rounding, may
    /// depend on those.
    #[default]
    Auto,
    /// The ring, for all-reduce and reduce. Other calls choose as `Auto` does.
    Ring,
    /// Sums in rank order, which gives the same bits whatever the length, the transport and the
    /// hosts.
    Reproducible,
}

impl FromStr for Algorithm {
    type Err = Status;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "auto" => Ok(Self::Auto),
            "ring" => Ok(Self::Ring),
            "reproducible" => Ok(Self::Reproducible),
            _ => bail!(
                InvalidArgument,
                "{name:?} is not an algorithm; use auto, ring or reproducible"
            ),
        }
    }
}

/// The arithmetic of one reduction.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Arithmetic {
    /// Merges without dividing.
    pub merge: Reducer,
    /// What the merged values are divided by.
    pub divisor: u32,
}

impl Arithmetic {
    /// The arithmetic of `op` among `size` ranks.
    #[inline]
    pub fn new(element: ElementType, op: ReduceOp, size: usize) -> Self {
        Self { merge: Reducer::new(element, op.merge()), divisor: op.divisor(size) }
    }

    /// Merges and then divides.
    #[inline]
    pub fn complete(self) -> Reducer {
        self.merge.divide_by(self.divisor)
    }

    /// The type of the elements.
    #[inline]
    pub fn element(self) -> ElementType {
        self.merge.element()
    }
}
