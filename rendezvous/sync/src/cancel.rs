//! Cancellation with a cause. The first cause wins, and every party sees that one.

use std::fmt;
use std::sync::Arc;

use rondel_status::{Result, Status};

use crate::Mutex;
use crate::atomic::{AtomicBool, Ordering};

type Callback = Box<dyn FnOnce(Status) + Send>;

/// A shared flag that ends work, with the reason why. Clones share the flag.
#[derive(Clone, Default)]
pub struct CancelToken(Arc<Shared>);

#[derive(Default)]
struct Shared {
    /// Mirrors `state.cause` for a check without the lock. The cause itself is only read under the
    /// lock.
    cancelled: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    cause: Option<Status>,
    /// A slab: a registration owns its index until it is dropped.
    callbacks: Vec<Option<Callback>>,
    vacant: Vec<usize>,
}

impl CancelToken {
    /// A token that is not cancelled.
    pub fn new() -> Self {
        Self::default()
    }

    /// Cancels, and runs the registered callbacks on this thread. Returns whether this was the
    /// first cause.
    pub fn cancel(&self, cause: Status) -> bool {
        let mut state = self.0.state.lock();
        if state.cause.is_some() {
            return false;
        }
        state.cause = Some(cause.clone());
        self.0.cancelled.store(true, Ordering::Relaxed);
        let callbacks = std::mem::take(&mut state.callbacks);
        drop(state); // A callback may use the token.
        for callback in callbacks.into_iter().flatten() {
            callback(cause.clone());
        }
        true
    }

    /// Whether the token is cancelled. It costs one load.
    #[inline]
    pub fn is_cancelled(&self) -> bool {
        self.0.cancelled.load(Ordering::Relaxed)
    }

    /// Fails with the cause if the token is cancelled.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.is_cancelled() {
            self.0.state.lock().cause.clone().map_or(Ok(()), Err)
        } else {
            Ok(())
        }
    }

    /// Runs `callback` with the cause on cancellation: at once, on this thread, if that has
    /// happened.
    ///
    /// Dropping the registration withdraws the callback. The drop never waits, so a callback that a
    /// concurrent `cancel` has already taken may still run after it.
    pub fn on_cancel(&self, callback: impl FnOnce(Status) + Send + 'static) -> Registration {
        let callback: Callback = Box::new(callback);
        let mut state = self.0.state.lock();
        if let Some(cause) = state.cause.clone() {
            drop(state);
            callback(cause);
            return Registration(None);
        }
        let index = state.vacant.pop().unwrap_or_else(|| {
            state.callbacks.push(None);
            state.callbacks.len() - 1
        });
        state.callbacks[index] = Some(callback);
        Registration(Some((self.clone(), index)))
    }

    /// Cancels `other` with the same cause when this token is cancelled, for as long as the
    /// registration lives.
    pub fn forward_to(&self, other: &CancelToken) -> Registration {
        let other = other.clone();
        self.on_cancel(move |cause| {
            other.cancel(cause);
        })
    }
}

impl fmt::Debug for CancelToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CancelToken").field(&self.check().err()).finish()
    }
}

/// Keeps a callback of [`CancelToken::on_cancel`] registered. The default holds none.
#[derive(Debug, Default)]
#[must_use = "dropping a registration withdraws its callback"]
pub struct Registration(Option<(CancelToken, usize)>);

impl Drop for Registration {
    fn drop(&mut self) {
        let Some((token, index)) = &self.0 else { return };
        let mut state = token.0.state.lock();
        let callback = state.callbacks.get_mut(*index).and_then(Option::take);
        if callback.is_some() {
            state.vacant.push(*index);
        }
        drop(state); // What the callback captured may use the token as it drops.
    }
}

#[cfg(all(test, not(rondel_loom)))]
mod tests {
    use proptest::prelude::*;
    use rondel_status::status;

    use super::*;

    #[test]
    fn the_first_cause_wins_and_is_forwarded() {
        let parent = CancelToken::new();
        let child = CancelToken::new();
        let _link = parent.forward_to(&child);
        assert!(parent.cancel(status!(Aborted, "first")));
        assert!(!parent.cancel(status!(Cancelled, "second")));
        assert_eq!(child.check(), Err(status!(Aborted, "first")));
    }

    proptest! {
        #[test]
        fn exactly_the_kept_callbacks_run(keep: Vec<bool>) {
            let token = CancelToken::new();
            let ran = Arc::new(Mutex::new(Vec::new()));
            let register = |i| {
                let ran = ran.clone();
                token.on_cancel(move |_| ran.lock().push(i))
            };
            let _kept: Vec<_> = (0..keep.len()).filter_map(|i| keep[i].then_some(register(i))).collect();
            token.cancel(status!(Cancelled, "stop"));
            ran.lock().sort();
            prop_assert_eq!(ran.lock().clone(), (0..keep.len()).filter(|&i| keep[i]).collect::<Vec<_>>());
        }
    }
}
