//! The allocator of CPU devices: one *heap*, and in front of it a *shelf* of small blocks for each
//! thread.
//!
//! To the heap, a shelved block is in use. So a thread reuses its own blocks without touching
//! anything shared, and the heap calls them in before it refuses a request.

use std::sync::Arc;

use rondel_status::{Result, ensure};
use rondel_sync::{Mutex, PerThread};

use super::{ALIGN, Allocator, AllocatorStats, Block};

/// A larger block takes so long to fill that the heap's lock does not show beside that.
const SHELVED_BLOCK: usize = 64 << 10;
/// The most bytes on a shelf.
const SHELF: usize = 1 << 20;

/// An [`Allocator`] that keeps released blocks, so a warm step neither calls `malloc` for data nor
/// faults pages in.
///
/// Sizes are rounded up to one of four classes in each power of two, which wastes under a fifth.
/// The cache never holds more than twice the peak of live bytes, beside what [threads
/// keep](Self::for_this_thread).
pub struct HostAllocator {
    heap: Arc<Heap>,
    fronts: PerThread<Arc<dyn Allocator>>,
}

struct Heap {
    limit: usize,
    cache: Mutex<Cache>,
    shelves: Mutex<Vec<Arc<Shelf>>>,
}

/// A thread's way to the heap. Its reference count changes with every tensor, so it shares no cache
/// line.
#[repr(align(128))]
struct Front {
    heap: Arc<Heap>,
    shelf: Arc<Shelf>,
}

#[derive(Default)]
#[repr(align(128))]
struct Shelf(Mutex<Cache>);

/// Free blocks by class, and the counts of their keeper.
#[derive(Default)]
struct Cache {
    stats: AllocatorStats,
    free: Vec<Vec<Block>>,
}

/// The index and the size of the smallest class that holds `bytes`.
#[inline]
fn class_of(bytes: usize) -> (usize, usize) {
    let last = bytes.max(ALIGN) - 1;
    let shift = last.ilog2() as usize - 2;
    let quarters = last >> shift;
    (shift * 4 + quarters, (quarters + 1) << shift)
}

impl Cache {
    #[inline]
    fn take(&mut self, bytes: usize) -> Option<Block> {
        let block = self.free.get_mut(class_of(bytes).0)?.pop()?;
        self.stats.cached_bytes -= block.len;
        Some(block)
    }

    /// Keeps `block`. A cache that would exceed `capacity` holds sizes that are no longer asked
    /// for, so it gives up all its other blocks; those in use refill it within a step.
    #[inline]
    fn keep(&mut self, block: Block, capacity: usize) -> Vec<Vec<Block>> {
        let stale =
            if self.stats.cached_bytes + block.len > capacity { self.clear() } else { Vec::new() };
        let (class, _) = class_of(block.len);
        if self.free.len() <= class {
            self.free.resize_with(class + 1, Vec::new);
        }
        self.stats.cached_bytes += block.len;
        self.free[class].push(block);
        stale
    }

    fn clear(&mut self) -> Vec<Vec<Block>> {
        self.stats.cached_bytes = 0;
        std::mem::take(&mut self.free)
    }
}

impl HostAllocator {
    /// The default limit on live bytes: 64 GiB, or half of a smaller address space.
    pub const DEFAULT_LIMIT: usize =
        if usize::BITS < 64 { usize::MAX / 2 } else { (64u64 << 30) as usize };

    /// An allocator that refuses, with `ResourceExhausted`, to have more than `limit` bytes in use.
    pub fn with_limit(limit: usize) -> Self {
        let heap = Heap {
            limit: limit.min(usize::MAX / 2),
            cache: Mutex::default(),
            shelves: Mutex::default(),
        };
        Self { heap: Arc::new(heap), fronts: PerThread::default() }
    }

    /// The same allocator, with the same limit and counts, behind a cache of up to 1 MiB that is
    /// the calling thread's.
    #[inline]
    pub fn for_this_thread(&self) -> &Arc<dyn Allocator> {
        self.fronts.get_or(|| {
            let shelf = Arc::<Shelf>::default();
            self.heap.shelves.lock().push(shelf.clone());
            Arc::new(Front { heap: self.heap.clone(), shelf })
        })
    }
}

impl Default for HostAllocator {
    fn default() -> Self {
        Self::with_limit(Self::DEFAULT_LIMIT)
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
}

impl Heap {
    fn allocate(&self, bytes: usize) -> Result<Block> {
        self.try_allocate(bytes).or_else(|_| {
            let shelved =
                Vec::from_iter(self.shelves.lock().iter().flat_map(|shelf| shelf.0.lock().clear()));
            self.release_all(shelved);
            self.try_allocate(bytes)
        })
    }

    fn try_allocate(&self, bytes: usize) -> Result<Block> {
        let mut cache = self.cache.lock();
        let limit = self.limit;
        let in_use = cache.stats.bytes_in_use;
        ensure!(
            bytes <= limit.saturating_sub(in_use),
            ResourceExhausted,
            "{bytes} more bytes, with {in_use} in use, exceed the device's limit of {limit}"
        );
        let block = cache.take(bytes).map_or_else(|| Block::zeroed(class_of(bytes).1), Ok)?;
        let stats = &mut cache.stats;
        stats.allocations += 1;
        stats.bytes_in_use += block.len;
        stats.peak_bytes = stats.peak_bytes.max(stats.bytes_in_use);
        Ok(block)
    }

    fn release(&self, block: Block) {
        if !block.has_a_class() {
            return;
        }
        let mut cache = self.cache.lock();
        cache.stats.bytes_in_use = cache.stats.bytes_in_use.saturating_sub(block.len);
        let capacity = cache.stats.peak_bytes.saturating_mul(2);
        let _dropped_after_the_lock = cache.keep(block, capacity);
        drop(cache);
    }

    fn release_all(&self, blocks: Vec<Vec<Block>>) {
        blocks.into_iter().flatten().for_each(|block| self.release(block));
    }

    fn stats(&self) -> AllocatorStats {
        let mut stats = self.cache.lock().stats;
        for shelf in self.shelves.lock().iter().map(|shelf| shelf.0.lock().stats) {
            stats.allocations += shelf.allocations;
            stats.bytes_in_use = stats.bytes_in_use.saturating_sub(shelf.cached_bytes);
            stats.cached_bytes += shelf.cached_bytes;
        }
        stats
    }
}

impl Block {
    /// Whether it could be one of ours.
    fn has_a_class(&self) -> bool {
        class_of(self.len).1 == self.len
    }
}

impl Allocator for Front {
    fn allocate(&self, bytes: usize) -> Result<Block> {
        if bytes <= SHELVED_BLOCK {
            let mut shelf = self.shelf.0.lock();
            if let Some(block) = shelf.take(bytes) {
                shelf.stats.allocations += 1;
                return Ok(block);
            }
        }
        self.heap.allocate(bytes)
    }

    fn release(&self, block: Block) {
        if block.len > SHELVED_BLOCK || !block.has_a_class() {
            return self.heap.release(block);
        }
        let stale = self.shelf.0.lock().keep(block, SHELF);
        if !stale.is_empty() {
            self.heap.release_all(stale);
        }
    }

    fn stats(&self) -> AllocatorStats {
        self.heap.stats()
    }
}
