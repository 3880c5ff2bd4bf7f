use std::sync::Arc;

use rondel_device::{Device, DeviceName};
use rondel_functions::Runtime;
use rondel_graph::{Attrs, FunctionDef, Library};
use rondel_kernel::{Step, Variable};
use rondel_rendezvous::{GLOBAL_STEP, Rendezvous, StepTable};
use rondel_status::{Result, bail, ensure, status};
use rondel_sync::atomic::{AtomicUsize, Ordering::Relaxed};
use rondel_sync::{Mutex, oneshot};
use rondel_tensor::{DType, Element, Tensor};
use smallvec::SmallVec;

use crate::cache::Cache;
use crate::dispatch::{Body, Prepared, Shape, Slots};
use crate::queues::Queues;
use crate::steps::Steps;
use crate::{ContextBuilder, Handle, Mode, Op, PlacementPolicy};

/// Devices, functions and cached kernels. Any number of threads may use one context.
///
/// Dropping it cancels what is still queued or running, and cleans up every step.
pub struct Context {
    core: Arc<Core>,
    policy: PlacementPolicy,
    ops_as_functions: bool,
    reuse_rendezvous: bool,
    library: Mutex<Library>,
    cache: Cache,
    graphs_made: AtomicUsize,
    /// In async mode.
    queues: Option<Queues>,
}

/// What a queued job needs.
struct Core {
    runtime: Runtime,
    steps: Steps,
    /// For stateless kernels, which never look at their step.
    no_step: Arc<Step>,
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
        let runtime = options.runtime.map_or_else(|| Runtime::with_cpus(options.cpus.unwrap_or(1)), Ok)?;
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
    pub fn tensor<T: Element>(&self, shape: impl Into<rondel_tensor::Shape>, values: &[T]) -> Result<Handle> {
        Tensor::from_slice(shape, values).map(|tensor| self.constant(tensor))
    }

    /// A new variable on the device of its first value. It lives as long as its handles do.
    pub fn variable(&self, value: &Handle) -> Result<Handle> {
        let variable = Handle::ready(Tensor::resource(Arc::new(Variable::new("eager", value.dtype()))), value.device());
        self.assign(&variable, value)?;
        Ok(variable)
    }

    /// The same value on another device, whatever the placement policy.
    pub fn copy_to(&self, value: &Handle, device: &str) -> Result<Handle> {
        ensure!(value.dtype() != DType::Resource, InvalidArgument, "a variable cannot leave its device");
        let copy = self.execute("Identity", &Attrs::new(), Some(device), &[value], PlacementPolicy::Silent)?.remove(0);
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

    /// Adds a function, which [`call`](Self::call) and other functions can then use. Its name must be new, or stand
    /// for an equal function.
    pub fn register(&self, function: FunctionDef) -> Result<()> {
        let (name, function) = (function.signature.name.clone(), Arc::new(function));
        let known = self.library.lock().entry(name.clone()).or_insert_with(|| function.clone()).clone();
        ensure!(known == function, AlreadyExists, "another function is already called '{name}'");
        Ok(())
    }

    /// Calls a function, or runs an op that needs no attributes.
    pub fn call(&self, name: &str, inputs: &[&Handle]) -> Result<Vec<Handle>> {
        self.op(name).inputs(inputs.iter().copied()).run()
    }

    /// Waits for all queued work, and returns the first error in it. It also replaces the global rendezvous, which
    /// would otherwise remember a failure.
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

    /// Aborts the global rendezvous and puts a new one in its place. Holders of the old one keep a valid handle.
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

    pub(crate) fn policy(&self) -> PlacementPolicy {
        self.policy
    }

    #[inline]
    fn devices(&self) -> &[Arc<Device>] {
        self.core.runtime.client().devices()
    }

    fn find(&self, name: &str) -> Result<usize> {
        let name: DeviceName = name.parse()?;
        let is_remote = || self.runtime().targets().iter().any(|target| name.matches(target.name()));
        match self.runtime().client().find(&name) {
            Err(_) if is_remote() => {
                bail!(InvalidArgument, "{name} is in another process, which only a function can reach")
            }
            found => self.ordinal(found?),
        }
    }

    #[inline]
    fn ordinal(&self, device: &Arc<Device>) -> Result<usize> {
        let ordinal = self.devices().iter().position(|own| Arc::ptr_eq(own, device));
        ordinal.ok_or_else(|| status!(InvalidArgument, "a handle on {device} belongs to another context"))
    }

    /// The usual case of [`execute`](Self::execute), with nothing to place, queue or look up under a lock: a known,
    /// stateless kernel with one output, on host tensors of one device. `None` means that this is another case.
    #[inline(always)]
    pub(crate) fn execute_plainly<const N: usize>(&self, op: &str, inputs: [&Handle; N]) -> Option<Result<Handle>> {
        let home = inputs.first().filter(|_| self.queues.is_none())?.device();
        let device = self.devices().iter().position(|own| Arc::ptr_eq(own, home))?;
        let (mut values, mut kinds) = ([const { None }; N], [(DType::Bool, device); N]);
        for (index, input) in inputs.into_iter().enumerate() {
            let value = input.on_host().filter(|_| Arc::ptr_eq(input.device(), home))?;
            (values[index], kinds[index].0) = (Some(value.clone()), value.dtype());
        }
        let prepared = self.cache.seated(Shape { op, attrs: &Attrs::new(), device, inputs: &kinds })?;
        let (Body::Kernel { is_stateful: false, .. }, 1) = (&prepared.body, prepared.outputs.len()) else {
            return None;
        };
        let mut output = [None];
        let outcome = prepared.run(&self.core.no_step, &mut values, &mut output);
        Some(outcome.map(|()| Handle::ready(output[0].take().expect("a run sets every output"), home)))
    }

    /// Runs or queues one op. Its device is its variable's, else the one asked for, else its first input's.
    #[inline]
    pub(crate) fn execute(
        &self,
        op: &str,
        attrs: &Attrs,
        device: Option<&str>,
        inputs: &[&Handle],
        policy: PlacementPolicy,
    ) -> Result<SmallVec<[Handle; 1]>> {
        let mut kinds = SmallVec::<[(DType, usize); 4]>::new();
        for input in inputs {
            kinds.push((input.dtype(), self.ordinal(input.device())?));
        }
        let asked = device.map(|name| self.find(name)).transpose()?;
        let variable = kinds.iter().find(|input| input.0 == DType::Resource).map(|input| input.1);
        let device = variable.or(asked).or(kinds.first().map(|input| input.1)).unwrap_or(0);
        for (index, &(dtype, home)) in
            kinds.iter().enumerate().filter(|(_, input)| input.1 != device && input.0 != DType::Resource)
        {
            let mismatch = || {
                format!(
                    "input {index} of {op} is on {}, but the op runs on {}",
                    self.devices()[home],
                    self.devices()[device]
                )
            };
            match (policy, dtype) {
                (PlacementPolicy::Silent, _) | (PlacementPolicy::SilentForInt32, DType::I32) => {}
                (PlacementPolicy::Warn, _) => log::warn!("{}, so it is copied", mismatch()),
                _ => bail!(InvalidArgument, "{}; copy it, or choose another placement policy", mismatch()),
            }
        }

        let shape = Shape { op, attrs, device, inputs: &kinds };
        let prepared = self.cache.get_or_prepare(shape, || {
            let library = self.library.lock().clone();
            shape.prepare(self.runtime(), library, self.ops_as_functions, self.graphs_made.fetch_add(1, Relaxed))
        })?;
        let step = match prepared.body {
            Body::Kernel { is_stateful: false, .. } => None,
            Body::Joint(..) => Some(self.runtime().next_step_id()),
            Body::Function(_) if !self.reuse_rendezvous => Some(self.core.steps.next_id()),
            _ => Some(GLOBAL_STEP),
        };
        let Some(queues) = &self.queues else {
            let (mut outputs, mut handles) = (Slots::new(), SmallVec::new());
            self.core.run(&prepared, step, inputs.iter().copied(), &mut outputs)?;
            for (output, (_, device)) in outputs.iter_mut().zip(&prepared.outputs) {
                handles.push(Handle::ready(output.take().expect("a run sets every output"), device));
            }
            return Ok(handles);
        };
        self.enqueue(queues, prepared.into_owned(), step, inputs)
    }

    fn enqueue(
        &self,
        queues: &Queues,
        prepared: Arc<Prepared>,
        step: Option<i64>,
        inputs: &[&Handle],
    ) -> Result<SmallVec<[Handle; 1]>> {
        let pending =
            prepared.outputs.iter().map(|(dtype, device)| Handle::pending(*dtype, device, self.core.steps.timeout));
        let (handles, fillers): (SmallVec<_>, Vec<_>) = pending.unzip();
        let (core, inputs, job) =
            (self.core.clone(), Vec::from_iter(inputs.iter().copied().cloned()), prepared.clone());
        queues.push(&prepared.devices, self.core.steps.deadline(), move || {
            let mut outputs = Slots::new();
            let outcome = core.steps.check_alive().and_then(|()| core.run(&job, step, inputs.iter(), &mut outputs));
            for (index, filler) in fillers.iter().enumerate() {
                filler.fill(outcome.clone().map(|()| outputs[index].take().expect("a run sets every output")));
            }
            outcome
        })?;
        Ok(handles)
    }
}

impl Core {
    #[inline]
    fn run<'a>(
        &self,
        prepared: &Prepared,
        step: Option<i64>,
        handles: impl Iterator<Item = &'a Handle>,
        outputs: &mut Slots,
    ) -> Result<()> {
        let mut inputs = Slots::new();
        for handle in handles {
            let mut value = handle.wait()?;
            if let (Some(_), Body::Kernel { device, .. }) = (value.device_buffer(), &prepared.body) {
                value = self.transfer(value, handle.device(), device)?;
            }
            inputs.push(Some(value));
        }
        prepared.outputs.iter().for_each(|_| outputs.push(None));
        match step {
            None => prepared.run(&self.no_step, &mut inputs, outputs),
            Some(id) => {
                let job = matches!(prepared.body, Body::Joint(..)).then_some(&self.runtime);
                self.steps.run(id, job, |step| prepared.run(&step, &mut inputs, outputs))
            }
        }
    }

    fn transfer(&self, value: Tensor, from: &Arc<Device>, to: &Arc<Device>) -> Result<Tensor> {
        if Arc::ptr_eq(from, to) {
            return Ok(value);
        }
        let (promise, mut copy) = oneshot();
        from.transfer(value, to, Box::new(|outcome| promise.set(outcome)));
        copy.wait(self.steps.deadline())
            .unwrap_or_else(|_| Err(status!(DeadlineExceeded, "a copy from {from} to {to} did not finish")))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.core.steps.shut_down();
        self.queues.iter().for_each(Queues::close);
    }
}
