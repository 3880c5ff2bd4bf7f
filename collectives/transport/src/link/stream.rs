//! A link over a stream socket. A frame is the body's length, the head, and the body padded to
//! whole words.

use std::io::IoSlice;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};

use super::{Closed, DEPTH, Head, Link, Want};
use crate::sys::{self, Socket, Waker, Watch};

const WORD: usize = size_of::<u64>();
const HEADER: usize = WORD + size_of::<Head>();

fn frame_len(body: usize) -> usize {
    HEADER + body.next_multiple_of(WORD)
}

/// One end of a link over TCP, or over a local socket when shared memory cannot be had.
pub struct Stream {
    socket: Arc<Socket>,
    max_message: usize,
    /// Bytes of the current outgoing frame that the kernel has taken.
    written: usize,
    /// The bytes in `start..end` have been read and not released. `start` is at a frame.
    inbox: Vec<u64>,
    start: usize,
    end: usize,
    /// Whether to free the inbox whenever it is empty, for ranks with very many links.
    frugal: bool,
    closed: bool,
}

impl Stream {
    pub fn new(socket: Arc<Socket>, max_message: usize, frugal: bool) -> Self {
        Self {
            socket,
            max_message,
            written: 0,
            inbox: Vec::new(),
            start: 0,
            end: 0,
            frugal,
            closed: false,
        }
    }

    fn buffered(&self) -> usize {
        self.end - self.start
    }

    fn body_len(&self) -> Option<u64> {
        (self.buffered() >= HEADER).then(|| u64::from_le(self.inbox[self.start / WORD]))
    }

    /// Reads once, until at most `target` bytes are buffered. Returns whether any came.
    fn fill(&mut self, target: usize) -> bool {
        if self.closed || self.buffered() >= target {
            return false;
        }
        if self.start + target > self.inbox.len() * WORD {
            cast_slice_mut::<_, u8>(&mut self.inbox).copy_within(self.start..self.end, 0);
            self.end = self.buffered();
            self.start = 0;
            let missing = target.div_ceil(WORD).saturating_sub(self.inbox.len());
            self.inbox.reserve_exact(missing);
            self.inbox.resize(self.inbox.len() + missing, 0);
        }
        let count = sys::recv(
            &self.socket,
            &mut cast_slice_mut(&mut self.inbox)[self.end..self.start + target],
        );
        self.closed = count.is_err();
        let count = count.unwrap_or(0);
        self.end += count;
        count > 0
    }

    /// With this much read ahead, the peer can send [`DEPTH`] messages however small the kernel's
    /// buffers are.
    fn read_ahead_limit(&self) -> usize {
        DEPTH * frame_len(self.max_message)
    }

    fn read_ahead(&mut self) {
        self.fill((2 * self.buffered()).max(4096).min(self.read_ahead_limit()));
    }
}

impl Link for Stream {
    fn max_message(&self) -> usize {
        self.max_message
    }

    fn try_send(&mut self, head: &Head, body: &[u8]) -> Result<bool, Closed> {
        assert!(body.len() <= self.max_message);
        let header = [body.len() as u64, head[0], head[1], head[2]].map(u64::to_le);
        let padding = &[0; WORD][..frame_len(body.len()) - HEADER - body.len()];
        let mut parts =
            &mut [IoSlice::new(cast_slice(&header)), IoSlice::new(body), IoSlice::new(padding)][..];
        IoSlice::advance_slices(&mut parts, self.written);
        self.written += sys::send(&self.socket, parts, None).map_err(|_| Closed)?;
        let done = self.written == frame_len(body.len());
        if done {
            self.written = 0;
        } else {
            // The peer may be stuck sending too.
            self.read_ahead();
        }
        Ok(done)
    }

    fn try_recv(&mut self, likely_len: usize) -> Result<bool, Closed> {
        loop {
            // Reading no further than the frame's end keeps the next one from having to be moved.
            let target = match self.body_len() {
                Some(len) if len > self.max_message as u64 => return Err(Closed),
                Some(len) if self.buffered() >= frame_len(len as usize) => return Ok(true),
                Some(len) => frame_len(len as usize),
                None => frame_len(likely_len.min(self.max_message)),
            };
            if !self.fill(target) {
                return if self.closed { Err(Closed) } else { Ok(false) };
            }
        }
    }

    fn message(&self) -> (Head, &[u8]) {
        let len = self.body_len().expect("a message is waiting") as usize;
        let head = std::array::from_fn(|i| u64::from_le(self.inbox[self.start / WORD + 1 + i]));
        (head, &cast_slice(&self.inbox)[self.start + HEADER..self.end][..len])
    }

    fn release(&mut self) {
        self.start += frame_len(self.body_len().expect("a message is waiting") as usize);
        if self.buffered() == 0 {
            self.start = 0;
            self.end = 0;
            if self.frugal {
                self.inbox = Vec::new();
            }
        }
    }

    fn arm(&mut self, want: Want, _: &Arc<Waker>) -> Option<Watch> {
        let read = !self.closed && self.buffered() < self.read_ahead_limit();
        (read || want.room).then(|| Watch::new(&self.socket, read, want.room))
    }

    fn disarm(&mut self, signalled: bool) {
        if signalled {
            self.read_ahead();
        }
    }
}
