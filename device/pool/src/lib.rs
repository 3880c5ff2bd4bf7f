//! The threads that devices share: tasks, timers, and parallel loops that use only idle threads.
//!
//! ```
//! use rondel_pool::Pool;
//!
//! let pool = Pool::new(2);
//! let mut squares = [0; 1000];
//! pool.for_each_chunk(&mut squares, 100, |start, chunk| {
//!     (start..).zip(chunk).for_each(|(i, square)| *square = i * i);
//! });
//! assert_eq!(squares[999], 998_001);
//! ```

#[cfg(all(test, rondel_loom))]
mod loom_tests;
mod parallel;
#[cfg(all(test, not(rondel_loom)))]
mod tests;
mod workers;

use std::sync::Arc;
use std::time::Instant;

use rondel_sync::atomic::Ordering::Relaxed;
use workers::{Task, Workers};

/// A handle to a pool. Workers start when there is work for them, and an idle pool uses no CPU.
///
/// When the last handle is dropped, the workers finish the queued tasks and exit. The drop does not
/// wait for them.
#[derive(Clone)]
pub struct Pool(Arc<Owner>);

/// The count of threads is read all the time, so it stays clear of the counts that change.
#[repr(align(128))]
struct Owner {
    threads: usize,
    workers: Arc<Workers>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.workers.shut_down();
    }
}

impl Pool {
    /// A pool of at most `threads` workers, and at least one.
    pub fn new(threads: usize) -> Self {
        let threads = threads.max(1);
        Self(Arc::new(Owner { threads, workers: Arc::new(Workers::new(threads)) }))
    }

    /// How many threads should work at once, callers that help included.
    #[inline]
    pub fn threads(&self) -> usize {
        self.0.threads
    }

    /// How many more threads could be put to work right now. It is a hint.
    #[inline]
    pub fn spare(&self) -> usize {
        self.threads().saturating_sub(self.workers().busy.load(Relaxed))
    }

    /// Runs `task` on a worker. A task should not wait for another. A panic ends only that task.
    pub fn spawn(&self, task: impl FnOnce() + Send + 'static) {
        self.workers().push(Task::Call(Box::new(task)));
    }

    /// Runs `task` on the first worker that is free after `when`, unless the timer is dropped
    /// first.
    pub fn spawn_at(&self, when: Instant, task: impl FnOnce() + Send + 'static) -> Timer {
        Timer { key: self.workers().add_timer(when, Box::new(task)), pool: self.clone() }
    }

    /// Counts a thread from outside as busy while the guard lives, so that the pool leaves it a
    /// core.
    pub fn guest(&self) -> Guest<'_> {
        self.workers().busy.fetch_add(1, Relaxed);
        Guest(self)
    }

    #[inline]
    fn workers(&self) -> &Arc<Workers> {
        &self.0.workers
    }
}

/// A thread for each core that the process may use, by its affinity and its cgroup's quota.
impl Default for Pool {
    fn default() -> Self {
        Self::new(std::thread::available_parallelism().map_or(1, usize::from))
    }
}

impl std::fmt::Debug for Pool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pool").field("threads", &self.threads()).finish()
    }
}

/// Keeps a task of [`Pool::spawn_at`] scheduled.
#[derive(Debug)]
#[must_use = "dropping a timer withdraws its task"]
pub struct Timer {
    pool: Pool,
    key: (Instant, u64),
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.pool.workers().remove_timer(self.key);
    }
}

/// The guard of [`Pool::guest`].
#[derive(Debug)]
#[must_use]
pub struct Guest<'a>(&'a Pool);

impl Drop for Guest<'_> {
    fn drop(&mut self) {
        self.0.workers().busy.fetch_sub(1, Relaxed);
    }
}
