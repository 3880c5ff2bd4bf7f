//! Pinned host memory, which a card can copy to and from while the host goes on.

use std::collections::VecDeque;
use std::sync::Arc;

use rondel_status::{Result, ResultExt};
use rondel_sync::{Deadline, Mutex};

use crate::Fence;
use crate::allocator::{RELEASE_TIMEOUT, class_of};
use crate::driver::{Address, Driver};

/// The most idle pinned memory that a device keeps, beyond the block used last.
const MAX_CACHED_BYTES: usize = 512 << 20;

pub(crate) struct Pinned {
    driver: Arc<dyn Driver>,
    pub address: Address,
    bytes: usize,
    /// Stands after the copy that last used the memory.
    pub fence: Option<Fence>,
}

impl Pinned {
    pub fn is_idle(&self) -> Result<bool> {
        self.fence.as_ref().map_or(Ok(true), Fence::is_done)
    }

    pub fn wait_until_idle(&self, deadline: Deadline) -> Result<()> {
        self.fence.as_ref().map_or(Ok(()), |fence| fence.wait(deadline))
    }

    /// Unless the memory is idle, the copy that uses it gets a mixture of old and new bytes.
    #[allow(unsafe_code)]
    pub fn write(&mut self, bytes: &[u8]) {
        assert!(bytes.len() <= self.bytes);
        // SAFETY: this owns enough bytes there, and is borrowed exclusively.
        unsafe { self.driver.write_pinned(self.address, bytes) }
    }

    /// Unless the memory is idle, this gets a mixture of old and new bytes.
    #[allow(unsafe_code)]
    pub fn read(&self, bytes: &mut [u8]) {
        assert!(bytes.len() <= self.bytes);
        // SAFETY: this owns enough bytes there, and the borrow rules out `write`.
        unsafe { self.driver.read_pinned(self.address, bytes) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if self.wait_until_idle(Deadline::after(RELEASE_TIMEOUT)).is_ok() {
            self.driver.gate().pass(|| self.driver.free_pinned(self.address));
        }
    }
}

/// A cache of pinned blocks, since pinning costs far more than a copy.
pub(crate) struct Staging {
    driver: Arc<dyn Driver>,
    /// Oldest first. Their copies may still be running.
    returned: Mutex<VecDeque<Pinned>>,
}

impl Staging {
    pub fn new(driver: Arc<dyn Driver>) -> Self {
        Self { driver, returned: Mutex::default() }
    }

    /// An idle block of at least `bytes`.
    pub fn take(&self, bytes: usize) -> Result<Pinned> {
        let (_, bytes) = class_of(bytes.max(4096));
        let mut returned = self.returned.lock();
        if let Some(oldest) = returned.iter().position(|pinned| pinned.bytes == bytes)
            && returned[oldest].is_idle()?
        {
            return Ok(returned.remove(oldest).expect("found above"));
        }
        drop(returned);
        let address = self
            .driver
            .gate()
            .pass(|| self.driver.allocate_pinned(bytes))
            .context(|| format!("pinning {bytes} bytes of host memory"))?;
        Ok(Pinned { driver: self.driver.clone(), address, bytes, fence: None })
    }

    /// Takes a block back. Over the limit this waits for the oldest copies, which holds back a host
    /// that runs ahead.
    pub fn give_back(&self, pinned: Pinned) {
        let mut returned = self.returned.lock();
        let mut held: usize = returned.iter().map(|pinned| pinned.bytes).sum();
        let mut evicted = Vec::new();
        while let Some(oldest) = returned.pop_front_if(|_| held > MAX_CACHED_BYTES) {
            held -= oldest.bytes;
            evicted.push(oldest);
        }
        returned.push_back(pinned);
        drop(returned);
    }
}
