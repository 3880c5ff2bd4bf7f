use std::fmt;
use std::sync::Arc;

use rondel_graph::{Attrs, FunctionDef};
use rondel_kernel::Variable;
use rondel_rendezvous::{GLOBAL_STEP, Rendezvous, StepTable};
use rondel_runtime::Runtime;
use rondel_status::{Result, ensure};
use rondel_tensor::{DType, Element, Shape, Tensor};

use crate::execute::{Engine, Operation};
use crate::handle::Handle;
use crate::op::Op;
use crate::options::PlacementPolicy;

/// Devices, functions and cached kernels. Any number of threads may use one context.
///
/// Dropping it cancels what is still queued or running, and cleans up every step.
pub struct Context(pub(crate) Arc<Engine>);

impl Context {
    /// The devices and ops.
    pub fn runtime(&self) -> &Runtime {
        &self.0.compiler.runtime
    }

    /// Puts a scalar, a slice, an array or a [`Tensor`] on the first device.
    pub fn constant(&self, value: impl Into<Tensor>) -> Handle {
        Handle::ready(value.into(), &self.0.homes[0])
    }

    /// Puts a copy of `values`, in `shape`, on the first device.
    pub fn tensor<T: Element>(&self, shape: impl Into<Shape>, values: &[T]) -> Result<Handle> {
        Tensor::from_slice(shape, values).map(|tensor| self.constant(tensor))
    }

    /// A new variable on the device of its first value. It lives as long as its handles do.
    pub fn variable(&self, value: &Handle) -> Result<Handle> {
        let variable = Handle::ready(
            Tensor::resource(Arc::new(Variable::new("eager", value.dtype()))),
            &value.home,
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
        let copy = self.0.first_output(Operation {
            name: "Identity",
            attrs: &Attrs::new(),
            device: Some(device),
            inputs: &[value],
            policy: PlacementPolicy::Silent,
        })?;
        match copy.device().streams().filter(|_| copy.dtype().size().is_some()) {
            // Uploading once, now, saves each op that uses it from doing so.
            Some(streams) if value.is_ready() && value.wait()?.device_buffer().is_none() => {
                Ok(Handle::ready(streams.upload(&value.wait()?)?, &copy.home))
            }
            _ => Ok(copy),
        }
    }

    /// Starts an op, or a call of a registered function.
    pub fn op<'a>(&'a self, name: &'a str) -> Op<'a> {
        Op::new(&self.0, name)
    }

    /// Adds a function, which [`call`](Self::call) and other functions can then use. Its name must
    /// be new, or stand for an equal function.
    pub fn register(&self, function: FunctionDef) -> Result<()> {
        let name = function.signature.name.clone();
        let function = Arc::new(function);
        let known = self
            .0
            .compiler
            .library
            .lock()
            .entry(name.clone())
            .or_insert_with(|| function.clone())
            .clone();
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
        let deadline = self.0.steps.deadline();
        let mut outcome = self.0.queues.as_ref().map_or(Ok(()), |queues| queues.sync(deadline));
        for streams in self.0.devices().iter().filter_map(|device| device.streams()) {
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
        self.0.steps.reset_global();
    }

    /// The table of the steps' rendezvous.
    pub fn steps(&self) -> &StepTable<Rendezvous<Tensor>> {
        &self.0.steps.table
    }

    /// How many kernels and function programs are cached.
    pub fn cached_kernels(&self) -> usize {
        self.0.cache.len()
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.0.steps.shut_down();
        if let Some(queues) = &self.0.queues {
            queues.close();
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("devices", &self.0.devices()).finish_non_exhaustive()
    }
}
