//! Reductions in which each element is folded once, in rank order, from all ranks' own values. So
//! they are reproducible, and halves are rounded only once. Each starts with a message to and from
//! every rank.

use std::ops::Range;

use rondel_status::Result;
use smallvec::SmallVec;

use super::lines::LINE;
use super::{Wire, open_if_large, others, piece, pieces};
use rondel_collective_call::Arithmetic;

/// The limit on one message from each rank, all of which are held at once.
const HELD_BYTES: usize = 1 << 20;
/// The slots that an exchange cycles through in shared memory fit in the second cache
/// (`rondel bench all-reduce`).
const CACHED_PIECE_BYTES: usize = 64 << 10;

fn piece_len(wire: &impl Wire) -> usize {
    wire.topology().max_message().min((HELD_BYTES / wire.size()).next_multiple_of(LINE))
}

/// Receives a message from every other rank, and passes them to `fold` in rank order.
#[inline]
fn with_all(wire: &mut impl Wire, len: usize, fold: impl FnOnce(&[&[u8]])) -> Result<()> {
    let rank = wire.rank();
    others(wire).rev().try_for_each(|peer| wire.recv(peer, len))?;
    if wire.size() == 2 {
        fold(&[wire.body(1 - rank)]);
    } else {
        fold(
            &(0..wire.size())
                .filter(|&peer| peer != rank)
                .map(|peer| wire.body(peer))
                .collect::<SmallVec<[_; 8]>>(),
        );
    }
    for peer in others(wire) {
        wire.release(peer);
    }
    Ok(())
}

/// Every rank sends all its values to every other, one piece ahead of the piece that it folds.
pub fn exchange(wire: &mut impl Wire, arithmetic: Arithmetic, values: &mut [u8]) -> Result<()> {
    let rank = wire.rank();
    let reducer = arithmetic.complete();
    let longest = wire.topology().max_message();
    let one_host = wire.topology().host_sizes().len() == 1;
    let mut ahead =
        pieces(values.len(), if one_host { longest.min(CACHED_PIECE_BYTES) } else { longest });
    for (index, range) in ahead.clone().enumerate() {
        for range in ahead.by_ref().take(if index == 0 { 2 } else { 1 }) {
            others(wire).try_for_each(|peer| wire.send(peer, &values[range.clone()]))?;
        }
        with_all(wire, range.len(), |theirs| {
            reducer.fold_in_place(&mut values[range], rank, theirs);
        })?;
    }
    Ok(())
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

/// Each rank folds its own part of each segment, and sends the result to all. The three stages of
/// successive segments overlap, so data goes out and comes back while it is in the cache.
pub fn all_reduce(wire: &mut impl Wire, arithmetic: Arithmetic, values: &mut [u8]) -> Result<()> {
    let rank = wire.rank();
    let reducer = arithmetic.complete();
    let parts = Parts::new(values.len(), wire.size(), piece_len(wire));
    for stage in 0..parts.segments + 2 {
        let behind =
            |lag: usize| stage.checked_sub(lag).filter(|&segment| segment < parts.segments);
        if let Some(segment) = behind(0) {
            others(wire).try_for_each(|peer| wire.send(peer, &values[parts.of(peer, segment)]))?;
        }
        if let Some(segment) = behind(1) {
            let mine = &mut values[parts.of(rank, segment)];
            with_all(wire, mine.len(), |theirs| reducer.fold_in_place(mine, rank, theirs))?;
            others(wire).try_for_each(|peer| wire.send(peer, mine))?;
        }
        if let Some(segment) = behind(2) {
            others(wire)
                .rev()
                .try_for_each(|peer| wire.copy(peer, &mut values[parts.of(peer, segment)]))?;
        }
    }
    Ok(())
}

pub fn reduce_scatter(
    wire: &mut impl Wire,
    arithmetic: Arithmetic,
    all: &[u8],
    mine: &mut [u8],
) -> Result<()> {
    open_if_large(wire)?;
    let rank = wire.rank();
    let reducer = arithmetic.complete();
    let len = mine.len();
    for range in pieces(len, piece_len(wire)) {
        let part = |rank: usize| &all[rank * len..][range.clone()];
        others(wire).try_for_each(|peer| wire.send(peer, part(peer)))?;
        let target = &mut mine[range.clone()];
        target.copy_from_slice(part(rank));
        with_all(wire, target.len(), |theirs| reducer.fold_in_place(target, rank, theirs))?;
    }
    Ok(())
}
