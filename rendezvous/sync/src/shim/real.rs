pub use std::hint::spin_loop;
pub use std::sync::{OnceLock, atomic};
pub use std::thread;

pub use parking_lot::{Mutex, MutexGuard};

use crate::Deadline;

/// A condition variable. Waits may end early, so callers check their condition in a loop.
#[derive(Debug, Default)]
pub struct Condvar(parking_lot::Condvar);

impl Condvar {
    /// A condition variable with no waiters.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sleeps until notified or until `deadline`. Also returns whether the deadline passed.
    pub fn wait<'a, T>(
        &self,
        mut guard: MutexGuard<'a, T>,
        deadline: Deadline,
    ) -> (MutexGuard<'a, T>, bool) {
        let timed_out = match deadline.instant() {
            Some(instant) => self.0.wait_until(&mut guard, instant).timed_out(),
            None => {
                self.0.wait(&mut guard);
                false
            }
        };
        (guard, timed_out)
    }

    /// Wakes one waiter. It costs one load when there is none.
    #[inline]
    pub fn notify_one(&self) {
        self.0.notify_one();
    }

    /// Wakes every waiter.
    #[inline]
    pub fn notify_all(&self) {
        self.0.notify_all();
    }
}
