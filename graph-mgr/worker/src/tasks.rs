//! Small tools for the futures that serve calls.

use rondel_status::{Result, status};

/// Work on this many bytes would hold up the other calls of its thread.
pub const LONG_BYTES: usize = 256 << 10;

/// Does `work`, on another thread if it handles many `bytes`.
pub async fn aside<T: Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    if bytes < LONG_BYTES {
        return work();
    }
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|error| Err(status!(Internal, "the call failed: {error}")))
}

/// Runs when its future is dropped, which is how a cancelled call shows.
pub struct OnDrop<F: FnOnce()>(Option<F>);

impl<F: FnOnce()> OnDrop<F> {
    pub fn new(action: F) -> Self {
        Self(Some(action))
    }

    pub fn disarm(mut self) {
        self.0 = None;
    }
}

impl<F: FnOnce()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        if let Some(action) = self.0.take() {
            action();
        }
    }
}
