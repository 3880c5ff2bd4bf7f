//! Running the [`Machine`]: its inputs go in under the node's lock, and its events are carried out
//! before that is released.

use std::sync::Arc;

use rondel_membership::{Event, GroupId, Machine, Membership, NodeId};
use rondel_status::Result;
use rondel_sync::Deadline;

use super::group::Group;
use super::protocol::{CONTROL, group_of};
use super::state::{Application, Shared, State};
use crate::sys::Waker;

impl Shared {
    pub(super) fn drive(&self, state: &mut State, input: impl FnOnce(&mut Machine)) {
        state.machine.set_time(self.started.elapsed());
        input(&mut state.machine);
        self.carry_out(state);
    }

    pub(super) fn carry_out(&self, state: &mut State) {
        while let Some(event) = state.machine.next_event() {
            self.act_on(state, event);
        }
        let due = self.timers_due(state);
        if due.min(state.timers_due) != state.timers_due {
            state.timers_due = due;
            self.waker.wake();
        }
    }

    pub(super) fn timers_due(&self, state: &State) -> Deadline {
        self.started.checked_add(state.machine.next_timer()).map_or(Deadline::NEVER, Deadline::at)
    }

    fn act_on(&self, state: &mut State, event: Event) {
        match event {
            Event::Dial(peer) => self.dial_control_link(state, peer),
            Event::Send(peer, notice) => {
                if let Some(link) = state.control_links.get_mut(&peer) {
                    link.send(&notice);
                    if !link.is_flushed() {
                        self.waker.wake();
                    }
                }
            }
            Event::Close(peer) => self.close_control_link(state, peer),
            Event::Failed(id, cause) => {
                if let Some(group) = state.groups.get(&id) {
                    group.failure.cancel(cause);
                    group.rouse();
                    self.changed.notify_all();
                }
            }
            Event::Changed(id) => {
                if let Some(group) = state.groups.get(&id) {
                    group.rouse();
                }
            }
            Event::Regrouped(id, outcome) => {
                let successor = outcome.and_then(|membership| self.begin(state, membership));
                state.successors.insert(id, successor);
                // It spares no call any more.
                self.act_on(state, Event::Changed(id));
                self.changed.notify_all();
            }
            Event::Admitted(membership) => {
                state.application = Application::Admitted(self.begin(state, membership));
                self.changed.notify_all();
            }
            Event::Dismissed => {
                state.application = Application::Dismissed;
                self.changed.notify_all();
            }
        }
    }

    /// Keeps a group that the machine has entered, or leaves it again.
    pub(super) fn begin(&self, state: &mut State, membership: Membership) -> Result<Arc<Group>> {
        let id = membership.view.id;
        let waker = Waker::new().inspect_err(|_| state.machine.leave(id))?;
        let group = Arc::new(Group::new(membership, waker));
        state.groups.insert(id, group.clone());
        Ok(group)
    }

    /// Leaves a group, and closes the links that it has not picked up. So does a successor that
    /// nobody has taken.
    pub(super) fn end(&self, state: &mut State, id: GroupId) {
        self.drive(state, |machine| machine.leave(id));
        state.groups.remove(&id);
        state.channels.retain(|&(channel, _), _| group_of(channel) != id);
        if let Some(Ok(successor)) = state.successors.remove(&id) {
            self.end(state, successor.view.id);
        }
    }

    /// The socket closes once the service thread stops polling it.
    pub(super) fn close_control_link(&self, state: &mut State, peer: NodeId) {
        state.control_links.remove(&peer);
        state.channels.remove(&(CONTROL, peer));
        self.waker.wake();
    }
}
