use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rondel_kernel::FileAccess;
use rondel_rendezvous::Exchange;
use rondel_runtime::Runtime;
use rondel_status::{Result, ensure};
use rondel_sync::Mutex;
use rondel_sync::atomic::AtomicUsize;
use rondel_tensor::Tensor;

use crate::cache::Cache;
use crate::context::Context;
use crate::execute::Engine;
use crate::handle::Home;
use crate::options::{Mode, PlacementPolicy};
use crate::prepare::Compiler;
use crate::queues::Queues;
use crate::steps::{Creator, Manager, Steps};

impl Context {
    /// A context in sync mode on one CPU device.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts from the defaults of [`new`](Self::new).
    pub fn builder() -> ContextBuilder {
        ContextBuilder::default()
    }
}

/// The options of a [`Context`].
#[derive(Default)]
#[must_use]
pub struct ContextBuilder {
    runtime: Option<Runtime>,
    cpus: Option<usize>,
    policy: PlacementPolicy,
    mode: Mode,
    ops_as_functions: bool,
    reuse_rendezvous: bool,
    creator: Option<Manager>,
    folders: Vec<PathBuf>,
    timeout: Option<Duration>,
}

impl ContextBuilder {
    /// The number of CPU devices. The default is one.
    pub fn cpus(mut self, count: usize) -> Self {
        self.cpus = Some(count);
        self
    }

    /// Runs on a runtime of one's own, for other devices, more ops or remote devices. It replaces
    /// [`cpus`](Self::cpus).
    pub fn runtime(mut self, runtime: Runtime) -> Self {
        self.runtime = Some(runtime);
        self
    }

    /// Sets the placement policy.
    pub fn placement_policy(mut self, policy: PlacementPolicy) -> Self {
        self.policy = policy;
        self
    }

    /// Sets the mode.
    pub fn mode(mut self, mode: Mode) -> Self {
        self.mode = mode;
        self
    }

    /// Runs each op as a function of one node.
    pub fn ops_as_functions(mut self, enable: bool) -> Self {
        self.ops_as_functions = enable;
        self
    }

    /// Makes functions use the [global rendezvous](Context::global_rendezvous), not one for each
    /// call.
    pub fn reuse_rendezvous_for_functions(mut self, enable: bool) -> Self {
        self.reuse_rendezvous = enable;
        self
    }

    /// Makes the rendezvous of each function call, given its step id. It comes before the runtime's
    /// remote rendezvous and the context's own table.
    pub fn rendezvous_creator(
        mut self,
        create: impl Fn(i64) -> Arc<dyn Exchange<Tensor>> + Send + Sync + 'static,
    ) -> Self {
        self.creator = Some(Arc::new(Creator(create)));
        self
    }

    /// Bounds each op, function, read and [`sync`](Context::sync). By default they may take any
    /// time.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Lets ops such as `SaveV2` and `RestoreV2` read and write files below `folder`. By default
    /// they may use none.
    pub fn allow_files(mut self, folder: impl Into<PathBuf>) -> Self {
        self.folders.push(folder.into());
        self
    }

    /// The context.
    pub fn build(self) -> Result<Context> {
        let runtime = match self.runtime {
            Some(runtime) => runtime,
            None => Runtime::with_cpus(self.cpus.unwrap_or(1))?,
        };
        let devices = runtime.client().devices().to_vec();
        ensure!(!devices.is_empty(), InvalidArgument, "an eager context needs a device");
        let mut services = runtime.services().clone();
        if !self.folders.is_empty() {
            let files = FileAccess::default();
            for folder in &self.folders {
                files.permit_writing(folder)?.keep();
            }
            services.insert(Arc::new(files));
        }

        let compiler = Compiler {
            runtime,
            services,
            library: Mutex::default(),
            ops_as_functions: self.ops_as_functions,
            graphs_made: AtomicUsize::new(0),
        };
        let timeout = self.timeout;
        let home =
            |device, engine: &Weak<_>| Arc::new(Home { device, engine: engine.clone(), timeout });
        Ok(Context(Arc::new_cyclic(|engine| Engine {
            compiler,
            cache: Cache::new(),
            steps: Arc::new(Steps::new(self.creator, timeout)),
            policy: self.policy,
            reuses_rendezvous: self.reuse_rendezvous,
            queues: (self.mode == Mode::Async).then(|| Queues::new(devices.len())),
            homes: devices.into_iter().map(|device| home(device, engine)).collect(),
        })))
    }
}

impl fmt::Debug for ContextBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ContextBuilder")
            .field("mode", &self.mode)
            .field("policy", &self.policy)
            .finish_non_exhaustive()
    }
}
