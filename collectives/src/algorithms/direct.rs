//! Reductions in which each element is folded once, in rank order, from all ranks' own values. So
//! they are reproducible, and halves are rounded only once. Each starts with a message to and from
//! every rank.

use rondel_collective_call::Arithmetic;
use rondel_simd::Reducer;
use rondel_status::Result;
use smallvec::SmallVec;

use super::pieces::{LINE, Parts, pieces};
use super::wire::{Wire, others};

/// The limit on one message from each rank, all of which are held at once.
const HELD_BYTES: usize = 1 << 20;
/// In shared memory, the pieces that ranks exchange stay in the second cache beside their values
/// (`rondel bench all-reduce`).
const CACHED_PIECE_BYTES: usize = 64 << 10;

/// The length of the pieces of a part of `len` bytes.
#[inline]
fn piece_len(wire: &impl Wire, len: usize) -> usize {
    let topology = wire.topology();
    let piece_len = topology.piece_len(len);
    match topology.hosts() {
        _ if piece_len * wire.size() <= CACHED_PIECE_BYTES => piece_len,
        1 => piece_len.min(CACHED_PIECE_BYTES).min(held_piece_len(wire)),
        _ => piece_len.min(held_piece_len(wire)),
    }
}

fn held_piece_len(wire: &impl Wire) -> usize {
    (HELD_BYTES / wire.size()).next_multiple_of(LINE)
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
    let mut ahead = pieces(values.len(), piece_len(wire, values.len()));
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

/// Each rank folds its own part of each segment, and sends the result to all. The three stages of
/// successive segments overlap, so data goes out and comes back while it is in the cache.
pub fn all_reduce(wire: &mut impl Wire, arithmetic: Arithmetic, values: &mut [u8]) -> Result<()> {
    let rank = wire.rank();
    let reducer = arithmetic.complete();
    let parts = Parts::new(values.len(), wire.size(), piece_len(wire, usize::MAX));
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

/// The root folds every piece. The others' values stay as they are.
pub fn reduce(
    wire: &mut impl Wire,
    arithmetic: Arithmetic,
    values: &mut [u8],
    root: usize,
) -> Result<()> {
    let rank = wire.rank();
    let reducer = arithmetic.complete();
    for range in pieces(values.len(), piece_len(wire, values.len())) {
        let is_first = range.start == 0;
        let piece = &mut values[range];
        if is_first {
            for peer in others(wire) {
                wire.send(peer, if peer == root { piece } else { &[] })?;
            }
        }
        if rank == root {
            with_all(wire, piece.len(), |theirs| reducer.fold_in_place(piece, rank, theirs))?;
        } else if is_first {
            with_all(wire, 0, |_| ())?;
        } else {
            wire.send(root, piece)?;
        }
    }
    Ok(())
}

/// Every rank sends each other its part, one piece ahead of the piece that it folds.
pub fn reduce_scatter(
    wire: &mut impl Wire,
    arithmetic: Arithmetic,
    all: &[u8],
    mine: &mut [u8],
) -> Result<()> {
    let rank = wire.rank();
    let reducer = arithmetic.complete();
    let len = mine.len();
    let mut ahead = pieces(len, piece_len(wire, len));
    for (index, range) in ahead.clone().enumerate() {
        for range in ahead.by_ref().take(if index == 0 { 2 } else { 1 }) {
            others(wire).try_for_each(|peer| wire.send(peer, &all[peer * len..][range.clone()]))?;
        }
        let own = &all[rank * len..][range.clone()];
        with_all(wire, own.len(), |theirs| {
            fold_apart(reducer, &mut mine[range], own, rank, theirs)
        })?;
    }
    Ok(())
}

/// Folds into `result`, with `own` as the operand at index `rank` among `theirs`.
#[inline]
pub fn fold_apart(reducer: Reducer, result: &mut [u8], own: &[u8], rank: usize, theirs: &[&[u8]]) {
    match theirs {
        // A merge commutes to the bit.
        [only] => reducer.fold(result, &[own, only]),
        _ => {
            let mut operands = SmallVec::<[_; 8]>::from_slice(theirs);
            operands.insert(rank, own);
            reducer.fold(result, &operands);
        }
    }
}
