//! A limit that several allocators share.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use rondel_status::{Result, status};
use rondel_sync::Mutex;

/// Memory that is held but not in use.
pub(super) trait Cache: Send + Sync {
    /// Frees all of it.
    fn empty(&self);
}

/// The most memory that some [`HostAllocator`](crate::HostAllocator)s may hold together, in use or
/// cached. Their caches are emptied before a request is refused. Clones share it.
#[derive(Clone)]
pub struct MemoryBudget(Arc<Account>);

struct Account {
    limit: usize,
    held: AtomicUsize,
    caches: Mutex<Vec<Weak<dyn Cache>>>,
}

impl MemoryBudget {
    /// A budget of `limit` bytes.
    pub fn new(limit: usize) -> Self {
        let limit = limit.min(usize::MAX / 2);
        Self(Arc::new(Account { limit, held: AtomicUsize::new(0), caches: Mutex::default() }))
    }

    /// The limit, in bytes.
    pub fn limit(&self) -> usize {
        self.0.limit
    }

    pub(super) fn add_cache(&self, cache: Weak<dyn Cache>) {
        let mut caches = self.0.caches.lock();
        caches.retain(|cache| cache.strong_count() > 0);
        caches.push(cache);
    }

    /// Accounts for a new block, if the `wanted` bytes of it fit. `rounded` says its whole size.
    pub(super) fn charge(&self, wanted: usize, rounded: impl Fn() -> usize) -> Result<()> {
        let Account { limit, held, .. } = &*self.0;
        let add = |held: usize| (wanted <= limit.saturating_sub(held)).then(|| held + rounded());
        held.fetch_update(Relaxed, Relaxed, add).map(drop).map_err(|held| {
            status!(
                ResourceExhausted,
                "{wanted} more bytes, with {held} in use, exceed the memory limit of {limit}"
            )
        })
    }

    pub(super) fn refund(&self, bytes: usize) {
        _ = self.0.held.fetch_update(Relaxed, Relaxed, |held| Some(held.saturating_sub(bytes)));
    }

    /// Frees every cached block.
    pub(super) fn reclaim(&self) {
        let caches = Vec::from_iter(self.0.caches.lock().iter().filter_map(Weak::upgrade));
        for cache in caches {
            cache.empty();
        }
    }
}

impl fmt::Debug for MemoryBudget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryBudget")
            .field("limit", &self.0.limit)
            .field("held", &self.0.held)
            .finish()
    }
}
