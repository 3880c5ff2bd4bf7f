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

use super::{Mesh, OFFER, READ_ONLY_OFFER};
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

/// A rank's buffer.
#[derive(Clone)]
struct Lent {
    start: *mut u8,
    len: usize,
    /// Keeps that of another process mapped.
    _map: Option<Arc<MmapRaw>>,
}

impl Lent {
    fn part(&self, range: Range<usize>) -> Option<*mut [u8]> {
        let start = self.start.wrapping_add(range.start);
        let is_inside = range.start <= range.end && range.end <= self.len;
        is_inside.then(|| std::ptr::slice_from_raw_parts_mut(start, range.len()))
    }
}

/// Every rank's buffer for one call: this rank's to write, and the others' to read, or among threads
/// to write too.
pub struct Loan<'a> {
    mesh: &'a mut Mesh,
    buffers: SmallVec<[Lent; 8]>,
    /// Whether it ended in good order. Otherwise the group fails, so that a late reader cannot meet
    /// a later loan.
    settled: bool,
}

/// Every rank's buffer for one call, which nobody writes.
#[derive(Debug)]
pub struct ReadOnlyLoan<'a>(&'a Loan<'a>);

impl Mesh {
    /// Runs `work` if every rank can read every other's `buffer` in place; all ranks agree on
    /// whether they can. It returns once all are done.
    ///
    /// If they cannot, the caller must next send a message to every rank and receive one from each.
    /// A rank with nothing to lend says so by those messages alone, so trying costs it nothing.
    pub fn lend(
        &mut self,
        buffer: &mut [u8],
        work: impl FnOnce(&mut Loan<'_>) -> Result<()>,
    ) -> Result<bool> {
        self.lend_as(OFFER, buffer, work)
    }

    /// Like [`lend`](Self::lend), for buffers that are only read. An empty one can always be lent.
    pub fn lend_read_only(
        &mut self,
        buffer: &[u8],
        work: impl FnOnce(&ReadOnlyLoan<'_>) -> Result<()>,
    ) -> Result<bool> {
        let buffer = std::ptr::from_ref(buffer).cast_mut();
        self.lend_as(READ_ONLY_OFFER, buffer, |loan| work(&ReadOnlyLoan(loan)))
    }

    /// A loan comes about only if all ranks give the same `tag`.
    fn lend_as(
        &mut self,
        tag: u64,
        buffer: *mut [u8],
        work: impl FnOnce(&mut Loan<'_>) -> Result<()>,
    ) -> Result<bool> {
        self.check()?;
        let own = Lent { start: buffer.cast(), len: buffer.len(), _map: None };
        let location = if self.is_threads() || own.len == 0 {
            Some([own.start.expose_provenance() as u64, 0, 0, 0])
        } else {
            self.mailbox.node.buffers.locate(own.start.addr(), own.len)
        };
        let Some([a, b, c, d]) = location else { return Ok(false) };
        let offer = [a, b, c, d, own.len as u64];

        // From here on, dropping the loan takes the buffer back.
        let buffers = SmallVec::from_elem(own, self.size());
        let mut loan = Loan { mesh: self, buffers, settled: false };
        let is_agreed = loan.negotiate(tag, offer)?;
        if is_agreed {
            work(&mut loan)?;
            loan.peers().try_for_each(|peer| loan.signal(peer))?;
            loan.peers().try_for_each(|peer| loan.wait(peer))?;
        }
        loan.settled = true;
        Ok(is_agreed)
    }
}

impl ReadOnlyLoan<'_> {
    /// Calls `read` with `range` of each of the `peers`' buffers, as [`Loan::access`] does.
    pub fn read(
        &self,
        range: Range<usize>,
        peers: &[usize],
        read: impl FnOnce(&[&[u8]]),
    ) -> Result<()> {
        // SAFETY: every rank has lent through a shared reference, so none writes during the loan.
        unsafe { self.0.read(range, peers, read) }
    }
}

impl Loan<'_> {
    fn pipe(&self, peer: usize) -> Option<&Pipe> {
        self.mesh.links[peer].as_ref()?.as_pipe()
    }

    fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        (self.mesh.rank() + 1..self.mesh.size()).chain(0..self.mesh.rank())
    }

    /// Returns whether every rank can reach every other's buffer.
    fn negotiate(&mut self, tag: u64, offer: Offer) -> Result<bool> {
        for peer in self.peers() {
            self.mesh.wait(peer, Want::default(), |_| Ok(true))?;
            if let Some(pipe) = self.pipe(peer) {
                pipe.flags().lend();
            }
            self.mesh.send_tagged(peer, tag, bytemuck::bytes_of(&offer))?;
        }
        let mut readable = true;
        for peer in self.peers() {
            if self.mesh.peek(peer, size_of::<Offer>())?.0 != tag {
                return Ok(false);
            }
            let offer = bytemuck::try_pod_read_unaligned(self.mesh.body(peer));
            self.mesh.release(peer);
            readable = readable && offer.ok().and_then(|offer| self.attach(peer, offer)).is_some();
        }
        // A process may be denied a mapping that the others get.
        if !self.mesh.is_threads() {
            let vote = [readable.into()];
            self.peers().try_for_each(|peer| self.mesh.send(peer, &vote))?;
            for peer in self.peers() {
                self.mesh.recv(peer, 1)?;
                readable &= self.mesh.body(peer) == [1];
                self.mesh.release(peer);
            }
        }
        Ok(readable)
    }

    fn attach(&mut self, peer: usize, [location @ .., len]: Offer) -> Option<()> {
        self.pipe(peer)?;
        let len = usize::try_from(len).ok()?;
        self.buffers[peer] = if self.mesh.is_threads() {
            let start = std::ptr::with_exposed_provenance_mut(location[0] as usize);
            Lent { start, len, _map: None }
        } else if len == 0 {
            Lent { start: std::ptr::dangling_mut(), len, _map: None }
        } else {
            let map = self.mesh.mappings.get(location)?;
            let offset = usize::try_from(location[3]).ok()?;
            offset.checked_add(len).filter(|&end| end <= map.len())?;
            Lent { start: map.as_mut_ptr().wrapping_add(offset), len, _map: Some(map) }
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
        let own = self.own(range.clone());
        // SAFETY: `lend` borrows this rank's buffer exclusively, and the caller rules out the rest.
        unsafe { self.read(range, peers, |theirs| access(&mut *own, theirs)) }
    }

    /// Overwrites `range` of this rank's buffer, which peers have read, with that of one peer's.
    ///
    /// # Safety
    /// As for [`access`](Self::access).
    pub unsafe fn copy_from(&mut self, peer: usize, range: Range<usize>) -> Result<()> {
        let mut stores = std::mem::take(&mut self.mesh.stores);
        // SAFETY: the caller's promise is the same.
        let outcome = unsafe {
            self.access(range, &[peer], |mine, theirs| stores.overwrite(mine, theirs[0]))
        };
        self.mesh.stores = stores;
        outcome
    }

    /// # Safety
    /// Meanwhile, none of the `peers` may write this range in its own buffer.
    unsafe fn read(
        &self,
        range: Range<usize>,
        peers: &[usize],
        read: impl FnOnce(&[&[u8]]),
    ) -> Result<()> {
        self.visit(range, peers, |parts| {
            // SAFETY: the caller rules out writes during the loan. For a process that has left the
            // call, see the race at the top of this file.
            read(&parts.iter().map(|&part| unsafe { &*part }).collect::<SmallVec<[_; 8]>>());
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
        let own = self.own(range.clone());
        self.visit(range, peers, |parts| {
            // SAFETY: each owner's `lend` borrows its buffer exclusively, and the caller rules out
            // all other access.
            let borrow = |&part: &*mut [u8]| unsafe { &mut *part };
            update(borrow(&own), &mut parts.iter().map(borrow).collect::<SmallVec<[_; 8]>>());
        })
    }

    fn own(&self, range: Range<usize>) -> *mut [u8] {
        self.buffers[self.mesh.rank()].part(range).expect("the range is inside the buffer")
    }

    /// Gives `work` the range in each of the `peers`' buffers. It stays there meanwhile: a thread's
    /// buffer is pinned, and a process's is mapped by us.
    fn visit(
        &self,
        range: Range<usize>,
        peers: &[usize],
        work: impl FnOnce(&[*mut [u8]]),
    ) -> Result<()> {
        assert!(!peers.contains(&self.mesh.rank()));
        let mut parts = SmallVec::<[_; 8]>::new();
        for &peer in peers {
            let too_short = || status!(DataLoss, "{} lent too few bytes", self.mesh.name(peer));
            parts.push(
                self.buffers[peer]
                    .part(range.clone())
                    .ok_or_else(|| self.mesh.fail(too_short()))?,
            );
        }
        let pins = Pins { loan: self, peers: if self.mesh.is_threads() { peers } else { &[] } };
        let flags = |peer| self.pipe(peer).expect("every lender has a pipe").flags();
        let mut absent = pins.peers.iter().find(|&&peer| !flags(peer).pin());
        if absent.is_none() {
            work(&parts);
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
            self.mesh.fail(status!(Internal, "it gave up a loan"));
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
        f.debug_struct("Loan").finish_non_exhaustive()
    }
}
