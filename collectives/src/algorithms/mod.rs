//! Each call on bytes, by the algorithm that is [chosen](choice) for it.
//!
//! An algorithm has at most [`Mesh::DEPTH`](rondel_transport::Mesh::DEPTH) messages unreceived on a
//! link, or sends only along a path without cycles. `simulation.rs` checks that.

mod choice;
mod copies;
mod direct;
mod doubling;
#[allow(unsafe_code)]
mod in_place;
#[allow(unsafe_code)]
mod lines;
mod opening;
mod partial;
mod pieces;
mod relay;
mod ring;
mod wire;

use std::ops::Range;

use rondel_collective_call::{Algorithm, Arithmetic, Kind};
use rondel_status::Result;

pub use self::choice::{Method, choose};
pub use self::copies::deal;
pub use self::opening::barrier;
use self::opening::{SMALL_GROUP, open_if_large};
pub use self::partial::Scratch;
pub use self::wire::Wire;

/// How a call computes.
#[derive(Clone, Copy)]
pub struct Reduction {
    pub arithmetic: Arithmetic,
    pub algorithm: Algorithm,
}

#[inline]
pub fn all_reduce(
    wire: &mut impl Wire,
    scratch: &mut Scratch,
    Reduction { arithmetic, algorithm }: Reduction,
    values: &mut [u8],
) -> Result<()> {
    if wire.size() == 1 {
        return Ok(());
    }
    match choose(wire.topology(), Kind::AllReduce, algorithm, values.len()) {
        Method::Ring => {
            barrier(wire)?;
            ring::all_reduce(wire, &mut scratch.partial, arithmetic, values)
        }
        Method::Doubling => {
            let result = doubling::reduce(wire, scratch, arithmetic, values, 0..values.len())?;
            values.copy_from_slice(result);
            Ok(())
        }
        Method::Relay(route) => relay::all_reduce(wire, route, (arithmetic, scratch), values),
        method => {
            open_if_large(wire)?;
            if in_place::all_reduce(wire, arithmetic, values)? {
                Ok(())
            } else if method == Method::Exchange {
                direct::exchange(wire, arithmetic, values)
            } else {
                direct::all_reduce(wire, arithmetic, values)
            }
        }
    }
}

pub fn reduce(
    wire: &mut impl Wire,
    scratch: &mut Scratch,
    Reduction { arithmetic, algorithm }: Reduction,
    values: &mut [u8],
    root: usize,
) -> Result<()> {
    if wire.size() == 1 {
        return Ok(());
    }
    match choose(wire.topology(), Kind::Reduce, algorithm, values.len()) {
        Method::Doubling => {
            let wanted = 0..if wire.rank() == root { values.len() } else { 0 };
            let result = doubling::reduce(wire, scratch, arithmetic, values, wanted.clone())?;
            values[wanted].copy_from_slice(result);
            Ok(())
        }
        Method::Relay(route) => relay::reduce(wire, route, (arithmetic, scratch), values, root),
        _ => {
            open_if_large(wire)?;
            if in_place::reduce(wire, arithmetic, values, root)? {
                return Ok(());
            }
            direct::reduce(wire, arithmetic, values, root)
        }
    }
}

pub fn reduce_scatter(
    wire: &mut impl Wire,
    scratch: &mut Scratch,
    Reduction { arithmetic, algorithm }: Reduction,
    all: &[u8],
    mine: &mut [u8],
) -> Result<()> {
    match choose(wire.topology(), Kind::ReduceScatter, algorithm, all.len()) {
        Method::Doubling => {
            let wanted = part(wire.rank(), mine.len());
            mine.copy_from_slice(doubling::reduce(wire, scratch, arithmetic, all, wanted)?);
            Ok(())
        }
        Method::Relay(route) => {
            relay::reduce_scatter(wire, route, (arithmetic, scratch), all, mine)
        }
        _ => {
            open_if_large(wire)?;
            if in_place::reduce_scatter(wire, arithmetic, all, mine)? {
                return Ok(());
            }
            direct::reduce_scatter(wire, arithmetic, all, mine)
        }
    }
}

pub fn broadcast(wire: &mut impl Wire, values: &mut [u8], root: usize) -> Result<()> {
    let len = values.len();
    let is_root = wire.rank() == root;
    match choose(wire.topology(), Kind::Broadcast, Algorithm::Auto, len) {
        Method::Doubling => {
            if !is_root {
                values.fill(0);
            }
            doubling::overlay(wire, values)
        }
        Method::Relay(route) => relay::broadcast(wire, route, values, root),
        _ => {
            let (input, output) = if is_root { (&*values, &mut [][..]) } else { (&[][..], values) };
            let outgoing = |to| 0..if is_root && to != root { len } else { 0 };
            let incoming = |from| 0..if !is_root && from == root { len } else { 0 };
            deal_evenly(wire, (len, 0), input, outgoing, output, incoming)
        }
    }
}

/// `start` gives where each rank's part of `all` starts, and for the group's size where the last
/// one ends.
pub fn all_gather(
    wire: &mut impl Wire,
    mine: &[u8],
    all: &mut [u8],
    start: impl Fn(usize) -> usize,
) -> Result<()> {
    let part = |rank: usize| start(rank)..start(rank + 1);
    match choose(wire.topology(), Kind::AllGather, Algorithm::Auto, all.len()) {
        Method::Doubling => {
            all.fill(0);
            all[part(wire.rank())].copy_from_slice(mine);
            doubling::overlay(wire, all)
        }
        Method::Relay(route) => {
            all[part(wire.rank())].copy_from_slice(mine);
            relay::all_gather(wire, route, all, &part)
        }
        _ => {
            let mean_len = all.len() / wire.size();
            deal_evenly(wire, (mean_len, 0), mine, |_| 0..mine.len(), all, part)
        }
    }
}

pub fn all_to_all(wire: &mut impl Wire, input: &[u8], output: &mut [u8]) -> Result<()> {
    let len = input.len() / wire.size();
    let part = |rank| part(rank, len);
    match choose(wire.topology(), Kind::AllToAll, Algorithm::Auto, input.len()) {
        Method::Exchange => copies::exchange(wire, input, output, part),
        _ => deal_evenly(wire, (len, wire.rank() * len), input, part, output, part),
    }
}

/// Only the root's `all` is used.
pub fn gather(
    wire: &mut impl Wire,
    scratch: &mut Scratch,
    mine: &[u8],
    all: &mut [u8],
    root: usize,
) -> Result<()> {
    let len = mine.len();
    let total = len.saturating_mul(wire.size());
    let is_root = wire.rank() == root;
    if choose(wire.topology(), Kind::Gather, Algorithm::Auto, total) != Method::Doubling {
        let outgoing = |to| 0..if to == root { len } else { 0 };
        let incoming = |from| if is_root { part(from, len) } else { 0..0 };
        return deal_evenly(wire, (len, 0), mine, outgoing, all, incoming);
    }
    let joined = overlay(wire, scratch, total, wire.rank() * len, mine)?;
    if is_root {
        all.copy_from_slice(joined);
    }
    Ok(())
}

/// Only the root's `all` is used.
pub fn scatter(
    wire: &mut impl Wire,
    scratch: &mut Scratch,
    all: &[u8],
    mine: &mut [u8],
    root: usize,
) -> Result<()> {
    let rank = wire.rank();
    let len = mine.len();
    let total = len.saturating_mul(wire.size());
    let all = if rank == root { all } else { &[] };
    if choose(wire.topology(), Kind::Scatter, Algorithm::Auto, total) != Method::Doubling {
        let outgoing = |to| if rank == root { part(to, len) } else { 0..0 };
        let incoming = |from| 0..if from == root { len } else { 0 };
        return deal_evenly(wire, (len, rank * len), all, outgoing, mine, incoming);
    }
    mine.copy_from_slice(&overlay(wire, scratch, total, 0, all)?[part(rank, len)]);
    Ok(())
}

#[inline]
fn part(rank: usize, len: usize) -> Range<usize> {
    rank * len..(rank + 1) * len
}

/// [`deal`], where this rank's parts are all at `offset` in their senders' inputs, so that it can read
/// them there. All ranks give the same `part_len`.
#[inline]
fn deal_evenly(
    wire: &mut impl Wire,
    (part_len, offset): (usize, usize),
    input: &[u8],
    outgoing: impl Fn(usize) -> Range<usize>,
    output: &mut [u8],
    incoming: impl Fn(usize) -> Range<usize>,
) -> Result<()> {
    open_if_large(wire)?;
    // A rank that does not lend must say so by a message, which a larger group skips for empty parts.
    let all_speak = wire.size() <= SMALL_GROUP;
    if all_speak && in_place::collect(wire, (part_len, offset), input, output, &incoming)? {
        return Ok(());
    }
    copies::deal_opened(wire, input, outgoing, output, incoming)
}

/// A buffer of `len` bytes that holds every rank's `mine`, each at its own `offset`.
fn overlay<'a>(
    wire: &mut impl Wire,
    scratch: &'a mut Scratch,
    len: usize,
    offset: usize,
    mine: &[u8],
) -> Result<&'a [u8]> {
    let all = scratch.partial.bytes(len);
    all.fill(0);
    all[offset..][..mine.len()].copy_from_slice(mine);
    doubling::overlay(wire, all)?;
    Ok(all)
}
