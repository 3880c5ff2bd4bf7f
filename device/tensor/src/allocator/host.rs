//! The allocator of CPU devices: one heap, and in front of it a cache of small blocks for each
//! thread.
//!
//! To the heap, a block in a thread cache is in use. So a thread reuses its own blocks without
//! touching anything shared.

use std::fmt;
use std::mem::take;
use std::sync::Arc;

use rondel_status::Result;
use rondel_sync::{Mutex, PerThread};

use super::budget::Cache;
use super::free_lists::{FreeLists, class_of, has_a_class};
use super::{Allocator, AllocatorStats, Block, MemoryBudget};

/// A larger block takes so long to fill that the heap's lock does not show beside that.
const MAX_THREAD_CACHED_BLOCK: usize = 64 << 10;
const THREAD_CACHE_BYTES: usize = 1 << 20;

/// An [`Allocator`] that keeps released blocks, so a warm step neither calls `malloc` for data nor
/// faults pages in.
///
/// Sizes are rounded up to one of four classes in each power of two, which wastes under a fifth.
/// The cache never holds more than twice the peak of live bytes, beside what [threads
/// keep](Self::for_this_thread). The default has no limit but the system's.
pub struct HostAllocator {
    heap: Arc<Heap>,
    per_thread: PerThread<Arc<dyn Allocator>>,
}

impl HostAllocator {
    /// An allocator that refuses, with `ResourceExhausted`, to have more than `limit` bytes in use.
    pub fn with_limit(limit: usize) -> Self {
        Self::within(MemoryBudget::new(limit))
    }

    /// An allocator that shares its limit with others.
    pub fn within(budget: MemoryBudget) -> Self {
        let heap =
            Arc::new(Heap { budget, state: Mutex::default(), thread_caches: Mutex::default() });
        heap.budget.add_cache(Arc::<Heap>::downgrade(&heap));
        Self { heap, per_thread: PerThread::default() }
    }

    /// The same allocator, with the same limit and counts, behind a cache of up to 1 MiB that is
    /// the calling thread's.
    #[inline]
    pub fn for_this_thread(&self) -> &Arc<dyn Allocator> {
        self.per_thread.get_or(|| {
            let cache = Arc::new(ThreadCache::default());
            self.heap.thread_caches.lock().push(cache.clone());
            Arc::new(ThreadAllocator { heap: self.heap.clone(), cache })
        })
    }
}

impl Default for HostAllocator {
    fn default() -> Self {
        Self::with_limit(usize::MAX)
    }
}

impl fmt::Debug for HostAllocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostAllocator")
            .field("budget", &self.heap.budget)
            .field("stats", &self.stats())
            .finish()
    }
}

impl Allocator for HostAllocator {
    fn allocate(&self, bytes: usize) -> Result<Block> {
        self.heap.allocate(bytes)
    }

    fn release(&self, block: Block) {
        self.heap.release(block);
    }

    fn stats(&self) -> AllocatorStats {
        self.heap.stats()
    }

    fn limit(&self) -> usize {
        self.heap.budget.limit()
    }
}

pub(super) struct Heap {
    budget: MemoryBudget,
    state: Mutex<HeapState>,
    thread_caches: Mutex<Vec<Arc<ThreadCache>>>,
}

#[derive(Default)]
struct HeapState {
    free: FreeLists,
    allocations: u64,
    bytes_in_use: usize,
    peak_bytes: usize,
}

impl Cache for Heap {
    fn empty(&self) {
        self.empty_caches();
    }
}

impl Heap {
    fn allocate(&self, bytes: usize) -> Result<Block> {
        self.try_allocate(bytes).or_else(|_| {
            self.budget.reclaim();
            self.try_allocate(bytes)
        })
    }

    fn try_allocate(&self, bytes: usize) -> Result<Block> {
        let mut state = self.state.lock();
        let cached = if bytes <= self.budget.limit() { state.free.take(bytes) } else { None };
        let block = match cached {
            Some(block) => block,
            None => self.new_block(bytes)?,
        };
        state.allocations += 1;
        state.bytes_in_use += block.len;
        state.peak_bytes = state.peak_bytes.max(state.bytes_in_use);
        Ok(block)
    }

    fn new_block(&self, bytes: usize) -> Result<Block> {
        // Only a size within the limit can be rounded without overflow.
        let rounded = || class_of(bytes).1;
        self.budget.charge(bytes, rounded)?;
        Block::zeroed(rounded()).inspect_err(|_| self.budget.refund(rounded()))
    }

    fn release(&self, block: Block) {
        if !has_a_class(&block) {
            return;
        }
        let mut state = self.state.lock();
        state.bytes_in_use = state.bytes_in_use.saturating_sub(block.len);
        let capacity = state.peak_bytes.saturating_mul(2);
        let stale = state.free.keep(block, capacity);
        drop(state);
        if let Some(stale) = stale {
            self.budget.refund(stale.bytes());
        }
    }

    fn release_all(&self, blocks: FreeLists) {
        for block in blocks.into_blocks() {
            self.release(block);
        }
    }

    fn empty_caches(&self) {
        let thread_caches = self.thread_caches.lock().clone();
        for cache in thread_caches {
            let blocks = take(&mut cache.0.lock().free);
            self.release_all(blocks);
        }
        let free = take(&mut self.state.lock().free);
        self.budget.refund(free.bytes());
    }

    fn stats(&self) -> AllocatorStats {
        let state = self.state.lock();
        let mut stats = AllocatorStats {
            allocations: state.allocations,
            bytes_in_use: state.bytes_in_use,
            peak_bytes: state.peak_bytes,
            cached_bytes: state.free.bytes(),
        };
        drop(state);
        for cache in &*self.thread_caches.lock() {
            let cache = cache.0.lock();
            stats.allocations += cache.allocations;
            stats.bytes_in_use = stats.bytes_in_use.saturating_sub(cache.free.bytes());
            stats.cached_bytes += cache.free.bytes();
        }
        stats
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        let state = self.state.lock();
        self.budget.refund(state.bytes_in_use + state.free.bytes());
    }
}

#[derive(Default)]
#[repr(align(128))]
struct ThreadCache(Mutex<ThreadCacheState>);

#[derive(Default)]
struct ThreadCacheState {
    free: FreeLists,
    allocations: u64,
}

/// A thread's way to the heap. Its reference count changes with every tensor, so it shares no cache
/// line.
#[repr(align(128))]
struct ThreadAllocator {
    heap: Arc<Heap>,
    cache: Arc<ThreadCache>,
}

impl Allocator for ThreadAllocator {
    fn allocate(&self, bytes: usize) -> Result<Block> {
        if bytes <= MAX_THREAD_CACHED_BLOCK {
            let mut cache = self.cache.0.lock();
            if let Some(block) = cache.free.take(bytes) {
                cache.allocations += 1;
                return Ok(block);
            }
        }
        self.heap.allocate(bytes)
    }

    fn release(&self, block: Block) {
        if block.len > MAX_THREAD_CACHED_BLOCK || !has_a_class(&block) {
            return self.heap.release(block);
        }
        let stale = self.cache.0.lock().free.keep(block, THREAD_CACHE_BYTES);
        if let Some(stale) = stale {
            self.heap.release_all(stale);
        }
    }

    fn stats(&self) -> AllocatorStats {
        self.heap.stats()
    }

    fn limit(&self) -> usize {
        self.heap.budget.limit()
    }
}
