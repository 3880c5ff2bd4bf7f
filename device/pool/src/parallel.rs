//! Parallel loops that borrow from the caller's stack.
//!
//! The caller and its helpers claim indices from one counter, and count them in another when they
//! are finished. The caller returns once all are. A helper that starts after that claims an index
//! past the end, and so never touches the body.
#![allow(unsafe_code)]

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::Duration;

use rondel_sync::atomic::{AtomicUsize, Ordering};
use rondel_sync::{Condvar, Deadline, Mutex, spin_until};

use crate::Pool;

/// How long the caller spins for the last indices, which helpers are already running.
const SPIN: Duration = Duration::from_micros(200);

struct Loop {
    /// Dangles once `finished` reaches `count`.
    body: *const (dyn Fn(usize) + Sync),
    count: usize,
    claimed: AtomicUsize,
    /// Released after each index and acquired by the caller, which thereby sees the body's writes.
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
    fn help(&self) {
        loop {
            let index = self.claimed.fetch_add(1, Ordering::Relaxed);
            if index >= self.count {
                return;
            }
            // SAFETY: `index` is claimed and not finished, so `for_each` is still waiting and its
            // borrow is alive.
            if let Err(payload) = catch_unwind(AssertUnwindSafe(|| unsafe { (*self.body)(index) }))
            {
                let mut first = self.panic.lock();
                match *first {
                    None => *first = Some(payload),
                    // It is leaked, since its destructor could unwind past the wait.
                    Some(_) => std::mem::forget(payload),
                }
            }
            if self.finished.fetch_add(1, Ordering::Release) + 1 == self.count {
                drop(self.panic.lock()); // The caller is now either before its check or asleep.
                self.all_finished.notify_all();
            }
        }
    }
}

impl Pool {
    /// Calls `body` for each index below `count`, on this thread and on any that are spare, and
    /// waits for all.
    ///
    /// It never waits for a thread to become free, so it may be called from a task, under a lock,
    /// or within itself. An index should be worth about ten microseconds or more. The first panic
    /// in `body` is resumed here.
    pub fn for_each(&self, count: usize, body: impl Fn(usize) + Sync) {
        match self.spare().min(self.threads() - 1).min(count.saturating_sub(1)) {
            0 => (0..count).for_each(body),
            helpers => self.share(helpers, count, &body),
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
        let count = data.len().div_ceil(chunk_len);
        let chunks = Mutex::new(data.chunks_mut(chunk_len).enumerate());
        self.for_each(count, |_| {
            let (index, chunk) = chunks.lock().next().expect("a chunk for each index");
            body(index * chunk_len, chunk);
        });
    }

    pub(crate) fn share(&self, helpers: usize, count: usize, body: &(dyn Fn(usize) + Sync)) {
        // SAFETY: this only erases a lifetime. `Loop::help` justifies each use of the pointer.
        let body = unsafe {
            std::mem::transmute::<&(dyn Fn(usize) + Sync), *const (dyn Fn(usize) + Sync)>(body)
        };
        let claimed = AtomicUsize::new(0);
        let finished = AtomicUsize::new(0);
        let shared = Arc::new(Loop {
            body,
            count,
            claimed,
            finished,
            panic: Mutex::new(None),
            all_finished: Condvar::new(),
        });
        for _ in 0..helpers {
            let shared = shared.clone();
            // Nothing may unwind before the wait, not even a failure to start a thread.
            _ = catch_unwind(AssertUnwindSafe(|| self.spawn(move || shared.help())));
        }
        shared.help();

        let done = || shared.finished.load(Ordering::Acquire) == count;
        spin_until(SPIN, done);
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
