//! One call: placing it, and then running or queueing it.

use std::borrow::Cow;
use std::sync::Arc;

use rondel_device::{Device, DeviceName};
use rondel_graph::Attrs;
use rondel_status::{Result, bail, status};
use rondel_tensor::DType;
use smallvec::SmallVec;

use crate::cache::Cache;
use crate::handle::{Handle, Home};
use crate::key::{InputType, KeyRef};
use crate::options::PlacementPolicy;
use crate::prepare::Compiler;
use crate::prepared::{Body, Prepared};
use crate::queues::Queues;
use crate::steps::{Scope, Steps};

/// Up to this many inputs are described on the stack.
const FEW_INPUTS: usize = 4;

/// All that a context holds. Its handles can reach it while the context lives.
pub(crate) struct Engine {
    pub compiler: Compiler,
    pub cache: Cache,
    pub steps: Arc<Steps>,
    /// By ordinal.
    pub homes: Vec<Arc<Home>>,
    pub policy: PlacementPolicy,
    pub reuses_rendezvous: bool,
    /// In async mode.
    pub queues: Option<Queues>,
}

/// An op or a function, as its caller gave it.
#[derive(Clone, Copy)]
pub(crate) struct Operation<'a> {
    pub name: &'a str,
    pub attrs: &'a Attrs,
    pub device: Option<&'a str>,
    pub inputs: &'a [&'a Handle],
    pub policy: PlacementPolicy,
}

impl Engine {
    /// Runs or queues an operation, and passes each of its outputs to `output`.
    #[inline(always)]
    pub fn execute(&self, operation: Operation<'_>, mut output: impl FnMut(Handle)) -> Result<()> {
        let inputs = operation.inputs;
        let prepared = self.prepare(operation)?;
        let scope = self.scope(&prepared.body);
        let home = &self.homes[prepared.ordinals[0]];
        if let Some(queues) = &self.queues {
            return self.enqueue(queues, prepared.into_owned(), scope, inputs, &mut output);
        }
        let values = self.steps.run(
            scope,
            #[inline(always)]
            |step| prepared.run(step, inputs),
        )?;
        for value in values {
            output(Handle::ready(value, home));
        }
        Ok(())
    }

    /// The first output of an operation.
    #[inline(always)]
    pub fn first_output(&self, operation: Operation<'_>) -> Result<Handle> {
        let mut first = None;
        self.execute(operation, |output| _ = first.get_or_insert(output))?;
        first.ok_or_else(|| status!(InvalidArgument, "{} has no outputs", operation.name))
    }

    /// An op without attributes. When this is inlined, the name is hashed at compile time, and the
    /// loops over the inputs unroll.
    #[inline(always)]
    pub fn apply<const N: usize>(&self, name: &str, inputs: [&Handle; N]) -> Result<Handle> {
        let attrs = const { &Attrs::new() };
        self.first_output(Operation {
            name,
            attrs,
            device: None,
            inputs: &inputs,
            policy: self.policy,
        })
    }

    #[inline]
    pub fn devices(&self) -> &[Arc<Device>] {
        self.compiler.runtime.client().devices()
    }

    /// Places an operation: on its variable's device, else on the one asked for, else on its first
    /// input's.
    #[inline(always)]
    fn prepare(&self, operation: Operation<'_>) -> Result<Cow<'_, Arc<Prepared>>> {
        const UNSET: InputType = InputType { dtype: DType::Bool, device: 0 };
        let mut few = [UNSET; FEW_INPUTS];
        let mut many = Vec::new();
        let inputs = few.get_mut(..operation.inputs.len()).unwrap_or_else(|| {
            many.resize(operation.inputs.len(), UNSET);
            &mut many
        });
        for (input, handle) in inputs.iter_mut().zip(operation.inputs) {
            *input = InputType { dtype: handle.dtype(), device: self.ordinal(handle.device())? };
        }

        let asked = operation.device.map(|name| self.find(name)).transpose()?;
        let variable = inputs.iter().find(|input| input.dtype == DType::Resource);
        let device = match (variable, asked, inputs.first()) {
            (Some(variable), ..) => variable.device,
            (None, Some(asked), _) => asked,
            (None, None, first) => first.map_or(0, |input| input.device),
        };
        let key = KeyRef { op: operation.name, attrs: operation.attrs, device, inputs };
        if inputs.iter().any(|input| input.device != device) {
            self.apply_policy(key, operation.policy)?;
        }
        self.cache.get_or_prepare(key, move || self.compiler.prepare(key))
    }

    fn apply_policy(&self, key: KeyRef<'_>, policy: PlacementPolicy) -> Result<()> {
        let op = key.op;
        let device = &self.devices()[key.device];
        for (index, input) in key.inputs.iter().enumerate() {
            if input.device == key.device || input.dtype == DType::Resource {
                continue;
            }
            let home = &self.devices()[input.device];
            let mismatch =
                format_args!("input {index} of {op} is on {home}, but the op runs on {device}");
            match (policy, input.dtype) {
                (PlacementPolicy::Silent, _) | (PlacementPolicy::SilentForInt32, DType::I32) => {}
                (PlacementPolicy::Warn, _) => log::warn!("{mismatch}, so it is copied"),
                _ => bail!(
                    InvalidArgument,
                    "{mismatch}; copy it, or choose another placement policy"
                ),
            }
        }
        Ok(())
    }

    /// The ordinal of the first device that `name` matches.
    fn find(&self, name: &str) -> Result<usize> {
        let runtime = &self.compiler.runtime;
        let name: DeviceName = name.parse()?;
        let found = runtime.client().find(&name);
        if found.is_err() && runtime.targets().iter().any(|target| name.matches(target.name())) {
            bail!(InvalidArgument, "{name} is in another process, which only a function can reach");
        }
        self.ordinal(found?)
    }

    #[inline]
    fn ordinal(&self, device: &Arc<Device>) -> Result<usize> {
        let ordinal = self.devices().iter().position(|own| Arc::ptr_eq(own, device));
        ordinal.ok_or_else(|| {
            status!(InvalidArgument, "a handle on {device} belongs to another context")
        })
    }

    #[inline]
    fn scope(&self, body: &Body) -> Scope {
        let runtime = &self.compiler.runtime;
        match body {
            Body::Kernel { is_stateful: false, .. } => Scope::Stateless,
            Body::Function(_) if !self.reuses_rendezvous => self.steps.local_scope(),
            Body::Kernel { .. } | Body::Function(_) => Scope::Global,
            Body::Joint { .. } => {
                let job = runtime.remote().expect("only a job has joint calls");
                self.steps.scope_in(job.clone(), runtime.next_step_id())
            }
        }
    }

    fn enqueue(
        &self,
        queues: &Queues,
        prepared: Arc<Prepared>,
        scope: Scope,
        inputs: &[&Handle],
        output: &mut dyn FnMut(Handle),
    ) -> Result<()> {
        let home = &self.homes[prepared.ordinals[0]];
        let mut fillers = Vec::new();
        for &dtype in &prepared.output_types {
            let (handle, filler) = Handle::pending(dtype, home);
            output(handle);
            fillers.push(filler);
        }
        let steps = self.steps.clone();
        let inputs = Vec::from_iter(inputs.iter().copied().cloned());
        let queued = prepared.clone();
        queues.push(&prepared.ordinals, self.steps.deadline(), move || {
            let inputs = SmallVec::<[_; FEW_INPUTS]>::from_iter(&inputs);
            let outcome = steps.check_alive();
            let outcome = outcome.and_then(|()| steps.run(scope, |step| queued.run(step, &inputs)));
            for (index, filler) in fillers.iter().enumerate() {
                filler.fill(
                    outcome.as_ref().map(|values| values[index].clone()).map_err(Clone::clone),
                );
            }
            outcome.map(drop)
        })
    }
}
