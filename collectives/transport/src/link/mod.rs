//! The one interface that every transport implements.

pub mod buffers;
#[allow(unsafe_code)]
pub mod copy;
pub mod flags;
#[allow(unsafe_code)]
mod pipe;
mod stores;
mod stream;
#[cfg(all(test, not(rondel_loom)))]
mod tests;

use std::sync::Arc;

pub use pipe::Pipe;
pub use stores::Stores;
pub use stream::Stream;

use crate::sys::{Waker, Watch};

/// The messages that a link holds in each direction before a send must wait for the receiver.
pub const DEPTH: usize = 4;

/// The limit on a link's largest message.
pub const MAX_MESSAGE: usize = 1 << 20;

/// The fixed part of a message.
pub type Head = [u64; 3];

/// The other end is gone, or broke the protocol. All that it sent before has been delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Closed;

/// What a sleeper waits for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Want {
    pub message: bool,
    pub room: bool,
}

/// An ordered, two-way channel of messages up to a size that both ends know. No method blocks.
pub trait Link: Send {
    /// The limit on a message's body.
    fn max_message(&self) -> usize;

    /// The best length for the messages into which `len` bytes are cut.
    fn piece_len(&self, _len: usize) -> usize {
        self.max_message()
    }

    /// Returns whether the message went out. If it did not, the next call must pass the same
    /// message.
    fn try_send(&mut self, head: &Head, body: &[u8]) -> Result<bool, Closed>;

    /// Returns whether a message is waiting. `likely_len` only saves system calls.
    fn try_recv(&mut self, likely_len: usize) -> Result<bool, Closed>;

    /// The waiting message. Its body is aligned for every element type.
    fn message(&self) -> (Head, &[u8]);

    /// Gives the waiting message's room back.
    fn release(&mut self);

    /// Prepares for sleep. The caller then tries once more, and polls the returned socket along
    /// with `waker`.
    fn arm(&mut self, want: Want, waker: &Arc<Waker>) -> Option<Watch>;

    /// Ends a sleep; `signalled` says whether the socket from [`arm`](Self::arm) was ready.
    fn disarm(&mut self, signalled: bool);

    /// The link itself, if it is in shared memory.
    fn as_pipe(&self) -> Option<&Pipe> {
        None
    }
}
