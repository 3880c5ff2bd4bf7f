//! The collectives that only move bytes.

use std::ops::Range;

use rondel_status::Result;

use super::{
    BANDWIDTH_BYTES_PER_RANK, DOUBLING_BYTES, SMALL_GROUP, Wire, barrier, doubling, open_if_large,
    others, piece, pieces,
};

/// Gives the bytes that concern a rank.
type Layout<'a> = &'a dyn Fn(usize) -> Range<usize>;

/// Sends the `outgoing` part of `input` straight to each rank, and fills the `incoming` part of
/// `output` from each.
pub fn deal(
    wire: &mut impl Wire,
    input: &[u8],
    outgoing: Layout<'_>,
    output: &mut [u8],
    incoming: Layout<'_>,
) -> Result<()> {
    open_if_large(wire)?;
    let rank = wire.rank();
    let size = wire.size();
    let piece_len = wire.topology().max_message();
    let longest =
        others(wire).map(|peer| outgoing(peer).len().max(incoming(peer).len())).max().unwrap_or(0);
    for index in 0..pieces(longest, piece_len).len() {
        // A small group's first messages are its opening, and go even if they are empty.
        let nth = |range| {
            Some(piece(range, piece_len, index))
                .filter(|piece| !piece.is_empty() || index == 0 && size <= SMALL_GROUP)
        };
        for first in (1..size).step_by(SMALL_GROUP) {
            let distances = first..size.min(first + SMALL_GROUP);
            for to in distances.clone().map(|distance| (rank + distance) % size) {
                nth(outgoing(to)).map_or(Ok(()), |range| wire.send(to, &input[range]))?;
            }
            for from in distances.map(|distance| (rank + size - distance) % size) {
                nth(incoming(from)).map_or(Ok(()), |range| wire.copy(from, &mut output[range]))?;
            }
        }
    }
    output[incoming(rank)].copy_from_slice(&input[outgoing(rank)]);
    Ok(())
}

/// `start` gives where each rank's part of `all` starts, and for the group's size where the last
/// one ends.
pub fn all_gather(
    wire: &mut impl Wire,
    mine: &[u8],
    all: &mut [u8],
    start: &dyn Fn(usize) -> usize,
) -> Result<()> {
    let rank = wire.rank();
    let size = wire.size();
    let hosts = wire.topology().host_sizes().len();
    let part = |rank: usize| start(rank)..start(rank + 1);
    let shares_network_links =
        1 < hosts && hosts < size && all.len() / size >= BANDWIDTH_BYTES_PER_RANK;
    if size <= SMALL_GROUP && !shares_network_links {
        return deal(wire, mine, &|_| 0..mine.len(), all, &part);
    }
    if all.len() <= 8 * DOUBLING_BYTES {
        all.fill(0);
        all[part(rank)].copy_from_slice(mine);
        return doubling::overlay(wire, all);
    }
    // Each part goes once around the ring.
    barrier(wire)?;
    all[part(rank)].copy_from_slice(mine);
    let order = wire.topology().ranks_by_host().to_vec();
    let piece_len = wire.topology().max_message();
    let position = order.iter().position(|&member| member == rank).expect("every rank has a host");
    let behind = |distance: usize| order[(position + size - distance) % size];
    for distance in 0..size - 1 {
        let sent = part(behind(distance));
        let received = part(behind(distance + 1));
        for index in 0..sent.len().max(received.len()).div_ceil(piece_len) {
            let nth = |range: &Range<usize>| {
                Some(piece(range.clone(), piece_len, index)).filter(|piece| !piece.is_empty())
            };
            nth(&sent).map_or(Ok(()), |range| wire.send(behind(size - 1), &all[range]))?;
            nth(&received).map_or(Ok(()), |range| wire.copy(behind(1), &mut all[range]))?;
        }
    }
    Ok(())
}

pub fn broadcast(wire: &mut impl Wire, values: &mut [u8], root: usize) -> Result<()> {
    let rank = wire.rank();
    let size = wire.size();
    let len = values.len();
    let piece_len = wire.topology().max_message();
    if size <= 3 || size <= SMALL_GROUP && len <= piece_len {
        return if rank == root {
            deal(wire, values, &|to| if to == root { 0..0 } else { 0..len }, &mut [], &|_| 0..0)
        } else {
            deal(wire, &[], &|_| 0..0, values, &|from| if from == root { 0..len } else { 0..0 })
        };
    }
    // The pieces flow down a binary tree, whose subtrees are runs of ranks and so mostly stay
    // within a host.
    barrier(wire)?;
    let order = wire.topology().ranks_by_host();
    let position =
        |rank| order.iter().position(|&member| member == rank).expect("every rank has a host");
    let (parent, children) = family(size, (position(rank) + size - position(root)) % size);
    let rank_at = |node: usize| order[(node + position(root)) % size];
    let parent = parent.map(rank_at);
    let children: Vec<_> = children.map(rank_at).collect();
    for piece in values.chunks_mut(piece_len) {
        parent.map_or(Ok(()), |parent| wire.copy(parent, piece))?;
        children.iter().try_for_each(|&child| wire.send(child, piece))?;
    }
    Ok(())
}

/// A node's parent and children in a balanced binary tree whose nodes are numbered in pre-order.
fn family(size: usize, node: usize) -> (Option<usize>, impl Iterator<Item = usize>) {
    let mut parent = None;
    let mut subtree = 0..size;
    loop {
        let middle = subtree.start + 1 + subtree.len() / 2;
        let halves = [subtree.start + 1..middle, middle..subtree.end];
        if subtree.start == node {
            return (
                parent,
                halves.into_iter().filter(|half| !half.is_empty()).map(|half| half.start),
            );
        }
        parent = Some(subtree.start);
        subtree = halves[usize::from(node >= middle)].clone();
    }
}
