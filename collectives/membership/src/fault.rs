//! The typed causes of a group's failure.

use std::error::Error;
use std::time::Duration;

use rondel_status::Status;
use serde::{Deserialize, Serialize};

/// How a peer went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    /// It said that it leaves.
    Left,
    /// Its process has ended.
    Lost,
    /// It has sent nothing for this long. It may be alive, and may speak again.
    Silent(Duration),
}

/// Why a group failed, for callers that act on it. It is the [source](Error::source) of the error
/// on every rank, and numbers ranks as the group does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Fault {
    /// The rank's process ended, or its connection broke.
    #[error("rank {0} is gone")]
    PeerLost(usize),
    /// The rank dropped the group while another still needed it.
    #[error("rank {0} has left")]
    PeerLeft(usize),
    /// The rank's heartbeats stopped: it is stopped itself, or its link is cut.
    #[error("rank {0} gives no sign of life")]
    PeerSilent(usize),
    /// The rank held up a call until the deadline.
    #[error("rank {0} missed a deadline")]
    PeerLate(usize),
    /// Two ranks made different calls. The lower rank comes first.
    #[error("the calls of ranks {0} and {1} differ")]
    CallsDiffer(usize, usize),
}

impl Fault {
    /// The fault behind an error, if there is one.
    pub fn of(error: &Status) -> Option<Self> {
        let mut sources = std::iter::successors(error.source(), |&error| error.source());
        sources.find_map(|source| source.downcast_ref().copied())
    }

    /// The rank to blame, if there is a single one.
    pub fn culprit(self) -> Option<usize> {
        match self {
            Self::PeerLost(rank)
            | Self::PeerLeft(rank)
            | Self::PeerSilent(rank)
            | Self::PeerLate(rank) => Some(rank),
            Self::CallsDiffer(..) => None,
        }
    }

    /// The fault as one word, for sending along with an error. It is never 0.
    pub fn to_word(self) -> u64 {
        let (kind, first, second) = match self {
            Self::PeerLost(rank) => (1, rank, 0),
            Self::PeerLeft(rank) => (2, rank, 0),
            Self::PeerSilent(rank) => (3, rank, 0),
            Self::PeerLate(rank) => (4, rank, 0),
            Self::CallsDiffer(first, second) => (5, first, second),
        };
        kind | (first as u64) << 16 | (second as u64) << 32
    }

    /// The reverse of [`to_word`](Self::to_word).
    pub fn from_word(word: u64) -> Option<Self> {
        // A job has at most 2^16 ranks.
        let [kind, first, second] = [0, 16, 32].map(|shift| usize::from((word >> shift) as u16));
        match kind {
            1 => Some(Self::PeerLost(first)),
            2 => Some(Self::PeerLeft(first)),
            3 => Some(Self::PeerSilent(first)),
            4 => Some(Self::PeerLate(first)),
            5 => Some(Self::CallsDiffer(first, second)),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use rondel_status::status;

    use super::Fault::{self, *};
    use crate::MAX_RANKS;

    proptest! {
        #[test]
        fn a_fault_survives_the_wire_and_further_causes(a in 0..MAX_RANKS, b in 0..MAX_RANKS) {
            for fault in [PeerLost(a), PeerLeft(a), PeerSilent(a), PeerLate(a), CallsDiffer(a, b)] {
                prop_assert_eq!(Fault::from_word(fault.to_word()), Some(fault));
                let inner = status!(Unavailable, "inner").with_cause(fault);
                let outer = status!(Aborted, "outer").with_cause(inner);
                prop_assert_eq!(Fault::of(&outer), Some(fault));
            }
            prop_assert_eq!(Fault::from_word(0), None);
        }
    }
}
