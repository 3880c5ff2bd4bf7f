//! What a call is, in the two words that ranks compare.

use std::fmt::Write;
use std::str::FromStr;

use rondel_simd::{Element, ElementType, Merge, Reducer};
use rondel_status::{Result, Status, bail};
use rondel_transport::Signature;

/// How the ranks' elements become one. Integers wrap around, and a NaN wins in `Min` and `Max`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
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

const OPS: [ReduceOp; 5] =
    [ReduceOp::Sum, ReduceOp::Mean, ReduceOp::Product, ReduceOp::Min, ReduceOp::Max];

/// How reductions are computed. All ranks must make the same choice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// The fastest for the size and the hosts. The order of additions, and so the rounding, may
    /// depend on those.
    #[default]
    Auto,
    /// The ring, for all-reduce and reduce.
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

/// The arithmetic of one call.
#[derive(Clone, Copy)]
pub struct Arithmetic {
    /// Merges without dividing.
    pub merge: Reducer,
    pub divisor: u32,
}

impl Arithmetic {
    #[inline]
    pub fn new(element: ElementType, op: ReduceOp, size: usize) -> Self {
        let merge = match op {
            ReduceOp::Sum | ReduceOp::Mean => Merge::Sum,
            ReduceOp::Product => Merge::Product,
            ReduceOp::Min => Merge::Min,
            ReduceOp::Max => Merge::Max,
        };
        Self {
            merge: Reducer::new(element, merge),
            divisor: if op == ReduceOp::Mean { size as u32 } else { 1 },
        }
    }

    /// Merges and then divides.
    #[inline]
    pub fn complete(self) -> Reducer {
        self.merge.divide_by(self.divisor)
    }

    #[inline]
    pub fn element(self) -> ElementType {
        self.merge.element()
    }
}

macro_rules! kinds {
    ($($kind:ident $name:literal,)*) => {
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        pub enum Kind {
            $($kind,)*
        }

        const NAMES: &[&str] = &[$($name),*];
    };
}

kinds! {
    Form "the forming of the group",
    Barrier "barrier",
    AllReduce "all_reduce",
    Reduce "reduce",
    Broadcast "broadcast",
    AllGather "all_gather",
    AllGatherUneven "all_gather_uneven",
    ReduceScatter "reduce_scatter",
    AllToAll "all_to_all",
    Gather "gather",
    Scatter "scatter",
    Split "split",
    Send "send",
    Recv "recv",
    AllToAllUneven "all_to_all_uneven",
}

/// The first word holds a byte each for the kind, the type, the op and the options, and then the
/// root. All but the kind and the options count from one, so zero means "none". The second word is
/// the count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Call(pub [u64; 2]);

const RING: u64 = 1 << 24;
const REPRODUCIBLE: u64 = 1 << 25;
const INVALID: u64 = 1 << 26;

impl Call {
    #[inline]
    pub fn new(kind: Kind) -> Self {
        Self([kind as u64, 0])
    }

    #[inline]
    pub fn of<T: Element>(kind: Kind, count: usize) -> Self {
        Self([kind as u64 | (T::TYPE as u64 + 1) << 8, count as u64])
    }

    #[inline]
    fn with(self, bits: u64) -> Self {
        Self([self.0[0] | bits, self.0[1]])
    }

    #[inline]
    pub fn op(self, op: ReduceOp, algorithm: Algorithm) -> Self {
        self.with((op as u64 + 1) << 16).with(match algorithm {
            Algorithm::Auto => 0,
            Algorithm::Ring => RING,
            Algorithm::Reproducible => REPRODUCIBLE,
        })
    }

    #[inline]
    pub fn root(self, root: usize) -> Self {
        self.with((root as u64).saturating_add(1).min(u32::MAX.into()) << 32)
    }

    /// Marks a call whose arguments are wrong on this rank, so that it matches no right one.
    pub fn invalid(self) -> Self {
        self.with(INVALID)
    }

    #[inline]
    pub fn signature(self) -> Signature {
        Signature { words: self.0, describe }
    }
}

/// Puts any words into text, since they may be a peer's.
pub fn describe([first, count]: [u64; 2]) -> String {
    let [kind, element, op, ..] = first.to_le_bytes().map(usize::from);
    let mut text = NAMES.get(kind).copied().unwrap_or("an unknown call").to_owned();
    let Some(element) = ElementType::ALL.get(element.wrapping_sub(1)) else { return text };
    let _ = match kind == Kind::AllGatherUneven as usize || kind == Kind::AllToAllUneven as usize {
        true => write!(text, "({}", element.name()),
        false => write!(text, "({}[{count}]", element.name()),
    };
    if let Some(op) = OPS.get(op.wrapping_sub(1)) {
        let _ = write!(text, ", {op:?}");
    }
    if let Some(root) = (first >> 32).checked_sub(1) {
        let role = [(Kind::Send, "to"), (Kind::Recv, "from")]
            .into_iter()
            .find(|&(known, _)| known as usize == kind);
        let _ = write!(text, ", {} {root}", role.map_or("root", |(_, role)| role));
    }
    for (bit, note) in [
        (RING, ", on the ring"),
        (REPRODUCIBLE, ", reproducibly"),
        (INVALID, ", with a bad argument"),
    ] {
        text += if first & bit != 0 { note } else { "" };
    }
    text + ")"
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn any_peers_words_can_be_shown(fields in [0..20u8, 0..20u8, 0..20u8, 0..20u8], root: u32, count: u64) {
            let text = super::describe([u64::from(u32::from_le_bytes(fields)) | u64::from(root) << 32, count]);
            prop_assert!((4..200).contains(&text.len()) && text.contains('(') == text.ends_with(')'));
        }
    }
}
