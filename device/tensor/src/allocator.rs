//! Host memory for tensors.

use rondel_status::{Result, ensure, status};
use rondel_sync::Mutex;

/// A cache line, and the widest vector.
const ALIGN: usize = 64;

/// Owned bytes, aligned to 64. They start as zeros and are always initialised, so reusing a block is safe.
#[derive(Default)]
pub struct Block {
    words: Box<[u64]>,
    /// The words before the first aligned one.
    skip: usize,
    len: usize,
}

impl Block {
    /// Takes `len` zeroed bytes from the global allocator, or fails with `ResourceExhausted`.
    pub fn zeroed(len: usize) -> Result<Self> {
        let words: Box<[u64]> = bytemuck::try_zeroed_slice_box(len.div_ceil(8) + ALIGN / 8 - 1)
            .map_err(|()| status!(ResourceExhausted, "the system has no room for {len} bytes"))?;
        let skip = words.as_ptr().addr().wrapping_neg() % ALIGN / 8;
        Ok(Self { words, skip, len })
    }
}

impl std::ops::Deref for Block {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words[self.skip..])[..self.len]
    }
}

impl std::ops::DerefMut for Block {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words[self.skip..])[..self.len]
    }
}

/// A source of host memory for tensors.
pub trait Allocator: Send + Sync + 'static {
    /// A block of at least `bytes` bytes, with any contents.
    fn allocate(&self, bytes: usize) -> Result<Block>;

    /// Takes back a block when its last tensor is gone.
    fn release(&self, block: Block);

    /// What has been handed out.
    fn stats(&self) -> AllocatorStats;
}

/// An allocator's counts. Tensors of up to 64 bytes are stored inline and never appear in them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AllocatorStats {
    /// Blocks handed out so far.
    pub allocations: u64,
    /// Bytes in live tensors.
    pub bytes_in_use: usize,
    /// The highest that `bytes_in_use` has been.
    pub peak_bytes: usize,
    /// Bytes kept for reuse.
    pub cached_bytes: usize,
}

/// An [`Allocator`] that keeps released blocks, so a warm step neither calls `malloc` for data nor faults pages in.
///
/// Sizes are rounded up to one of four classes in each power of two, which wastes under a fifth. The cache never
/// holds more than twice the peak of live bytes.
pub struct HostAllocator {
    limit: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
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

impl HostAllocator {
    /// The default limit on live bytes: 64 GiB, or half of a smaller address space.
    pub const DEFAULT_LIMIT: usize = if usize::BITS < 64 { usize::MAX / 2 } else { (64u64 << 30) as usize };

    /// An allocator that refuses, with `ResourceExhausted`, to have more than `limit` bytes in use.
    pub fn with_limit(limit: usize) -> Self {
        Self { limit: limit.min(usize::MAX / 2), state: Mutex::default() }
    }
}

impl Default for HostAllocator {
    fn default() -> Self {
        Self::with_limit(Self::DEFAULT_LIMIT)
    }
}

impl Allocator for HostAllocator {
    fn allocate(&self, bytes: usize) -> Result<Block> {
        let mut state = self.state.lock();
        let State { stats, free } = &mut *state;
        let (limit, in_use) = (self.limit, stats.bytes_in_use);
        ensure!(
            bytes <= limit.saturating_sub(in_use),
            ResourceExhausted,
            "{bytes} more bytes, with {in_use} in use, exceed the device's limit of {limit}"
        );
        let (class, size) = class_of(bytes);
        let cached = free.get_mut(class).and_then(Vec::pop);
        stats.cached_bytes -= cached.as_ref().map_or(0, |block| block.len);
        let block = cached.map_or_else(|| Block::zeroed(size), Ok)?;
        stats.allocations += 1;
        stats.bytes_in_use += size;
        stats.peak_bytes = stats.peak_bytes.max(stats.bytes_in_use);
        Ok(block)
    }

    fn release(&self, block: Block) {
        let (class, size) = class_of(block.len);
        let mut state = self.state.lock();
        let State { stats, free } = &mut *state;
        stats.bytes_in_use = stats.bytes_in_use.saturating_sub(size);
        if size != block.len {
            return; // Not one of ours.
        }
        // A cache this full holds sizes that are no longer asked for. Those in use refill it within a step.
        let mut stale = Vec::new();
        if (stats.cached_bytes + size) / 2 > stats.peak_bytes {
            stale = std::mem::take(free);
            stats.cached_bytes = 0;
        }
        if free.len() <= class {
            free.resize_with(class + 1, Vec::new);
        }
        free[class].push(block);
        stats.cached_bytes += size;
        drop(state);
        drop(stale);
    }

    fn stats(&self) -> AllocatorStats {
        self.state.lock().stats
    }
}
