//! What a machine asks of its driver.

use std::sync::Arc;

use rondel_status::{Result, Status};

use crate::notice::Notice;
use crate::progress::Progress;
use crate::view::{GroupId, Member, NodeId, View};

/// This process's place in a group.
#[derive(Clone, Debug)]
pub struct Membership {
    /// The group.
    pub view: View,
    /// This process's rank in it.
    pub rank: usize,
    /// Where its calls note how far they are.
    pub progress: Arc<Progress>,
}

/// Something that the driver must do or know. The order of events matters.
#[derive(Debug)]
pub enum Event {
    /// Make a link to this peer, and report [`linked`](crate::Machine::linked) or
    /// [`dial_failed`](crate::Machine::dial_failed).
    Dial(Member),
    /// Send this on the peer's link, after all that came before.
    Send(NodeId, Notice),
    /// Close the peer's link, and report nothing more about it.
    Close(NodeId),
    /// The group has failed for good. It happens once, and may come before the driver asks.
    Failed(GroupId, Status),
    /// A member may have [gone](crate::Machine::departure), or a call is no longer
    /// [spared](Progress::is_call_spared).
    Changed(GroupId),
    /// The group is over: another has replaced it, or this process cannot go on. It may be left out
    /// without having asked to regroup.
    Regrouped(GroupId, Result<Membership>),
    /// This process has been admitted to a group.
    Admitted(Membership),
    /// The member to which this process [applied](crate::Machine::apply) cannot admit it any more.
    Dismissed,
}
