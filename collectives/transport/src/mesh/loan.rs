//! Ranks on one host read each other's buffers in place, which saves the copy into a link.
//!
//! A thread reads any buffer by its address. A process maps a [`SharedBuffer`](crate::SharedBuffer), read-only. Nobody
//! ever writes to another's memory. [`flags`](crate::link::flags) says how a read stays within its loan.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};
use rondel_status::Result;
use smallvec::SmallVec;

use super::Mesh;
use crate::link::Pipe;
use crate::memory::Location;
use crate::sys;

/// The most buffers of other processes that stay mapped. Their owners free the pages, so a stale one costs little.
const MAX_MAPPINGS: usize = 512;

/// Other processes' buffers by process and inode, most recently used first. `None` remembers a refusal.
#[derive(Default)]
pub struct Mappings(VecDeque<([u64; 2], Option<Arc<MmapRaw>>)>);

impl Mappings {
    fn get(&mut self, [process, fd, inode, _]: Location) -> Option<Arc<MmapRaw>> {
        let known = self.0.iter().position(|(key, _)| *key == [process, inode]).and_then(|index| self.0.remove(index));
        let open = || {
            let file = sys::open_memory_of(process, fd, inode)?;
            MmapOptions::new().len(sys::memory_len(&file)?).populate().map_raw_read_only(&file).ok().map(Arc::new)
        };
        let map = known.map_or_else(open, |(_, map)| map);
        self.0.truncate(MAX_MAPPINGS - 1);
        self.0.push_front(([process, inode], map.clone()));
        map
    }
}

/// Every rank's buffer for one call, all of one length: this rank's to write, and the others' to read.
pub struct Loan<'a> {
    mesh: &'a mut Mesh,
    len: usize,
    /// Each rank's buffer, and what keeps it mapped.
    buffers: SmallVec<[(*mut u8, Option<Arc<MmapRaw>>); 8]>,
}

impl Mesh {
    /// Runs `work` if every rank can read every other's `buffer` in place; all ranks agree on whether they can. It
    /// starts by exchanging a message with every rank, and the buffers must be equally long.
    ///
    /// `work` may fail at any point. If it succeeds, it must have learnt that no peer will read any more.
    pub fn lend(&mut self, buffer: &mut [u8], work: impl FnOnce(&mut Loan<'_>) -> Result<()>) -> Result<bool> {
        let (rank, size, len, threads) = (self.rank(), self.size(), buffer.len(), self.mailbox.node.is_threads());
        let peers = || (1..size).map(move |distance| (rank + distance) % size);
        let located = (!threads).then(|| self.mailbox.node.buffers.locate(buffer)).flatten();
        let start = buffer.as_mut_ptr();
        let location = if threads { Some([start.expose_provenance() as u64, 0, 0, 0]) } else { located };
        let offer = location.map(|location| location.map(u64::to_le));

        // From here on, dropping the loan takes the buffer back.
        let mut loan = Loan { mesh: self, len, buffers: SmallVec::from_elem((start, None), size) };
        for peer in peers() {
            loan.mesh.connect(peer)?;
            loan.pipe(peer).inspect(|pipe| pipe.flags().lend());
            loan.mesh.send(peer, len as u64, bytemuck::cast_slice(offer.as_slice()))?;
        }
        let (mut all_offer, mut readable) = (offer.is_some(), true);
        for peer in peers() {
            let same_len = loan.mesh.peek(peer, size_of::<Location>())? == len as u64;
            let theirs = bytemuck::try_pod_read_unaligned::<Location>(loan.mesh.body(peer)).ok().filter(|_| same_len);
            loan.mesh.release(peer);
            all_offer &= theirs.is_some();
            readable = readable
                && all_offer
                && theirs.and_then(|theirs| loan.attach(peer, theirs.map(u64::from_le))).is_some();
        }
        if all_offer && !threads {
            let vote = readable.into();
            peers().try_for_each(|peer| loan.mesh.send(peer, vote, &[]))?;
            for peer in peers() {
                readable &= loan.mesh.recv(peer, 0)? == 1;
                loan.mesh.release(peer);
            }
        }
        if readable {
            work(&mut loan)?;
        }
        Ok(readable)
    }

    fn connect(&mut self, peer: usize) -> Result<()> {
        self.wait(peer, crate::link::Want::default(), |_| Ok(true))
    }
}

impl Loan<'_> {
    fn pipe(&self, peer: usize) -> Option<&Pipe> {
        self.mesh.links[peer].as_ref()?.as_pipe()
    }

    fn attach(&mut self, peer: usize, location: Location) -> Option<()> {
        self.pipe(peer)?;
        self.buffers[peer] = if self.mesh.mailbox.node.is_threads() {
            (std::ptr::with_exposed_provenance_mut(location[0] as usize), None)
        } else {
            let map = self.mesh.mappings.get(location)?;
            let offset = usize::try_from(location[3])
                .ok()
                .filter(|&offset| offset <= map.len() && self.len <= map.len() - offset)?;
            (map.as_mut_ptr().wrapping_add(offset), Some(map))
        };
        Some(())
    }

    /// Tells a peer that this rank has reached its next step. What it wrote before is then visible.
    pub fn signal(&mut self, peer: usize) -> Result<()> {
        self.mesh.send(peer, 0, &[])
    }

    /// Waits for a peer's next [`signal`](Self::signal).
    pub fn wait(&mut self, peer: usize) -> Result<()> {
        self.mesh.recv(peer, 0).map(|_| self.mesh.release(peer))
    }

    /// Calls `access` with `range` of this rank's buffer and of each of the `peers`'. Keep the range to a fraction of
    /// a millisecond's work: a thread that has failed waits for it. An error means that a peer had left the call.
    ///
    /// # Safety
    /// The algorithm's signals must ensure that meanwhile no peer reads this range of this rank's buffer, and none of
    /// the `peers` writes it in its own.
    pub unsafe fn access(
        &mut self,
        range: Range<usize>,
        peers: &[usize],
        access: impl FnOnce(&mut [u8], &[&[u8]]),
    ) -> Result<()> {
        assert!(range.start <= range.end && range.end <= self.len && !peers.contains(&self.mesh.rank()));
        let pins = Pins { loan: self, peers: if self.mesh.mailbox.node.is_threads() { peers } else { &[] } };
        let flags = |peer| self.pipe(peer).expect("every lender has a pipe").flags();
        let mut absent = pins.peers.iter().filter(|&&peer| !flags(peer).pin()).last();
        if absent.is_none() {
            let at = |rank: usize| self.buffers[rank].0.wrapping_add(range.start);
            // SAFETY: the range is inside each buffer. A thread's is pinned, and a process's stays mapped by us. The
            // caller rules out writes during the loan. A process that has left the call may be writing, and then what
            // was read is discarded below; any bytes are valid.
            let theirs: SmallVec<[&[u8]; 8]> =
                peers.iter().map(|&peer| unsafe { std::slice::from_raw_parts(at(peer), range.len()) }).collect();
            // SAFETY: `lend` borrows this buffer exclusively, and the caller rules out peers' reads.
            access(unsafe { std::slice::from_raw_parts_mut(at(self.mesh.rank()), range.len()) }, &theirs);
            absent = peers.iter().find(|&&peer| !flags(peer).still_lent());
        }
        drop(pins);
        absent.map_or(Ok(()), |&peer| Err(self.mesh.closed(peer, None)))
    }
}

/// Unpins even if the access panics.
struct Pins<'a> {
    loan: &'a Loan<'a>,
    peers: &'a [usize],
}

impl Drop for Pins<'_> {
    fn drop(&mut self) {
        self.peers.iter().filter_map(|&peer| self.loan.pipe(peer)).for_each(|pipe| pipe.flags().unpin());
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        let threads = self.mesh.mailbox.node.is_threads();
        for pipe in (0..self.buffers.len()).filter_map(|peer| self.pipe(peer)) {
            while !pipe.flags().reclaim() && threads {
                std::thread::yield_now();
            }
        }
    }
}
