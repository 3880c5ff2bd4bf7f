//! What meshes and mailboxes ask of their node about a group: its start, its failure, its successor
//! and its end.

use std::sync::Arc;
use std::time::Duration;

use rondel_membership::{Departure, Machine, Member, View};
use rondel_status::{Result, Status, status};
use rondel_sync::Deadline;

use super::group::{Group, News, inherited};
use super::protocol::{group_of, is_for_messages};
use super::state::{Application, Shared, State};
use crate::handshake::{CHECK_INTERVAL, Failure, WaitLimit};

impl Shared {
    /// Enters a group. It has failed already if a member is known to be gone or to have aborted it.
    pub fn enter(&self, view: View) -> Result<Arc<Group>> {
        let state = &mut *self.state.lock();
        state.machine.set_time(self.started.elapsed());
        let membership = state.machine.enter(view);
        let group = self.begin(state, membership);
        self.carry_out(state);
        group
    }

    /// Tells a group's new observer of the links that came before it.
    pub fn brief_observer(&self, group: &Group) {
        let state = self.state.lock();
        let mut channels = state.channels.keys().map(|&(channel, _)| channel);
        if channels.any(|channel| group_of(channel) == group.view.id && is_for_messages(channel)) {
            group.notify(News::Link);
        }
    }

    pub fn leave(&self, group: &Group) {
        let state = &mut *self.state.lock();
        group.failure.cancel(status!(Cancelled, "{} has dropped the group", group.own_name()));
        self.end(state, group.view.id);
    }

    /// Fails a group everywhere. Returns its first failure, which may be an earlier one.
    pub fn abort(&self, group: &Group, cause: Status) -> Status {
        self.fail(group, |machine| machine.abort(group.view.id, cause))
    }

    /// Fails a group whose call has waited for a rank until its deadline, once the cause is found.
    pub fn timed_out(&self, group: &Group, awaited: usize, timeout: Duration) -> Status {
        self.fail(group, |machine| machine.timed_out(group.view.id, awaited, timeout))
    }

    /// Likewise for a call that has found its link to a rank closed.
    pub fn link_broke(&self, group: &Group, rank: usize, otherwise: Status) -> Status {
        self.fail(group, |machine| machine.link_broke(group.view.id, rank, otherwise))
    }

    /// Waits for the failure that `input` leads to.
    fn fail(&self, group: &Group, input: impl FnOnce(&mut Machine)) -> Status {
        if group.is_inherited() {
            return inherited();
        }
        let mut state = self.state.lock();
        self.drive(&mut state, input);
        loop {
            if let Err(first) = group.check() {
                return first;
            }
            (state, _) = self.changed.wait(state, Deadline::NEVER);
        }
    }

    /// How a member went, once all that it said before has been acted on.
    pub fn departure(&self, group: &Group, rank: usize) -> Option<Departure> {
        self.state.lock().machine.departure(group.view.id, rank)
    }

    /// Notes that a member has refused a link.
    pub fn note_refusal(&self, group: &Group, rank: usize) {
        self.drive(&mut self.state.lock(), |machine| machine.link_refused(group.view.id, rank));
        group.notify(News::Departure);
    }

    /// Fails a group, and starts to agree on its successor.
    pub fn start_regroup(&self, group: &Group, patience: Duration) {
        self.drive(&mut self.state.lock(), |machine| machine.regroup(group.view.id, patience));
    }

    /// Waits for that successor. The machine bounds the wait. If `check` ends it first, this rank
    /// leaves the group.
    pub fn await_successor(
        &self,
        group: &Group,
        check: &dyn Fn() -> Result<()>,
    ) -> Result<Arc<Group>> {
        let id = group.view.id;
        let outcome = self.await_state(check, |state| state.successors.remove(&id)).flatten();
        if let Err(cause) = &outcome {
            let state = &mut *self.state.lock();
            self.end(state, id);
            state.successors.insert(id, Err(cause.clone()));
        }
        outcome
    }

    /// Lets newcomers apply to this process. They may reach it on `listener` too.
    pub fn open(&self, group: &Group, listener: Option<(socket2::Socket, std::net::SocketAddr)>) {
        let state = &mut *self.state.lock();
        if let Some((listener, address)) = listener {
            state.machine.set_me(Member { tcp: Some(address), ..state.machine.me() });
            state.new_listener = Some(listener);
            self.waker.wake();
        }
        self.drive(state, |machine| machine.open(group.view.id));
    }

    /// How many newcomers have applied to this process.
    pub fn applicants(&self, group: &Group) -> usize {
        self.state.lock().machine.applicants(group.view.id).len()
    }

    /// This process as it can be reached now, and the members of its open group that have not gone.
    pub fn open_group(&self) -> Option<(Member, Vec<Member>)> {
        let machine = &self.state.lock().machine;
        let members = machine.open_group()?.members.iter().filter(|it| !machine.is_gone(it.id));
        Some((machine.me(), members.copied().collect()))
    }

    /// Applies to a member of an open group, and waits. `None` means that it cannot admit any more.
    pub fn apply(
        &self,
        sponsor: Member,
        limit: WaitLimit<'_>,
    ) -> Result<Option<Arc<Group>>, Failure> {
        self.drive(&mut self.state.lock(), |machine| machine.apply(sponsor));
        let outcome = self.await_state(
            || limit.check(),
            |state| match &state.application {
                Application::Waiting => None,
                Application::Admitted(group) => Some(group.clone().map(Some)),
                Application::Dismissed => Some(Ok(None)),
            },
        )?;
        outcome.map_err(Failure::Fatal)
    }

    fn await_state<T, E>(
        &self,
        check: impl Fn() -> Result<(), E>,
        mut ready: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<T, E> {
        loop {
            let mut state = self.state.lock();
            if let Some(value) = ready(&mut state) {
                return Ok(value);
            }
            drop(self.changed.wait(state, CHECK_INTERVAL.into()));
            check()?;
        }
    }
}
