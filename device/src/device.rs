use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use rondel_pool::Pool;
use rondel_status::{Result, status};
use rondel_sync::Deadline;
use rondel_tensor::{Allocator, AllocatorStats, DType, HostAllocator, Shape, Tensor};

use crate::{DeviceName, Done, GlobalDeviceId, OutfeedQueue, Resources, Streams};

/// A place where kernels run. A CPU device uses host memory; any other adds [`Streams`] for its
/// own.
#[repr(align(128))] // Keeps the reference count, which every eager handle changes, away from the fields.
pub struct Device {
    name: DeviceName,
    full_name: String,
    global_id: GlobalDeviceId,
    incarnation: u64,
    allocator: HostAllocator,
    streams: Option<Arc<dyn Streams>>,
    pool: Pool,
    resources: Arc<Resources>,
    outfeed: OutfeedQueue,
}

impl Device {
    pub(crate) fn new(
        name: DeviceName,
        global_id: GlobalDeviceId,
        allocator: HostAllocator,
        streams: Option<Arc<dyn Streams>>,
        pool: Pool,
    ) -> Self {
        let full_name = name.to_string();
        let incarnation = RandomState::new().hash_one(&full_name).max(1); // Its keys come from the system.
        let resources = Arc::default();
        let outfeed = OutfeedQueue::new(&full_name);
        Self {
            name,
            full_name,
            global_id,
            incarnation,
            allocator,
            streams,
            pool,
            resources,
            outfeed,
        }
    }

    /// The name, with no part open.
    pub fn name(&self) -> &DeviceName {
        &self.name
    }

    /// The name as text.
    pub fn full_name(&self) -> &str {
        &self.full_name
    }

    /// The kind, such as `CPU` or `GPU`.
    pub fn kind(&self) -> &str {
        self.name.kind.as_deref().unwrap_or_default()
    }

    /// The device's id in a computation that crosses processes.
    pub fn global_id(&self) -> GlobalDeviceId {
        self.global_id
    }

    /// A random non-zero number that is new at each start, by which peers notice a restart.
    pub fn incarnation(&self) -> u64 {
        self.incarnation
    }

    /// The allocator of this device's host memory.
    #[inline]
    pub fn allocator(&self) -> &Arc<dyn Allocator> {
        self.allocator.for_this_thread()
    }

    /// A host tensor with any contents.
    #[inline]
    pub fn allocate(&self, dtype: DType, shape: Shape) -> Result<Tensor> {
        Tensor::allocate(self.allocator(), dtype, shape)
    }

    /// The counts of the memory that this device computes in.
    pub fn memory_stats(&self) -> AllocatorStats {
        self.streams.as_ref().map_or_else(|| self.allocator.stats(), |streams| streams.stats())
    }

    /// The device's own memory and queues. A CPU has none.
    #[inline]
    pub fn streams(&self) -> Option<&Arc<dyn Streams>> {
        self.streams.as_ref()
    }

    /// The threads that it shares with the client's other devices.
    #[inline]
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// The state that outlives steps, such as variables.
    pub fn resources(&self) -> &Arc<Resources> {
        &self.resources
    }

    /// The queue through which it streams values to the host.
    pub fn outfeed(&self) -> &OutfeedQueue {
        &self.outfeed
    }

    /// Gives `tensor`, which is this device's, in host memory. A host tensor is passed on at once,
    /// uncopied.
    pub fn to_host(&self, tensor: Tensor, done: Done<Tensor>) {
        match self.holder_of(&tensor) {
            Ok(None) => done(Ok(tensor)),
            Ok(Some(streams)) => streams.download(&tensor, done),
            Err(error) => done(Err(error)),
        }
    }

    /// Like [`to_host`](Self::to_host), but blocks until the copy is made.
    #[inline]
    pub fn read(&self, tensor: Tensor, deadline: Deadline) -> Result<Tensor> {
        match self.holder_of(&tensor)? {
            None => Ok(tensor),
            Some(streams) => streams.read(&tensor, deadline),
        }
    }

    /// The streams that can copy `tensor` to the host, unless it is there already.
    #[inline]
    fn holder_of(&self, tensor: &Tensor) -> Result<Option<&Arc<dyn Streams>>> {
        match (tensor.device_buffer(), &self.streams) {
            (None, _) => Ok(None),
            (Some(buffer), Some(streams)) if buffer.device() == self.full_name => Ok(Some(streams)),
            (Some(buffer), _) => {
                Err(status!(InvalidArgument, "the tensor is on {}, not {self}", buffer.device()))
            }
        }
    }

    /// Gives `tensor`, which is this device's, to `destination`.
    ///
    /// A host tensor is shared, not copied: a kernel that wants it in its own memory uploads it.
    /// One in this device's memory is copied through the streams, directly if `destination` can
    /// reach it and otherwise to the host.
    pub fn transfer(&self, tensor: Tensor, destination: &Device, done: Done<Tensor>) {
        if tensor.device_buffer().is_none_or(|buffer| buffer.device() == destination.full_name) {
            return done(Ok(tensor));
        }
        match destination.streams.as_ref().and_then(|streams| streams.import(&tensor).transpose()) {
            Some(copy) => done(copy),
            None => self.to_host(tensor, done),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.full_name)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
