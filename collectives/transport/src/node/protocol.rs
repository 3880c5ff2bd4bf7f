//! Which links two ranks have, and what they say on their control link.

use crate::link::Head;

/// The channel of control links. That of a group's data links is the group's id.
pub const CONTROL: u64 = 0;

/// The limit on a notice's body.
pub const CONTROL_MESSAGE: usize = 4 << 10;

/// The bits of a channel that say which ends send on a message link. They are zero in a group's id.
pub const DIRECTION_BITS: u64 = 0b11;

/// Which way a message link carries frames, as one of its ends sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Inbound,
    Outbound,
    Both,
}

/// The channel of a group's message link between this `rank` of the job and `peer`.
pub fn message_channel(group: u64, rank: usize, peer: usize, direction: Direction) -> u64 {
    let [outbound, inbound] = if rank < peer { [0b01, 0b10] } else { [0b10, 0b01] };
    group
        | match direction {
            Direction::Inbound => inbound,
            Direction::Outbound => outbound,
            Direction::Both => inbound | outbound,
        }
}

/// The group that a channel belongs to.
pub fn group_of(channel: u64) -> u64 {
    channel & !DIRECTION_BITS
}

/// A message on a control link, with its body.
pub type Notice = (Head, Vec<u8>);

/// The first word of a notice's head. Each comment gives the other two words, and the body.
pub mod kind {
    /// Group, the code in the low byte and the calls spared above it; the fault or 0, then the
    /// message.
    pub const ABORT: u64 = 1;
    /// Group.
    pub const LEAVE: u64 = 2;
    /// Nothing.
    pub const GOODBYE: u64 = 3;
    /// Group, query.
    pub const WHERE: u64 = 4;
    /// Query, calls entered; the member waited on.
    pub const HERE: u64 = 5;
    /// Nothing.
    pub const HEARTBEAT: u64 = 6;
}
