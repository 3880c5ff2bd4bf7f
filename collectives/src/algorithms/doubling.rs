//! Small calls in large groups, in a logarithmic number of steps.
//!
//! The ranks are split into two halves, those again, and so on: between hosts while a half has
//! several, and then within its host. From the smallest halves up, each rank merges its value with
//! that of a rank in the other half. So among *h* hosts, a call crosses the network ⌈log₂ *h*⌉ times,
//! whatever their sizes and the order of their ranks. A merge commutes to the bit, so all ranks
//! compute the same.

use std::ops::Range;

use rondel_collective_call::Arithmetic;
use rondel_simd::{ElementType, Merge, Reducer};
use rondel_status::Result;
use rondel_transport::Topology;
use smallvec::SmallVec;

use super::partial::{Partial, Scratch};
use super::pieces::pieces;
use super::wire::Wire;

/// Two halves, as positions in [`Topology::ranks_by_host`].
struct Split {
    own: Range<usize>,
    other: Range<usize>,
}

/// The splits that a position takes part in, the largest first.
fn splits(topology: &Topology, position: usize) -> SmallVec<[Split; 12]> {
    let mut splits = SmallVec::new();
    let mut hosts = 0..topology.hosts();
    let mut span = 0..topology.size();
    while span.len() > 1 {
        let middle_host = hosts.start + hosts.len().div_ceil(2);
        let middle = match hosts.len() {
            1 => span.start + span.len().div_ceil(2),
            _ => topology.host_start(middle_host),
        };
        let low = span.start..middle;
        let high = middle..span.end;
        let is_low = position < middle;
        if hosts.len() > 1 {
            hosts = if is_low { hosts.start..middle_host } else { middle_host..hosts.end };
        }
        let (own, other) = if is_low { (low, high) } else { (high, low) };
        span = own.clone();
        splits.push(Split { own, other });
    }
    splits
}

fn merge_all(wire: &mut impl Wire, merger: Reducer, values: &mut [u8]) -> Result<()> {
    let position = wire.topology().position(wire.rank());
    let piece_len = wire.topology().max_message();
    for Split { own, other } in splits(wire.topology(), position).into_iter().rev() {
        // If the halves are unequal, a rank of the smaller one serves several of the larger.
        let index = position - own.start;
        let source = wire.topology().ranks_by_host()[other.start + index % other.len()];
        for piece in pieces(values.len(), piece_len) {
            let piece = &mut values[piece];
            for target in other.clone().skip(index).step_by(own.len()) {
                wire.send(wire.topology().ranks_by_host()[target], piece)?;
            }
            wire.take(source, piece.len(), |theirs| merger.merge(piece, theirs))?;
        }
    }
    Ok(())
}

/// Joins buffers in which each byte is non-zero on at most one rank.
pub fn overlay(wire: &mut impl Wire, bytes: &mut [u8]) -> Result<()> {
    merge_all(wire, Reducer::new(ElementType::U8, Merge::Max), bytes)
}

/// Reduces all ranks' `values`, and returns the `wanted` bytes of the result.
pub fn reduce<'a>(
    wire: &mut impl Wire,
    scratch: &'a mut Scratch,
    arithmetic: Arithmetic,
    values: &[u8],
    wanted: Range<usize>,
) -> Result<&'a [u8]> {
    let mut partial = Partial::of(values, arithmetic, scratch);
    merge_all(wire, partial.merger(), partial.bytes())?;
    Ok(partial.finish(wanted))
}
