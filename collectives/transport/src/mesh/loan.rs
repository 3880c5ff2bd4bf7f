//! Ranks on one host read each other's buffers in place, which saves the copy into a link.
//!
//! A thread reads and writes any buffer by its address. A process maps a
//! [`SharedBuffer`](crate::SharedBuffer), read-only. [`flags`](crate::link::flags) says how an
//! access stays within its loan.
//!
//! # A race that is accepted
//! A process cannot make its peer wait, since it may be stopped at any moment. So it reads first,
//! and checks afterwards that the loan was still open, as the reader of a sequence lock does. If the
//! owner has failed and left the call meanwhile, it may have written the bytes under the reader's
//! `&[u8]`. By Rust's memory model that is a data race, and so undefined. We rely on three facts:
//!
//! - The writer is another process, through a mapping that the compiler cannot see.
//! - The bytes only pass through arithmetic and copies, on types of which every pattern is valid.
//!   No index, length or address depends on them.
//! - The check then fails the call, whose output is unspecified.
//!
//! Threads have no such race: they pin the loan, and its owner waits for them.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};
use rondel_status::{Result, status};
use smallvec::SmallVec;

use super::{Mesh, OFFER};
use crate::link::{Pipe, Want};
use crate::memory::Location;
use crate::sys;

/// The most buffers of other processes that stay mapped. Their owners free the pages, so a stale
/// one costs little.
const MAX_MAPPINGS: usize = 512;

/// A [`Location`], or a thread's address, and then the length.
type Offer = [u64; 5];

/// Other processes' buffers by process and inode, most recently used first. `None` remembers a
/// refusal.
#[derive(Default)]
pub struct Mappings(VecDeque<([u64; 2], Option<Arc<MmapRaw>>)>);

impl Mappings {
    fn get(&mut self, [process, fd, inode, _]: Location) -> Option<Arc<MmapRaw>> {
        let known = self
            .0
            .iter()
            .position(|(key, _)| *key == [process, inode])
            .and_then(|index| self.0.remove(index));
        let open = || {
            let file = sys::open_memory_of(process, fd, inode)?;
            MmapOptions::new()
                .len(sys::memory_len(&file)?)
                .populate()
                .map_raw_read_only(&file)
                .ok()
                .map(Arc::new)
        };
        let map = known.map_or_else(open, |(_, map)| map);
        self.0.truncate(MAX_MAPPINGS - 1);
        self.0.push_front(([process, inode], map.clone()));
        map
    }
}

/// A rank's buffer, and what keeps it mapped.
type Lent = (*mut u8, Option<Arc<MmapRaw>>);

/// Every rank's buffer for one call, all of one length: this rank's to write, and the others' to
/// read, or among threads to write too.
pub struct Loan<'a> {
    mesh: &'a mut Mesh,
    len: usize,
    buffers: SmallVec<[Lent; 8]>,
    /// Whether it ended in good order. Otherwise the group fails, so that a late reader cannot meet
    /// a later loan.
    settled: bool,
}

impl Mesh {
    /// Runs `work` if every rank can read every other's `buffer` in place; all ranks agree on
    /// whether they can. The buffers must be equally long, and `work` must learn that no peer uses
    /// them any more before it succeeds.
    ///
    /// If they cannot, the caller must next send a message to every rank and receive one from each.
    /// A rank with nothing to lend says so by those messages alone, so trying costs it nothing.
    pub fn lend(
        &mut self,
        buffer: &mut [u8],
        work: impl FnOnce(&mut Loan<'_>) -> Result<()>,
    ) -> Result<bool> {
        self.check()?;
        let rank = self.rank();
        let size = self.size();
        let len = buffer.len();
        let threads = self.is_threads();
        let peers = || (rank + 1..size).chain(0..rank);
        let located = (!threads).then(|| self.mailbox.node.buffers.locate(buffer)).flatten();
        let start = buffer.as_mut_ptr();
        let address = [start.expose_provenance() as u64, 0, 0, 0];
        let Some([a, b, c, d]) = located.or(threads.then_some(address)) else { return Ok(false) };

        // From here on, dropping the loan takes the buffer back.
        let mut loan = Loan {
            mesh: self,
            len,
            buffers: SmallVec::from_elem((start, None), size),
            settled: false,
        };
        for peer in peers() {
            loan.mesh.wait(peer, Want::default(), |_| Ok(true))?;
            if let Some(pipe) = loan.pipe(peer) {
                pipe.flags().lend();
            }
            loan.mesh.send_tagged(peer, OFFER, bytemuck::bytes_of(&[a, b, c, d, len as u64]))?;
        }
        let mut readable = true;
        for peer in peers() {
            if loan.mesh.peek(peer, size_of::<Offer>())?.0 != OFFER {
                loan.settled = true;
                return Ok(false);
            }
            let offer = bytemuck::try_pod_read_unaligned(loan.mesh.body(peer));
            loan.mesh.release(peer);
            readable = readable && offer.ok().and_then(|offer| loan.attach(peer, offer)).is_some();
        }
        // A process may be denied a mapping that the others get.
        if !threads {
            let vote = [readable.into()];
            peers().try_for_each(|peer| loan.mesh.send(peer, &vote))?;
            for peer in peers() {
                loan.mesh.recv(peer, 1)?;
                readable &= loan.mesh.body(peer) == [1];
                loan.mesh.release(peer);
            }
        }
        if readable {
            work(&mut loan)?;
        }
        loan.settled = true;
        Ok(readable)
    }
}

impl Loan<'_> {
    fn pipe(&self, peer: usize) -> Option<&Pipe> {
        self.mesh.links[peer].as_ref()?.as_pipe()
    }

    fn attach(&mut self, peer: usize, [location @ .., len]: Offer) -> Option<()> {
        self.pipe(peer).filter(|_| len == self.len as u64)?;
        self.buffers[peer] = if self.mesh.is_threads() {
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
        self.mesh.send(peer, &[])
    }

    /// Waits for a peer's next [`signal`](Self::signal).
    pub fn wait(&mut self, peer: usize) -> Result<()> {
        self.mesh.recv(peer, 0).map(|()| self.mesh.release(peer))
    }

    /// Calls `access` with `range` of this rank's buffer and of each of the `peers`'. Keep the
    /// range to a fraction of a millisecond's work: a thread that has failed waits for it. An error
    /// means that a peer had left the call.
    ///
    /// # Safety
    /// The algorithm's signals must ensure that meanwhile no peer reads this range of this rank's
    /// buffer, and none of the `peers` writes it in its own.
    pub unsafe fn access(
        &mut self,
        range: Range<usize>,
        peers: &[usize],
        access: impl FnOnce(&mut [u8], &[&[u8]]),
    ) -> Result<()> {
        let rank = self.mesh.rank();
        let len = range.len();
        self.visit(range, peers, |at| {
            // SAFETY: the caller rules out writes during the loan. For a process that has left the
            // call, see the race at the top of this file.
            let theirs: SmallVec<[&[u8]; 8]> = peers
                .iter()
                .map(|&peer| unsafe { std::slice::from_raw_parts(at(peer), len) })
                .collect();
            // SAFETY: `lend` borrows this buffer exclusively, and the caller rules out peers'
            // reads.
            access(unsafe { std::slice::from_raw_parts_mut(at(rank), len) }, &theirs);
        })
    }

    /// As [`access`](Self::access), but the peers' ranges can be written too.
    ///
    /// # Safety
    /// The `peers` must differ, and meanwhile no other rank may touch this range in any of these
    /// buffers.
    ///
    /// # Panics
    /// Unless the ranks [are threads](Mesh::is_threads).
    pub unsafe fn update(
        &mut self,
        range: Range<usize>,
        peers: &[usize],
        update: impl FnOnce(&mut [u8], &mut [&mut [u8]]),
    ) -> Result<()> {
        assert!(self.mesh.is_threads(), "a process only reads its peers");
        let rank = self.mesh.rank();
        let len = range.len();
        self.visit(range, peers, |at| {
            // SAFETY: each owner's `lend` borrows its buffer exclusively, and the caller rules out
            // all other access.
            let part = |rank: usize| unsafe { std::slice::from_raw_parts_mut(at(rank), len) };
            update(
                part(rank),
                &mut peers.iter().map(|&peer| part(peer)).collect::<SmallVec<[_; 8]>>(),
            );
        })
    }

    /// Tells `work` where the range starts in a rank's buffer. The range is inside this rank's and
    /// each of the `peers`', and stays there meanwhile: a thread's buffer is pinned, and a
    /// process's is mapped by us.
    fn visit(
        &self,
        range: Range<usize>,
        peers: &[usize],
        work: impl FnOnce(&dyn Fn(usize) -> *mut u8),
    ) -> Result<()> {
        assert!(
            range.start <= range.end && range.end <= self.len && !peers.contains(&self.mesh.rank())
        );
        let pins = Pins { loan: self, peers: if self.mesh.is_threads() { peers } else { &[] } };
        let flags = |peer| self.pipe(peer).expect("every lender has a pipe").flags();
        let mut absent = pins.peers.iter().find(|&&peer| !flags(peer).pin());
        if absent.is_none() {
            work(&|rank| self.buffers[rank].0.wrapping_add(range.start));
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
        for pipe in self.peers.iter().filter_map(|&peer| self.loan.pipe(peer)) {
            pipe.flags().unpin();
        }
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        if !self.settled {
            self.mesh.fail(status!(Internal, "{} gave up", self.mesh.name(self.mesh.rank())));
        }
        let threads = self.mesh.is_threads();
        for pipe in (0..self.buffers.len()).filter_map(|peer| self.pipe(peer)) {
            while !pipe.flags().reclaim() && threads {
                std::thread::yield_now();
            }
        }
    }
}

impl fmt::Debug for Loan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loan").field("len", &self.len).finish_non_exhaustive()
    }
}
