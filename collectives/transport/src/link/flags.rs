//! The protocol on the words that the two ends of a pipe share.
//!
//! **Messages.** Each side writes into its own [`DEPTH`] slots in turn. A slot is one cache line, whose
//! first word is its *flag*, so a tiny message arrives with the flag. That holds the message's number
//! and the writer's [`Receipt`], so that two sides that take turns never read each other's `Consumed`
//! word. A longer message is in one of the [buffers](super::buffers), which the slot names.
//!
//! **Sleep.** A sleeper sets its `Asleep` word, fences, and looks again. A side that publishes or
//! consumes fences and then reads that word. So one of the two sees the other, and no wake-up is
//! lost.
//!
//! **Closing.** A side that leaves sets its `Closed` word, and wakes the other as a message would. The
//! other looks for a message once more after it has seen that word, so that it misses none.
//!
//! **Loans.** A side opens its `Loan` word while the other may read its caller's memory. A thread
//! *pins* the loan around each bounded access, and the owner does not leave while it is pinned. A
//! process cannot be waited for, since it may be stopped; it reads, and then checks that the loan
//! is still open.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use rondel_sync::atomic::fence;

use super::buffers::{BUFFERS, Buffers, Extent};
use super::{Closed, DEPTH, Want};

/// A word that belongs to one side.
#[derive(Clone, Copy)]
pub enum Word {
    Flag(usize),
    Consumed,
    Asleep,
    Closed,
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

/// What a side has consumed.
#[derive(Clone, Copy, Default)]
struct Receipt {
    /// How many messages. It wraps around, which is sound since `DEPTH` divides its range.
    count: u16,
    /// Four bits for each of the peer's slots: one more than the buffer that was given for the last
    /// message in it, or zero if that had none.
    repaid: u16,
}

const _: () = assert!(4 * DEPTH <= 16 && BUFFERS < 16);

impl Receipt {
    #[inline]
    fn from_bits(bits: u64) -> Self {
        Self { count: bits as u16, repaid: (bits >> 16) as u16 }
    }

    #[inline]
    fn to_bits(self) -> u64 {
        u64::from(self.repaid) << 16 | u64::from(self.count)
    }

    #[inline]
    fn add(&mut self, buffer: Option<usize>) {
        let shift = 4 * slot(self.count);
        let nibble = buffer.map_or(0, |buffer| buffer as u16 + 1);
        self.repaid = self.repaid & !(0xf << shift) | nibble << shift;
        self.count = self.count.wrapping_add(1);
    }

    /// The buffer that was given for one of the last [`DEPTH`] messages.
    #[inline]
    fn buffer_for(self, message: u16) -> Option<usize> {
        let nibble = usize::from(self.repaid >> (4 * slot(message)) & 0xf);
        nibble.checked_sub(1).filter(|&buffer| buffer < BUFFERS)
    }
}

#[inline]
fn slot(message: u16) -> usize {
    usize::from(message) % DEPTH
}

/// The parts of a flag, above the receipt.
const NUMBER_SHIFT: u32 = 32;
const TAG_SHIFT: u32 = 48;

/// One side's view.
pub struct Flags<W> {
    pub words: W,
    pub side: usize,
    pub buffers: Buffers,
    sent: u16,
    /// How many of the messages sent are known to be consumed.
    acknowledged: u16,
    consumed: Receipt,
}

impl<W: Words> Flags<W> {
    /// `capacity` is the size of a buffer.
    pub fn new(words: W, side: usize, capacity: usize) -> Self {
        let buffers = Buffers::new(side, capacity);
        Self { words, side, buffers, sent: 0, acknowledged: 0, consumed: Receipt::default() }
    }

    pub fn peer(&self) -> usize {
        1 - self.side
    }

    /// The slot to write next, if the peer has finished reading it.
    #[inline]
    pub fn vacant_slot(&mut self) -> Option<usize> {
        if self.unacknowledged(self.acknowledged) >= DEPTH {
            // Acquire: the peer's reads of the slot and the buffer come before our writes.
            let receipt = self.words.load(self.peer(), Word::Consumed, Acquire);
            self.acknowledge(Receipt::from_bits(receipt));
        }
        (self.unacknowledged(self.acknowledged) < DEPTH).then_some(slot(self.sent))
    }

    #[inline]
    fn unacknowledged(&self, acknowledged: u16) -> usize {
        self.sent.wrapping_sub(acknowledged).into()
    }

    /// A receipt in a flag may be older than one that has been seen.
    #[inline]
    fn acknowledge(&mut self, receipt: Receipt) {
        while self.unacknowledged(receipt.count) < self.unacknowledged(self.acknowledged) {
            if let Some(buffer) = receipt.buffer_for(self.acknowledged) {
                self.buffers.put(buffer);
            }
            self.acknowledged = self.acknowledged.wrapping_add(1);
        }
    }

    /// Publishes the vacant slot, with a tag of the caller's. Returns whether the peer must be woken.
    #[inline]
    pub fn publish(&mut self, tag: u8) -> bool {
        let slot = slot(self.sent);
        self.sent = self.sent.wrapping_add(1);
        let flag = u64::from(tag) << TAG_SHIFT
            | u64::from(self.sent) << NUMBER_SHIFT
            | self.consumed.to_bits();
        self.words.store(self.side, Word::Flag(slot), flag, Release);
        self.rouse(WANTS_MESSAGE)
    }

    /// The peer's slot and the tag of the next message, if it has come.
    #[inline]
    fn arrived(&mut self) -> Option<(usize, u8)> {
        let slot = slot(self.consumed.count);
        // Acquire: orders the message's contents, and the reads that the receipt speaks of.
        let flag = self.words.load(self.peer(), Word::Flag(slot), Acquire);
        if (flag >> NUMBER_SHIFT) as u16 != self.consumed.count.wrapping_add(1) {
            return None;
        }
        self.acknowledge(Receipt::from_bits(flag));
        Some((slot, (flag >> TAG_SHIFT) as u8))
    }

    /// Like [`arrived`](Self::arrived), but fails once the peer has closed and all has been received.
    #[inline]
    pub fn next_message(&mut self) -> Result<Option<(usize, u8)>, Closed> {
        match self.arrived() {
            None if self.has_peer_closed() => self.arrived().map(Some).ok_or(Closed),
            message => Ok(message),
        }
    }

    /// Says that this side does no more. Returns whether the peer must be woken.
    pub fn close(&self) -> bool {
        self.words.store(self.side, Word::Closed, 1, Release);
        self.rouse(WANTS_MESSAGE | WANTS_ROOM)
    }

    #[inline]
    pub fn has_peer_closed(&self) -> bool {
        // Acquire: its flags then show all that it has sent.
        self.words.load(self.peer(), Word::Closed, Acquire) != 0
    }

    /// Frees the slot of the message that arrived, and swaps its buffer if it has one. Returns whether
    /// the peer must be woken.
    #[inline]
    pub fn consume(&mut self, body: Option<Extent>) -> bool {
        let repaid = body.map(|body| self.buffers.swap(body));
        self.consumed.add(repaid);
        self.words.store(self.side, Word::Consumed, self.consumed.to_bits(), Release);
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
