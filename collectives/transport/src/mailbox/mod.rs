//! Transfers between two ranks, on links of their own.
//!
//! | File | Job |
//! |---|---|
//! | `frame` | The protocol on a link |
//! | `outbox`, `inbox` | Its two sides, with no threads |
//! | `port` | Both of those with their links, and who moves them |
//! | `ports` | All ports of a group, and the progress thread |
//! | `blocking` | Transfers that their caller waits for |

mod address;
#[allow(unsafe_code)]
mod blocking;
mod frame;
mod inbox;
mod links;
#[cfg(all(test, rondel_loom))]
mod loom_tests;
mod outbox;
mod port;
mod ports;
#[cfg(all(test, not(rondel_loom)))]
mod tests;
mod transfer;

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;
use rondel_membership::{Fault, NodeId};
use rondel_status::{Result, Status, status};
use rondel_sync::{Deadline, Mutex, spin_until};

pub use self::address::{Address, Lane};
pub use self::blocking::Patience;
use self::ports::{Ports, spares_messages};
pub use self::transfer::{Collector, Envelope, Sink, Source};
use self::transfer::{Completion, Once, Payload, Repeatedly, VecSink};
use crate::memory::SharedBuffer;
use crate::node::{Alarm, Group, Shared};

/// A group's transfers between two ranks, and the means to abort it. Clones share it, on any thread.
///
/// Transfers under one [`Address`] between two ranks are matched in order, each exactly once, and
/// either side may come first. One that nobody has received yet holds up no other, and they are
/// independent of collective calls. One that has left its sender can be received even after that
/// rank has gone.
///
/// Each callback runs exactly once, on a thread that uses the mailbox or on the group's progress
/// thread, so it should be brief. It gets an error if the peer goes, or if the group fails or is
/// dropped.
#[derive(Clone)]
pub struct Mailbox {
    pub(crate) node: Arc<Shared>,
    pub(crate) group: Arc<Group>,
    ports: Arc<Ports>,
    /// The lanes that have a listener, by the rank that they come from.
    listeners: Arc<Mutex<HashSet<(usize, Lane)>>>,
}

impl Mailbox {
    pub(crate) fn new(node: Arc<Shared>, group: Arc<Group>, max_message: usize) -> Self {
        let ports = Ports::new(node.clone(), group.clone(), max_message);
        node.brief_observer(&group);
        Self { node, group, ports, listeners: Arc::default() }
    }

    /// Leaves the group. Peers hear why before they see the links close.
    pub(crate) fn close(&self) {
        self.ports.linger();
        self.node.leave(&self.group);
        self.ports.close();
    }

    /// This rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.group.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.group.view.size()
    }

    /// Each rank's process.
    pub fn members(&self) -> Vec<NodeId> {
        self.group.view.members.iter().map(|member| member.id).collect()
    }

    /// Whether this is a forked child's copy. Any lock may then be held by a thread that is not there.
    pub fn is_inherited(&self) -> bool {
        self.group.is_inherited()
    }

    /// Fails in a forked child, as all calls there do that could reach another rank.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        self.group.check_process()
    }

    /// Sends `payload` under a key of up to 4,000 bytes. `done` runs once it has all left this
    /// rank: soon for a small transfer, and after the receiver has asked for a large one.
    pub fn send(
        &self,
        to: usize,
        key: &[u8],
        payload: impl AsRef<[u8]> + Send + 'static,
        done: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        self.send_from(to, Address::Key(key), Box::new(Payload { bytes: payload, done }));
    }

    /// Receives the next transfer under `key`.
    pub fn recv(
        &self,
        from: usize,
        key: &[u8],
        done: impl FnOnce(Result<Vec<u8>>) + Send + 'static,
    ) {
        self.recv_into(from, Address::Key(key), VecSink::new(Once(done)));
    }

    /// Sends `message` to a rank that [listens](Self::listen). Nothing holds a sender back: what
    /// has no listener yet waits in memory. A message for a rank that goes is lost.
    pub fn post(&self, to: usize, lane: Lane, message: Vec<u8>) -> Result<()> {
        self.check()?;
        self.ports.open(to)?;
        self.send_from(to, Address::Lane(lane), Box::new(Payload { bytes: message, done: drop }));
        Ok(())
    }

    /// Calls `listener` with each message that a rank posts on `lane`, in order and one at a time.
    /// Its last call has an error: that the rank has gone, that the group has failed or was
    /// dropped, or that the lane has a listener.
    pub fn listen(
        &self,
        from: usize,
        lane: Lane,
        mut listener: impl FnMut(Result<Vec<u8>>) + Send + 'static,
    ) {
        let is_first = self.listeners.lock().insert((from, lane));
        if is_first {
            self.recv_into(from, Address::Lane(lane), VecSink::new(Repeatedly(listener)));
        } else {
            listener(Err(status!(FailedPrecondition, "that lane from rank {from} has a listener")));
        }
    }

    /// Sends from the caller's own memory.
    pub fn send_from(&self, to: usize, address: Address<'_>, source: Box<dyn Source>) {
        match self.check().and_then(|()| Ok((address.encode()?, self.ports.open(to)?))) {
            Ok((key, port)) => port.send(key, source, &*self.ports),
            Err(error) => _ = Completion::Sent(source, Err(error)).finish(),
        }
    }

    /// Receives into the caller's own memory.
    pub fn recv_into(&self, from: usize, address: Address<'_>, sink: Box<dyn Sink>) {
        let may_receive = match self.check() {
            Err(failure) if spares_messages(&failure) => Ok(()),
            state => state,
        };
        match may_receive.and_then(|()| Ok((address.encode()?, self.ports.open(from)?))) {
            Ok((key, port)) => port.recv(key, sink, &*self.ports),
            Err(error) => _ = Completion::Received(Default::default(), sink, Err(error)).finish(),
        }
    }

    /// Moves transfers and runs their callbacks on this thread, until `ready` holds or `budget` is
    /// spent. Returns whether it held. That is never needed, but it spares each transfer the
    /// wake-up of the progress thread, which takes tens of microseconds.
    pub fn spin_until(&self, budget: Duration, ready: &mut dyn FnMut() -> bool) -> bool {
        let has_held = ready()
            || spin_until(budget, || {
                self.ports.poll();
                ready()
            });
        if !has_held {
            self.ports.hand_back();
        }
        has_held
    }

    /// Fails the group's waiting and later calls and transfers, on every rank. Errors keep the code
    /// of `cause`, and name this rank. Only a group's first failure counts, and that is returned.
    pub fn abort(&self, cause: Status) -> Status {
        let name = self.group.own_name();
        self.node.abort(&self.group, cause.context(format_args!("{name} aborted the group")))
    }

    /// Fails the group with `cause` at the deadline, unless the alarm is dropped first. That bounds
    /// a transfer's wait.
    pub fn fail_at(&self, deadline: Deadline, cause: Status) -> Result<Alarm> {
        self.node.set_alarm(&self.group, deadline, cause)
    }

    /// The rank whose death, departure or silence failed the group, if one did.
    pub fn culprit(&self) -> Option<usize> {
        Fault::of(&self.check().err()?)?.culprit().filter(|&rank| rank < self.size())
    }

    /// Fails with the group's first failure, if it has one.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.group.check()
    }

    /// Allocates a zeroed buffer that the ranks on this host can read in place. Only this rank
    /// takes part.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<SharedBuffer<T>> {
        let is_shared = self.node.identity.shares_buffers && !self.is_inherited();
        SharedBuffer::new(len, is_shared.then_some(&self.node.buffers))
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
