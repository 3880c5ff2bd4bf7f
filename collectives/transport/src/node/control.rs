//! What ranks tell each other on control links.
//!
//! Every group keeps control links from each member to those a power of two away. An abort floods
//! along them, so it reaches all survivors in a logarithmic number of hops. A rank passes an abort
//! on before its own call fails, so the cause is on its way before that rank can exit. A link that
//! ends without a goodbye means a *lost* rank.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rondel_status::{Code, Status, status};
use rondel_sync::{Deadline, Pending, oneshot};

use super::protocol::{CONTROL_MESSAGE, group_of, kind};
use super::state::{Departure, Membership, News, Peer, Shared, State, Whereabouts, remember};
use crate::fault::Fault;
use crate::link::{Closed, Head};

/// A lost rank's groups fail this much later. If it merely exited without dropping them, the others
/// can still finish the last call that they shared.
const GRACE: Duration = Duration::from_millis(250);

impl Shared {
    /// Enters a group. It has failed already if a member is known to be gone or to have aborted it.
    pub fn register(&self, group: &Arc<Membership>) {
        let mut state = self.state.lock();
        state.groups.insert(group.id, group.clone());
        if state.channels.keys().any(|&(it, _)| it != group.id && group_of(it) == group.id) {
            group.notify(News::Link);
        }
        let aborted = state.aborted.iter().position(|(id, _)| *id == group.id);
        let aborted = aborted.and_then(|index| state.aborted.remove(index));
        let gone = |(rank, peer)| Some(group.gone(rank, state.peers.get(peer)?.departure?));
        let cause = aborted
            .map(|(_, cause)| cause)
            .or_else(|| group.members.iter().enumerate().find_map(gone));
        if let Some(cause) = cause {
            self.abort_locked(&mut state, group, &cause, None);
        }
    }

    /// Leaves a group, and closes the links that it has not picked up.
    pub fn retire(&self, group: &Membership) {
        let mut state = self.state.lock();
        group.failure.cancel(status!(
            Cancelled,
            "{} has dropped the group",
            group.name(group.rank)
        ));
        for rank in &group.members {
            if let Some(peer) = state.peers.get_mut(rank) {
                peer.left.remove(&group.id);
                self.tell(peer, [kind::LEAVE, group.id, 0], &[]);
            }
        }
        state.groups.remove(&group.id);
        state.channels.retain(|&(channel, _), _| group_of(channel) != group.id);
        remember(&mut state.retired, group.id);
    }

    /// Sends a notice, unless the peer has gone. What does not fit is left to the service thread.
    pub(super) fn tell(&self, peer: &mut Peer, head: Head, body: &[u8]) {
        if peer.departure.is_none() {
            peer.notices.push_back((head, body.to_vec()));
            peer.flush();
            if !peer.notices.is_empty() {
                self.waker.wake();
            }
        }
    }

    /// Fails a group everywhere. Returns its first failure, which may be an earlier one.
    pub fn abort(&self, group: &Membership, cause: Status) -> Status {
        self.abort_locked(&mut self.state.lock(), group, &cause, None);
        group.failure.check().err().unwrap_or(cause)
    }

    /// `spared` comes with another rank's notice.
    pub(super) fn abort_locked(
        &self,
        state: &mut State,
        group: &Membership,
        cause: &Status,
        spared: Option<u64>,
    ) {
        if group.failure.is_cancelled() {
            return;
        }
        let spared = spared.unwrap_or_else(|| group.calls_completed.load(Relaxed));
        group.calls_spared.store(spared, Relaxed);
        let fault = Fault::of(cause).map_or(0, Fault::to_word).to_le_bytes();
        let message = cause.message();
        let message = &message[..message.floor_char_boundary(CONTROL_MESSAGE - fault.len())];
        let head = [kind::ABORT, group.id, spared << 8 | cause.code().number() as u64];
        let body = [&fault, message.as_bytes()].concat();
        for rank in &group.members {
            if let Some(peer) = state.peers.get_mut(rank) {
                self.tell(peer, head, &body);
            }
        }
        // The token has no callbacks, so no foreign code runs here.
        group.failure.cancel(cause.clone());
        group.waker.wake();
        group.notify(News::Departure);
    }

    /// How a member went, once all that it said before has been acted on.
    pub fn departure(&self, group: &Membership, member: usize) -> Option<Departure> {
        self.state.lock().peers.get(&group.members[member])?.departure_from(group.id)
    }

    /// Notes that a member has refused a link. Unless it is known to have gone, it has left the group.
    pub fn note_refusal(&self, group: &Membership, member: usize) {
        let mut state = self.state.lock();
        let peer = state.peer(group.members[member]);
        if peer.departure.is_none() && !group.failure.is_cancelled() {
            peer.left.insert(group.id);
        }
        group.notify(News::Departure);
    }

    /// Asks a member where it is. The promise is abandoned if the member goes.
    pub fn ask(self: &Arc<Self>, group: &Membership, member: usize) -> Pending<Whereabouts> {
        let (promise, pending) = oneshot();
        let rank = group.members[member];
        let mut state = self.state.lock();
        state.next_id += 1;
        let query = state.next_id;
        self.reach(&mut state, rank);
        let peer = state.peer(rank);
        if peer.departure.is_none() {
            peer.queries.insert(query, promise);
            self.tell(peer, [kind::WHERE, group.id, query], &[]);
        }
        pending
    }

    pub(super) fn depart(&self, state: &mut State, rank: usize, departure: Departure) {
        let peer = state.peer(rank);
        if peer.departure.is_some() {
            return;
        }
        peer.departure = Some(departure);
        peer.queries.clear();
        peer.notices.clear();
        if peer.link.take().is_some() && departure == Departure::Lost {
            state.doomed.push_back((GRACE.into(), rank));
        }
        for group in state.groups.values() {
            group.notify(News::Departure);
        }
    }

    /// Fails every group that `rank` is in and has not left.
    pub(super) fn fail_groups_of(&self, state: &mut State, rank: usize, departure: Departure) {
        for group in Vec::from_iter(state.groups.values().cloned()) {
            if let Some(member) = group.members.iter().position(|&member| member == rank)
                && !state.peer(rank).left.contains(&group.id)
            {
                self.abort_locked(state, &group, &group.gone(member, departure), None);
            }
        }
    }

    /// Fails the groups of lost ranks whose grace is over. Returns when to look again.
    pub(super) fn expire(&self, state: &mut State) -> Deadline {
        while let Some((_, rank)) = state.doomed.pop_front_if(|(due, _)| due.has_passed()) {
            self.fail_groups_of(state, rank, Departure::Lost);
        }
        state.doomed.front().map_or(Deadline::NEVER, |&(due, _)| due)
    }

    /// Acts on one notice from `rank`.
    pub(super) fn handle(
        &self,
        state: &mut State,
        rank: usize,
        head: Head,
        body: &[u8],
    ) -> Result<(), Closed> {
        state.peer(rank).silent_ticks = 0;
        match head {
            [kind::HEARTBEAT, ..] => {}
            [kind::ABORT, id, code] => {
                let cause = decode_cause(code as u8, body).ok_or(Closed)?;
                match state.groups.get(&id).cloned() {
                    Some(group) => self.abort_locked(state, &group, &cause, Some(code >> 8)),
                    None if state.aborted.iter().any(|(known, _)| *known == id) => {}
                    None => remember(&mut state.aborted, (id, cause)),
                }
            }
            [kind::LEAVE, id, _] => {
                if let Some(group) = state.groups.get(&id).cloned() {
                    state.peer(rank).left.insert(id);
                    group.notify(News::Departure);
                }
            }
            [kind::GOODBYE, ..] => self.depart(state, rank, Departure::Left),
            [kind::WHERE, id, query] => {
                let read = |group: &Arc<Membership>| {
                    (group.calls_entered.load(Relaxed), group.waiting_on.load(Relaxed) as u64)
                };
                let (calls, waiting_on) = state.groups.get(&id).map_or((0, u64::MAX), read);
                self.tell(state.peer(rank), [kind::HERE, query, calls], &waiting_on.to_le_bytes());
            }
            [kind::HERE, query, calls_entered] => {
                let waiting_on = u64::from_le_bytes(body.try_into().map_err(|_| Closed)?);
                if let Some(promise) = state.peer(rank).queries.remove(&query) {
                    promise.set(Whereabouts { calls_entered, waiting_on });
                }
            }
            _ => return Err(Closed),
        }
        Ok(())
    }
}

fn decode_cause(code: u8, body: &[u8]) -> Option<Status> {
    let (&fault, message) = body.split_first_chunk()?;
    let code = Code::from_number(code.into()).unwrap_or(Code::Unknown);
    let cause = Status::new(code, String::from_utf8_lossy(message));
    Some(match Fault::from_word(u64::from_le_bytes(fault)) {
        Some(fault) => cause.with_cause(fault),
        None => cause,
    })
}
