//! Transfers that borrow their caller's memory, and so end before it goes on.

use std::time::Duration;

use rondel_status::{Result, Status, status};
use rondel_sync::{Deadline, Pending, Promise, WaitError, oneshot, spin_until};

use super::Mailbox;
use super::address::Address;
use super::transfer::{Envelope, Sink, Source};
use crate::handshake::{CHECK_INTERVAL, Interrupt};
use crate::limits::{POLLS_BEFORE_YIELDING, YIELDING};

/// When a blocking transfer gives up, and fails the group.
#[derive(Clone, Copy)]
pub struct Patience<'a> {
    /// The limit on its duration.
    pub timeout: Duration,
    /// Makes the error for that limit, given the rank that is awaited.
    pub timed_out: &'a dyn Fn(usize) -> Status,
    /// Is asked now and then whether to stop.
    pub interrupt: Option<&'a Interrupt>,
}

impl Mailbox {
    /// Sends `bytes` under [`Address::Ordered`] if they can leave at once, which costs no more than
    /// a copy. Otherwise it does nothing.
    #[inline]
    pub fn try_send(&self, to: usize, label: u32, bytes: &[u8]) -> bool {
        !self.group.has_failed()
            && self.ports.get(to).is_some_and(|port| port.try_send(label, bytes))
    }

    /// Likewise fills `target` with a short transfer of its length and this label, if that is the
    /// next to come within microseconds.
    #[inline]
    pub fn try_recv(&self, from: usize, label: u32, target: &mut [u8]) -> bool {
        let polls = if self.node.identity.is_oversubscribed { 1 } else { POLLS_BEFORE_YIELDING };
        !self.group.has_failed()
            && self
                .ports
                .get(from)
                .is_some_and(|it| it.try_recv(label, target, polls, &*self.ports))
    }

    /// Sends to one rank and receives from another under [`Address::Ordered`], moves both transfers
    /// on this thread, and returns once they have finished.
    pub fn send_and_recv<'a>(
        &self,
        send: Option<(usize, Box<dyn Source + 'a>)>,
        recv: Option<(usize, Box<dyn Sink + 'a>)>,
        patience: Patience<'_>,
    ) -> Result<()> {
        let mut scope = Scope { mailbox: self, transfers: [None, None] };
        if let Some((from, sink)) = recv {
            let sink: Box<dyn Sink + 'a> = Box::new(scope.lend(0, from, sink));
            // SAFETY: the scope outlasts the sink, as it says.
            let sink = unsafe { std::mem::transmute::<Box<dyn Sink + 'a>, Box<dyn Sink>>(sink) };
            self.recv_into(from, Address::Ordered, sink);
        }
        if let Some((to, source)) = send {
            let source: Box<dyn Source + 'a> = Box::new(scope.lend(1, to, source));
            // SAFETY: likewise.
            let source =
                unsafe { std::mem::transmute::<Box<dyn Source + 'a>, Box<dyn Source>>(source) };
            self.send_from(to, Address::Ordered, source);
        }
        scope.wait(patience)
    }
}

/// A source or a sink that borrows. Its promise is kept or dropped only after it is gone itself.
struct Borrowed<T> {
    inner: T,
    promise: Promise<Result<()>>,
}

/// Transfers with their peers. Even in a panic, this is not dropped before all their promises are
/// settled.
struct Scope<'a> {
    mailbox: &'a Mailbox,
    transfers: [Option<(usize, Pending<Result<()>>)>; 2],
}

impl Scope<'_> {
    fn lend<T>(&mut self, index: usize, peer: usize, inner: T) -> Borrowed<T> {
        let (promise, pending) = oneshot();
        self.transfers[index] = Some((peer, pending));
        Borrowed { inner, promise }
    }

    fn unfinished(&self) -> impl Iterator<Item = usize> {
        let transfers = self.transfers.iter().flatten();
        transfers.filter(|(_, pending)| !pending.is_ready()).map(|&(peer, _)| peer)
    }

    fn wait(mut self, patience: Patience<'_>) -> Result<()> {
        let deadline = Deadline::after(patience.timeout);
        while self.poll_for_a_while() && !deadline.has_passed() {}
        if self.unfinished().next().is_some() {
            self.mailbox.ports.hand_back();
        }
        let mut outcome = Ok(());
        for index in 0..self.transfers.len() {
            outcome = outcome.and(self.sleep(index, deadline, patience));
        }
        outcome
    }

    /// Returns whether transfers are still moving.
    fn poll_for_a_while(&self) -> bool {
        let ports = &*self.mailbox.ports;
        let mut has_moved = false;
        let is_done = spin_until(YIELDING, || {
            for port in self.unfinished().filter_map(|peer| ports.get(peer)) {
                has_moved |= port.poll(ports);
            }
            self.unfinished().next().is_none()
        });
        has_moved && !is_done
    }

    fn sleep(&mut self, index: usize, deadline: Deadline, patience: Patience<'_>) -> Result<()> {
        while let Some((peer, pending)) = &mut self.transfers[index] {
            let next_check = match patience.interrupt {
                Some(_) => deadline.min(CHECK_INTERVAL.into()),
                None => deadline,
            };
            let outcome = match pending.wait(next_check) {
                Ok(outcome) => outcome,
                Err(WaitError::TimedOut) if deadline.has_passed() => {
                    let late = (patience.timed_out)(*peer);
                    self.end(&self.mailbox.node.abort(&self.mailbox.group, late));
                    continue;
                }
                Err(WaitError::TimedOut) => {
                    if let Some(Err(cause)) = patience.interrupt.map(|interrupt| interrupt()) {
                        self.end(&self.mailbox.abort(cause));
                    }
                    continue;
                }
                Err(_) => Err(status!(Internal, "a transfer's buffer panicked")),
            };
            self.transfers[index] = None;
            return outcome;
        }
        Ok(())
    }

    fn end(&self, cause: &Status) {
        let ports = &*self.mailbox.ports;
        for port in self.unfinished().filter_map(|peer| ports.get(peer)) {
            port.end(cause, ports);
        }
    }
}

impl Drop for Scope<'_> {
    fn drop(&mut self) {
        if self.unfinished().next().is_some() {
            self.end(&self.mailbox.abort(status!(Internal, "it panicked during a transfer")));
        }
        for (_, pending) in self.transfers.iter_mut().flatten() {
            _ = pending.wait(Deadline::NEVER);
        }
    }
}

impl Source for Borrowed<Box<dyn Source + '_>> {
    fn envelope(&self) -> Envelope {
        self.inner.envelope()
    }

    fn bytes_from(&self, offset: usize) -> &[u8] {
        self.inner.bytes_from(offset)
    }

    fn finish(self: Box<Self>, outcome: Result<()>) {
        self.inner.finish(outcome.clone());
        self.promise.set(outcome);
    }
}

impl Sink for Borrowed<Box<dyn Sink + '_>> {
    fn begin(&mut self, envelope: Envelope) -> Result<()> {
        self.inner.begin(envelope)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.inner.write(bytes)
    }

    fn finish(self: Box<Self>, outcome: Result<()>) -> Option<Box<dyn Sink>> {
        let next = self.inner.finish(outcome.clone());
        self.promise.set(outcome);
        next
    }
}

impl std::fmt::Debug for Patience<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Patience").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}
