//! Which of a pipe's buffers a side writes next.
//!
//! What passing a message costs is decided by where the cache lines of its buffer are. To write a
//! line that the peer has just read, a core must first take it back, which is several times slower
//! than the read was. So buffers belong to no side. A reader *keeps* the buffer that it has read,
//! which is now *warm* in its cache, for its own next message, and gives the sender another in return.
//! When both sides send, a line then changes cores once for each message, and only to be read.
//!
//! When only one side sends, it gets back buffers that the peer has read. It then moves on through
//! all of their bytes in turn, so that the lines may have left the peer's private cache by then.
//!
//! Each side always has [`DEPTH`] buffers, counting those that it has sent and not yet been repaid
//! for. So a side with a vacant slot also has a buffer.

use arrayvec::ArrayVec;

use super::DEPTH;

/// The number of buffers in a pipe.
pub const BUFFERS: usize = 2 * DEPTH;

/// Processors fetch lines in pairs.
pub const SPACING: usize = 128;

/// A shorter message stays at the start of its buffer, since a new page would cost it more.
const ROTATED_BYTES: usize = 4 << 10;

/// Where a message's body is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub buffer: usize,
    pub offset: usize,
    pub len: usize,
}

/// Whose cache has the lines of an extent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Temperature {
    /// This side's.
    Warm,
    /// The peer's, or nobody's.
    Cold,
}

/// One side's idle buffers.
pub struct Buffers {
    /// The size of each.
    capacity: usize,
    /// What this side has read and kept, the latest last.
    warm: ArrayVec<Extent, BUFFERS>,
    /// The others, the latest last.
    cold: ArrayVec<usize, BUFFERS>,
    /// Where in each buffer the next cold message goes.
    cursors: [usize; BUFFERS],
}

impl Buffers {
    pub fn new(side: usize, capacity: usize) -> Self {
        let cold = (side * DEPTH..(side + 1) * DEPTH).collect();
        Self { capacity, warm: ArrayVec::new(), cold, cursors: [0; BUFFERS] }
    }

    /// The place for a message of `len` bytes, at most the capacity. Its buffer is then the peer's.
    /// There is none only if the peer has broken the protocol.
    #[inline]
    pub fn take(&mut self, len: usize) -> Option<(Extent, Temperature)> {
        if let Some(&read) = self.warm.last()
            && len <= 2 * read.len
            && read.offset + len <= self.capacity
        {
            self.warm.pop();
            return Some((Extent { len, ..read }, Temperature::Warm));
        }
        let buffer = self.take_coldest()?;
        let mut offset = 0;
        if len >= ROTATED_BYTES {
            let cursor = &mut self.cursors[buffer];
            offset = if *cursor + len <= self.capacity { *cursor } else { 0 };
            *cursor = offset + len.next_multiple_of(SPACING);
        }
        Some((Extent { buffer, offset, len }, Temperature::Cold))
    }

    /// Keeps the buffer of a message that has been read. Returns the one that the peer gets for it,
    /// which may be the same.
    #[inline]
    pub fn swap(&mut self, read: Extent) -> usize {
        _ = self.warm.try_push(read);
        self.take_coldest().unwrap_or(read.buffer)
    }

    /// Takes a buffer that the peer has given for one of ours.
    #[inline]
    pub fn put(&mut self, buffer: usize) {
        _ = self.cold.try_push(buffer);
    }

    #[inline]
    fn take_coldest(&mut self) -> Option<usize> {
        self.cold.pop_at(0).or_else(|| self.warm.pop_at(0).map(|read| read.buffer))
    }
}
