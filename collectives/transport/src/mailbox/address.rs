//! What matches a send with a receive.

use rondel_status::{Result, ensure};
use smallvec::{SmallVec, smallvec};

/// The limit on a key's length. The smallest link carries that in one frame.
const MAX_KEY: usize = 4000;

/// One of a group's two ordered channels from one rank to another. Neither waits for the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Lane {
    /// For messages of any size.
    Bulk,
    /// For short messages, which overtake those.
    Urgent,
}

/// The transfers from one rank to another under one address are matched in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Address<'a> {
    /// That of a group's `send` and `recv`.
    Ordered,
    /// A lane.
    Lane(Lane),
    /// A key of up to 4,000 bytes.
    Key(&'a [u8]),
}

/// An address as it travels. [`Address::Ordered`] takes no bytes.
pub type Key = SmallVec<[u8; 16]>;

impl Address<'_> {
    pub(super) fn encode(self) -> Result<Key> {
        Ok(match self {
            Self::Ordered => Key::new(),
            Self::Lane(Lane::Bulk) => smallvec![0],
            Self::Lane(Lane::Urgent) => smallvec![1],
            Self::Key(key) => {
                let len = key.len();
                ensure!(
                    len <= MAX_KEY,
                    InvalidArgument,
                    "a key of {len} bytes is longer than {MAX_KEY}"
                );
                [2].iter().chain(key).copied().collect()
            }
        })
    }
}
