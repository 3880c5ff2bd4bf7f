//! The [direct](super::direct) algorithms on the peers' own buffers, with no copy into a link. They
//! give the same bits, so each rank decides alone whether to offer its buffer.
//!
//! Each function returns whether it has done the call. If not, a message from each rank must be
//! received next.
//!
//! # All-reduce
//! A process may only read its peers. For each segment, it folds its own part from all buffers into
//! its own, and signals. Once a peer has signalled, it copies that peer's part. A thread writes its
//! part's result straight into all buffers, so each line changes cores once.

use std::ops::Range;

use rondel_collective_call::Arithmetic;
use rondel_simd::Reducer;
use rondel_status::Result;
use rondel_transport::{Loan, Mesh, ReadOnlyLoan, copy_piece};
use smallvec::SmallVec;

use super::direct::fold_apart;
use super::lines::{self, AHEAD};
use super::pieces::{Parts, piece, pieces};
use super::wire::{Wire, others};

/// A segment is copied while it is still in the folding rank's cache
/// (`rondel bench all-reduce --group-buffers`).
const SEGMENT_BYTES: usize = 256 << 10;
const MIN_PART_BYTES: usize = 16 << 10;
/// From these many bytes for each rank, working in place pays for its signals.
const THREAD_BYTES_PER_RANK: usize = 2 << 10;
const PROCESS_BYTES_PER_RANK: usize = 16 << 10;
/// A process must take back the lines that its peers have read, which a link spares it.
const PROCESS_ALL_REDUCE_BYTES: usize = 256 << 10;
/// The mesh, if working in place pays for parts of this size.
#[inline]
fn lender(wire: &mut impl Wire, part_len: usize) -> Option<&mut Mesh> {
    let mesh = wire.as_mesh().filter(|_| part_len >= THREAD_BYTES_PER_RANK)?;
    let pays =
        (mesh.is_threads() || part_len >= PROCESS_BYTES_PER_RANK) && mesh.topology().hosts() == 1;
    pays.then_some(mesh)
}

fn peers_in_rank_order(mesh: &Mesh) -> SmallVec<[usize; 8]> {
    (0..mesh.size()).filter(|&peer| peer != mesh.rank()).collect()
}

/// Fills the `incoming` part of `output` from each rank's `input`, where it starts at `offset`.
#[inline]
pub fn collect(
    wire: &mut impl Wire,
    (part_len, offset): (usize, usize),
    input: &[u8],
    output: &mut [u8],
    incoming: &dyn Fn(usize) -> Range<usize>,
) -> Result<bool> {
    let Some(mesh) = lender(wire, part_len) else { return Ok(false) };
    let rank = mesh.rank();
    let others = others(mesh);
    let whole_len = output.len();
    mesh.lend_read_only(input, |loan| {
        for peer in others {
            let part = &mut output[incoming(peer)];
            for (index, piece) in part.chunks_mut(SEGMENT_BYTES).enumerate() {
                let start = offset + index * SEGMENT_BYTES;
                loan.read(start..start + piece.len(), &[peer], |it| {
                    copy_piece(piece, it[0], whole_len)
                })?;
            }
        }
        let own = &mut output[incoming(rank)];
        if !own.is_empty() {
            own.copy_from_slice(&input[offset..][..own.len()]);
        }
        Ok(())
    })
}

#[inline]
pub fn reduce(
    wire: &mut impl Wire,
    arithmetic: Arithmetic,
    values: &mut [u8],
    root: usize,
) -> Result<bool> {
    let Some(mesh) = lender(wire, values.len()) else { return Ok(false) };
    if mesh.rank() != root {
        return mesh.lend_read_only(values, |_| Ok(()));
    }
    let peers = peers_in_rank_order(mesh);
    mesh.lend_read_only(&[], |loan: &ReadOnlyLoan<'_>| {
        pieces(values.len(), SEGMENT_BYTES).try_for_each(|range| {
            let result = &mut values[range.clone()];
            loan.read(range, &peers, |it| arithmetic.complete().fold_in_place(result, root, it))
        })
    })
}

#[inline]
pub fn reduce_scatter(
    wire: &mut impl Wire,
    arithmetic: Arithmetic,
    all: &[u8],
    mine: &mut [u8],
) -> Result<bool> {
    let Some(mesh) = lender(wire, mine.len()) else { return Ok(false) };
    let rank = mesh.rank();
    let offset = rank * mine.len();
    let peers = peers_in_rank_order(mesh);
    mesh.lend_read_only(all, |loan| {
        pieces(mine.len(), SEGMENT_BYTES).try_for_each(|range| {
            let source = offset + range.start..offset + range.end;
            loan.read(source.clone(), &peers, |theirs| {
                fold_apart(arithmetic.complete(), &mut mine[range], &all[source], rank, theirs);
            })
        })
    })
}

#[inline]
pub fn all_reduce(wire: &mut impl Wire, arithmetic: Arithmetic, values: &mut [u8]) -> Result<bool> {
    // This spares a small call a division.
    if values.len() < THREAD_BYTES_PER_RANK {
        return Ok(false);
    }
    let part_len = values.len() / wire.size();
    match lender(wire, part_len) {
        Some(mesh) if mesh.is_threads() || values.len() >= PROCESS_ALL_REDUCE_BYTES => {
            lend_and_fold(mesh, arithmetic, values)
        }
        _ => Ok(false),
    }
}

fn lend_and_fold(mesh: &mut Mesh, arithmetic: Arithmetic, values: &mut [u8]) -> Result<bool> {
    let rank = mesh.rank();
    let size = mesh.size();
    let threads = mesh.is_threads();
    let part_len = (SEGMENT_BYTES / size.next_power_of_two()).max(MIN_PART_BYTES);
    let parts = Parts::new(values.len(), size, part_len);
    let others = others(mesh);
    let fold =
        Fold { rank, peers: peers_in_rank_order(mesh), parts, reducer: arithmetic.complete() };
    mesh.lend(
        values,
        |loan| if threads { fold.and_write(loan) } else { fold.and_read(loan, others) },
    )
}

struct Fold {
    rank: usize,
    /// In rank order.
    peers: SmallVec<[usize; 8]>,
    parts: Parts,
    reducer: Reducer,
}

impl Fold {
    fn and_write(&self, loan: &mut Loan<'_>) -> Result<()> {
        let update = |mine: &mut [u8], theirs: &mut [&mut [u8]]| {
            for (index, block) in pieces(mine.len(), AHEAD).enumerate() {
                for theirs in theirs.iter() {
                    lines::claim(&theirs[piece(0..mine.len(), AHEAD, index + 1)]);
                }
                let result = &mut mine[block.clone()];
                match &*theirs {
                    [only] => {
                        self.reducer.fold_in_place(result, self.rank, &[&only[block.clone()]]);
                    }
                    all => {
                        let operands: SmallVec<[_; 8]> =
                            all.iter().map(|theirs| &theirs[block.clone()]).collect();
                        self.reducer.fold_in_place(result, self.rank, &operands);
                    }
                }
                for theirs in theirs.iter_mut() {
                    theirs[block.clone()].copy_from_slice(result);
                }
            }
        };
        // SAFETY: no other rank touches our parts, in any buffer, before the loan ends.
        (0..self.parts.segments).try_for_each(|segment| unsafe {
            loan.update(self.parts.of(self.rank, segment), &self.peers, update)
        })
    }

    fn and_read(
        &self,
        loan: &mut Loan<'_>,
        others: impl Iterator<Item = usize> + Clone,
    ) -> Result<()> {
        let Self { rank, ref peers, parts, reducer } = *self;
        for stage in 0..=parts.segments {
            if stage < parts.segments {
                // SAFETY: until our signal below, no peer reads our part of our buffer or writes it
                // in its own.
                unsafe {
                    loan.access(parts.of(rank, stage), peers, |mine, theirs| {
                        reducer.fold_in_place(mine, rank, theirs);
                    })?;
                };
                others.clone().try_for_each(|peer| loan.signal(peer))?;
            }
            for peer in others.clone().filter(|_| stage > 0) {
                loan.wait(peer)?;
                // SAFETY: the peer has signalled that it is done with this part, in its buffer and
                // in ours. The other ranks touch this part only in their own buffers and in the
                // peer's, which they read.
                unsafe { loan.copy_from(peer, parts.of(peer, stage - 1))? };
            }
        }
        Ok(())
    }
}
