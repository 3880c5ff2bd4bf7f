//! All-reduce in a logarithmic number of steps, for large groups.
//!
//! Ranks pair up at distances 1, 2, 4 and so on. In *doubling*, each pair merges all its values. In
//! *halving*, each of the two takes over half of what the pair has left, and the results come back
//! the same way. Ranks beyond the largest power of two hand their values to a partner first, and
//! get the result last. A merge commutes to the bit, so both ranks of a pair compute the same.

use std::ops::Range;

use rondel_simd::{ElementType, Merge, Reducer};
use rondel_status::Result;

use super::lines::LINE;
use super::{Area, SEGMENT_BYTES, Wire, piece, pieces};
use rondel_collective_call::Arithmetic;

/// What a rank does with one peer. With no range it sends or receives nothing; with an empty one,
/// an empty message.
#[derive(Clone)]
struct Step {
    peer: usize,
    send: Option<Range<usize>>,
    recv: Option<Range<usize>>,
    /// Whether what comes is merged in, or else copied.
    merge: bool,
}

impl Step {
    /// The step that brings the results back.
    fn reversed(self) -> Self {
        Self { send: self.recv, recv: self.send, merge: false, ..self }
    }
}

fn steps(size: usize, rank: usize, len: usize, halving: bool) -> Vec<Step> {
    let power = 1 << size.ilog2();
    if rank >= power {
        let hand_over = Step { peer: rank - power, send: Some(0..len), recv: None, merge: true };
        return vec![hand_over.clone(), hand_over.reversed()];
    }
    let take_over = (rank + power < size).then_some(Step {
        peer: rank + power,
        send: None,
        recv: Some(0..len),
        merge: true,
    });
    let mut kept = 0..len;
    let pairings: Vec<_> = (0..size.ilog2())
        .map(|bit| {
            let peer = rank ^ 1 << bit;
            let mut given = kept.clone();
            if halving {
                let middle = kept.end.min(kept.start + (kept.len() / 2).next_multiple_of(LINE));
                let low = kept.start..middle;
                let high = middle..kept.end;
                (kept, given) = if rank < peer { (low, high) } else { (high, low) };
            }
            Step { peer, send: Some(given), recv: Some(kept.clone()), merge: true }
        })
        .collect();
    let returns = pairings
        .clone()
        .into_iter()
        .rev()
        .filter(|_| halving)
        .chain(take_over.clone())
        .map(Step::reversed);
    take_over.into_iter().chain(pairings).chain(returns).collect()
}

fn run(wire: &mut impl Wire, reducer: Reducer, values: &mut [u8], halving: bool) -> Result<()> {
    let piece_len = wire.topology().max_message();
    for Step { peer, send, recv, merge } in steps(wire.size(), wire.rank(), values.len(), halving) {
        let count = |range: &Option<Range<usize>>| {
            range.as_ref().map_or(0, |range| pieces(range.len(), piece_len).len())
        };
        for index in 0..count(&send).max(count(&recv)) {
            let nth = |range: &Option<Range<usize>>| {
                range
                    .clone()
                    .filter(|_| index < count(range))
                    .map(|range| piece(range, piece_len, index))
            };
            if let Some(range) = nth(&send) {
                wire.send(peer, &values[range])?;
            }
            match nth(&recv) {
                Some(range) if merge => wire
                    .take(peer, range.len(), |theirs| reducer.merge(&mut values[range], theirs))?,
                Some(range) => wire.copy(peer, &mut values[range])?,
                None => {}
            }
        }
    }
    Ok(())
}

pub fn barrier(wire: &mut impl Wire) -> Result<()> {
    overlay(wire, &mut [])
}

/// Joins buffers in which each byte is non-zero on at most one rank.
pub fn overlay(wire: &mut impl Wire, bytes: &mut [u8]) -> Result<()> {
    run(wire, Reducer::new(ElementType::U8, Merge::Max), bytes, false)
}

pub fn all_reduce(
    wire: &mut impl Wire,
    wide: &mut Area,
    arithmetic: Arithmetic,
    values: &mut [u8],
    halving: bool,
) -> Result<()> {
    let element = arithmetic.element();
    for range in pieces(values.len(), SEGMENT_BYTES) {
        let segment = &mut values[range];
        if element.is_half() && !segment.is_empty() {
            let wide = wide.bytes(2 * segment.len());
            element.widen(segment, wide);
            run(wire, arithmetic.merge.with_element(ElementType::F32), wide, halving)?;
            arithmetic.complete().with_element(ElementType::F32).finalize(wide);
            element.narrow(wide, segment);
        } else {
            run(wire, arithmetic.merge, segment, halving)?;
            arithmetic.complete().finalize(segment);
        }
    }
    Ok(())
}
