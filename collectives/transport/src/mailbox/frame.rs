//! What travels on a message link.
//!
//! A transfer is announced as soon as it starts, so those under one key are matched in order. If the
//! sender has *credit* for it, the data is *pushed* right behind. Otherwise it is *offered*, and
//! stays with the sender until a receive *accepts* it. The receiver gives credit back as it hands
//! pushed transfers on. So what waits unclaimed at a receiver is bounded, and holds up nothing else.

use super::transfer::Envelope;
use crate::link::Head;

/// The bytes that all peers together may push to a rank before it receives them.
const CREDIT_BUDGET: usize = 1 << 20;
/// The least credit that a peer has.
const MIN_CREDIT: usize = 4096;
/// What a pushed transfer costs beyond its key and data.
const OVERHEAD: usize = 128;

/// The credit that each peer has in a group of `size`.
pub fn window(size: usize) -> usize {
    (CREDIT_BUDGET / size).max(MIN_CREDIT) + OVERHEAD
}

/// The credit that it takes to push a transfer.
#[inline]
pub fn cost(key_len: usize, len: usize) -> usize {
    len.saturating_add(key_len + OVERHEAD)
}

/// The start of a transfer. The frame's body is the key, and then the first data of a pushed one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Announcement {
    pub id: u64,
    pub envelope: Envelope,
    pub key_len: u16,
    pub is_pushed: bool,
}

/// The head of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    Announce(Announcement),
    /// The body is the next piece of this transfer.
    Data(u64),
    /// The data of this offered transfer may come.
    Accept(u64),
    /// This many more bytes may be pushed.
    Credit(usize),
}

/// The low byte of a head's first word.
mod kind {
    pub const PUSH: u8 = 1;
    pub const OFFER: u8 = 2;
    pub const DATA: u8 = 3;
    pub const ACCEPT: u8 = 4;
    pub const CREDIT: u8 = 5;
}

const KEY_LEN_SHIFT: u32 = 16;
const LABEL_SHIFT: u32 = 32;

impl Frame {
    #[inline]
    pub fn encode(self) -> Head {
        match self {
            Self::Announce(Announcement { id, envelope, key_len, is_pushed }) => {
                let kind = if is_pushed { kind::PUSH } else { kind::OFFER };
                let first = u64::from(kind)
                    | u64::from(key_len) << KEY_LEN_SHIFT
                    | u64::from(envelope.label) << LABEL_SHIFT;
                [first, id, envelope.len as u64]
            }
            Self::Data(id) => [kind::DATA.into(), id, 0],
            Self::Accept(id) => [kind::ACCEPT.into(), id, 0],
            Self::Credit(bytes) => [kind::CREDIT.into(), 0, bytes as u64],
        }
    }

    #[inline]
    pub fn decode([first, id, len]: Head) -> Option<Self> {
        let len = usize::try_from(len).ok()?;
        Some(match first as u8 {
            kind @ (kind::PUSH | kind::OFFER) => Self::Announce(Announcement {
                id,
                envelope: Envelope { len, label: (first >> LABEL_SHIFT) as u32 },
                key_len: (first >> KEY_LEN_SHIFT) as u16,
                is_pushed: kind == kind::PUSH,
            }),
            kind::DATA => Self::Data(id),
            kind::ACCEPT => Self::Accept(id),
            kind::CREDIT => Self::Credit(len),
            _ => return None,
        })
    }
}
