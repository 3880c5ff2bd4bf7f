//! What ranks tell each other on control links.
//!
//! Every group keeps control links from each member to those a power of two away. An abort floods
//! along them, so it reaches all survivors in a logarithmic number of hops. A rank passes an abort
//! on before its own call fails, so the cause is on its way before that rank can exit. A link that
//! ends without a goodbye means a *lost* rank.

use std::collections::{HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rondel_status::{Code, Status, status};
use rondel_sync::{Deadline, Pending, Promise, oneshot};

use super::exchange::Exchange;
use super::{Culprit, Membership, Shared, State, remember};
use crate::join::handshake::Patience;
use crate::link::{Closed, Head, Link};

/// A lost rank's groups fail this much later. If it merely exited without dropping them, the others
/// can still finish the last call that they shared.
const GRACE: Duration = Duration::from_millis(250);

/// A peer that cannot be dialled for this long is lost.
const DIAL_TIMEOUT: Duration = Duration::from_secs(120);

/// The first word of a head. Each comment gives the other two words, and the body.
pub mod kind {
    /// Group, the code in the low byte and the calls spared above it; the culprit, then the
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
    /// Transfer, length; the key. The data waits for `ACCEPT`.
    pub const OFFER: u64 = 6;
    /// As `OFFER`, but the data follows at once.
    pub const PUSH: u64 = 7;
    /// Transfer.
    pub const ACCEPT: u64 = 8;
    /// Transfer; the next piece.
    pub const DATA: u64 = 9;
    /// Bytes that may be pushed again.
    pub const CREDIT: u64 = 10;
    /// A prefix of keys whose transfers the sender takes back.
    pub const WITHDRAW: u64 = 11;
    /// Group, the bytes of the message that follow this piece; the piece.
    pub const BULK: u64 = 12;
    /// As `BULK`, on the other lane.
    pub const URGENT: u64 = 13;
}

/// Callbacks that became due under the lock.
#[derive(Default)]
pub struct Later(Vec<Box<dyn FnOnce()>>);

impl Later {
    pub fn push(&mut self, callback: impl FnOnce() + 'static) {
        self.0.push(Box::new(callback));
    }

    pub fn run(self) {
        for callback in self.0 {
            // The panic hook has reported it. The service thread must go on.
            let _ = catch_unwind(AssertUnwindSafe(callback));
        }
    }
}

/// How a peer went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    Left,
    Lost,
}

/// Where a member stands in a group's sequence of calls.
pub struct Whereabouts {
    pub calls_entered: u64,
    pub waiting_on: u64,
}

pub struct Peer {
    pub link: Option<Box<dyn Link>>,
    pub departure: Option<Departure>,
    pub exchange: Exchange,
    /// The groups of ours that it has left.
    left: HashSet<u64>,
    queries: HashMap<u64, Promise<Whereabouts>>,
    dialling: bool,
}

impl Peer {
    pub fn departure_from(&self, group: u64) -> Option<Departure> {
        self.left.contains(&group).then_some(Departure::Left).or(self.departure)
    }
}

/// Keys start with their group's id.
pub fn prefix(group: u64) -> [u8; 8] {
    group.to_le_bytes()
}

impl Shared {
    pub(super) fn peer<'a>(&self, state: &'a mut State, rank: usize) -> &'a mut Peer {
        state.peers.entry(rank).or_insert_with(|| Peer {
            link: None,
            departure: None,
            exchange: Exchange::new(self.control_message, self.members.len()),
            left: HashSet::new(),
            queries: HashMap::new(),
            dialling: false,
        })
    }

    /// Writes what is queued for a peer, and leaves what does not fit to the service thread.
    pub(super) fn flush(&self, rank: usize, peer: &mut Peer, later: &mut Later) {
        if rank == self.rank {
            peer.exchange.loop_back(later);
        } else if let Some(link) = &mut peer.link {
            // The service thread notices a closed link, after reading its last messages.
            let _ = peer.exchange.flush(&mut |head, body| link.try_send(head, body), later);
            if peer.exchange.has_output() && !self.relieved.load(Relaxed) {
                self.waker.wake();
            }
        }
    }

    /// Starts to make the control link to a peer, on a short-lived thread, unless it exists.
    pub(super) fn reach(self: &Arc<Self>, state: &mut State, rank: usize, later: &mut Later) {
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
                if shared.stopping.load(Relaxed) {
                    Err(status!(Cancelled, "stopping"))
                } else {
                    Ok(())
                }
            };
            if shared
                .control_link(rank, Patience { deadline: DIAL_TIMEOUT.into(), check: &check })
                .is_err()
            {
                // It may have left in good order. If it died, its neighbours fail its groups.
                shared.update(|state, later| shared.depart(state, rank, Departure::Lost, later));
            }
        };
        state.diallers.retain(|thread| !thread.is_finished());
        match std::thread::Builder::new().name("rondel-dial".into()).spawn(dial) {
            Ok(thread) => state.diallers.push(thread),
            Err(_) => self.depart(state, rank, Departure::Lost, later),
        }
    }

    /// Fails a group everywhere. Returns its first failure, which may be an earlier one.
    pub fn abort(&self, group: &Membership, cause: Status) -> Status {
        self.update(|state, later| self.abort_locked(state, group, &cause, None, later));
        group.failure.check().err().unwrap_or(cause)
    }

    /// `spared` comes with another rank's notice.
    fn abort_locked(
        &self,
        state: &mut State,
        group: &Membership,
        cause: &Status,
        spared: Option<u64>,
        later: &mut Later,
    ) {
        if group.failure.is_cancelled() {
            return;
        }
        let spared = spared.unwrap_or_else(|| group.calls_completed.load(Relaxed));
        group.calls_spared.store(spared, Relaxed);
        let message =
            &cause.message()[..cause.message().floor_char_boundary(self.control_message - 8)];
        let body = [
            &Culprit::of(cause).map_or(u64::MAX, |rank| rank as u64).to_le_bytes(),
            message.as_bytes(),
        ]
        .concat();
        for &rank in &group.members {
            let Some(peer) = state.peers.get_mut(&rank) else { continue };
            peer.exchange.forget(group.id, cause, later);
            if rank != self.rank && peer.departure.is_none() {
                peer.exchange.post(
                    [kind::ABORT, group.id, spared << 8 | cause.code().number() as u64],
                    &body,
                );
                self.flush(rank, peer, later);
            }
        }
        // The token has no callbacks, so no foreign code runs here.
        group.failure.cancel(cause.clone());
        group.waker.wake();
    }

    pub(super) fn leave(&self, state: &mut State, group: &Membership, later: &mut Later) {
        let Err(cause) = group.failure.check() else { return };
        for &rank in &group.members {
            let Some(peer) = state.peers.get_mut(&rank) else { continue };
            peer.left.remove(&group.id);
            peer.exchange.forget(group.id, &cause, later);
            if rank != self.rank && peer.departure.is_none() {
                peer.exchange.post([kind::LEAVE, group.id, 0], &[]);
                self.flush(rank, peer, later);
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
        self.update(|state, later| {
            state.next_id += 1;
            let query = state.next_id;
            self.reach(state, rank, later);
            let peer = self.peer(state, rank);
            if peer.departure.is_none() {
                peer.queries.insert(query, promise);
                peer.exchange.post([kind::WHERE, group.id, query], &[]);
                self.flush(rank, peer, later);
            }
        });
        pending
    }

    pub(super) fn depart(
        &self,
        state: &mut State,
        rank: usize,
        departure: Departure,
        later: &mut Later,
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
                peer.exchange.sever(group.id, &group.gone(member, departure), later);
            }
        }
        if was_linked && departure == Departure::Lost {
            state.doomed.push_back((GRACE.into(), rank));
        }
    }

    /// Fails the groups of lost ranks whose grace is over, and those whose alarm is due. Returns
    /// when to look again.
    pub(super) fn expire(&self, state: &mut State, later: &mut Later) -> Deadline {
        while let Some(alarm) =
            state.alarms.first_entry().filter(|alarm| alarm.key().0 <= Instant::now())
        {
            let (id, cause) = alarm.remove();
            if let Some(group) = state.groups.get(&id).cloned() {
                self.abort_locked(state, &group, &cause, None, later);
            }
        }
        while let Some((_, rank)) = state.doomed.pop_front_if(|(due, _)| due.has_passed()) {
            for group in state.groups.values().cloned().collect::<Vec<_>>() {
                let left = self.peer(state, rank).left.contains(&group.id);
                if let Some(member) =
                    group.members.iter().position(|&member| member == rank && !left)
                {
                    self.abort_locked(
                        state,
                        &group,
                        &group.gone(member, Departure::Lost),
                        None,
                        later,
                    );
                }
            }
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
        later: &mut Later,
    ) -> Result<(), Closed> {
        let live = |state: &State, id| {
            state.groups.get(&id).filter(|group| !group.failure.is_cancelled()).cloned()
        };
        match head {
            [kind::ABORT, id, code] => {
                let (&culprit, message) = body.split_first_chunk().ok_or(Closed)?;
                let mut cause = Status::new(
                    Code::from_number((code as u8).into()).unwrap_or(Code::Unknown),
                    String::from_utf8_lossy(message),
                );
                if culprit != u64::MAX.to_le_bytes() {
                    cause = cause.with_cause(Culprit(u64::from_le_bytes(culprit) as usize));
                }
                match state.groups.get(&id).cloned() {
                    Some(group) => self.abort_locked(state, &group, &cause, Some(code >> 8), later),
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
                    peer.exchange.sever(id, &group.gone(member, Departure::Left), later);
                }
            }
            [kind::GOODBYE, ..] => self.depart(state, rank, Departure::Left, later),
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
                self.peer(state, rank).exchange.offered(head, body, wanted, later)?;
            }
            [kind::BULK | kind::URGENT, id, _] if live(state, id).is_none() => {}
            _ => self.peer(state, rank).exchange.handle(head, body, later)?,
        }
        Ok(())
    }
}
