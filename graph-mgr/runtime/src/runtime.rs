use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use rondel_collective_executor::{Algorithm, CollectiveExecutor};
use rondel_device::{Client, Device};
use rondel_kernel::{KernelCache, Registry, Services};
use rondel_partition::Target;
use rondel_rendezvous::RendezvousMgr;
use rondel_status::{Result, ensure};
use rondel_tensor::Tensor;

use crate::{builtin, families};

/// Devices, and the ops that run on them. Clones share everything, variables included.
#[derive(Clone)]
pub struct Runtime(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub client: Client,
    pub targets: Vec<Target>,
    pub ops: Registry,
    pub services: Services,
    pub kernels: KernelCache,
    remote: Option<Arc<dyn RendezvousMgr<Tensor>>>,
    shares_collectives: bool,
    steps: StepIds,
}

/// Every caller writes to it in every step, so it shares no cache line.
#[repr(align(128))]
struct StepIds(AtomicI64);

impl Runtime {
    /// A runtime on `count` CPU devices, with the standard ops.
    pub fn with_cpus(count: usize) -> Result<Self> {
        Self::builder(Client::builder().cpus(count).build()?).build()
    }

    /// Starts from the devices of `client` and the standard ops.
    pub fn builder(client: Client) -> RuntimeBuilder {
        let mut ops = rondel_ops::registry();
        families::define(&mut ops);
        builtin::define(&mut ops);
        RuntimeBuilder {
            client,
            ops,
            services: Services::default(),
            collectives: CollectiveExecutor::new(),
            remote_devices: Vec::new(),
            remote: None,
        }
    }

    /// The devices of this process.
    pub fn client(&self) -> &Client {
        &self.0.client
    }

    /// The ops.
    pub fn ops(&self) -> &Registry {
        &self.0.ops
    }

    /// What kernels may use, the collective executor among them.
    pub fn services(&self) -> &Services {
        &self.0.services
    }

    /// Every device that graphs may name, local or remote, in the order of their names.
    pub fn targets(&self) -> &[Target] {
        &self.0.targets
    }

    /// The device behind a target, if it is in this process.
    pub fn local(&self, target: &Target) -> Option<&Arc<Device>> {
        self.client().devices().iter().find(|device| device.name() == target.name())
    }

    /// The manager of the steps that cross processes, if there is one.
    #[inline]
    pub fn remote(&self) -> Option<&Arc<dyn RendezvousMgr<Tensor>>> {
        self.0.remote.as_ref()
    }

    /// Whether it was built on a collective executor that others hold too, so that their steps may
    /// join the collectives of its own.
    #[inline]
    pub fn shares_collectives(&self) -> bool {
        self.0.shares_collectives
    }

    /// The stateful kernels that programs hold.
    pub fn kernel_cache(&self) -> &KernelCache {
        &self.0.kernels
    }

    /// An id for a step. They count up from 1, so processes that run the same steps in the same
    /// order agree on them.
    #[inline]
    pub fn next_step_id(&self) -> i64 {
        self.0.steps.0.fetch_add(1, Relaxed)
    }
}

/// The options of a [`Runtime`].
#[must_use]
pub struct RuntimeBuilder {
    client: Client,
    ops: Registry,
    services: Services,
    collectives: CollectiveExecutor,
    remote_devices: Vec<Target>,
    remote: Option<Arc<dyn RendezvousMgr<Tensor>>>,
}

impl RuntimeBuilder {
    /// Adds ops of one's own, or replaces standard ones.
    pub fn ops(mut self, define: impl FnOnce(&mut Registry)) -> Self {
        define(&mut self.ops);
        self
    }

    /// Offers an object to kernels.
    pub fn service<T: Any + Send + Sync>(mut self, service: Arc<T>) -> Self {
        self.services.insert(service);
        self
    }

    /// Sets the algorithm of collectives.
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        self.collectives(|collectives| collectives.with_algorithm(algorithm))
    }

    /// Configures the collective executor.
    pub fn collectives(
        mut self,
        configure: impl FnOnce(CollectiveExecutor) -> CollectiveExecutor,
    ) -> Self {
        self.collectives = configure(self.collectives);
        self
    }

    /// Adds devices of other processes. Their partitions are left to those processes.
    pub fn remote_devices(mut self, devices: impl IntoIterator<Item = Target>) -> Self {
        self.remote_devices.extend(devices);
        self
    }

    /// Sets the way in which tensors reach other processes.
    pub fn remote_rendezvous(mut self, remote: Arc<dyn RendezvousMgr<Tensor>>) -> Self {
        self.remote = Some(remote);
        self
    }

    /// The runtime.
    pub fn build(self) -> Result<Runtime> {
        let Self { client, ops, mut services, collectives, remote_devices: mut targets, remote } =
            self;
        ensure!(
            targets.is_empty() || remote.is_some(),
            InvalidArgument,
            "remote devices need a remote rendezvous manager"
        );
        targets.extend(client.devices().iter().map(|device| Target::from(&**device)));
        targets.sort_by(|a, b| a.name().cmp(b.name()));
        for pair in targets.windows(2) {
            ensure!(
                pair[0].name() != pair[1].name(),
                InvalidArgument,
                "the device {} is given twice",
                pair[0].name()
            );
        }
        let shares_collectives = collectives.is_shared();
        services.insert(Arc::new(collectives));
        services.insert(Arc::new(builtin::LocalDevices(client.devices().to_vec())));
        let kernels = KernelCache::default();
        let steps = StepIds(AtomicI64::new(1));
        Ok(Runtime(Arc::new(Shared {
            client,
            targets,
            ops,
            services,
            kernels,
            remote,
            shares_collectives,
            steps,
        })))
    }
}

impl fmt::Debug for RuntimeBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RuntimeBuilder")
            .field("client", &self.client)
            .field("remote_devices", &self.remote_devices)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime").field("targets", &self.targets()).finish_non_exhaustive()
    }
}
