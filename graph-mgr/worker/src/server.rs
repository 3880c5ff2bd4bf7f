//! Starting and stopping a task.

use std::fmt;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rondel_device::{DeviceName, Pool};
use rondel_kernel::FileAccess;
use rondel_status::{Result, ResultExt, ensure, status};

use crate::cluster::task_of;
use crate::identity::Identity;
use crate::listen::{bind, own_addresses, resolve, serve};
use crate::peers::Peers;
use crate::service::Service;
use crate::task::{Common, Task};
use crate::worker::Worker;
use crate::{ClusterSpec, Hosts};

/// Long steps of several sessions should not keep a short one waiting, even on a small machine.
const MIN_THREADS: usize = 4;

/// One thread moves bytes for this many cores. A second costs each small call a wake-up, so small
/// machines get one.
const CORES_PER_NETWORK_THREAD: usize = 4;

/// How long a stop waits for a registration or a look-up that is under way.
const STOP_TIMEOUT: Duration = Duration::from_millis(200);

/// A task that serves, on threads of its own. Dropping it cancels its calls and steps, and frees
/// its port.
pub struct Server {
    pub(crate) worker: Arc<Worker>,
    addresses: Vec<SocketAddr>,
    tokio: Option<tokio::runtime::Runtime>,
}

/// What a server holds at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Load {
    /// Calls that have not been answered.
    pub calls: usize,
    /// Steps that have not been cleaned up.
    pub steps: usize,
    /// Open sessions.
    pub sessions: usize,
}

impl Server {
    /// Starts from the task `index` of `job`, with one CPU device and no access to files.
    pub fn builder(cluster: ClusterSpec, job: &str, index: u32) -> ServerBuilder {
        ServerBuilder {
            cluster,
            task: DeviceName::task(job, index),
            cpus: 1,
            listen: None,
            leader: None,
            threads: None,
            memory_limit: None,
            allowed: Vec::new(),
            folders: Vec::new(),
        }
    }

    /// The task's name.
    pub fn task(&self) -> &DeviceName {
        &self.worker.own.peers.task
    }

    /// Where it listens.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// What it holds.
    pub fn load(&self) -> Load {
        let Worker { calls, common, sessions, .. } = &*self.worker;
        Load {
            calls: calls.load(Relaxed),
            steps: common.steps.table.len(),
            sessions: sessions.count(),
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // The connections close first, so that masters see `Unavailable`, from which they recover.
        if let Some(tokio) = self.tokio.take() {
            // A thread of another runtime must not block.
            if tokio::runtime::Handle::try_current().is_ok() {
                tokio.shutdown_background();
            } else {
                tokio.shutdown_timeout(STOP_TIMEOUT);
            }
        }
        self.worker.common.steps.end_all(|_| true, &status!(Unavailable, "the task is stopping"));
        tracing::info!(task = %self.task(), "stopped");
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("addresses", &self.addresses)
            .field("load", &self.load())
            .finish_non_exhaustive()
    }
}

/// The options of a [`Server`].
#[derive(Debug)]
#[must_use]
pub struct ServerBuilder {
    cluster: ClusterSpec,
    task: DeviceName,
    cpus: usize,
    listen: Option<String>,
    leader: Option<DeviceName>,
    threads: Option<usize>,
    memory_limit: Option<usize>,
    allowed: Vec<Hosts>,
    folders: Vec<PathBuf>,
}

impl ServerBuilder {
    /// The number of CPU devices.
    pub fn cpus(mut self, count: usize) -> Self {
        self.cpus = count;
        self
    }

    /// The number of threads that run kernels. The default is one for each core, and at least four.
    pub fn threads(mut self, count: usize) -> Self {
        self.threads = Some(count);
        self
    }

    /// The most bytes that each device's tensors may take. By default they share most of the
    /// machine's memory.
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.memory_limit = Some(bytes);
        self
    }

    /// Listens on `host:port`, in place of the task's address in the cluster.
    pub fn listen(mut self, address: impl Into<String>) -> Self {
        self.listen = Some(address.into());
        self
    }

    /// The task that leads collectives. The default is chief 0, or else worker 0.
    pub fn leader(mut self, task: &DeviceName) -> Self {
        self.leader = Some(task_of(&task.or(&DeviceName::task("worker", 0))));
        self
    }

    /// Lets more hosts call than loopback and those of the cluster.
    pub fn allow(mut self, hosts: Hosts) -> Self {
        self.allowed.push(hosts);
        self
    }

    /// Lets graphs read and write files below `folder`.
    pub fn allow_files(mut self, folder: impl Into<PathBuf>) -> Self {
        self.folders.push(folder.into());
        self
    }

    /// Binds the address, and serves until the server is dropped.
    ///
    /// If the task's name in the cluster does not resolve yet, as in a pod that is starting, it
    /// tries again for five minutes.
    pub fn start(self) -> Result<Server> {
        let Self { cluster, task, cpus, listen, leader, threads, memory_limit, allowed, folders } =
            self;
        ensure!(cpus > 0, InvalidArgument, "a task needs a device");
        cluster.check()?;
        if let Some(leader) = &leader {
            cluster.address(leader).context(|| "the leader")?;
        }
        let (address, addresses) = match &listen {
            Some(address) => (&**address, resolve(address)),
            None => (cluster.address(&task)?, own_addresses(cluster.address(&task)?)),
        };
        let listeners =
            addresses.and_then(bind).context(|| format!("{task} cannot listen on {address}"))?;
        let addresses =
            listeners.iter().map(TcpListener::local_addr).collect::<Result<Vec<_>, _>>()?;
        let files = Arc::<FileAccess>::default();
        for folder in &folders {
            files.permit_writing(folder)?.keep();
        }

        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let tokio = tokio::runtime::Builder::new_multi_thread()
            .worker_threads((cores / CORES_PER_NETWORK_THREAD).clamp(1, 16))
            .thread_name("rondel-grpc")
            .enable_all()
            .build()?;
        let identity = Arc::new(Identity::new(
            cpus,
            Pool::new(threads.unwrap_or(cores.max(MIN_THREADS))),
            files,
            memory_limit,
        ));
        let common = Common { identity, steps: Arc::default(), leader: Arc::default() };
        let own =
            Task::new(common.clone(), Peers::new(cluster, task, tokio.handle().clone()), leader)?;
        let worker = Arc::new(Worker::new(common, own, allowed));
        for listener in listeners {
            let _in_tokio = tokio.enter();
            listener.set_nonblocking(true)?;
            tokio.spawn(serve(
                tokio::net::TcpListener::from_std(listener)?,
                Service(worker.clone()),
            ));
        }
        tracing::info!(task = %worker.own.peers.task, ?addresses, ?folders, "serving");
        Ok(Server { worker, addresses, tokio: Some(tokio) })
    }
}
