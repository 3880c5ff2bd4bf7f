//! The [direct](super::direct) all-reduce, reading the peers' own buffers.
//!
//! For each segment, a rank folds its own part from all buffers into its own, and signals. Once a peer has signalled, it
//! copies that peer's part. A last signal says that it has stopped reading.

use rondel_status::Result;
use rondel_transport::Mesh;
use smallvec::SmallVec;

use super::direct::Parts;
use super::others;
use crate::call::Arithmetic;

/// A segment is copied while it is still in the folding rank's cache (`rondel bench all-reduce --group-buffers`).
const SEGMENT_BYTES: usize = 256 << 10;
const MIN_PART_BYTES: usize = 16 << 10;

pub fn all_reduce(mesh: &mut Mesh, arithmetic: Arithmetic, values: &mut [u8]) -> Result<bool> {
    let (rank, size, reducer, others) = (mesh.rank(), mesh.size(), arithmetic.complete(), others(mesh));
    let parts = Parts::new(values.len(), size, (SEGMENT_BYTES / size.next_power_of_two()).max(MIN_PART_BYTES));
    mesh.lend(values, |loan| {
        let in_order: SmallVec<[usize; 8]> = (0..size).filter(|&peer| peer != rank).collect();
        for stage in 0..=parts.segments {
            if stage < parts.segments {
                // SAFETY: until our signal below, no peer reads our part of our buffer or writes it in its own.
                unsafe {
                    loan.access(parts.of(rank, stage), &in_order, |mine, theirs| {
                        reducer.fold_in_place(mine, rank, theirs)
                    })?
                };
                others.clone().try_for_each(|peer| loan.signal(peer))?;
            }
            for peer in others.clone().filter(|_| stage > 0) {
                loan.wait(peer)?;
                // SAFETY: the peer has signalled that it is done with this part, in its buffer and in ours. The other
                // ranks touch this part only in their own buffers and in the peer's, which they read.
                unsafe {
                    loan.access(parts.of(peer, stage - 1), &[peer], |mine, theirs| mine.copy_from_slice(theirs[0]))?
                };
            }
        }
        others.clone().try_for_each(|peer| loan.signal(peer))?;
        others.clone().try_for_each(|peer| loan.wait(peer))
    })
}
