//! A link in memory that two threads or two processes share. [`flags`](super::flags) has the
//! protocol.
//!
//! Each side owns half of the memory: its control words, each on a pair of cache lines, then its
//! slots. A slot starts with the flag and the head. A body that fits in the rest of that line goes
//! there; a longer one starts on the next.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use rondel_sync::Mutex;
use socket2::Socket;

use super::flags::{Flags, Word, Words};
use super::{Closed, DEPTH, Head, Link, Want};
use crate::sys::{self, Waker, Watch};

const LINE: usize = 64;
/// Processors fetch lines in pairs.
const SPACING: usize = 2 * LINE;
const CONTROL_BYTES: usize = 3 * SPACING;
const HEAD_AT: usize = size_of::<u64>();
const INLINE_AT: usize = HEAD_AT + size_of::<Head>();

/// A mapping of at least `Memory::len(max_message)` bytes.
#[derive(Clone)]
pub struct Memory {
    map: Arc<MmapRaw>,
    max_message: usize,
}

impl Memory {
    fn stride(max_message: usize) -> usize {
        max_message.next_multiple_of(SPACING) + SPACING
    }

    fn len(max_message: usize) -> usize {
        2 * (CONTROL_BYTES + DEPTH * Self::stride(max_message))
    }

    #[inline]
    fn at(&self, side: usize, word: Word) -> *mut u8 {
        let offset = match word {
            Word::Consumed => 0,
            Word::Asleep => SPACING,
            Word::Loan => 2 * SPACING,
            Word::Flag(slot) => CONTROL_BYTES + slot % DEPTH * Self::stride(self.max_message),
        };
        self.map.as_mut_ptr().wrapping_add(side % 2 * Self::len(self.max_message) / 2 + offset)
    }

    #[inline]
    fn word(&self, side: usize, word: Word) -> &AtomicU64 {
        // SAFETY: the address is aligned and inside the mapping, which `self` keeps. Words are only
        // used atomically.
        unsafe { AtomicU64::from_ptr(self.at(side, word).cast()) }
    }
}

impl Words for Memory {
    #[inline]
    fn load(&self, side: usize, word: Word, order: Ordering) -> u64 {
        self.word(side, word).load(order)
    }

    #[inline]
    fn store(&self, side: usize, word: Word, value: u64, order: Ordering) {
        self.word(side, word).store(value, order);
    }

    #[inline]
    fn fetch_and(&self, side: usize, word: Word, mask: u64, order: Ordering) -> u64 {
        self.word(side, word).fetch_and(mask, order)
    }

    #[inline]
    fn fetch_or(&self, side: usize, word: Word, bits: u64, order: Ordering) -> u64 {
        self.word(side, word).fetch_or(bits, order)
    }
}

fn body_at(len: usize) -> usize {
    if len <= LINE - INLINE_AT { INLINE_AT } else { LINE }
}

/// How a sleeping side is woken, and learns that the other has gone.
enum Notifier {
    /// The kernel closes a dead process's socket.
    Process(Arc<Socket>),
    Thread(Arc<ThreadNotifier>),
}

#[derive(Default)]
struct ThreadNotifier {
    wakers: Mutex<[Option<Arc<Waker>>; 2]>,
    closed: AtomicBool,
}

/// One end of a link in shared memory. One thread allocates both ends of a pair, which must share
/// no cache line.
#[repr(align(128))]
pub struct Pipe {
    flags: Flags<Memory>,
    notifier: Notifier,
    /// The slot and the checked length of the message that has arrived.
    waiting: Option<(usize, usize)>,
    closed: bool,
}

impl Pipe {
    fn new(map: Arc<MmapRaw>, max_message: usize, side: usize, notifier: Notifier) -> Self {
        assert!(map.len() >= Memory::len(max_message));
        Self {
            flags: Flags::new(Memory { map, max_message }, side),
            notifier,
            waiting: None,
            closed: false,
        }
    }

    /// Both ends of a link between threads.
    pub fn pair(max_message: usize) -> io::Result<[Self; 2]> {
        let map =
            Arc::new(MmapRaw::from(MmapOptions::new().len(Memory::len(max_message)).map_anon()?));
        let notifier = Arc::new(ThreadNotifier::default());
        Ok([0, 1].map(|side| {
            Self::new(map.clone(), max_message, side, Notifier::Thread(notifier.clone()))
        }))
    }

    /// The first end of a link between processes, and the file to pass to the second through
    /// `socket`.
    pub fn create(socket: &Arc<Socket>, max_message: usize) -> Option<(Self, OwnedFd)> {
        let file = sys::create_memory(Memory::len(max_message)).ok()?;
        Some((Self::map(socket, &file, max_message, 0)?, file))
    }

    /// The second end.
    pub fn open(socket: &Arc<Socket>, file: &OwnedFd, max_message: usize) -> Option<Self> {
        Self::map(socket, file, max_message, 1)
    }

    fn map(socket: &Arc<Socket>, file: &OwnedFd, max_message: usize, side: usize) -> Option<Self> {
        let len = sys::memory_len(file).filter(|&len| len == Memory::len(max_message))?;
        let map = MmapOptions::new().len(len).map_raw(file).ok()?;
        Some(Self::new(Arc::new(map), max_message, side, Notifier::Process(socket.clone())))
    }

    pub fn flags(&self) -> &Flags<Memory> {
        &self.flags
    }

    #[cold]
    fn wake_peer(&self) {
        match &self.notifier {
            Notifier::Process(socket) => sys::notify(socket),
            Notifier::Thread(notifier) => {
                let waker = notifier.wakers.lock()[self.flags.peer()].clone();
                if let Some(waker) = waker {
                    waker.wake();
                }
            }
        }
    }

    /// Read before a last look at the flags, which then show all that the peer did.
    fn is_closed(&self) -> bool {
        self.closed
            || matches!(&self.notifier, Notifier::Thread(notifier) if notifier.closed.load(Ordering::Acquire))
    }
}

impl Link for Pipe {
    fn max_message(&self) -> usize {
        self.flags.words.max_message
    }

    fn try_send(&mut self, head: &Head, body: &[u8]) -> Result<bool, Closed> {
        assert!(body.len() <= self.flags.words.max_message);
        let Some(slot) = self.flags.vacant_slot() else {
            return if self.is_closed() { Err(Closed) } else { Ok(false) };
        };
        let start = self.flags.words.at(self.flags.side, Word::Flag(slot));
        // SAFETY: the head and a body of at most `max_message` bytes fit in the slot, and the peer
        // does not read a vacant slot. The head goes last because the peer polls its line.
        unsafe {
            start.add(body_at(body.len())).copy_from_nonoverlapping(body.as_ptr(), body.len());
            start.add(HEAD_AT).cast::<Head>().write(*head);
        }
        if self.flags.publish(body.len() as u32) {
            self.wake_peer();
        }
        Ok(true)
    }

    fn try_recv(&mut self, _: usize) -> Result<bool, Closed> {
        let closed = self.is_closed();
        match self.flags.arrived() {
            Some((_, len)) if len > self.flags.words.max_message => Err(Closed),
            None if closed => Err(Closed),
            arrived => {
                self.waiting = arrived;
                Ok(arrived.is_some())
            }
        }
    }

    fn message(&self) -> (Head, &[u8]) {
        let (slot, len) = self.waiting.expect("a message is waiting");
        let start = self.flags.words.at(self.flags.peer(), Word::Flag(slot));
        // SAFETY: `len` was checked against the slot's size. The peer does not write to the slot
        // before `release`, which needs `&mut self` and so outlives this borrow.
        unsafe {
            (
                start.add(HEAD_AT).cast::<Head>().read(),
                std::slice::from_raw_parts(start.add(body_at(len)), len),
            )
        }
    }

    fn release(&mut self) {
        self.waiting.take().expect("a message is waiting");
        if self.flags.consume() {
            self.wake_peer();
        }
    }

    fn arm(&mut self, want: Want, waker: &Arc<Waker>) -> Option<Watch> {
        if !(want.message || want.room) {
            return None;
        }
        let watch = match &self.notifier {
            Notifier::Process(socket) => Some(Watch::read(socket)),
            Notifier::Thread(notifier) => {
                notifier.wakers.lock()[self.flags.side] = Some(waker.clone());
                None
            }
        };
        self.flags.doze(want);
        watch
    }

    fn disarm(&mut self, signalled: bool) {
        self.flags.wake_up();
        if signalled && let Notifier::Process(socket) = &self.notifier {
            self.closed |= !sys::drain_notifications(socket);
        }
    }

    fn as_pipe(&self) -> Option<&Pipe> {
        Some(self)
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        if let Notifier::Thread(notifier) = &self.notifier {
            // The wakers' lock orders this against a sleeper's `arm`.
            notifier.closed.store(true, Ordering::Release);
            self.wake_peer();
        }
    }
}
