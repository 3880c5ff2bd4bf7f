//! The two ends of a transfer: where its bytes come from, and where they go.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rondel_status::{Result, status};
use smallvec::SmallVec;

use super::address::Key;

/// The most that is reserved on a sender's word. Beyond it, the room doubles as the data comes.
const FIRST_RESERVATION: usize = 64 << 20;

/// What a receiver learns of a transfer before its bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Envelope {
    /// The number of bytes.
    pub len: usize,
    /// A word of the sender's choice, such as the type of the elements.
    pub label: u32,
}

/// The bytes of a transfer, which are copied from here straight into the link.
///
/// Only [`finish`](Self::finish) may use a mailbox, since the other methods run under its lock.
pub trait Source: Send {
    /// The length and the label.
    fn envelope(&self) -> Envelope;

    /// The bytes from `offset` on, as far as they lie together.
    fn bytes_from(&self, offset: usize) -> &[u8];

    /// Called once: when all bytes have left this rank, or never can.
    fn finish(self: Box<Self>, outcome: Result<()>);
}

/// The place for a transfer's bytes, which are copied here straight from the link.
///
/// Only [`finish`](Self::finish) may use a mailbox, since the other methods run under its lock. An
/// error from those fails the group.
pub trait Sink: Send {
    /// Learns what is coming.
    fn begin(&mut self, envelope: Envelope) -> Result<()>;

    /// Takes the next bytes. Together they are never more than the envelope says.
    fn write(&mut self, bytes: &[u8]) -> Result<()>;

    /// Called once: when all bytes have come, or never can. A sink that it returns receives the
    /// next transfer from the same rank under the same address.
    fn finish(self: Box<Self>, outcome: Result<()>) -> Option<Box<dyn Sink>>;
}

/// A transfer that has ended. It is found under a port's lock, and finished after that.
pub enum Completion {
    Sent(Box<dyn Source>, Result<()>),
    Received(Key, Box<dyn Sink>, Result<()>),
}

pub type Completions = SmallVec<[Completion; 2]>;

impl Completion {
    /// Returns the receive that follows this one, if any does.
    pub fn finish(self) -> Option<(Key, Box<dyn Sink>)> {
        let finish = || match self {
            Self::Sent(source, outcome) => {
                source.finish(outcome);
                None
            }
            Self::Received(key, sink, outcome) => sink.finish(outcome).map(|next| (key, next)),
        };
        // The panic hook has reported it, and the thread has other transfers to move.
        catch_unwind(AssertUnwindSafe(finish)).unwrap_or(None)
    }
}

/// A source of bytes that lie together, with a callback.
pub struct Payload<B, F> {
    pub bytes: B,
    pub done: F,
}

impl<B: AsRef<[u8]> + Send, F: FnOnce(Result<()>) + Send> Source for Payload<B, F> {
    fn envelope(&self) -> Envelope {
        Envelope { len: self.bytes.as_ref().len(), label: 0 }
    }

    fn bytes_from(&self, offset: usize) -> &[u8] {
        self.bytes.as_ref().get(offset..).unwrap_or_default()
    }

    fn finish(self: Box<Self>, outcome: Result<()>) {
        drop(self.bytes);
        (self.done)(outcome);
    }
}

/// Gathers a transfer in a vector, which grows only as the bytes come.
#[derive(Debug, Default)]
pub struct Collector {
    bytes: Vec<u8>,
    len: usize,
}

impl Collector {
    /// An empty one, for `len` bytes in all.
    pub fn new(len: usize) -> Self {
        Self { bytes: Vec::new(), len }
    }

    /// Appends the next bytes.
    pub fn write(&mut self, piece: &[u8]) -> Result<()> {
        let have = self.bytes.len();
        if self.bytes.capacity() - have < piece.len() {
            let allowed = FIRST_RESERVATION.saturating_sub(have).max(have);
            let more = self.len.saturating_sub(have).min(allowed).max(piece.len());
            self.bytes.try_reserve_exact(more).map_err(|_| {
                status!(ResourceExhausted, "no memory for a transfer of {} bytes", self.len)
            })?;
        }
        self.bytes.extend_from_slice(piece);
        Ok(())
    }

    /// Whether no byte has come.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// How many bytes are still to come.
    pub fn missing(&self) -> usize {
        self.len.saturating_sub(self.bytes.len())
    }

    /// Takes the bytes so far.
    pub fn take(&mut self) -> Vec<u8> {
        std::mem::take(self).bytes
    }
}

/// A sink that gives its callback a vector.
pub struct VecSink<F> {
    collector: Collector,
    callback: F,
}

/// A callback for one transfer.
pub struct Once<F>(pub F);

/// A callback for every transfer, up to the first error.
pub struct Repeatedly<F>(pub F);

trait Callback: Send + Sized + 'static {
    /// Returns the callback for the next transfer.
    fn call(self, bytes: Result<Vec<u8>>) -> Option<Self>;
}

impl<F: FnOnce(Result<Vec<u8>>) + Send + 'static> Callback for Once<F> {
    fn call(self, bytes: Result<Vec<u8>>) -> Option<Self> {
        self.0(bytes);
        None
    }
}

impl<F: FnMut(Result<Vec<u8>>) + Send + 'static> Callback for Repeatedly<F> {
    fn call(mut self, bytes: Result<Vec<u8>>) -> Option<Self> {
        let goes_on = bytes.is_ok();
        self.0(bytes);
        goes_on.then_some(self)
    }
}

impl<F> VecSink<F> {
    pub fn new(callback: F) -> Box<Self> {
        Box::new(Self { collector: Collector::default(), callback })
    }
}

impl<F: Callback> Sink for VecSink<F> {
    fn begin(&mut self, envelope: Envelope) -> Result<()> {
        self.collector = Collector::new(envelope.len);
        Ok(())
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.collector.write(bytes)
    }

    fn finish(mut self: Box<Self>, outcome: Result<()>) -> Option<Box<dyn Sink>> {
        let bytes = outcome.map(|()| self.collector.take());
        Some(Self::new(self.callback.call(bytes)?))
    }
}
