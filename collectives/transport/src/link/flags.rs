//! The protocol on the words that the two ends of a pipe share.
//!
//! **Messages.** Each side writes into its own [`DEPTH`] slots in turn. A slot's *flag* is the
//! first word of its first cache line, so a tiny message arrives with the flag. It holds the
//! message's number, its length, and how many messages the writer has consumed, so that two sides
//! that take turns never read each other's `Consumed` word.
//!
//! **Sleep.** A sleeper sets its `Asleep` word, fences, and looks again. A side that publishes or
//! consumes fences and then reads that word. So one of the two sees the other, and no wake-up is
//! lost.
//!
//! **Loans.** A side opens its `Loan` word while the other may read its caller's memory. A thread
//! *pins* the loan around each bounded access, and the owner does not leave while it is pinned. A
//! process cannot be waited for, since it may be stopped; it reads, and then checks that the loan
//! is still open.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use rondel_sync::atomic::fence;

use super::{DEPTH, Want};

/// A word that belongs to one side.
#[derive(Clone, Copy)]
pub enum Word {
    Flag(usize),
    Consumed,
    Asleep,
    Loan,
}

/// Where the words are: in a mapping, or among loom's atomics. All start at zero.
pub trait Words {
    fn load(&self, side: usize, word: Word, order: Ordering) -> u64;
    fn store(&self, side: usize, word: Word, value: u64, order: Ordering);
    fn fetch_and(&self, side: usize, word: Word, mask: u64, order: Ordering) -> u64;
    fn fetch_or(&self, side: usize, word: Word, bits: u64, order: Ordering) -> u64;
}

const WANTS_MESSAGE: u64 = 1;
const WANTS_ROOM: u64 = 2;
const OPEN: u64 = 1;
const PINNED: u64 = 2;

/// One side's view. The counters wrap around, which is sound since `DEPTH` divides their range.
pub struct Flags<W> {
    pub words: W,
    pub side: usize,
    sent: u16,
    /// How many of the messages sent are known to be consumed.
    acknowledged: u16,
    consumed: u16,
}

impl<W: Words> Flags<W> {
    pub fn new(words: W, side: usize) -> Self {
        Self { words, side, sent: 0, acknowledged: 0, consumed: 0 }
    }

    pub fn peer(&self) -> usize {
        1 - self.side
    }

    /// The slot to write next, if the peer has finished reading it.
    #[inline]
    pub fn vacant_slot(&mut self) -> Option<usize> {
        if self.unacknowledged(self.acknowledged) >= DEPTH {
            // Acquire: the peer's reads of the slot come before our writes.
            self.acknowledged = self.words.load(self.peer(), Word::Consumed, Acquire) as u16;
        }
        (self.unacknowledged(self.acknowledged) < DEPTH).then_some(usize::from(self.sent) % DEPTH)
    }

    fn unacknowledged(&self, acknowledged: u16) -> usize {
        self.sent.wrapping_sub(acknowledged).into()
    }

    /// Publishes the vacant slot. Returns whether the peer must be woken.
    #[inline]
    pub fn publish(&mut self, len: u32) -> bool {
        let slot = usize::from(self.sent) % DEPTH;
        self.sent = self.sent.wrapping_add(1);
        let flag = u64::from(len) << 32 | u64::from(self.consumed) << 16 | u64::from(self.sent);
        self.words.store(self.side, Word::Flag(slot), flag, Release);
        self.rouse(WANTS_MESSAGE)
    }

    /// The peer's slot and length of the next message, if it has come.
    #[inline]
    pub fn arrived(&mut self) -> Option<(usize, usize)> {
        let slot = usize::from(self.consumed) % DEPTH;
        // Acquire: orders the slot's contents, and the reads that the acknowledgement speaks of.
        let flag = self.words.load(self.peer(), Word::Flag(slot), Acquire);
        if flag as u16 != self.consumed.wrapping_add(1) {
            return None;
        }
        let acknowledged = (flag >> 16) as u16;
        if self.unacknowledged(acknowledged) < self.unacknowledged(self.acknowledged) {
            self.acknowledged = acknowledged;
        }
        Some((slot, (flag >> 32) as usize))
    }

    /// Frees the slot of the message that arrived. Returns whether the peer must be woken.
    #[inline]
    pub fn consume(&mut self) -> bool {
        self.consumed = self.consumed.wrapping_add(1);
        self.words.store(self.side, Word::Consumed, self.consumed.into(), Release);
        self.rouse(WANTS_ROOM)
    }

    #[inline]
    fn rouse(&self, reason: u64) -> bool {
        fence(Ordering::SeqCst);
        self.words.load(self.peer(), Word::Asleep, Relaxed) & reason != 0
            && self.words.fetch_and(self.peer(), Word::Asleep, 0, Relaxed) != 0
    }

    /// Asks to be woken. The caller must look once more before it sleeps.
    pub fn doze(&self, want: Want) {
        let reasons =
            if want.message { WANTS_MESSAGE } else { 0 } | if want.room { WANTS_ROOM } else { 0 };
        self.words.fetch_or(self.side, Word::Asleep, reasons, Relaxed);
        fence(Ordering::SeqCst);
    }

    pub fn wake_up(&self) {
        self.words.fetch_and(self.side, Word::Asleep, 0, Relaxed);
    }

    /// Lets the peer read. The message that tells it where publishes this.
    pub fn lend(&self) {
        self.words.fetch_or(self.side, Word::Loan, OPEN, Relaxed);
    }

    /// Ends the loan. Returns whether the memory is ours again; otherwise it is pinned, and the
    /// caller repeats.
    pub fn reclaim(&self) -> bool {
        // Acquire: a thread's accesses come before our later ones. The fence: a process that sees
        // one of those writes also sees the loan closed.
        let pinned = self.words.fetch_and(self.side, Word::Loan, !OPEN, Acquire) & PINNED != 0;
        fence(Release);
        !pinned
    }

    /// Returns whether the peer's memory may be read. Either way, [`unpin`](Self::unpin) must
    /// follow.
    pub fn pin(&self) -> bool {
        self.words.fetch_or(self.peer(), Word::Loan, PINNED, Relaxed) & OPEN != 0
    }

    pub fn unpin(&self) {
        self.words.fetch_and(self.peer(), Word::Loan, !PINNED, Release);
    }

    /// Whether all that was read of the peer's memory so far was read during the loan.
    pub fn still_lent(&self) -> bool {
        fence(Acquire);
        self.words.load(self.peer(), Word::Loan, Relaxed) & OPEN != 0
    }
}
