//! A call on slices, in the two words that ranks compare.

use std::fmt;

use rondel_simd::{Element, ElementType};

use crate::reduction::{Algorithm, ReduceOp};

macro_rules! kinds {
    ($($kind:ident $name:literal,)*) => {
        /// Which method of a group is called.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Kind {
            $(#[doc = $name] $kind,)*
        }

        /// Each kind with its name, by its value as an integer.
        const KINDS: &[(Kind, &str)] = &[$((Kind::$kind, $name)),*];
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
    Regroup "regroup",
    Newcomers "newcomers",
}

/// All that the ranks' calls must have in common. It prints as errors show it.
///
/// It rides on every message, so it is packed. The first word holds a byte each for the kind, the
/// type, the op and the flags, and then the root. The type, the op and the root count from one, so
/// that zero means "none". The second word is the count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call([u64; 2]);

const TYPE_SHIFT: u32 = 8;
const OP_SHIFT: u32 = 16;
const ROOT_SHIFT: u32 = 32;
const RING: u64 = 1 << 24;
const REPRODUCIBLE: u64 = 1 << 25;
const INVALID: u64 = 1 << 26;

impl Call {
    /// A call that moves no elements.
    #[inline]
    pub fn new(kind: Kind) -> Self {
        Self([kind as u64, 0])
    }

    /// A call on `count` elements.
    #[inline]
    pub fn of<T: Element>(kind: Kind, count: usize) -> Self {
        Self::on(T::TYPE, kind, count)
    }

    /// Likewise, for a type that is known only at run time.
    #[inline]
    pub fn on(element: ElementType, kind: Kind, count: usize) -> Self {
        Self([kind as u64 | (element as u64 + 1) << TYPE_SHIFT, count as u64])
    }

    /// Makes it a reduction.
    #[inline]
    #[must_use]
    pub fn op(self, op: ReduceOp, algorithm: Algorithm) -> Self {
        self.with((op as u64 + 1) << OP_SHIFT).with(match algorithm {
            Algorithm::Auto => 0,
            Algorithm::Ring => RING,
            Algorithm::Reproducible => REPRODUCIBLE,
        })
    }

    /// Gives it a root, or the peer of a message.
    #[inline]
    #[must_use]
    pub fn root(self, root: usize) -> Self {
        self.with((root as u64).saturating_add(1).min(u32::MAX.into()) << ROOT_SHIFT)
    }

    /// Marks a call whose arguments are wrong on this rank, so that it matches no right one.
    #[must_use]
    pub fn invalid(self) -> Self {
        self.with(INVALID)
    }

    /// The packed form.
    #[inline]
    pub fn words(self) -> [u64; 2] {
        self.0
    }

    /// A peer's call. Any words can be compared and printed.
    #[inline]
    pub fn from_words(words: [u64; 2]) -> Self {
        Self(words)
    }

    #[inline]
    fn with(self, bits: u64) -> Self {
        Self([self.0[0] | bits, self.0[1]])
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [first, count] = self.0;
        let [kind, element, op, ..] = first.to_le_bytes().map(usize::from);
        let Some(&(kind, name)) = KINDS.get(kind) else { return f.write_str("an unknown call") };
        f.write_str(name)?;
        let Some(element) = ElementType::ALL.get(element.wrapping_sub(1)) else { return Ok(()) };
        write!(f, "({}", element.name())?;
        if !matches!(kind, Kind::AllGatherUneven | Kind::AllToAllUneven) {
            write!(f, "[{count}]")?;
        }
        if let Some(op) = ReduceOp::ALL.get(op.wrapping_sub(1)) {
            write!(f, ", {op:?}")?;
        }
        if let Some(rank) = (first >> ROOT_SHIFT).checked_sub(1) {
            let role = match kind {
                Kind::Send => "to",
                Kind::Recv => "from",
                _ => "root",
            };
            write!(f, ", {role} {rank}")?;
        }
        let flags = [
            (RING, "on the ring"),
            (REPRODUCIBLE, "reproducibly"),
            (INVALID, "with a bad argument"),
        ];
        for (flag, meaning) in flags {
            if first & flag != 0 {
                write!(f, ", {meaning}")?;
            }
        }
        f.write_str(")")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn any_peers_words_can_be_shown(fields in [0..20u8, 0..20u8, 0..20u8, 0..20u8], root: u32, count: u64) {
            let text = super::Call::from_words([u64::from(u32::from_le_bytes(fields)) | u64::from(root) << 32, count]).to_string();
            prop_assert!((4..200).contains(&text.len()) && text.contains('(') == text.ends_with(')'));
        }
    }
}
