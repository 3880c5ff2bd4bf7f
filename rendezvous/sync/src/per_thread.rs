use std::fmt;

use parking_lot::Mutex;
use thread_local::ThreadLocal;

/// Bounds the memory that a process with many threads spends on values.
const MAX_VALUES: usize = 32;

/// A value for each thread, for state that threads would otherwise pass between their caches.
///
/// The values are handles, such as `Arc`s. Beyond 32 threads, they are dealt out again in turn, so
/// a thread must not count on being the only user of its own. A thread that ends leaves its value
/// to a later one.
pub struct PerThread<T: Send> {
    own: ThreadLocal<T>,
    /// The values, and how many threads have asked. To `own`, all of loom's threads are one.
    dealt: Mutex<(Vec<T>, usize)>,
}

impl<T: Send> Default for PerThread<T> {
    fn default() -> Self {
        Self { own: ThreadLocal::new(), dealt: Mutex::default() }
    }
}

impl<T: Clone + Send> PerThread<T> {
    /// This thread's value. `make` may run if the thread has none yet.
    #[inline]
    pub fn get_or(&self, make: impl FnOnce() -> T) -> &T {
        self.own.get().unwrap_or_else(|| self.settle(make))
    }

    /// `make` runs before the thread's slot is claimed, so it may come back here.
    #[cold]
    fn settle(&self, make: impl FnOnce() -> T) -> &T {
        let value = self.deal(make);
        self.own.get_or(|| value)
    }

    fn deal(&self, make: impl FnOnce() -> T) -> T {
        let mut dealt = self.dealt.lock();
        dealt.1 += 1;
        if dealt.1 > MAX_VALUES && !dealt.0.is_empty() {
            return dealt.0[dealt.1 % dealt.0.len()].clone();
        }
        drop(dealt);
        let value = make();
        self.dealt.lock().0.push(value.clone());
        value
    }
}

impl<T: Send> fmt::Debug for PerThread<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PerThread").finish_non_exhaustive()
    }
}

#[cfg(all(test, not(rondel_loom)))]
mod tests {
    use std::collections::HashSet;
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    use std::sync::{Barrier, mpsc};

    use super::*;

    #[test]
    fn threads_get_values_of_their_own_up_to_the_limit() {
        let values = PerThread::default();
        let made = AtomicUsize::new(0);
        let all_asked = Barrier::new(2 * MAX_VALUES);
        let ask = || *values.get_or(|| made.fetch_add(1, Relaxed));
        let seen = std::thread::scope(|scope| {
            let one_more = |_| {
                let (sender, answer) = mpsc::channel();
                let all_asked = &all_asked;
                scope.spawn(move || (sender.send([ask(), ask()]), all_asked.wait()));
                answer.recv().unwrap()
            };
            Vec::from_iter((0..2 * MAX_VALUES).map(one_more))
        });
        assert!(seen.iter().all(|[first, again]| first == again));
        for half in seen.chunks(MAX_VALUES) {
            assert_eq!(
                HashSet::<_>::from_iter(half.iter().map(|[value, _]| *value)),
                HashSet::from_iter(0..MAX_VALUES)
            );
        }
    }
}
