use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rondel_status::{Result, Status, ensure, status};
use rondel_sync::{Deadline, spin_until};

use super::callbacks::Deferred;
use super::exchange::{Callback, Payload, Receiver};
use super::lanes::{Lane, Listener};
use super::protocol::{kind, prefix};
use super::state::{Membership, Shared, State};
use crate::fault::Fault;

/// The limit on a key's length.
const MAX_KEY: usize = 4000;

/// Names a receive, for [`Mailbox::cancel`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecvId {
    from: usize,
    id: u64,
}

/// Keeps an alarm of [`Mailbox::fail_at`] set.
#[must_use = "dropping an alarm withdraws it"]
pub struct Alarm {
    node: Arc<Shared>,
    key: Option<(Instant, u64)>,
}

impl Drop for Alarm {
    fn drop(&mut self) {
        // The cause may hold a caller's error, which is dropped outside the lock.
        let alarm = self.key.and_then(|key| self.node.state.lock().alarms.remove(&key));
        drop(alarm);
    }
}

/// A group's keyed transfers and lanes, and the means to abort it. Clones share it, on any thread.
///
/// No method blocks. Transfers under one key between two ranks are matched in order, each exactly
/// once, and either side may come first. One that nobody has received yet holds up no other, and
/// they are independent of collective calls.
///
/// Each callback runs exactly once, on a thread that uses a mailbox or on the rank's background
/// thread, so it should be brief. It gets an error if the peer goes, or if the group fails or is
/// dropped.
#[derive(Clone)]
pub struct Mailbox {
    pub(crate) node: Arc<Shared>,
    pub(crate) group: Arc<Membership>,
}

impl Mailbox {
    /// This rank.
    pub fn rank(&self) -> usize {
        self.group.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.group.members.len()
    }

    /// Sends `payload` under a key of up to 4,000 bytes. `done` runs once it has all left this
    /// rank: at once for a small transfer, and after the receiver has asked for a large one.
    pub fn send(
        &self,
        to: usize,
        key: &[u8],
        payload: impl AsRef<[u8]> + Send + 'static,
        done: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        self.send_boxed(to, key, Box::new(payload), Box::new(done));
    }

    fn send_boxed(&self, to: usize, key: &[u8], payload: Payload, done: Callback<()>) {
        self.node.update(|state, deferred| match self.open(state, to, key, false, deferred) {
            Ok((rank, key)) => {
                let peer = self.node.peer(state, rank);
                peer.exchange.send(key, payload, done);
                self.node.flush(rank, peer, deferred);
            }
            Err(status) => deferred.push(move || {
                drop(payload);
                done(Err(status));
            }),
        });
    }

    /// Receives the next transfer under `key`.
    pub fn recv(
        &self,
        from: usize,
        key: &[u8],
        done: impl FnOnce(Result<Vec<u8>>) + Send + 'static,
    ) -> RecvId {
        self.recv_boxed(from, key, Box::new(done))
    }

    fn recv_boxed(&self, from: usize, key: &[u8], done: Callback<Vec<u8>>) -> RecvId {
        self.node.update(|state, deferred| {
            state.next_id += 1;
            let id = state.next_id;
            match self.open(state, from, key, true, deferred) {
                Ok((rank, key)) => {
                    let peer = self.node.peer(state, rank);
                    peer.exchange.recv(key, Receiver { id, done }, deferred);
                    self.node.flush(rank, peer, deferred);
                }
                Err(status) => deferred.push(move || done(Err(status))),
            }
            RecvId { from, id }
        })
    }

    /// Sends `message` to a rank that [listens](Self::listen). That is cheaper than a keyed
    /// transfer, but nothing holds a sender back: what has no listener yet waits in the receiver's
    /// memory. A message for a rank that goes is lost.
    pub fn post(&self, to: usize, lane: Lane, message: Vec<u8>) -> Result<()> {
        self.node.update(|state, deferred| {
            let (rank, gone) = self.reach(state, to, deferred)?;
            gone.map_or(Ok(()), Err)?;
            let peer = self.node.peer(state, rank);
            peer.exchange.post_on_lane(self.group.id, lane, message);
            self.node.flush(rank, peer, deferred);
            Ok(())
        })
    }

    /// Calls `listener` with each message that a rank posts on `lane`, in order and one at a time.
    /// Its last call has an error: that the rank has gone, that the group has failed or was
    /// dropped, or that the lane has a listener.
    pub fn listen(
        &self,
        from: usize,
        lane: Lane,
        listener: impl FnMut(Result<Vec<u8>>) + Send + 'static,
    ) {
        self.listen_boxed(from, lane, Box::new(listener));
    }

    fn listen_boxed(&self, from: usize, lane: Lane, mut listener: Listener) {
        let outlet = self.node.update(|state, deferred| {
            let (rank, gone) = self.reach(state, from, deferred)?;
            let outlet = self.node.peer(state, rank).exchange.inlets.claim(self.group.id, lane);
            let outlet = outlet.ok_or_else(|| {
                status!(FailedPrecondition, "that lane from rank {from} has a listener")
            })?;
            if let Some(gone) = gone {
                outlet.push(Err(gone));
            }
            Ok(outlet)
        });
        match outlet {
            Ok(outlet) => outlet.drain(Some(listener)),
            Err(error) => listener(Err(error)),
        }
    }

    /// Whether every [urgent](Lane::Urgent) message has left this rank, or never can.
    pub fn is_flushed(&self) -> bool {
        self.node
            .state
            .lock()
            .peers
            .values()
            .all(|peer| peer.departure.is_some() || !peer.exchange.has_notices())
    }

    /// Starts to link a member. Returns its rank in the job, and the error to give if it has gone.
    fn reach(
        &self,
        state: &mut State,
        member: usize,
        deferred: &mut Deferred,
    ) -> Result<(usize, Option<Status>)> {
        ensure!(
            member < self.size(),
            InvalidArgument,
            "there is no rank {member} in a group of {}",
            self.size()
        );
        self.check()?;
        let rank = self.group.members[member];
        self.node.reach(state, rank, deferred);
        let departure = self.node.peer(state, rank).departure_from(self.group.id);
        Ok((rank, departure.map(|departure| self.group.gone(member, departure))))
    }

    /// Checks a transfer, and returns the peer's rank in the job and the full key.
    fn open(
        &self,
        state: &mut State,
        member: usize,
        key: &[u8],
        receiving: bool,
        deferred: &mut Deferred,
    ) -> Result<(usize, Vec<u8>)> {
        ensure!(
            key.len() <= MAX_KEY,
            InvalidArgument,
            "a key of {} bytes is longer than {MAX_KEY}",
            key.len()
        );
        let (rank, gone) = self.reach(state, member, deferred)?;
        let key = [&prefix(self.group.id), key].concat();
        match gone {
            Some(gone)
                if !(receiving && self.node.peer(state, rank).exchange.has_unclaimed(&key)) =>
            {
                Err(gone)
            }
            _ => Ok((rank, key)),
        }
    }

    /// Handles what has come from one rank, running the callbacks on this thread. That is never
    /// needed, but a thread that waits for a transfer gets it tens of microseconds sooner this way.
    pub fn poll(&self, from: usize) {
        if let Some(&rank) = self.group.members.get(from) {
            self.node.assist(rank);
        }
    }

    /// Moves transfers and runs their callbacks on this thread, until `ready` holds or `budget` is
    /// spent. Returns whether it held. That spares each message the wake-up of the background
    /// thread, which takes over again within moments.
    pub fn spin_until(&self, budget: Duration, ready: &mut dyn FnMut() -> bool) -> bool {
        let mut looks = 0u32;
        let held = spin_until(budget, || {
            // Other threads need the lock too.
            if looks.is_multiple_of(8) {
                self.node.poll_links();
            }
            looks = looks.wrapping_add(1);
            ready()
        });
        if !held {
            self.node.stop_polling();
        }
        held
    }

    /// Fails one receive with `cause`, and returns whether it was still waiting. Its transfer goes
    /// to the next receive.
    pub fn cancel(&self, receive: RecvId, cause: &Status) -> bool {
        let Some(&rank) = self.group.members.get(receive.from) else { return false };
        self.node.update(|state, deferred| {
            let Some(peer) = state.peers.get_mut(&rank) else { return false };
            let cancelled = peer.exchange.cancel(|_, id| id == receive.id, cause, deferred);
            self.node.flush(rank, peer, deferred);
            cancelled
        })
    }

    /// Fails this rank's waiting sends and receives whose keys start with `start`, and takes back
    /// what it sent under such keys and nobody has received. When every rank has done so, nothing
    /// of those keys is left.
    pub fn withdraw(&self, start: &[u8], cause: &Status) {
        if start.len() > MAX_KEY {
            return;
        }
        let start = [&prefix(self.group.id), start].concat();
        self.node.update(|state, deferred| {
            for &rank in &self.group.members {
                let Some(peer) = state.peers.get_mut(&rank).filter(|peer| peer.departure.is_none())
                else {
                    continue;
                };
                peer.exchange.give_up(&start, cause, deferred);
                peer.exchange.post([kind::WITHDRAW, 0, 0], &start);
                self.node.flush(rank, peer, deferred);
            }
        });
    }

    /// Fails the group's waiting and later calls and transfers, on every rank. Errors keep the code
    /// of `cause`, and name this rank. Only a group's first failure counts, and that is returned.
    pub fn abort(&self, cause: Status) -> Status {
        self.node.abort(
            &self.group,
            cause.context(format_args!("{} aborted the group", self.group.name(self.rank()))),
        )
    }

    /// Fails the group with `cause` at the deadline, unless the alarm is dropped first. That bounds
    /// a transfer's wait.
    pub fn fail_at(&self, deadline: Deadline, cause: Status) -> Result<Alarm> {
        let mut state = self.node.state.lock();
        self.check()?;
        self.node.spawn_service(&mut state, None)?;
        state.next_id += 1;
        let key = deadline.instant().map(|instant| (instant, state.next_id));
        state.alarms.extend(key.map(|key| (key, (self.group.id, cause))));
        if deadline.min(state.alarms_due) != state.alarms_due {
            state.alarms_due = deadline;
            self.node.waker.wake();
        }
        Ok(Alarm { node: self.node.clone(), key })
    }

    /// The rank whose death, departure or silence failed the group, if one did.
    pub fn culprit(&self) -> Option<usize> {
        Fault::of(&self.check().err()?)?.culprit().filter(|&rank| rank < self.size())
    }

    /// Fails with the group's first failure, if it has one.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.group.failure.check()
    }
}

impl fmt::Debug for Mailbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mailbox")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Alarm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Alarm").field("key", &self.key).finish_non_exhaustive()
    }
}
