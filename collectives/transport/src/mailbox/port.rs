//! The transfers between this rank and one peer, in both directions, under one lock.
//!
//! # Who moves the transfers
//! Whoever holds the lock. A thread that waits for a transfer polls the port itself. Only a port
//! that nobody polls is left to the progress thread, whose wake-ups cost the peer a system call.
//!
//! | The port is | The progress thread | A caller that polls it |
//! |---|---|---|
//! | [watched](Duty::Watched) | sleeps on its armed links | disarms them, and wakes that thread |
//! | [polled](Duty::Polled) | leaves it alone, and makes it *lapsed* | |
//! | [lapsed](Duty::Lapsed) | takes it over at its next look, within a nap | makes it *polled* |
//!
//! # How it ends
//! Sources and sinks are taken out under the lock and finished after it, so each is finished once.
//! A port whose peer has gone is *draining*: it reads what the peer had sent, to the link's end. That
//! includes a link that is still being dialled, since the peer gets its end first.

use std::sync::Arc;
use std::time::Duration;

use rondel_status::{Result, Status};
use rondel_sync::{Deadline, Mutex, MutexGuard};
use smallvec::SmallVec;

use super::address::Key;
use super::frame::{self, Announcement, Frame};
use super::inbox::{Effects, Inbox, damaged};
use super::links::Links;
use super::outbox::Outbox;
use super::transfer::{Completion, Completions, Envelope, Sink, Source};
use crate::link::copy::copy;
use crate::link::{Closed, DEPTH, Link};
use crate::node::Direction;
use crate::sys::{Waker, Watch};

/// How long a broken link waits for word of why its peer has gone.
const EXPLANATION: Duration = Duration::from_millis(400);

/// How long a draining port waits for more data or the link's end. It outlasts several of TCP's
/// retransmissions, and passes only if the peer's host has vanished too.
const QUIET: Duration = Duration::from_secs(5);

/// What a port needs of its group. Each method is called under no lock.
pub trait Owner {
    /// Makes the progress thread look at the port.
    fn wake(&self);

    /// Fails the group. Returns its first failure.
    fn fail(&self, cause: Status) -> Status;
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Duty {
    Watched,
    Polled,
    Lapsed,
}

enum Phase {
    Open,
    /// The peer seems to have gone. It ends at `until`, unless more data comes.
    Draining {
        until: Deadline,
        reason: Reason,
    },
    Ended(Status),
}

/// Why a port drains.
pub enum Reason {
    /// A link has broken. If no better reason comes, the group fails with this.
    Broken(Status),
    /// The peer has gone, or the group has failed since some rank has.
    Known(Status),
}

impl Reason {
    fn patience(&self) -> Duration {
        match self {
            Self::Broken(_) => EXPLANATION,
            Self::Known(_) => QUIET,
        }
    }
}

/// What the progress thread does about a port after a look.
#[derive(Default)]
pub struct Attention {
    pub has_moved: bool,
    pub watches: [Option<Watch>; 2],
    /// When to look again, at the latest.
    pub due: Deadline,
}

pub struct Port {
    /// The error for a link that breaks.
    lost: Status,
    state: Mutex<State>,
}

struct State {
    links: Links,
    inbox: Inbox,
    outbox: Outbox,
    duty: Duty,
    phase: Phase,
    /// Whether the progress thread must be woken, once the lock is released.
    needs_a_look: bool,
    /// An error that must then fail the group.
    fault: Option<Status>,
}

impl Port {
    /// `size` is the group's.
    pub fn new(size: usize, lost: Status) -> Self {
        let state = State {
            links: Links::default(),
            inbox: Inbox::new(frame::window(size)),
            outbox: Outbox::new(frame::window(size)),
            duty: Duty::Lapsed,
            phase: Phase::Open,
            needs_a_look: false,
            fault: None,
        };
        Self { lost, state: Mutex::new(state) }
    }

    pub fn attach(&self, direction: Direction, link: Box<dyn Link>) {
        let mut state = self.state.lock();
        if !matches!(state.phase, Phase::Ended(_)) {
            state.links.attach(direction, link);
        }
    }

    /// Says that this rank's dial will bring no link.
    pub fn give_up_dial(&self, owner: &impl Owner) {
        self.state.lock().links.give_up_dial();
        owner.wake();
    }

    pub fn send(&self, key: Key, source: Box<dyn Source>, owner: &impl Owner) {
        self.change(owner, |state, completions| {
            if let Phase::Ended(cause) | Phase::Draining { reason: Reason::Known(cause), .. } =
                &state.phase
            {
                return completions.push(Completion::Sent(source, Err(cause.clone())));
            }
            state.outbox.send(key, source);
            self.write(state, completions);
        });
    }

    pub fn recv(&self, key: Key, sink: Box<dyn Sink>, owner: &impl Owner) {
        self.change(owner, |state, completions| self.add_receive(state, key, sink, completions));
    }

    /// Sends under the empty key, if all of `bytes` can leave at once.
    #[inline]
    pub fn try_send(&self, label: u32, bytes: &[u8]) -> bool {
        let State { links, outbox, .. } = &mut *self.state.lock();
        links.writer().is_some_and(|link| outbox.try_send_whole(link, label, bytes))
    }

    /// Receives under the empty key, if within `polls` the next frame is all of such a transfer,
    /// with this label and as long as `target`.
    #[inline]
    pub fn try_recv(
        &self,
        label: u32,
        target: &mut [u8],
        polls: usize,
        owner: &impl Owner,
    ) -> bool {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let Some(link) = state.links.reader() else { return false };
        if state.duty == Duty::Watched
            || state.outbox.has_output()
            || !state.inbox.is_next_in_order()
        {
            return false;
        }
        state.duty = Duty::Polled;
        let len = target.len();
        let has_frame = (0..polls).any(|_| {
            std::hint::spin_loop();
            link.try_recv(len) == Ok(true)
        });
        if !has_frame {
            return false;
        }
        let (head, body) = link.message();
        let is_expected = |announcement: Announcement| {
            let Announcement { envelope, key_len, is_pushed, .. } = announcement;
            is_pushed && key_len == 0 && envelope == Envelope { len, label } && body.len() == len
        };
        if !matches!(Frame::decode(head), Some(Frame::Announce(it)) if is_expected(it)) {
            return false;
        }
        copy(target, body);
        link.release();
        state.inbox.pass_through(len, &mut state.outbox);
        if state.outbox.has_output() {
            drop(guard);
            self.change(owner, |state, completions| self.write(state, completions));
        }
        true
    }

    /// Moves a bounded amount on a caller's thread. Returns whether anything moved.
    pub fn poll(&self, owner: &impl Owner) -> bool {
        let Some(mut state) = self.state.try_lock() else { return false };
        if state.duty == Duty::Polled && state.is_idle() {
            return false;
        }
        self.change_locked(state, owner, |state, completions| {
            if std::mem::replace(&mut state.duty, Duty::Polled) == Duty::Watched {
                state.links.disarm([false; 2]);
                state.needs_a_look = true;
            }
            self.exchange(state, completions)
        })
    }

    /// Says that a caller has stopped polling. The progress thread must then be woken.
    pub fn hand_back(&self) {
        let mut state = self.state.lock();
        if state.duty == Duty::Polled {
            state.duty = Duty::Lapsed;
        }
    }

    /// Whether nothing is left that is worth a wait before the port ends.
    pub fn is_flushed(&self) -> bool {
        let state = self.state.lock();
        state.outbox.is_flushed() || !matches!(state.phase, Phase::Open)
    }

    /// The progress thread's look at the port. With a `waker`, it prepares for that thread's sleep.
    pub fn tend(&self, nap: Deadline, waker: Option<&Arc<Waker>>, owner: &impl Owner) -> Attention {
        self.change(owner, |state, completions| {
            let mut attention = Attention::default();
            if state.duty == Duty::Polled && matches!(state.phase, Phase::Open) {
                state.duty = Duty::Lapsed;
                attention.due = nap;
                return attention;
            }
            if let Some(waker) = waker {
                state.duty = Duty::Watched;
                attention.watches = state.links.arm(state.outbox.has_output(), waker);
            }
            attention.has_moved = self.exchange(state, completions);
            attention.due = state.end_if_drained(attention.has_moved, completions);
            // This thread looks again if anything has moved.
            state.needs_a_look = false;
            attention
        })
    }

    /// Ends the progress thread's sleep, given which of the port's watches were signalled.
    pub fn wake_up(&self, signalled: [bool; 2]) {
        let mut state = self.state.lock();
        state.links.disarm(signalled);
        if state.duty == Duty::Watched {
            state.duty = Duty::Lapsed;
        }
    }

    /// Fails the sends, and lets the receives have what the peer had sent.
    pub fn drain(&self, reason: Reason, owner: &impl Owner) {
        self.change(owner, |state, completions| state.drain(reason, completions));
    }

    /// Fails every transfer at once.
    pub fn end(&self, cause: &Status, owner: &impl Owner) {
        self.change(owner, |state, completions| state.end(cause, completions));
    }

    #[inline]
    fn change<R>(
        &self,
        owner: &impl Owner,
        change: impl FnOnce(&mut State, &mut Completions) -> R,
    ) -> R {
        self.change_locked(self.state.lock(), owner, change)
    }

    /// Changes the state, and then does what that leaves to be done outside the lock.
    #[inline]
    fn change_locked<R>(
        &self,
        mut state: MutexGuard<'_, State>,
        owner: &impl Owner,
        change: impl FnOnce(&mut State, &mut Completions) -> R,
    ) -> R {
        let mut completions = Completions::new();
        let result = change(&mut state, &mut completions);
        if state.needs_a_look || state.fault.is_some() || !completions.is_empty() {
            self.settle(state, completions, owner);
        }
        result
    }

    fn settle<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        mut completions: Completions,
        owner: &impl Owner,
    ) {
        loop {
            let needs_a_look = std::mem::take(&mut state.needs_a_look);
            let fault = state.fault.take();
            drop(state);
            if let Some(fault) = fault {
                self.end(&owner.fail(fault), owner);
            }
            if needs_a_look {
                owner.wake();
            }
            let mut receives = SmallVec::<[_; 1]>::new();
            for completion in completions.drain(..) {
                receives.extend(completion.finish());
            }
            if receives.is_empty() {
                return;
            }
            state = self.state.lock();
            for (key, sink) in receives {
                self.add_receive(&mut state, key, sink, &mut completions);
            }
        }
    }

    fn add_receive(
        &self,
        state: &mut State,
        key: Key,
        sink: Box<dyn Sink>,
        completions: &mut Completions,
    ) {
        let effects = &mut Effects { outbox: &mut state.outbox, completions };
        let outcome = state.inbox.recv(key, sink, effects);
        state.note(outcome);
        match &state.phase {
            Phase::Ended(cause) if state.fault.is_none() => state.inbox.fail(cause, completions),
            _ => _ = self.write(state, completions),
        }
    }

    fn exchange(&self, state: &mut State, completions: &mut Completions) -> bool {
        let has_read = self.read(state, completions);
        self.write(state, completions) || has_read
    }

    /// Stops after a completion, so that the receive which follows it is in place for its data.
    fn read(&self, state: &mut State, completions: &mut Completions) -> bool {
        for count in 0..2 * DEPTH {
            let Some(link) = state.links.reader().filter(|_| completions.is_empty()) else {
                return count > 0;
            };
            match link.try_recv(LIKELY_LEN) {
                Ok(true) => {}
                Ok(false) => return count > 0,
                Err(Closed) => {
                    state.links.stop_reading();
                    state.drain(Reason::Broken(self.lost.clone()), completions);
                    return true;
                }
            }
            let (head, body) = link.message();
            let effects = &mut Effects { outbox: &mut state.outbox, completions };
            let frame = Frame::decode(head).ok_or_else(damaged);
            let outcome = frame.and_then(|frame| state.inbox.handle(frame, body, effects));
            link.release();
            state.note(outcome);
        }
        true
    }

    #[inline]
    fn write(&self, state: &mut State, completions: &mut Completions) -> bool {
        let Some(link) = state.links.writer().filter(|_| state.outbox.has_output()) else {
            return false;
        };
        let has_written = state.outbox.flush(link, completions).unwrap_or_else(|Closed| {
            state.drain(Reason::Broken(self.lost.clone()), completions);
            true
        });
        state.needs_a_look |= state.duty == Duty::Watched && state.outbox.has_output();
        has_written
    }
}

/// A stream reads a short frame with one system call.
const LIKELY_LEN: usize = 4 << 10;

impl State {
    /// Whether there is nothing to read or to write.
    #[inline]
    fn is_idle(&mut self) -> bool {
        let has_nothing = |link: &mut _| Link::try_recv(link, LIKELY_LEN) == Ok(false);
        !self.outbox.has_output() && self.links.reader().is_none_or(has_nothing)
    }

    /// After an error, nothing more is read.
    fn note(&mut self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.links.stop_reading();
            self.fault.get_or_insert(error);
        }
    }

    fn drain(&mut self, reason: Reason, completions: &mut Completions) {
        match (&self.phase, &reason) {
            (Phase::Open, _)
            | (Phase::Draining { reason: Reason::Broken(_), .. }, Reason::Known(_)) => {}
            _ => return,
        }
        if let Reason::Known(cause) = &reason {
            self.outbox.fail(cause, completions);
        }
        self.links.stop_writing();
        self.phase = Phase::Draining { until: reason.patience().into(), reason };
        self.needs_a_look = true;
    }

    /// Returns when to ask again.
    fn end_if_drained(&mut self, has_moved: bool, completions: &mut Completions) -> Deadline {
        let Phase::Draining { until, reason } = &mut self.phase else { return Deadline::NEVER };
        if has_moved {
            *until = reason.patience().into();
        }
        match reason {
            Reason::Known(cause)
                if !has_moved && !self.links.may_be_in_transit() || until.has_passed() =>
            {
                let cause = cause.clone();
                self.end(&cause, completions);
            }
            Reason::Broken(cause) if until.has_passed() => self.fault = Some(cause.clone()),
            _ => return *until,
        }
        Deadline::NEVER
    }

    fn end(&mut self, cause: &Status, completions: &mut Completions) {
        self.links.stop_reading();
        self.links.stop_writing();
        self.outbox.fail(cause, completions);
        self.inbox.fail(cause, completions);
        self.phase = Phase::Ended(cause.clone());
    }
}
