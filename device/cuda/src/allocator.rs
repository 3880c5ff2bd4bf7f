//! The caching allocator of a device's memory.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rondel_status::{Code, Result, ensure, status};
use rondel_sync::{Deadline, Mutex};
use rondel_tensor::{AllocatorStats, DeviceBuffer};

use crate::driver::{Address, Driver};
use crate::stream::{History, Stream};

/// How long giving memory back waits for the work that uses it. After that it is left to the
/// process's end.
pub(crate) const RELEASE_TIMEOUT: Duration = Duration::from_secs(30);

/// A size class grows to this many idle blocks before a stream is made to wait for one.
const MAX_CONTESTED: usize = 8;

/// Blocks above this size are waited for rather than multiplied.
const SMALL_BYTES: usize = 1 << 20;

/// The index and the size of the smallest class that holds `bytes`: four to each power of two, from
/// 256.
pub(crate) fn class_of(bytes: usize) -> (usize, usize) {
    let last = bytes.max(256) - 1;
    let shift = last.ilog2() as usize - 2;
    let quarters = last >> shift;
    (shift * 4 + quarters, (quarters + 1) << shift)
}

/// One of the driver's allocations.
pub(crate) struct Block {
    driver: Arc<dyn Driver>,
    pub address: Address,
    pub bytes: usize,
    pub history: History,
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.history.wait_until_idle(Deadline::after(RELEASE_TIMEOUT)).is_ok() {
            self.driver.gate().pass(|| self.driver.free(self.address));
        }
    }
}

/// A physical GPU, and the allocators that compete for it.
pub(crate) struct Card {
    pub index: usize,
    pub driver: Arc<dyn Driver>,
    allocators: Mutex<Vec<Weak<Allocator>>>,
}

impl Card {
    pub fn new(index: usize, driver: Arc<dyn Driver>) -> Arc<Self> {
        Arc::new(Self { index, driver, allocators: Mutex::default() })
    }

    /// Takes memory from the driver. If there is none, it first empties the cache of every device
    /// on the card.
    fn allocate(&self, bytes: usize) -> Result<Box<Block>> {
        let allocate = || self.driver.gate().pass(|| self.driver.allocate(bytes));
        let address = match allocate() {
            Err(error) if error.code() == Code::ResourceExhausted => {
                let allocators: Vec<_> =
                    self.allocators.lock().iter().filter_map(Weak::upgrade).collect();
                for allocator in &allocators {
                    allocator.trim();
                }
                allocate()
            }
            outcome => outcome,
        }?;
        Ok(Box::new(Block {
            driver: self.driver.clone(),
            address,
            bytes,
            history: History::default(),
        }))
    }
}

/// Hands out blocks in stream order: one that is released can be reused at once, since its history
/// orders the new work after the old.
pub(crate) struct Allocator {
    pub device: String,
    pub card: Arc<Card>,
    /// Tells the platforms apart, whose streams cannot wait for each other.
    pub platform: Arc<()>,
    compute: Arc<Stream>,
    limit: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    stats: AllocatorStats,
    /// By class. Blocks that another stream may still use join at the front, and the others at the
    /// back.
    free: Vec<VecDeque<Box<Block>>>,
}

impl Allocator {
    pub fn new(
        device: String,
        card: &Arc<Card>,
        platform: Arc<()>,
        compute: Arc<Stream>,
        limit: usize,
    ) -> Arc<Self> {
        let limit = limit.min(usize::MAX / 2);
        let state = Mutex::default();
        let allocator =
            Arc::new(Self { device, card: card.clone(), platform, compute, limit, state });
        let mut allocators = card.allocators.lock();
        allocators.retain(|other| other.strong_count() > 0);
        allocators.push(Arc::downgrade(&allocator));
        allocator
    }

    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Buffer> {
        let mut state = self.state.lock();
        let device = &self.device;
        let limit = self.limit;
        let in_use = state.stats.bytes_in_use;
        ensure!(
            bytes <= limit.saturating_sub(in_use),
            ResourceExhausted,
            "{bytes} more bytes, with {in_use} in use, exceed the limit of {limit} on {device}"
        );
        let (class, size) = class_of(bytes);
        let cached = state.free.get_mut(class).and_then(|blocks| {
            let must_reuse = size > SMALL_BYTES || blocks.len() >= MAX_CONTESTED;
            blocks.pop_back_if(|block| must_reuse || block.history.is_free_for(&self.compute))
        });
        let block = if let Some(block) = cached {
            state.stats.cached_bytes -= size;
            block
        } else {
            drop(state);
            let block = self.card.allocate(size).map_err(|error| match error.code() {
                Code::ResourceExhausted => {
                    status!(
                        ResourceExhausted,
                        "{device} has no room for {bytes} more bytes, with {in_use} in use"
                    )
                }
                _ => error,
            })?;
            state = self.state.lock();
            block
        };
        let stats = &mut state.stats;
        stats.allocations += 1;
        stats.bytes_in_use += size;
        stats.peak_bytes = stats.peak_bytes.max(stats.bytes_in_use);
        Ok(Buffer { block: Some(block), owner: self.clone() })
    }

    fn release(&self, block: Box<Block>) {
        let (class, size) = class_of(block.bytes);
        let is_free = block.history.is_free_for(&self.compute);
        let mut state = self.state.lock();
        state.stats.bytes_in_use -= size;
        state.stats.cached_bytes += size;
        if state.free.len() <= class {
            state.free.resize_with(class + 1, VecDeque::new);
        }
        if is_free {
            state.free[class].push_back(block);
        } else {
            state.free[class].push_front(block);
        }
    }

    /// Gives the cached blocks back to the driver, once the work on them is done.
    pub fn trim(&self) {
        let mut state = self.state.lock();
        let _dropped_after_the_lock = std::mem::take(&mut state.free);
        state.stats.cached_bytes = 0;
        drop(state);
    }

    pub fn stats(&self) -> AllocatorStats {
        self.state.lock().stats
    }
}

/// The memory behind a tensor.
pub(crate) struct Buffer {
    block: Option<Box<Block>>,
    pub owner: Arc<Allocator>,
}

impl Buffer {
    #[inline]
    pub fn block(&self) -> &Block {
        self.block.as_ref().expect("held until the drop")
    }
}

impl DeviceBuffer for Buffer {
    fn device(&self) -> &str {
        &self.owner.device
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(block) = self.block.take() {
            self.owner.release(block);
        }
    }
}
