//! The rendezvous of one process.
//!
//! A key has a queue of messages or a queue of waiters, never both, and its entry goes with its
//! last item. Every call decides under the lock, and runs callbacks and destructors after it.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::pin::Pin;
use std::task::{Context, Poll};

use foldhash::HashMap;
use rondel_status::{Result, Status, status};
use rondel_sync::{Deadline, Mutex, Pending, oneshot};

use crate::{Callback, Exchange, Key, Message};

/// Messages and waiters by key. Messages under one key arrive in order, each exactly once.
///
/// Sending and aborting are methods of [`Exchange`].
pub struct Rendezvous<T>(Mutex<State<T>>);

struct State<T> {
    messages: Queues<Message<T>>,
    waiters: Queues<(Ticket, Callback<T>)>,
    tickets: u64,
    aborted: Option<Status>,
}

/// Names a waiting Recv, for [`Rendezvous::cancel`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(u64);

/// Non-empty queues by key. Nearly all hold one item, which needs no allocation.
struct Queues<I>(HashMap<Key, (I, VecDeque<I>)>);

impl<I> Default for Queues<I> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<I> Queues<I> {
    fn push(&mut self, key: &Key, item: I) {
        match self.0.entry(key.clone()) {
            Entry::Occupied(queue) => queue.into_mut().1.push_back(item),
            Entry::Vacant(slot) => _ = slot.insert((item, VecDeque::new())),
        }
    }

    fn pop(&mut self, key: &Key) -> Option<I> {
        if self.0.is_empty() {
            return None;
        }
        let (key, (first, mut rest)) = self.0.remove_entry(key)?;
        if let Some(second) = rest.pop_front() {
            self.0.insert(key, (second, rest));
        }
        Some(first)
    }

    fn remove(&mut self, key: &Key, wanted: impl Fn(&I) -> bool) -> Option<I> {
        let (first, rest) = self.0.get_mut(key)?;
        if wanted(first) { self.pop(key) } else { rest.remove(rest.iter().position(wanted)?) }
    }

    fn into_items(self) -> impl Iterator<Item = I> {
        self.0.into_values().flat_map(|(first, rest)| [first].into_iter().chain(rest))
    }
}

impl<T> Default for Rendezvous<T> {
    fn default() -> Self {
        Self(Mutex::new(State {
            messages: Queues::default(),
            waiters: Queues::default(),
            tickets: 0,
            aborted: None,
        }))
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
        let mut state = self.0.lock();
        state.tickets += 1;
        let ticket = Ticket(state.tickets);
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
        let waiter = self.0.lock().waiters.remove(key, |waiter| waiter.0 == ticket);
        waiter.map(|(_, done)| done(Err(cause))).is_some()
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
        let state = self.0.lock();
        state.messages.0.is_empty() && state.waiters.0.is_empty()
    }

    /// Fails with the cause of the abort, if there was one.
    pub fn status(&self) -> Result<()> {
        self.0.lock().aborted.clone().map_or(Ok(()), Err)
    }
}

const EVERY_CALLBACK_RUNS: &str = "a rendezvous runs each callback before it drops it";

impl<T: Send + 'static> Exchange<T> for Rendezvous<T> {
    fn send(&self, key: &Key, message: Message<T>) -> Result<()> {
        let mut state = self.0.lock();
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
        let mut state = self.0.lock();
        state.aborted.clone().map_or_else(|| Ok(state.messages.pop(key)), Err)
    }

    fn recv_then(&self, key: &Key, done: Callback<T>) {
        self.recv_with(key, done);
    }

    fn is_local(&self) -> bool {
        true
    }

    fn abort(&self, cause: Status) {
        let mut state = self.0.lock();
        let first = state.aborted.get_or_insert(cause).clone();
        let waiters = std::mem::take(&mut state.waiters);
        let _messages = std::mem::take(&mut state.messages);
        drop(state);
        for (_, done) in waiters.into_items() {
            done(Err(first.clone()));
        }
    }
}

impl<T> Drop for Rendezvous<T> {
    fn drop(&mut self) {
        for (_, done) in std::mem::take(&mut self.0.get_mut().waiters).into_items() {
            done(Err(status!(Aborted, "the rendezvous was dropped")));
        }
    }
}

/// The future of [`Rendezvous::recv_async`].
pub struct Recv<'a, T: Send + 'static> {
    rendezvous: &'a Rendezvous<T>,
    key: &'a Key,
    ticket: Ticket,
    outcome: Pending<Result<Message<T>>>,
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
