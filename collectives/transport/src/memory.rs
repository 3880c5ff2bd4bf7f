//! Buffers that other processes can read in place.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};
use rondel_status::{Result, status};
use rondel_sync::Mutex;

use crate::sys;

/// Smaller buffers are private: copying them is as fast as reading them in place.
const MIN_SHARED_BYTES: usize = 32 << 10;

/// Each shared buffer holds a descriptor, so their number is limited. Later ones are private.
const MAX_SHARED_BUFFERS: usize = 256;

/// Where another process finds some bytes: the process, its descriptor, the file's inode and an
/// offset.
pub(crate) type Location = [u64; 4];

/// One rank's shared buffers, by address.
#[derive(Default)]
pub(crate) struct Registry(Mutex<BTreeMap<usize, (usize, Location)>>);

impl Registry {
    pub fn locate(&self, address: usize, len: usize) -> Option<Location> {
        let buffers = self.0.lock();
        let (start, &(room, [process, fd, inode, _])) = buffers.range(..=address).next_back()?;
        (address - start + len <= room).then_some([process, fd, inode, (address - start) as u64])
    }
}

/// A zeroed slice that owns its memory, and may outlive its group. Ranks on the same host read it
/// in place.
pub struct SharedBuffer<T> {
    /// At least one byte, and at least `len` elements.
    map: MmapRaw,
    len: usize,
    shared: Option<(OwnedFd, Arc<Registry>)>,
    element: PhantomData<T>,
}

impl<T: Pod> SharedBuffer<T> {
    /// With no registry, or if shared memory cannot be had, the buffer is private.
    pub(crate) fn new(len: usize, registry: Option<&Arc<Registry>>) -> Result<Self> {
        const { assert!(align_of::<T>() <= 4096, "mappings are aligned to pages") };
        let bytes = len.saturating_mul(size_of::<T>());
        // This comes first because the kernel refuses an absurd size here, whereas it would try to
        // fill a file.
        let private = MmapOptions::new().len(bytes.max(1)).map_anon().map_err(|error| {
            status!(
                ResourceExhausted,
                "cannot allocate {len} elements of {} bytes: {error}",
                size_of::<T>()
            )
        })?;
        let share = |registry: &Arc<Registry>| {
            let file = sys::create_memory(bytes).ok()?;
            let map = MmapOptions::new().len(bytes).populate().map_raw(&file).ok()?;
            let inode = rustix::fs::fstat(&file).ok()?.st_ino;
            let location = [std::process::id().into(), file.as_raw_fd() as u64, inode, 0];
            registry.0.lock().insert(map.as_ptr().addr(), (bytes, location));
            Some(Self { map, len, shared: Some((file, registry.clone())), element: PhantomData })
        };
        let registry = registry.filter(|registry| {
            bytes >= MIN_SHARED_BYTES && registry.0.lock().len() < MAX_SHARED_BUFFERS
        });
        Ok(registry.and_then(share).unwrap_or_else(|| {
            sys::back_with_pages(&private);
            Self { map: private.into(), len, shared: None, element: PhantomData }
        }))
    }

    /// Whether other processes can map it. Threads read any buffer in place.
    pub fn is_shared(&self) -> bool {
        self.shared.is_some()
    }
}

impl<T: Pod> Deref for SharedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is aligned and holds `len` elements, any bits are a `T`, and peers
        // map it read-only.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast(), self.len) }
    }
}

impl<T: Pod> DerefMut for SharedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.map.as_mut_ptr().cast(), self.len) }
    }
}

impl<T: Pod> AsRef<[T]> for SharedBuffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Pod> AsMut<[T]> for SharedBuffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl<T> Drop for SharedBuffer<T> {
    fn drop(&mut self) {
        let Some((file, registry)) = &self.shared else { return };
        let entry = registry.0.lock().remove(&self.map.as_ptr().addr());
        // Peers keep their mappings for a while. A forked child must not wipe its parent's buffer.
        if entry.is_some_and(|(_, [process, ..])| process == u64::from(std::process::id())) {
            sys::discard_memory(file, self.map.len());
        }
    }
}
