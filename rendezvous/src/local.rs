//! The rendezvous of one process.
//!
//! A key has a queue of messages or a queue of waiters, never both. Every call decides under the
//! lock, and runs callbacks and destructors after it. The one exception is a Send to a
//! [subscription](crate::slots), which needs no lock.

use std::fmt;
use std::mem::take;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use rondel_status::{Result, Status, status};
use rondel_sync::{Deadline, Mutex, OnceLock, Pending, oneshot};

use crate::queues::Queues;
use crate::slots::Subscription;
use crate::{Callback, Exchange, Key, Message, Slots, Subscriber};

/// Messages and waiters by key. Messages under one key arrive in order, each exactly once.
///
/// Sending and aborting are methods of [`Exchange`].
pub struct Rendezvous<T> {
    state: Mutex<State<T>>,
    /// It is set under the lock of `state`.
    subscription: OnceLock<Subscription<T>>,
}

struct State<T> {
    messages: Queues<Message<T>>,
    waiters: Queues<(Ticket, Callback<T>)>,
    tickets_issued: u64,
    aborted: Option<Status>,
}

/// Names a waiting Recv, for [`Rendezvous::cancel`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(u64);

impl<T> Default for Rendezvous<T> {
    fn default() -> Self {
        let state = State {
            messages: Queues::default(),
            waiters: Queues::default(),
            tickets_issued: 0,
            aborted: None,
        };
        Self { state: Mutex::new(state), subscription: OnceLock::new() }
    }
}

impl<T: Send + 'static> Rendezvous<T> {
    /// An empty rendezvous.
    pub fn new() -> Self {
        Self::default()
    }

    /// Calls `done` once: with the next message under `key`, or with the status of an abort or a
    /// cancellation.
    pub fn recv_with(&self, key: &Key, done: Callback<T>) -> Ticket {
        let mut state = self.state.lock();
        state.tickets_issued += 1;
        let ticket = Ticket(state.tickets_issued);
        match state.aborted.clone().map(Err).or_else(|| state.messages.pop(key).map(Ok)) {
            Some(outcome) => {
                drop(state);
                done(outcome);
            }
            None => state.waiters.push(key, (ticket, done)),
        }
        ticket
    }

    /// Fails one waiting Recv with `cause`, and leaves the rest alone. Returns whether it was still
    /// waiting.
    pub fn cancel(&self, key: &Key, ticket: Ticket, cause: Status) -> bool {
        let waiter = self.state.lock().waiters.remove(key, |waiter| waiter.0 == ticket);
        let Some((_, done)) = waiter else { return false };
        done(Err(cause));
        true
    }

    /// Blocks until the next message under `key`. A Recv that passes its deadline consumes nothing.
    pub fn recv(&self, key: &Key, deadline: Deadline) -> Result<Message<T>> {
        let mut recv = self.recv_async(key);
        recv.outcome.wait(deadline).unwrap_or_else(|_| {
            let edge = key.edge_name();
            let source = key.source();
            self.cancel(
                key,
                recv.ticket,
                status!(DeadlineExceeded, "'{edge}' did not come from {source} ({key})"),
            );
            // Either the cancellation or a message that just beat it is on its way.
            recv.outcome.wait(Deadline::NEVER).expect(EVERY_CALLBACK_RUNS)
        })
    }

    /// Takes its place in the queue for `key` at once, and gives the message when awaited.
    ///
    /// Dropping the future cancels the Recv if it still waits, and otherwise drops its message.
    pub fn recv_async<'a>(&'a self, key: &'a Key) -> Recv<'a, T> {
        let (promise, outcome) = oneshot();
        let ticket = self.recv_with(key, Box::new(move |message| promise.set(message)));
        Recv { rendezvous: self, key, ticket, outcome }
    }

    /// Whether it holds neither a message nor a waiter.
    pub fn is_empty(&self) -> bool {
        let state = self.state.lock();
        state.messages.is_empty()
            && state.waiters.is_empty()
            && !self.subscription.get().is_some_and(Subscription::has_open_slots)
    }

    /// Fails with the cause of the abort, if there was one.
    pub fn status(&self) -> Result<()> {
        self.state.lock().aborted.clone().map_or(Ok(()), Err)
    }
}

const EVERY_CALLBACK_RUNS: &str = "a rendezvous runs each callback before it drops it";

impl<T: Send + 'static> Exchange<T> for Rendezvous<T> {
    fn send(&self, key: &Key, message: Message<T>) -> Result<()> {
        let subscription = self.subscription.get();
        if let Some(subscription) = subscription
            && let Some(slot) = subscription.claim(key)
        {
            subscription.deliver(slot, message);
            return Ok(());
        }

        let mut state = self.state.lock();
        if subscription.is_none() && self.subscription.get().is_some() {
            // It came after the first look, and may want this message.
            drop(state);
            return self.send(key, message);
        }
        if let Some(cause) = &state.aborted {
            return Err(cause.clone());
        }
        match state.waiters.pop(key) {
            Some((_, done)) => {
                drop(state);
                done(Ok(message));
            }
            None => state.messages.push(key, message),
        }
        Ok(())
    }

    fn try_recv(&self, key: &Key) -> Result<Option<Message<T>>> {
        let mut state = self.state.lock();
        state.aborted.clone().map_or_else(|| Ok(state.messages.pop(key)), Err)
    }

    fn recv_then(&self, key: &Key, done: Callback<T>) {
        self.recv_with(key, done);
    }

    fn subscribe(&self, slots: &Arc<Slots>, subscriber: Weak<dyn Subscriber<T>>) -> bool {
        let state = self.state.lock();
        let mut keys_in_use = state.messages.keys().chain(state.waiters.keys());
        state.aborted.is_none()
            && self.subscription.get().is_none()
            && keys_in_use.all(|key| slots.find(key).is_none())
            && self.subscription.set(Subscription::new(slots, subscriber)).is_ok()
    }

    fn is_local(&self) -> bool {
        true
    }

    fn abort(&self, cause: Status) {
        let mut state = self.state.lock();
        let first = state.aborted.get_or_insert(cause).clone();
        let waiters = take(&mut state.waiters);
        let _messages = take(&mut state.messages);
        drop(state);
        if let Some(subscription) = self.subscription.get() {
            subscription.abort(&first);
        }
        for (_, done) in waiters.into_elements() {
            done(Err(first.clone()));
        }
    }
}

impl<T> Drop for Rendezvous<T> {
    fn drop(&mut self) {
        let dropped = || status!(Aborted, "the rendezvous was dropped");
        if let Some(subscription) = self.subscription.get()
            && subscription.has_open_slots()
        {
            subscription.abort(&dropped());
        }
        for (_, done) in take(&mut self.state.get_mut().waiters).into_elements() {
            done(Err(dropped()));
        }
    }
}

impl<T> fmt::Debug for Rendezvous<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = self.state.lock();
        let sent = Vec::from_iter(state.messages.keys().cloned());
        let awaited = Vec::from_iter(state.waiters.keys().cloned());
        let aborted = state.aborted.clone();
        drop(state);
        f.debug_struct("Rendezvous")
            .field("sent", &sent)
            .field("awaited", &awaited)
            .field("aborted", &aborted)
            .finish_non_exhaustive()
    }
}

/// The future of [`Rendezvous::recv_async`].
pub struct Recv<'a, T: Send + 'static> {
    rendezvous: &'a Rendezvous<T>,
    key: &'a Key,
    ticket: Ticket,
    outcome: Pending<Result<Message<T>>>,
}

impl<T: Send> fmt::Debug for Recv<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recv").field("key", self.key).finish_non_exhaustive()
    }
}

impl<T: Send> Future for Recv<'_, T> {
    type Output = Result<Message<T>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.outcome).poll(context).map(|outcome| outcome.expect(EVERY_CALLBACK_RUNS))
    }
}

impl<T: Send> Drop for Recv<'_, T> {
    fn drop(&mut self) {
        if !self.outcome.is_ready() {
            self.rendezvous.cancel(
                self.key,
                self.ticket,
                status!(Cancelled, "the Recv was dropped"),
            );
        }
    }
}
