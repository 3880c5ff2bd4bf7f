use crate::reduction::ReduceOp;

/// A collective on tensors. They are joined and split along their first dimension, in rank order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collective {
    /// Every rank gets the reduction of all inputs.
    AllReduce(ReduceOp),
    /// Each rank gets its part of that reduction.
    ReduceScatter(ReduceOp),
    /// Every rank gets all inputs, joined.
    AllGather,
    /// Each rank gets its part of every input, joined.
    AllToAll,
    /// Every rank gets the input of this one. With `None`, that is the only rank that has an input.
    Broadcast(Option<usize>),
}

impl Collective {
    /// The op, if it is a reduction.
    pub fn reduce_op(self) -> Option<ReduceOp> {
        match self {
            Self::AllReduce(op) | Self::ReduceScatter(op) => Some(op),
            _ => None,
        }
    }

    /// The kind and its parameter, for sending to a peer.
    pub fn to_words(self) -> [u64; 2] {
        match self {
            Self::AllReduce(op) => [0, op as u64],
            Self::ReduceScatter(op) => [1, op as u64],
            Self::AllGather => [2, 0],
            Self::AllToAll => [3, 0],
            Self::Broadcast(None) => [4, 0],
            Self::Broadcast(Some(root)) => [5, root as u64],
        }
    }

    /// The inverse of [`to_words`](Self::to_words), or `None` for words that mean nothing.
    pub fn from_words([kind, parameter]: [u64; 2]) -> Option<Self> {
        let parameter = usize::try_from(parameter).ok()?;
        let op = ReduceOp::ALL.get(parameter).copied();
        match kind {
            0 => op.map(Self::AllReduce),
            1 => op.map(Self::ReduceScatter),
            2 => Some(Self::AllGather),
            3 => Some(Self::AllToAll),
            4 => Some(Self::Broadcast(None)),
            5 => Some(Self::Broadcast(Some(parameter))),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Collective;

    proptest! {
        #[test]
        fn words_that_mean_a_collective_give_it_back(words in [0..8u64, 0..8u64]) {
            if let Some(collective) = Collective::from_words(words) {
                prop_assert_eq!(Collective::from_words(collective.to_words()), Some(collective));
            }
        }
    }
}
