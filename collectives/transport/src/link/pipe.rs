//! A link in memory that two threads or two processes share. [`flags`](super::flags) has the
//! protocol.
//!
//! The memory starts with each side's control words and slots, each on a pair of cache lines, and then
//! has the [buffers](super::buffers). A slot holds the flag, the head, and either the body or where
//! that is.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use rondel_sync::Mutex;

use super::buffers::{BUFFERS, Extent, SPACING, Temperature};
use super::copy::{copy, copy_and_prefetch};
use super::flags::{Flags, Word, Words};
use super::stores::Stores;
use super::{Closed, DEPTH, Head, Link, Want};
use crate::sys::{self, Socket, Waker, Watch};

/// A side's control words and slots.
const SIDE_BYTES: usize = (4 + DEPTH) * SPACING;
/// The buffers start on a page.
const BUFFERS_AT: usize = (2 * SIDE_BYTES).next_multiple_of(4 << 10);
const HEAD_AT: usize = size_of::<u64>();
const INLINE_AT: usize = HEAD_AT + size_of::<Head>();
/// The rest of a slot's first line.
const INLINE_BYTES: usize = 64 - INLINE_AT;
/// The tag of a message whose body is in a buffer. That of any other is its length.
const BUFFERED: u8 = u8::MAX;

/// Shorter pieces cost more in flags than they gain by overlapping.
const MIN_PIECE: usize = 16 << 10;
const MAX_PIECE: usize = 128 << 10;
/// From this size, a send fetches the message that has come meanwhile.
const PREFETCHING_BYTES: usize = 4 << 10;

/// A mapping of at least `Memory::len(max_message)` bytes.
#[derive(Clone)]
pub struct Memory {
    map: Arc<MmapRaw>,
    max_message: usize,
}

impl Memory {
    fn stride(max_message: usize) -> usize {
        max_message.next_multiple_of(SPACING)
    }

    fn len(max_message: usize) -> usize {
        BUFFERS_AT + BUFFERS * Self::stride(max_message)
    }

    #[inline]
    fn at(&self, side: usize, word: Word) -> *mut u8 {
        let index = match word {
            Word::Consumed => 0,
            Word::Asleep => 1,
            Word::Loan => 2,
            Word::Closed => 3,
            Word::Flag(slot) => 4 + slot % DEPTH,
        };
        self.map.as_mut_ptr().wrapping_add(side % 2 * SIDE_BYTES + index * SPACING)
    }

    /// The bytes of an extent, if it is aligned and inside a buffer.
    #[inline]
    fn body(&self, Extent { buffer, offset, len }: Extent) -> Option<*mut [u8]> {
        let is_valid = buffer < BUFFERS
            && offset.is_multiple_of(SPACING)
            && len <= self.max_message.checked_sub(offset)?;
        let start =
            is_valid.then(|| BUFFERS_AT + buffer * Self::stride(self.max_message) + offset)?;
        Some(std::ptr::slice_from_raw_parts_mut(self.map.as_mut_ptr().wrapping_add(start), len))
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

/// A message that has arrived. The peer does not write to it before it is released.
#[derive(Clone, Copy)]
struct Arrival {
    slot: usize,
    /// Where its body is, unless that is in the slot. It has been checked.
    extent: Option<Extent>,
    len: usize,
}

/// How a sleeping side is woken, and learns that the other has gone.
enum Notifier {
    /// The kernel closes a dead process's socket.
    Process(Arc<Socket>),
    /// Each side's waker, which it sets before it sleeps.
    Thread(Arc<Mutex<[Option<Arc<Waker>>; 2]>>),
}

/// One end of a link in shared memory. One thread allocates both ends of a pair, which must share
/// no cache line.
#[repr(align(128))]
pub struct Pipe {
    flags: Flags<Memory>,
    notifier: Notifier,
    stores: Stores,
    waiting: Option<Arrival>,
    /// Whether the peer's process has closed its socket, as one that dies does.
    has_hung_up: bool,
}

impl Pipe {
    fn new(map: Arc<MmapRaw>, max_message: usize, side: usize, notifier: Notifier) -> Self {
        assert!(map.len() >= Memory::len(max_message));
        Self {
            flags: Flags::new(Memory { map, max_message }, side, max_message),
            notifier,
            stores: Stores::default(),
            waiting: None,
            has_hung_up: false,
        }
    }

    /// Both ends of a link between threads.
    pub fn pair(max_message: usize) -> io::Result<[Self; 2]> {
        let map =
            Arc::new(MmapRaw::from(MmapOptions::new().len(Memory::len(max_message)).map_anon()?));
        let wakers = Arc::new(Mutex::default());
        Ok([0, 1].map(|side| {
            Self::new(map.clone(), max_message, side, Notifier::Thread(wakers.clone()))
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

    /// The best length for the messages into which `len` bytes are cut. The peer copies one out while
    /// this side copies the next in, and a pipe's worth of them stays in the second cache.
    #[inline]
    pub fn piece_len(len: usize) -> usize {
        (len / 2).next_multiple_of(SPACING).clamp(MIN_PIECE, MAX_PIECE)
    }

    pub fn flags(&self) -> &Flags<Memory> {
        &self.flags
    }

    /// Copies a body into a buffer.
    fn write_buffer(&mut self, body: &[u8]) -> Result<Extent, Closed> {
        let is_large = body.len() >= PREFETCHING_BYTES;
        let has_reply = is_large && self.waiting.is_none() && self.try_recv(0) == Ok(true);
        let (extent, temperature) = self.flags.buffers.take(body.len()).ok_or(Closed)?;
        let target = self.flags.words.body(extent).ok_or(Closed)?;
        // SAFETY: it is inside the mapping, and the buffer is this side's until it is published.
        let target = unsafe { &mut *target };
        match temperature {
            Temperature::Warm if has_reply => copy_and_prefetch(target, body, self.message().1),
            Temperature::Warm => copy(target, body),
            Temperature::Cold => self.stores.overwrite(target, body),
        }
        if has_reply {
            self.waiting = None;
        }
        Ok(extent)
    }

    #[cold]
    fn wake_peer(&self) {
        match &self.notifier {
            Notifier::Process(socket) => sys::notify(socket),
            Notifier::Thread(wakers) => {
                let waker = wakers.lock()[self.flags.peer()].clone();
                if let Some(waker) = waker {
                    waker.wake();
                }
            }
        }
    }
}

impl Link for Pipe {
    fn max_message(&self) -> usize {
        self.flags.words.max_message
    }

    #[inline]
    fn piece_len(&self, len: usize) -> usize {
        Self::piece_len(len).min(self.max_message())
    }

    fn try_send(&mut self, head: &Head, body: &[u8]) -> Result<bool, Closed> {
        assert!(body.len() <= self.flags.words.max_message);
        let Some(slot) = self.flags.vacant_slot() else {
            return if self.has_hung_up || self.flags.has_peer_closed() {
                Err(Closed)
            } else {
                Ok(false)
            };
        };
        let extent = if body.len() > INLINE_BYTES { Some(self.write_buffer(body)?) } else { None };
        let place =
            extent.map(|Extent { buffer, offset, len }| [buffer, offset, len].map(|n| n as u32));
        let (tag, inline) = match &place {
            Some(place) => (BUFFERED, bytemuck::bytes_of(place)),
            None => (body.len() as u8, body),
        };
        let start = self.flags.words.at(self.flags.side, Word::Flag(slot));
        // SAFETY: the head and `INLINE_BYTES` fit in the slot, and the peer does not read a vacant one.
        unsafe {
            start.add(INLINE_AT).copy_from_nonoverlapping(inline.as_ptr(), inline.len());
            start.add(HEAD_AT).cast::<Head>().write(*head);
        }
        if self.flags.publish(tag) {
            self.wake_peer();
        }
        Ok(true)
    }

    fn try_recv(&mut self, _: usize) -> Result<bool, Closed> {
        let Some((slot, tag)) = self.flags.next_message()? else {
            return if self.has_hung_up { Err(Closed) } else { Ok(false) };
        };
        self.waiting = Some(if usize::from(tag) <= INLINE_BYTES {
            Arrival { slot, extent: None, len: tag.into() }
        } else {
            let start = self.flags.words.at(self.flags.peer(), Word::Flag(slot));
            // SAFETY: the words are aligned and inside the slot, which has been published.
            let place = unsafe { start.add(INLINE_AT).cast::<[u32; 3]>().read() };
            let [buffer, offset, len] = place.map(|n| n as usize);
            let extent = Extent { buffer, offset, len };
            self.flags.words.body(extent).ok_or(Closed)?;
            Arrival { slot, extent: Some(extent), len }
        });
        Ok(true)
    }

    #[inline]
    fn message(&self) -> (Head, &[u8]) {
        let Arrival { slot, extent, len } = self.waiting.expect("a message is waiting");
        let start = self.flags.words.at(self.flags.peer(), Word::Flag(slot));
        let body = match extent {
            Some(extent) => self.flags.words.body(extent).expect("it was checked"),
            None => std::ptr::slice_from_raw_parts_mut(start.wrapping_add(INLINE_AT), len),
        };
        // SAFETY: both are inside the mapping. The peer does not write to them before `release`, which
        // needs `&mut self` and so outlives this borrow.
        unsafe { (start.add(HEAD_AT).cast::<Head>().read(), &*body) }
    }

    fn release(&mut self) {
        let arrival = self.waiting.take().expect("a message is waiting");
        if self.flags.consume(arrival.extent) {
            self.wake_peer();
        }
    }

    fn arm(&mut self, want: Want, waker: &Arc<Waker>) -> Option<Watch> {
        if !(want.message || want.room) {
            return None;
        }
        let watch = match &self.notifier {
            Notifier::Process(socket) => Some(Watch::read(socket)),
            Notifier::Thread(wakers) => {
                wakers.lock()[self.flags.side] = Some(waker.clone());
                None
            }
        };
        self.flags.doze(want);
        watch
    }

    fn disarm(&mut self, signalled: bool) {
        self.flags.wake_up();
        if signalled && let Notifier::Process(socket) = &self.notifier {
            self.has_hung_up |= !sys::drain_notifications(socket);
        }
    }

    fn as_pipe(&self) -> Option<&Pipe> {
        Some(self)
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        if self.flags.close() {
            self.wake_peer();
        }
    }
}
