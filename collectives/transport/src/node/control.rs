//! What ranks tell each other on control links.
//!
//! Every group keeps control links from each member to those a power of two away. An abort floods
//! along them, so it reaches all survivors in a logarithmic number of hops. A rank passes an abort
//! on before its own call fails, so the cause is on its way before that rank can exit. A link that
//! ends without a goodbye means a *lost* rank.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rondel_status::{Code, Status, ensure, status};
use rondel_sync::{Deadline, Pending, oneshot};

use super::callbacks::Deferred;
use super::protocol::kind;
use super::state::{Departure, Membership, Peer, Shared, State, Whereabouts, remember};
use crate::fault::Fault;
use crate::handshake::WaitLimit;
use crate::link::{Closed, Head};

/// A lost rank's groups fail this much later. If it merely exited without dropping them, the others
/// can still finish the last call that they shared.
const GRACE: Duration = Duration::from_millis(250);

/// A peer that cannot be dialled for this long is lost.
const DIAL_TIMEOUT: Duration = Duration::from_secs(120);

impl Shared {
    /// Enters a group. It has failed already if a member is known to be gone or to have aborted it.
    pub fn register(&self, group: &Arc<Membership>) {
        let mut state = self.state.lock();
        state.groups.insert(group.id, group.clone());
        let aborted = state
            .aborted
            .iter()
            .position(|(id, _)| *id == group.id)
            .and_then(|at| state.aborted.remove(at));
        let gone = |(rank, peer)| Some(group.gone(rank, state.peers.get(peer)?.departure?));
        let cause = aborted
            .map(|(_, cause)| cause)
            .or_else(|| group.members.iter().enumerate().find_map(gone));
        drop(state);
        if let Some(cause) = cause {
            self.abort(group, cause);
        }
    }

    /// Leaves a group: its keyed transfers fail, and its links close.
    pub fn retire(&self, group: &Membership) {
        self.update(|state, deferred| {
            group.failure.cancel(status!(
                Cancelled,
                "{} has dropped the group",
                group.name(group.rank)
            ));
            self.leave(state, group, deferred);
            state.groups.remove(&group.id);
            state.channels.retain(|&(channel, _), _| channel != group.id);
            remember(&mut state.retired, group.id);
        });
    }

    /// Writes what is queued for a peer, and leaves what does not fit to the service thread.
    pub(super) fn flush(&self, rank: usize, peer: &mut Peer, deferred: &mut Deferred) {
        if rank == self.rank {
            peer.exchange.loop_back(deferred);
        } else if let Some(link) = &mut peer.link {
            // The service thread notices a closed link, after reading its last messages.
            let _ = peer.exchange.flush(&mut |head, body| link.try_send(head, body), deferred);
            if peer.exchange.has_output() && !self.relieved.load(Relaxed) {
                self.waker.wake();
            }
        }
    }

    /// Starts to make the control link to a peer, on a short-lived thread, unless it exists.
    pub(super) fn reach(self: &Arc<Self>, state: &mut State, rank: usize, deferred: &mut Deferred) {
        let peer = self.peer(state, rank);
        if rank == self.rank
            || peer.link.is_some()
            || peer.departure.is_some()
            || std::mem::replace(&mut peer.dialling, true)
        {
            return;
        }
        let shared = self.clone();
        let dial = move || {
            let check = || {
                ensure!(!shared.stopping.load(Relaxed), Cancelled, "stopping");
                Ok(())
            };
            if shared
                .control_link(rank, WaitLimit { deadline: DIAL_TIMEOUT.into(), check: &check })
                .is_err()
            {
                // It may have left in good order. If it died, its neighbours fail its groups.
                shared.update(|state, deferred| {
                    shared.depart(state, rank, Departure::Lost, deferred);
                });
            }
        };
        state.diallers.retain(|thread| !thread.is_finished());
        match std::thread::Builder::new().name("rondel-dial".into()).spawn(dial) {
            Ok(thread) => state.diallers.push(thread),
            Err(_) => self.depart(state, rank, Departure::Lost, deferred),
        }
    }

    /// Fails a group everywhere. Returns its first failure, which may be an earlier one.
    pub fn abort(&self, group: &Membership, cause: Status) -> Status {
        self.update(|state, deferred| self.abort_locked(state, group, &cause, None, deferred));
        group.failure.check().err().unwrap_or(cause)
    }

    /// `spared` comes with another rank's notice.
    fn abort_locked(
        &self,
        state: &mut State,
        group: &Membership,
        cause: &Status,
        spared: Option<u64>,
        deferred: &mut Deferred,
    ) {
        if group.failure.is_cancelled() {
            return;
        }
        let spared = spared.unwrap_or_else(|| group.calls_completed.load(Relaxed));
        group.calls_spared.store(spared, Relaxed);
        let message =
            &cause.message()[..cause.message().floor_char_boundary(self.control_message - 8)];
        let fault = Fault::of(cause).map_or(0, Fault::to_word);
        let body = [&fault.to_le_bytes(), message.as_bytes()].concat();
        for &rank in &group.members {
            let Some(peer) = state.peers.get_mut(&rank) else { continue };
            peer.exchange.forget(group.id, cause, deferred);
            if rank != self.rank && peer.departure.is_none() {
                peer.exchange.post(
                    [kind::ABORT, group.id, spared << 8 | cause.code().number() as u64],
                    &body,
                );
                self.flush(rank, peer, deferred);
            }
        }
        // The token has no callbacks, so no foreign code runs here.
        group.failure.cancel(cause.clone());
        group.waker.wake();
    }

    pub(super) fn leave(&self, state: &mut State, group: &Membership, deferred: &mut Deferred) {
        let Err(cause) = group.failure.check() else { return };
        for &rank in &group.members {
            let Some(peer) = state.peers.get_mut(&rank) else { continue };
            peer.left.remove(&group.id);
            peer.exchange.forget(group.id, &cause, deferred);
            if rank != self.rank && peer.departure.is_none() {
                peer.exchange.post([kind::LEAVE, group.id, 0], &[]);
                self.flush(rank, peer, deferred);
            }
        }
    }

    /// How a member went, once all that it said before has been acted on.
    pub fn departure(&self, group: &Membership, member: usize) -> Option<Departure> {
        self.state.lock().peers.get(&group.members[member])?.departure_from(group.id)
    }

    /// Asks a member where it is. The promise is abandoned if the member goes.
    pub fn ask(self: &Arc<Self>, group: &Membership, member: usize) -> Pending<Whereabouts> {
        let (promise, pending) = oneshot();
        let rank = group.members[member];
        self.update(|state, deferred| {
            state.next_id += 1;
            let query = state.next_id;
            self.reach(state, rank, deferred);
            let peer = self.peer(state, rank);
            if peer.departure.is_none() {
                peer.queries.insert(query, promise);
                peer.exchange.post([kind::WHERE, group.id, query], &[]);
                self.flush(rank, peer, deferred);
            }
        });
        pending
    }

    pub(super) fn depart(
        &self,
        state: &mut State,
        rank: usize,
        departure: Departure,
        deferred: &mut Deferred,
    ) {
        let peer = self.peer(state, rank);
        if peer.departure.is_some() {
            return;
        }
        peer.departure = Some(departure);
        peer.queries.clear();
        let was_linked = peer.link.take().is_some();
        for group in state.groups.values() {
            let member = group.members.iter().position(|&member| member == rank);
            if let Some((member, peer)) = member.zip(state.peers.get_mut(&rank)) {
                peer.exchange.sever(group.id, &group.gone(member, departure), deferred);
            }
        }
        if was_linked && departure == Departure::Lost {
            state.doomed.push_back((GRACE.into(), rank));
        }
    }

    /// Fails every group that `rank` is in and has not left.
    pub(super) fn fail_groups_of(
        &self,
        state: &mut State,
        rank: usize,
        departure: Departure,
        deferred: &mut Deferred,
    ) {
        for group in Vec::from_iter(state.groups.values().cloned()) {
            if let Some(member) = group.members.iter().position(|&member| member == rank)
                && !self.peer(state, rank).left.contains(&group.id)
            {
                self.abort_locked(state, &group, &group.gone(member, departure), None, deferred);
            }
        }
    }

    /// Fails the groups of lost ranks whose grace is over, and those whose alarm is due. Returns
    /// when to look again.
    pub(super) fn expire(&self, state: &mut State, deferred: &mut Deferred) -> Deadline {
        while let Some(alarm) =
            state.alarms.first_entry().filter(|alarm| alarm.key().0 <= Instant::now())
        {
            let (id, cause) = alarm.remove();
            if let Some(group) = state.groups.get(&id).cloned() {
                self.abort_locked(state, &group, &cause, None, deferred);
            }
        }
        while let Some((_, rank)) = state.doomed.pop_front_if(|(due, _)| due.has_passed()) {
            self.fail_groups_of(state, rank, Departure::Lost, deferred);
        }
        // The time of a dropped alarm stands, so that a series of alarms need not wake the thread
        // for each.
        let standing =
            if state.alarms_due.has_passed() { Deadline::NEVER } else { state.alarms_due };
        state.alarms_due = state
            .alarms
            .keys()
            .next()
            .map_or(standing, |&(due, _)| standing.min(Deadline::at(due)));
        state.doomed.front().map_or(state.alarms_due, |&(due, _)| due.min(state.alarms_due))
    }

    /// Acts on one message from `rank`.
    pub(super) fn handle(
        &self,
        state: &mut State,
        rank: usize,
        head: Head,
        body: &[u8],
        deferred: &mut Deferred,
    ) -> Result<(), Closed> {
        let live = |state: &State, id| {
            state.groups.get(&id).filter(|group| !group.failure.is_cancelled()).cloned()
        };
        self.peer(state, rank).silent_ticks = 0;
        match head {
            [kind::HEARTBEAT, ..] => {}
            [kind::ABORT, id, code] => {
                let (&fault, message) = body.split_first_chunk().ok_or(Closed)?;
                let mut cause = Status::new(
                    Code::from_number((code as u8).into()).unwrap_or(Code::Unknown),
                    String::from_utf8_lossy(message),
                );
                if let Some(fault) = Fault::from_word(u64::from_le_bytes(fault)) {
                    cause = cause.with_cause(fault);
                }
                match state.groups.get(&id).cloned() {
                    Some(group) => {
                        self.abort_locked(state, &group, &cause, Some(code >> 8), deferred);
                    }
                    None if state.aborted.iter().any(|(known, _)| *known == id) => {}
                    None => remember(&mut state.aborted, (id, cause)),
                }
            }
            [kind::LEAVE, id, _] => {
                if let Some(group) = live(state, id) {
                    let member =
                        group.members.iter().position(|&member| member == rank).ok_or(Closed)?;
                    let peer = self.peer(state, rank);
                    peer.left.insert(id);
                    peer.exchange.sever(id, &group.gone(member, Departure::Left), deferred);
                }
            }
            [kind::GOODBYE, ..] => self.depart(state, rank, Departure::Left, deferred),
            [kind::WHERE, id, query] => {
                let read = |group: &Arc<Membership>| {
                    (group.calls_entered.load(Relaxed), group.waiting_on.load(Relaxed) as u64)
                };
                let (calls, waiting_on) = state.groups.get(&id).map_or((0, u64::MAX), read);
                self.peer(state, rank)
                    .exchange
                    .post([kind::HERE, query, calls], &waiting_on.to_le_bytes());
            }
            [kind::HERE, query, calls_entered] => {
                let waiting_on = u64::from_le_bytes(body.try_into().map_err(|_| Closed)?);
                if let Some(promise) = self.peer(state, rank).queries.remove(&query) {
                    promise.set(Whereabouts { calls_entered, waiting_on });
                }
            }
            [kind::OFFER | kind::PUSH, ..] => {
                let group = u64::from_le_bytes(*body.first_chunk().ok_or(Closed)?);
                let wanted = live(state, group).is_some();
                self.peer(state, rank).exchange.offered(head, body, wanted, deferred)?;
            }
            [kind::BULK | kind::URGENT, id, _] if live(state, id).is_none() => {}
            _ => self.peer(state, rank).exchange.handle(head, body, deferred)?,
        }
        Ok(())
    }
}
