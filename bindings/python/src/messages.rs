//! torch's send and recv, with tags and from any rank, over a group's mailbox.
//!
//! A sender *offers* a message under its tag, as its number, and sends the data under that number.
//! The data goes from tensor to tensor through the link, with no copy in between.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use rondel_collectives::Mailbox;
use rondel_collectives::transport::{Address, Envelope, Sink, copy_piece};
use rondel_status::{Result, Status, ensure, status};
use rondel_sync::{Deadline, Pending, Promise, oneshot};

use crate::errors::{SIGNAL_INTERVAL, check_signals, detached};
use crate::matching::{Matching, Next};
use crate::memory::Span;

/// How long a wait serves the links itself, which spares a small message two wake-ups.
const POLLING: Duration = Duration::from_micros(200);

const OFFER: u8 = 0;
const DATA: u8 = 1;

fn key(kind: u8, number: u64) -> Vec<u8> {
    [&[kind][..], &number.to_le_bytes()].concat()
}

/// One end of a message. The last to let go of it has finished with the tensor, and reports the
/// peer or the error.
struct Flight {
    outcome: Mutex<Result<usize>>,
    promise: Option<Promise<Result<usize>>>,
    _alarm: Box<dyn Send + Sync>,
}

impl Flight {
    fn note(&self, outcome: Result<()>) {
        let mut first = self.outcome.lock();
        *first = first.clone().and_then(|peer| outcome.map(|()| peer));
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        if let Some(promise) = self.promise.take() {
            promise.set(self.outcome.get_mut().clone());
        }
    }
}

/// A tensor's bytes, for as long as they are being sent.
struct Outgoing(Span);

impl AsRef<[u8]> for Outgoing {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

/// A tensor that is being filled. The flight ends after the tensor is let go.
struct Incoming {
    values: Span,
    filled: usize,
    from: usize,
    rank: usize,
    flight: Flight,
}

impl Sink for Incoming {
    fn begin(&mut self, Envelope { len, .. }: Envelope) -> Result<()> {
        let Self { from, rank, .. } = self;
        let room = self.values.bytes().len();
        ensure!(
            len <= room,
            InvalidArgument,
            "rank {from} sent {len} bytes to rank {rank}, whose tensor has {room}"
        );
        Ok(())
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let whole = self.values.bytes_mut();
        let whole_len = whole.len();
        copy_piece(&mut whole[self.filled..][..bytes.len()], bytes, whole_len);
        self.filled += bytes.len();
        Ok(())
    }

    fn finish(self: Box<Self>, outcome: Result<()>) -> Option<Box<dyn Sink>> {
        self.flight.note(outcome);
        None
    }
}

type Receive = (Span, Flight);

pub struct Messages {
    mailbox: Mailbox,
    sent: AtomicU64,
    by_tag: Mutex<HashMap<i64, Matching<Receive, Vec<u8>>>>,
}

impl Messages {
    pub fn new(mailbox: Mailbox) -> Arc<Self> {
        Arc::new(Self { mailbox, sent: AtomicU64::new(0), by_tag: Mutex::default() })
    }

    pub fn send(&self, values: Span, to: usize, tag: i64, timeout: Duration) -> Result<Transfer> {
        let (flight, transfer) = self.take_off("send", Some(to), tag, timeout)?;
        let number = self.sent.fetch_add(1, Relaxed);
        let flight = Arc::new(flight);
        let done = |flight: Arc<Flight>| move |outcome| flight.note(outcome);
        let offer = number.to_le_bytes();
        self.mailbox.send(to, &key(OFFER, tag.cast_unsigned()), offer, done(flight.clone()));
        self.mailbox.send(to, &key(DATA, number), Outgoing(values), done(flight));
        Ok(transfer)
    }

    pub fn recv(
        self: &Arc<Self>,
        values: Span,
        source: Option<usize>,
        tag: i64,
        timeout: Duration,
    ) -> Result<Transfer> {
        ensure!(
            source.is_some() || self.mailbox.size() > 1,
            InvalidArgument,
            "recv: the group has no other rank"
        );
        let (flight, transfer) = self.take_off("recv", source, tag, timeout)?;
        let others = (0..self.mailbox.size()).filter(|&rank| rank != self.mailbox.rank());
        match self.with_tag(tag, |matching| matching.receive((values, flight), source, others)) {
            Next::Take(receive, rank, offer) => self.take(receive, rank, &offer),
            Next::Ask(ranks) => ranks.into_iter().for_each(|rank| self.ask(rank, tag)),
        }
        Ok(transfer)
    }

    fn take_off(
        &self,
        call: &str,
        peer: Option<usize>,
        tag: i64,
        timeout: Duration,
    ) -> Result<(Flight, Transfer)> {
        let whom = peer.map_or_else(|| "any rank".into(), |peer| format!("rank {peer}"));
        let late = status!(
            DeadlineExceeded,
            "rank {} timed out after {timeout:?} waiting for {whom} in its {call} with tag {tag}",
            self.mailbox.rank()
        );
        let _alarm = Box::new(self.mailbox.fail_at(timeout.into(), late)?);
        let (promise, pending) = oneshot();
        let flight =
            Flight { outcome: Mutex::new(Ok(peer.unwrap_or(0))), promise: Some(promise), _alarm };
        Ok((flight, Transfer { mailbox: self.mailbox.clone(), state: Mutex::new((pending, None)) }))
    }

    fn with_tag<R>(
        &self,
        tag: i64,
        change: impl FnOnce(&mut Matching<Receive, Vec<u8>>) -> R,
    ) -> R {
        let mut by_tag = self.by_tag.lock();
        let result = change(by_tag.entry(tag).or_default());
        if by_tag[&tag].is_empty() {
            by_tag.remove(&tag);
        }
        result
    }

    fn ask(self: &Arc<Self>, rank: usize, tag: i64) {
        let this = self.clone();
        self.mailbox.recv(rank, &key(OFFER, tag.cast_unsigned()), move |offer| match offer {
            Ok(offer) => {
                if let Some((receive, offer)) =
                    this.with_tag(tag, |matching| matching.offer(rank, offer))
                {
                    this.take(receive, rank, &offer);
                }
            }
            Err(cause) => {
                let hopeless = this.with_tag(tag, |matching| matching.fail(rank));
                for (_, flight) in hopeless {
                    flight.note(Err(cause.clone()));
                }
            }
        });
    }

    fn take(&self, (values, flight): Receive, from: usize, offer: &[u8]) {
        *flight.outcome.lock() = Ok(from);
        let sink = Incoming { values, filled: 0, from, rank: self.mailbox.rank(), flight };
        self.mailbox.recv_into(from, Address::Key(&[&[DATA], offer].concat()), Box::new(sink));
    }
}

/// How a transfer ended: with the rank at its other end, or an error.
type Peer = Result<usize>;

/// A send or a recv that has started.
#[pyclass(frozen, module = "rondel._native")]
pub struct Transfer {
    mailbox: Mailbox,
    /// Locked only without the GIL, and never while a signal handler runs.
    state: Mutex<(Pending<Peer>, Option<Peer>)>,
}

impl Transfer {
    fn outcome(&self, deadline: Deadline) -> Option<Result<usize>> {
        let (pending, outcome) = &mut *self.state.lock();
        if outcome.is_none() {
            let polling = deadline.remaining().map_or(POLLING, |left| left.min(POLLING));
            self.mailbox.spin_until(polling, &mut || pending.is_ready());
            *outcome = pending.wait(deadline).ok();
        }
        outcome.clone()
    }
}

#[pymethods]
impl Transfer {
    /// Returns the peer's rank, or `None` if the transfer goes on after `timeout`. A signal's
    /// exception fails the group.
    fn wait(&self, py: Python<'_>, timeout: Option<Duration>) -> PyResult<Option<usize>> {
        let deadline = timeout.map_or(Deadline::NEVER, Deadline::after);
        detached(py, || {
            loop {
                let outcome = self.outcome(deadline.min(SIGNAL_INTERVAL.into()));
                if outcome.is_some() || deadline.has_passed() {
                    return outcome.transpose();
                }
                check_signals().map_err(|cause: Status| self.mailbox.abort(cause))?;
            }
        })
    }
}
