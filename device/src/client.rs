use std::fmt;
use std::sync::Arc;

use rondel_pool::Pool;
use rondel_status::{Result, ensure, status};
use rondel_tensor::HostAllocator;

use crate::assignment::ensure_distinct;
use crate::memory::process_budget;
use crate::{Device, DeviceAssignment, DeviceName, GlobalDeviceId, Share, Streams};

/// The devices of one process. Dropping it closes their outfeed queues.
#[derive(Debug)]
pub struct Client {
    devices: Vec<Arc<Device>>,
    pool: Pool,
}

impl Client {
    /// The most devices in one client.
    pub const MAX_DEVICES: usize = 4096;

    /// Starts from one CPU device in `/job:localhost/replica:0/task:0`, and a thread for each core.
    pub fn builder() -> ClientBuilder {
        ClientBuilder {
            task: DeviceName::task("localhost", 0),
            cpus: 0..1,
            assignment: None,
            share: None,
            accelerators: Vec::new(),
            global_ids: None,
            pool: None,
            memory_limit: None,
        }
    }

    /// The devices by ordinal: the CPUs, then the others in the order in which they were added.
    pub fn devices(&self) -> &[Arc<Device>] {
        &self.devices
    }

    /// The first device that `name` matches.
    pub fn find(&self, name: &DeviceName) -> Result<&Arc<Device>> {
        self.devices.iter().find(|device| name.matches(device.name())).ok_or_else(|| {
            let known: Vec<_> = self.devices.iter().map(|device| device.full_name()).collect();
            status!(NotFound, "no device matches {name}; there are: {}", known.join(", "))
        })
    }

    /// The device with a global id, if it is in this process.
    pub fn by_global_id(&self, id: GlobalDeviceId) -> Option<&Arc<Device>> {
        self.devices.iter().find(|device| device.global_id() == id)
    }

    /// The threads that the devices share.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        for device in &self.devices {
            device.outfeed().close();
        }
    }
}

type OpenStreams = Box<dyn FnOnce(&DeviceName) -> Result<Arc<dyn Streams>>>;

/// A device that is still to be opened.
struct Planned {
    kind: String,
    index: usize,
    /// Its global id, unless the builder was given those.
    id: usize,
    open: Option<OpenStreams>,
}

/// The options of a [`Client`].
#[must_use]
pub struct ClientBuilder {
    task: DeviceName,
    cpus: std::ops::Range<usize>,
    assignment: Option<DeviceAssignment>,
    share: Option<Share>,
    accelerators: Vec<(String, OpenStreams)>,
    global_ids: Option<Vec<GlobalDeviceId>>,
    pool: Option<Pool>,
    memory_limit: Option<usize>,
}

impl ClientBuilder {
    /// The job and task in the devices' names.
    pub fn task(mut self, job: &str, task: u32) -> Self {
        self.task = DeviceName::task(job, task);
        self
    }

    /// The number of CPU devices. They are logical: all share the pool, whatever the number of
    /// cores.
    pub fn cpus(self, count: usize) -> Self {
        self.cpu_range(0..count)
    }

    /// The CPU devices by the indices in their names, for a process that holds a block of a job's
    /// devices.
    pub fn cpu_range(mut self, indices: std::ops::Range<usize>) -> Self {
        self.cpus = indices;
        self
    }

    /// Adds a device of `kind` with its own memory. `open` gets the device's name when the client
    /// is built.
    pub fn accelerator(
        mut self,
        kind: &str,
        open: impl FnOnce(&DeviceName) -> Result<Arc<dyn Streams>> + 'static,
    ) -> Self {
        self.accelerators.push((kind.into(), Box::new(open)));
        self
    }

    /// The global id of each ordinal. Without this map, the ids are the ordinals.
    pub fn global_ids(mut self, ids: impl IntoIterator<Item = GlobalDeviceId>) -> Self {
        self.global_ids = Some(ids.into_iter().collect());
        self
    }

    /// Makes a CPU device for each of the global ids `own`, named after its place in `assignment`:
    /// partition `p` of replica `r` is `CPU:{r × partitions + p}`. So a graph's names say what a
    /// device does, and the ids where it is.
    pub fn assigned(
        mut self,
        assignment: &DeviceAssignment,
        own: impl IntoIterator<Item = GlobalDeviceId>,
    ) -> Self {
        let own = Vec::from_iter(own);
        self.assignment = Some(assignment.clone());
        self.share = None;
        self.cpus(own.len()).global_ids(own)
    }

    /// Takes the devices that are asked for as those of a whole job, and opens only one process's
    /// [block](Share::block) of each kind. Names and global ids are those that a single client would
    /// give them all.
    pub fn share(mut self, share: Share) -> Self {
        self.share = Some(share);
        self
    }

    /// How many of a job's `count` devices of one kind belong to earlier processes on this host.
    pub fn neighbours_devices(&self, count: usize) -> usize {
        self.share.as_ref().map_or(0, |share| share.earlier_on_this_host(count))
    }

    /// How many threads work at once.
    pub fn threads(self, count: usize) -> Self {
        self.pool(Pool::new(count))
    }

    /// Shares an existing pool.
    pub fn pool(mut self, pool: Pool) -> Self {
        self.pool = Some(pool);
        self
    }

    /// The most host memory, in bytes, that each device's live tensors may take.
    ///
    /// By default, all devices of the process share seven eighths of the machine's memory, or of
    /// its cgroup's limit if that is lower.
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.memory_limit = Some(bytes);
        self
    }

    /// Opens the devices.
    pub fn build(self) -> Result<Client> {
        let count = self.cpus.len().saturating_add(self.accelerators.len());
        let limit = Client::MAX_DEVICES;
        ensure!(count <= limit, InvalidArgument, "{count} devices exceed the limit of {limit}");
        ensure!(
            u32::try_from(self.cpus.end).is_ok(),
            InvalidArgument,
            "the device index {} is too high",
            self.cpus.end
        );
        self.task.to_string().parse::<DeviceName>()?;
        let mut devices = Vec::new();
        for index in self.cpus {
            devices.push(Planned { kind: "CPU".into(), index, id: devices.len(), open: None });
        }
        for (kind, open) in self.accelerators {
            let index = devices.iter().filter(|other| other.kind == kind).count();
            devices.push(Planned { kind, index, id: devices.len(), open: Some(open) });
        }
        if let Some(share) = self.share {
            let kinds = Vec::from_iter(devices.iter().map(|device| device.kind.clone()));
            let count = |kind: &String| kinds.iter().filter(|other| *other == kind).count();
            devices.retain(|device| share.block(count(&device.kind)).contains(&device.index));
        }
        let ordinals = || devices.iter().map(|device| GlobalDeviceId(device.id as u32)).collect();
        let ids = self.global_ids.unwrap_or_else(ordinals);
        ensure!(
            ids.len() == devices.len(),
            InvalidArgument,
            "{} global ids were given for {} devices",
            ids.len(),
            devices.len()
        );
        ensure_distinct(&ids)?;

        let mut parts = Vec::new();
        for (Planned { kind, mut index, open, .. }, id) in devices.into_iter().zip(&ids) {
            if let (Some(assignment), None) = (&self.assignment, &open) {
                index = assignment.ids().iter().position(|other| other == id).ok_or_else(|| {
                    status!(InvalidArgument, "the assignment lacks the global device id {id}")
                })?;
            }
            let name = self.task.with_device(&kind, index as u32);
            let streams = open.map(|open| open(&name)).transpose()?;
            parts.push((name, streams));
        }
        let pool = self.pool.unwrap_or_default();
        let devices = parts.into_iter().zip(ids).map(|((name, streams), id)| {
            let allocator = match self.memory_limit {
                Some(bytes) => HostAllocator::with_limit(bytes),
                None => HostAllocator::within(process_budget()),
            };
            Arc::new(Device::new(name, id, allocator, streams, pool.clone()))
        });
        Ok(Client { devices: devices.collect(), pool })
    }
}

impl fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientBuilder")
            .field("task", &self.task)
            .field("cpus", &self.cpus)
            .field("memory_limit", &self.memory_limit)
            .finish_non_exhaustive()
    }
}
