//! One value, handed from one party to another that blocks or awaits.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::atomic::{AtomicBool, Ordering};
use crate::{Condvar, Deadline, Mutex, spin_until};

/// About the cost of sleeping and being woken.
const SPIN: Duration = Duration::from_micros(30);

/// Makes the two ends of a channel for one value.
pub fn oneshot<T>() -> (Promise<T>, Pending<T>) {
    let shared = Arc::new(Shared {
        settled: AtomicBool::new(false),
        slot: Mutex::new(Slot { value: None, waker: None }),
        changed: Condvar::new(),
    });
    (Promise { shared: shared.clone(), value: None }, Pending(shared))
}

struct Shared<T> {
    /// Written under `slot`'s lock, which also orders the value. Read without the lock it is only a
    /// hint.
    settled: AtomicBool,
    slot: Mutex<Slot<T>>,
    changed: Condvar,
}

struct Slot<T> {
    value: Option<T>,
    waker: Option<Waker>,
}

/// Why a [`Pending`] gave no value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitError {
    /// The deadline passed. The value may still come.
    TimedOut,
    /// The [`Promise`] was dropped unset, or the value was already taken.
    Abandoned,
}

/// The sending end of a [`oneshot`]. Dropping it unset ends the wait with [`WaitError::Abandoned`].
pub struct Promise<T> {
    shared: Arc<Shared<T>>,
    value: Option<T>,
}

impl<T> Promise<T> {
    /// Hands over the value. It never blocks.
    pub fn set(mut self, value: T) {
        self.value = Some(value);
    }
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        let mut slot = self.shared.slot.lock();
        slot.value = self.value.take();
        self.shared.settled.store(true, Ordering::Relaxed);
        let waker = slot.waker.take();
        drop(slot);
        self.shared.changed.notify_all();
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

/// The receiving end of a [`oneshot`]: block on it with [`wait`](Self::wait), or await it.
pub struct Pending<T>(Arc<Shared<T>>);

impl<T> Pending<T> {
    /// Whether a wait would return at once.
    pub fn is_ready(&self) -> bool {
        self.0.settled.load(Ordering::Relaxed)
    }

    /// Spins briefly, then sleeps until the value comes or the deadline passes.
    pub fn wait(&mut self, deadline: Deadline) -> Result<T, WaitError> {
        spin_until(SPIN, || self.is_ready());
        let mut slot = self.0.slot.lock();
        let mut timed_out = false;
        while !self.is_ready() {
            if timed_out {
                return Err(WaitError::TimedOut);
            }
            (slot, timed_out) = self.0.changed.wait(slot, deadline);
        }
        slot.value.take().ok_or(WaitError::Abandoned)
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T, WaitError>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        // A waker's clone and drop are foreign code, so both happen outside the lock.
        let mut waker = Some(context.waker().clone());
        let mut slot = self.0.slot.lock();
        if self.is_ready() {
            return Poll::Ready(slot.value.take().ok_or(WaitError::Abandoned));
        }
        std::mem::swap(&mut slot.waker, &mut waker);
        Poll::Pending
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("is_ready", &self.is_ready()).finish()
    }
}

impl<T> fmt::Debug for Promise<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Promise").finish_non_exhaustive()
    }
}

#[cfg(all(test, not(rondel_loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_value_may_come_after_a_time_out() {
        let (promise, mut pending) = oneshot();
        assert_eq!(pending.wait(Duration::ZERO.into()), Err(WaitError::TimedOut));
        promise.set(7);
        assert_eq!(pending.wait(Duration::ZERO.into()), Ok(7));
    }

    #[test]
    fn a_dropped_promise_ends_an_await() {
        let (promise, mut pending) = oneshot::<u8>();
        let mut context = Context::from_waker(Waker::noop());
        assert!(Pin::new(&mut pending).poll(&mut context).is_pending());
        drop(promise);
        assert_eq!(
            Pin::new(&mut pending).poll(&mut context),
            Poll::Ready(Err(WaitError::Abandoned))
        );
    }
}
