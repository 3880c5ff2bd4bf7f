//! Sending each part straight to the rank that needs it.

use std::ops::Range;

use rondel_status::Result;
use rondel_transport::copy_piece;

use super::opening::{SMALL_GROUP, open_if_large};
use super::pieces::piece;
use super::wire::{Wire, others};

/// Sends each rank its `part` of `input` in one message, and fills that of `output` from it.
pub fn exchange(
    wire: &mut impl Wire,
    input: &[u8],
    output: &mut [u8],
    part: impl Fn(usize) -> Range<usize>,
) -> Result<()> {
    for peer in others(wire) {
        wire.send(peer, &input[part(peer)])?;
    }
    output[part(wire.rank())].copy_from_slice(&input[part(wire.rank())]);
    others(wire).rev().try_for_each(|peer| wire.copy(peer, &mut output[part(peer)]))
}

/// Sends the `outgoing` part of `input` to each rank, and fills the `incoming` part of `output` from
/// each.
pub fn deal(
    wire: &mut impl Wire,
    input: &[u8],
    outgoing: impl Fn(usize) -> Range<usize>,
    output: &mut [u8],
    incoming: impl Fn(usize) -> Range<usize>,
) -> Result<()> {
    open_if_large(wire)?;
    deal_opened(wire, input, outgoing, output, incoming)
}

/// [`deal`], once a large group has had its opening.
#[inline]
pub fn deal_opened<W: Wire>(
    wire: &mut W,
    input: &[u8],
    outgoing: impl Fn(usize) -> Range<usize>,
    output: &mut [u8],
    incoming: impl Fn(usize) -> Range<usize>,
) -> Result<()> {
    let rank = wire.rank();
    let size = wire.size();
    let whole_len = output.len();
    let ahead = |distance: usize| {
        if rank + distance < size { rank + distance } else { rank + distance - size }
    };
    for index in 0.. {
        let mut is_last = true;
        let mut nth = |wire: &W, part: Range<usize>| {
            let piece = piece(part.clone(), wire.topology().piece_len(part.len()), index);
            is_last &= piece.end == part.end;
            piece
        };
        // A small group's first messages are its opening, and go even if they are empty.
        let is_opening = index == 0 && size <= SMALL_GROUP;
        let own = [outgoing(rank), incoming(rank)].map(|part| nth(wire, part));

        // A few ranks at a time, so that no rank has all the others' pieces waiting.
        for first in (0..size).step_by(SMALL_GROUP) {
            let distances = first.max(1)..size.min(first + SMALL_GROUP);
            for to in distances.clone().map(ahead) {
                let piece = nth(wire, outgoing(to));
                if is_opening || !piece.is_empty() {
                    wire.send(to, &input[piece])?;
                }
            }
            if first == 0 {
                let [source, target] = own.clone();
                copy_piece(&mut output[target], &input[source], whole_len);
            }
            for from in distances.map(|distance| ahead(size - distance)) {
                let piece = nth(wire, incoming(from));
                if is_opening || !piece.is_empty() {
                    let target = &mut output[piece];
                    wire.take(from, target.len(), |body| copy_piece(target, body, whole_len))?;
                }
            }
        }
        if is_last {
            break;
        }
    }
    Ok(())
}
