//! Which links two processes have. A *channel* names one among them.

use rondel_membership::{GroupId, NodeId};

/// The channel of control links.
pub const CONTROL: u64 = 0;

/// A channel is a group's id above these bits. They say which ends send on a message link, and are
/// zero for a data link.
const DIRECTION_BITS: u32 = u64::BITS - GroupId::BITS;

/// Which way a message link carries frames, as one of its ends sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Inbound,
    Outbound,
    Both,
}

/// The channel of a group's data links.
pub fn data_channel(group: GroupId) -> u64 {
    group.0 << DIRECTION_BITS
}

/// The channel of a group's message link between this process and `peer`.
pub fn message_channel(group: GroupId, me: NodeId, peer: NodeId, direction: Direction) -> u64 {
    let [outbound, inbound] = if me < peer { [0b01, 0b10] } else { [0b10, 0b01] };
    data_channel(group)
        | match direction {
            Direction::Inbound => inbound,
            Direction::Outbound => outbound,
            Direction::Both => inbound | outbound,
        }
}

/// The group that a channel belongs to.
pub fn group_of(channel: u64) -> GroupId {
    GroupId(channel >> DIRECTION_BITS)
}

pub fn is_for_messages(channel: u64) -> bool {
    channel != data_channel(group_of(channel))
}
