//! The [direct](super::direct) all-reduce, on the peers' own buffers.
//!
//! A process may only read its peers. For each segment, it folds its own part from all buffers into
//! its own, and signals. Once a peer has signalled, it copies that peer's part. A thread writes its
//! part's result straight into all buffers, so each line changes cores once. Either way, a last
//! signal says that the rank is done with the others'.

use rondel_simd::Reducer;
use rondel_status::Result;
use rondel_transport::{Loan, Mesh};
use smallvec::SmallVec;

use super::direct::Parts;
use super::lines::{self, AHEAD};
use super::{others, piece, pieces};
use rondel_collective_call::Arithmetic;

/// A segment is copied while it is still in the folding rank's cache
/// (`rondel bench all-reduce --group-buffers`).
const SEGMENT_BYTES: usize = 256 << 10;
const MIN_PART_BYTES: usize = 16 << 10;
/// From these many bytes for each rank, working in place pays for its signals.
const THREAD_BYTES_PER_RANK: usize = 2 << 10;
const PROCESS_BYTES_PER_RANK: usize = 16 << 10;

#[inline]
pub fn pays(mesh: &Mesh, bytes: usize) -> bool {
    let least = if mesh.is_threads() { THREAD_BYTES_PER_RANK } else { PROCESS_BYTES_PER_RANK };
    bytes >= least * mesh.size() && mesh.topology().host_sizes().len() == 1
}

pub fn all_reduce(mesh: &mut Mesh, arithmetic: Arithmetic, values: &mut [u8]) -> Result<bool> {
    let rank = mesh.rank();
    let size = mesh.size();
    let threads = mesh.is_threads();
    let part_len = (SEGMENT_BYTES / size.next_power_of_two()).max(MIN_PART_BYTES);
    let parts = Parts::new(values.len(), size, part_len);
    let others = others(mesh);
    mesh.lend(values, |loan| {
        let peers = (0..size).filter(|&peer| peer != rank).collect();
        let fold = Fold { rank, peers, parts, reducer: arithmetic.complete() };
        if threads { fold.and_write(loan) } else { fold.and_read(loan, others.clone()) }?;
        others.clone().try_for_each(|peer| loan.signal(peer))?;
        others.clone().try_for_each(|peer| loan.wait(peer))
    })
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
        // SAFETY: no other rank touches our parts, in any buffer, before our last signal.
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
                unsafe {
                    loan.access(parts.of(peer, stage - 1), &[peer], |mine, theirs| {
                        lines::copy(mine, theirs[0]);
                    })?;
                };
            }
        }
        Ok(())
    }
}
