//! Parallel loops that borrow from the caller's stack.
//!
//! The caller and each helper have a *share* of the indices, so that in a series of loops a thread
//! meets the data that it left in its cache. One that has finished its share claims from the others.
//! All count what they have finished, and the caller returns once that is everything. A helper that
//! starts after that finds no index to claim, and so never touches the body.
#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::Duration;

use rondel_sync::atomic::{AtomicUsize, Ordering};
use rondel_sync::{Condvar, Deadline, Mutex, spin_until};

use crate::Pool;
use crate::workers::Task;

/// How long the caller spins for the last indices, which helpers are already running.
const SPIN: Duration = Duration::from_micros(200);

/// The caller sleeps, or is about to.
const WAITING: usize = 1 << (usize::BITS - 1);
/// A call of the body has panicked.
const PANICKED: usize = WAITING >> 1;
const COUNT: usize = PANICKED - 1;

/// The indices that are left of one thread's.
struct Share {
    next: AtomicUsize,
    end: usize,
    /// Keeps the counters in cache lines apart. Alignment would make the allocation slow.
    _gap: [u8; 112],
}

impl Share {
    fn claim(&self) -> Option<usize> {
        Some(self.next.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < self.end)
    }
}

/// The start of a slice whose chunks go to several threads.
struct Chunks<T>(*mut T);

// SAFETY: each element is reached by one thread only, as if it had been sent there.
unsafe impl<T: Send> Sync for Chunks<T> {}

pub(crate) struct Loop {
    /// Dangles once `finished` reaches `count`.
    body: *const (dyn Fn(usize) + Sync),
    count: usize,
    shares: Box<[Share]>,
    /// Released by each thread after its indices and acquired by the caller, which thereby sees the body's writes.
    /// It also holds the flags [`WAITING`] and [`PANICKED`].
    finished: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    all_finished: Condvar,
}

// SAFETY: `body` points to a `Sync` closure that is only called, and every other field is `Send`
// and `Sync`.
unsafe impl Send for Loop {}
// SAFETY: as above.
unsafe impl Sync for Loop {}

impl Loop {
    pub fn help(&self, own: usize) {
        let mut done = 0;
        for share in self.shares[own..].iter().chain(&self.shares[..own]) {
            while let Some(index) = share.claim() {
                // SAFETY: `index` is claimed and not finished, so `for_each` is still waiting and
                // its borrow is alive.
                let call = || unsafe { (*self.body)(index) };
                if let Err(payload) = catch_unwind(AssertUnwindSafe(call)) {
                    self.finished.fetch_or(PANICKED, Ordering::Relaxed);
                    let mut first = self.panic.lock();
                    match *first {
                        None => *first = Some(payload),
                        // It is leaked, since its destructor could unwind past the wait.
                        Some(_) => std::mem::forget(payload),
                    }
                }
                done += 1;
            }
        }
        let before = self.finished.fetch_add(done, Ordering::Release);
        if before & WAITING != 0 && (before & COUNT) + done == self.count {
            drop(self.panic.lock()); // The caller is now either before its check or asleep.
            self.all_finished.notify_all();
        }
    }
}

impl Pool {
    /// Calls `body` for each index below `count`, on this thread and on any that are spare, and
    /// waits for all.
    ///
    /// It never waits for a thread to become free, so it may be called from a task, under a lock,
    /// or within itself. An index should be worth a few microseconds. The first panic
    /// in `body` is resumed here.
    pub fn for_each(&self, count: usize, body: impl Fn(usize) + Sync) {
        for index in 0..count {
            match self.spare().min(self.threads() - 1).min(count - index - 1) {
                // A thread may be free by the next index.
                0 => body(index),
                helpers => return self.share(helpers, index..count, &body),
            }
        }
    }

    /// Like [`for_each`](Self::for_each), over pieces of `data`. `body` also gets each piece's
    /// first index.
    pub fn for_each_chunk<T: Send>(
        &self,
        data: &mut [T],
        chunk_len: usize,
        body: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let chunk_len = chunk_len.max(1);
        let len = data.len();
        let chunks = &Chunks(data.as_mut_ptr());
        self.for_each(len.div_ceil(chunk_len), move |index| {
            let start = index * chunk_len;
            let chunk_len = chunk_len.min(len - start);
            // SAFETY: the chunk lies in `data`, which stays borrowed, and no index comes twice.
            body(start, unsafe { std::slice::from_raw_parts_mut(chunks.0.add(start), chunk_len) });
        });
    }

    pub(crate) fn share(
        &self,
        helpers: usize,
        indices: Range<usize>,
        body: &(dyn Fn(usize) + Sync),
    ) {
        // SAFETY: this only erases a lifetime. `Loop::help` justifies each use of the pointer.
        let body = unsafe {
            std::mem::transmute::<&(dyn Fn(usize) + Sync), *const (dyn Fn(usize) + Sync)>(body)
        };
        let count = indices.len();
        assert!(count <= COUNT / (helpers + 1), "a loop of {count} indices would never end");
        let bound = |thread: usize| indices.start + (count * thread).div_ceil(helpers + 1);
        let share = |thread| Share {
            next: AtomicUsize::new(bound(thread)),
            end: bound(thread + 1),
            _gap: [0; _],
        };
        let shared = Arc::new(Loop {
            body,
            count,
            shares: (0..=helpers).map(share).collect(),
            finished: AtomicUsize::new(0),
            panic: Mutex::new(None),
            all_finished: Condvar::new(),
        });
        for thread in 1..=helpers {
            let shared = shared.clone();
            // Nothing may unwind before the wait, not even a failure to start a thread.
            _ = catch_unwind(AssertUnwindSafe(|| self.workers().push(Task::Help(shared, thread))));
        }
        shared.help(0);

        let done = || shared.finished.load(Ordering::Acquire) & COUNT == count;
        if spin_until(SPIN, done) && shared.finished.load(Ordering::Relaxed) & PANICKED == 0 {
            return;
        }
        shared.finished.fetch_or(WAITING, Ordering::Relaxed);
        let mut panic = shared.panic.lock();
        while !done() {
            panic = shared.all_finished.wait(panic, Deadline::NEVER).0;
        }
        if let Some(payload) = panic.take() {
            drop(panic);
            resume_unwind(payload);
        }
    }
}
