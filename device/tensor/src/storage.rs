use std::any::Any;
use std::sync::Arc;

use rondel_status::Result;

use crate::{Allocator, Block, ByteString};

/// The most bytes that a tensor holds in itself: a scalar, or a shape of four `int32`s.
pub(crate) const INLINE_BYTES: usize = 16;

/// Memory that the host cannot read, such as a GPU's. The device that made it downcasts it to its own type.
pub trait DeviceBuffer: Any + Send + Sync {
    /// The full name of the device that holds it.
    fn device(&self) -> &str;
}

#[derive(Clone)]
pub(crate) enum Storage {
    Inline([u64; INLINE_BYTES / 8]),
    Host { buffer: Arc<HostBuffer>, offset: usize },
    Strings(Arc<Vec<ByteString>>),
    Object(Arc<dyn Any + Send + Sync>),
    Device { buffer: Arc<dyn DeviceBuffer>, offset: usize },
}

pub(crate) struct HostBuffer {
    pub block: Block,
    pub allocator: Option<Arc<dyn Allocator>>,
}

impl Storage {
    /// Room for `bytes` bytes: zeros without an allocator, and any contents with one.
    #[inline]
    pub fn allocate(bytes: usize, allocator: Option<&Arc<dyn Allocator>>) -> Result<Self> {
        if bytes <= INLINE_BYTES { Ok(Self::Inline([0; _])) } else { Self::on_heap(bytes, allocator) }
    }

    fn on_heap(bytes: usize, allocator: Option<&Arc<dyn Allocator>>) -> Result<Self> {
        let block = allocator.map_or_else(|| Block::zeroed(bytes), |allocator| allocator.allocate(bytes))?;
        Ok(Self::Host { buffer: Arc::new(HostBuffer { block, allocator: allocator.cloned() }), offset: 0 })
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        if let Some(allocator) = &self.allocator {
            allocator.release(std::mem::take(&mut self.block));
        }
    }
}
