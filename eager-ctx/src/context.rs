use std::sync::Arc;

use rondel_device::Device;
use rondel_graph::{Attrs, FunctionDef, Library};
use rondel_kernel::{Step, Variable};
use rondel_rendezvous::{GLOBAL_STEP, Rendezvous, StepTable};
use rondel_runtime::Runtime;
use rondel_status::{Result, ensure};
use rondel_sync::Mutex;
use rondel_sync::atomic::AtomicUsize;
use rondel_tensor::{DType, Element, Shape, Tensor};

use crate::cache::Cache;
use crate::execute::Call;
use crate::queues::Queues;
use crate::steps::Steps;
use crate::{ContextBuilder, Handle, Mode, Op, PlacementPolicy};

/// Devices, functions and cached kernels. Any number of threads may use one context.
///
/// Dropping it cancels what is still queued or running, and cleans up every step.
pub struct Context {
    pub(crate) core: Arc<Core>,
    pub(crate) policy: PlacementPolicy,
    pub(crate) ops_as_functions: bool,
    pub(crate) reuse_rendezvous: bool,
    pub(crate) library: Mutex<Library>,
    pub(crate) cache: Cache,
    pub(crate) graphs_made: AtomicUsize,
    /// In async mode.
    pub(crate) queues: Option<Queues>,
}

/// What a queued job needs.
pub(crate) struct Core {
    pub(crate) runtime: Runtime,
    pub(crate) steps: Steps,
    /// For stateless kernels, which never look at their step.
    pub(crate) no_step: Arc<Step>,
}

impl Context {
    /// A context in sync mode on one CPU device.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts from the defaults of [`new`](Self::new).
    pub fn builder() -> ContextBuilder {
        ContextBuilder::default()
    }

    pub(crate) fn build(options: ContextBuilder) -> Result<Self> {
        let runtime =
            options.runtime.map_or_else(|| Runtime::with_cpus(options.cpus.unwrap_or(1)), Ok)?;
        let devices = runtime.client().devices().len();
        ensure!(devices > 0, InvalidArgument, "an eager context needs a device");
        let steps = Steps::new(options.creator, options.timeout);
        Ok(Self {
            core: Arc::new(Core { runtime, steps, no_step: Step::builder(GLOBAL_STEP).build() }),
            policy: options.policy,
            ops_as_functions: options.ops_as_functions,
            reuse_rendezvous: options.reuse_rendezvous,
            library: Mutex::default(),
            cache: Cache::new(),
            graphs_made: AtomicUsize::new(0),
            queues: (options.mode == Mode::Async).then(|| Queues::new(devices)),
        })
    }

    /// The devices and ops.
    pub fn runtime(&self) -> &Runtime {
        &self.core.runtime
    }

    /// Puts a scalar, a slice, an array or a [`Tensor`] on the first device.
    pub fn constant(&self, value: impl Into<Tensor>) -> Handle {
        Handle::ready(value.into(), &self.devices()[0])
    }

    /// Puts a copy of `values`, in `shape`, on the first device.
    pub fn tensor<T: Element>(&self, shape: impl Into<Shape>, values: &[T]) -> Result<Handle> {
        Tensor::from_slice(shape, values).map(|tensor| self.constant(tensor))
    }

    /// A new variable on the device of its first value. It lives as long as its handles do.
    pub fn variable(&self, value: &Handle) -> Result<Handle> {
        let variable = Handle::ready(
            Tensor::resource(Arc::new(Variable::new("eager", value.dtype()))),
            value.device(),
        );
        self.assign(&variable, value)?;
        Ok(variable)
    }

    /// The same value on another device, whatever the placement policy.
    pub fn copy_to(&self, value: &Handle, device: &str) -> Result<Handle> {
        ensure!(
            value.dtype() != DType::Resource,
            InvalidArgument,
            "a variable cannot leave its device"
        );
        let copy = self.execute_for_one(Call {
            op: "Identity",
            attrs: &Attrs::new(),
            device: Some(device),
            inputs: &[value],
            policy: PlacementPolicy::Silent,
        })?;
        match copy.device().streams().filter(|_| copy.dtype().size().is_some()) {
            // Uploading once, now, saves each op that uses it from doing so.
            Some(streams) if value.is_ready() && value.wait()?.device_buffer().is_none() => {
                Ok(Handle::ready(streams.upload(&value.wait()?)?, copy.device()))
            }
            _ => Ok(copy),
        }
    }

    /// Starts an op, or a call of a registered function.
    pub fn op<'a>(&'a self, name: &'a str) -> Op<'a> {
        Op::new(self, name)
    }

    /// Adds a function, which [`call`](Self::call) and other functions can then use. Its name must
    /// be new, or stand for an equal function.
    pub fn register(&self, function: FunctionDef) -> Result<()> {
        let name = function.signature.name.clone();
        let function = Arc::new(function);
        let known =
            self.library.lock().entry(name.clone()).or_insert_with(|| function.clone()).clone();
        ensure!(known == function, AlreadyExists, "another function is already called '{name}'");
        Ok(())
    }

    /// Calls a function, or runs an op that needs no attributes.
    pub fn call(&self, name: &str, inputs: &[&Handle]) -> Result<Vec<Handle>> {
        self.op(name).inputs(inputs.iter().copied()).run()
    }

    /// Waits for all queued work, and returns the first error in it. It also replaces the global
    /// rendezvous, which would otherwise remember a failure.
    pub fn sync(&self) -> Result<()> {
        let deadline = self.core.steps.deadline();
        let mut outcome = self.queues.as_ref().map_or(Ok(()), |queues| queues.sync(deadline));
        for streams in self.devices().iter().filter_map(|device| device.streams()) {
            outcome = outcome.and(streams.synchronize(deadline));
        }
        self.reset_global_rendezvous();
        outcome
    }

    /// The rendezvous of step -1, which single ops use, and functions if they are told to reuse it.
    pub fn global_rendezvous(&self) -> Arc<Rendezvous<Tensor>> {
        self.steps().find_or_create(GLOBAL_STEP)
    }

    /// Aborts the global rendezvous and puts a new one in its place. Holders of the old one keep a
    /// valid handle.
    pub fn reset_global_rendezvous(&self) {
        self.core.steps.reset_global();
    }

    /// The table of the steps' rendezvous.
    pub fn steps(&self) -> &StepTable<Tensor> {
        &self.core.steps.table
    }

    /// How many kernels and function programs are cached.
    pub fn cached_kernels(&self) -> usize {
        self.cache.len()
    }

    #[inline]
    pub(crate) fn devices(&self) -> &[Arc<Device>] {
        self.core.runtime.client().devices()
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.core.steps.shut_down();
        self.queues.iter().for_each(Queues::close);
    }
}
