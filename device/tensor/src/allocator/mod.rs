//! Host memory for tensors.

mod budget;
mod free_lists;
mod host;

pub use budget::MemoryBudget;
pub use host::HostAllocator;
use std::fmt;

use rondel_status::{Result, status};

/// A cache line, and the widest vector.
const ALIGN: usize = 64;

/// Owned bytes, aligned to 64. They start as zeros and are always initialised, so reusing a block
/// is safe.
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

    /// The most bytes that it hands out.
    fn limit(&self) -> usize {
        usize::MAX
    }
}

/// An allocator's counts. Tensors of up to 64 bytes are stored inline and never appear in them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AllocatorStats {
    /// Blocks handed out so far.
    pub allocations: u64,
    /// Bytes in live tensors.
    pub bytes_in_use: usize,
    /// The highest that `bytes_in_use` has been. On a CPU it includes what the threads' own caches
    /// held then.
    pub peak_bytes: usize,
    /// Bytes kept for reuse.
    pub cached_bytes: usize,
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Block").field("len", &self.len).finish_non_exhaustive()
    }
}
