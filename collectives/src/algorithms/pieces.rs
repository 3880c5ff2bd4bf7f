//! Cutting buffers into messages.

use std::ops::Range;

/// The size of a cache line, and a multiple of every element's.
pub const LINE: usize = 64;

/// Piece `index` of `range`; empty past its end.
#[inline]
pub fn piece(range: Range<usize>, piece_len: usize, index: usize) -> Range<usize> {
    let at = |index: usize| range.end.min(range.start + index * piece_len);
    at(index)..at(index + 1)
}

/// The pieces of `len` bytes. There is one even if that is zero, since ranks must meet all the
/// same.
#[inline]
pub fn pieces(len: usize, piece_len: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let count = if len <= piece_len { 1 } else { len.div_ceil(piece_len) };
    (0..count).map(move |index| piece(0..len, piece_len, index))
}

/// Cuts `len` bytes into segments, and each segment into a part for every rank, of at most
/// `piece_len` bytes.
#[derive(Clone, Copy)]
pub struct Parts {
    len: usize,
    size: usize,
    part_len: usize,
    pub segments: usize,
}

impl Parts {
    pub fn new(len: usize, size: usize, piece_len: usize) -> Self {
        let segments = len.div_ceil(size * piece_len).max(1);
        Self { len, size, segments, part_len: len.div_ceil(size * segments).next_multiple_of(LINE) }
    }

    pub fn of(self, rank: usize, segment: usize) -> Range<usize> {
        piece(0..self.len, self.part_len, segment * self.size + rank)
    }
}
