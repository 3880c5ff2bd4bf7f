//! One call: placing it, and then running or queueing it.

use std::borrow::Cow;
use std::sync::Arc;

use rondel_device::{Device, DeviceName};
use rondel_graph::Attrs;
use rondel_rendezvous::GLOBAL_STEP;
use rondel_status::{Result, bail, status};
use rondel_sync::atomic::Ordering::Relaxed;
use rondel_sync::oneshot;
use rondel_tensor::{DType, Tensor};
use smallvec::SmallVec;

use crate::context::Core;
use crate::dispatch::{Body, Form, Prepared, Slots};
use crate::queues::Queues;
use crate::{Context, Handle, PlacementPolicy};

/// Up to this many inputs are described on the stack.
const FEW_INPUTS: usize = 4;

/// An op or a function, as its caller gave it.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub op: &'a str,
    pub attrs: &'a Attrs,
    pub device: Option<&'a str>,
    pub inputs: &'a [&'a Handle],
    pub policy: PlacementPolicy,
}

impl Context {
    /// Runs or queues a call, and returns all its outputs.
    pub(crate) fn execute(&self, call: Call<'_>) -> Result<SmallVec<[Handle; 1]>> {
        self.run(self.prepare(call)?, call.inputs)
    }

    /// Runs or queues a call, and returns its first output.
    #[inline(always)]
    pub(crate) fn execute_for_one(&self, call: Call<'_>) -> Result<Handle> {
        let prepared = self.prepare(call)?;
        if self.queues.is_none()
            && let Some(outcome) = prepared.run_borrowed(call.inputs)
        {
            return outcome;
        }
        self.run_for_one(prepared, call)
    }

    fn run_for_one(&self, prepared: Cow<'_, Arc<Prepared>>, call: Call<'_>) -> Result<Handle> {
        let first = self.run(prepared, call.inputs)?.into_iter().next();
        first.ok_or_else(|| status!(InvalidArgument, "{} has no outputs", call.op))
    }

    /// Places a call: on its variable's device, else on the one asked for, else on its first
    /// input's.
    #[inline(always)]
    fn prepare(&self, call: Call<'_>) -> Result<Cow<'_, Arc<Prepared>>> {
        let mut few = [(DType::Bool, 0); FEW_INPUTS];
        let mut many = Vec::new();
        let kinds = few.get_mut(..call.inputs.len()).unwrap_or_else(|| {
            many.resize(call.inputs.len(), (DType::Bool, 0));
            &mut many
        });
        for (kind, input) in kinds.iter_mut().zip(call.inputs) {
            *kind = (input.dtype(), self.ordinal(input.device())?);
        }
        let asked = call.device.map(|name| self.find(name)).transpose()?;
        let variable = kinds.iter().find(|input| input.0 == DType::Resource).map(|input| input.1);
        let device = variable.or(asked).or(kinds.first().map(|input| input.1)).unwrap_or(0);
        let form = Form { op: call.op, attrs: call.attrs, device, inputs: kinds };
        if kinds.iter().any(|input| input.1 != device) {
            self.apply_policy(form, call.policy)?;
        }
        self.cache.get_or_prepare(form, move || {
            let library = self.library.lock().clone();
            form.prepare(
                self.runtime(),
                library,
                self.ops_as_functions,
                self.graphs_made.fetch_add(1, Relaxed),
            )
        })
    }

    fn apply_policy(
        &self,
        Form { op, device, inputs, .. }: Form<'_>,
        policy: PlacementPolicy,
    ) -> Result<()> {
        let is_elsewhere =
            |(_, input): &(_, &(DType, usize))| input.1 != device && input.0 != DType::Resource;
        for (index, &(dtype, home)) in inputs.iter().enumerate().filter(is_elsewhere) {
            let home = &self.devices()[home];
            let device = &self.devices()[device];
            let mismatch =
                format_args!("input {index} of {op} is on {home}, but the op runs on {device}");
            match (policy, dtype) {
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

    fn find(&self, name: &str) -> Result<usize> {
        let name: DeviceName = name.parse()?;
        let is_remote =
            || self.runtime().targets().iter().any(|target| name.matches(target.name()));
        match self.runtime().client().find(&name) {
            Err(_) if is_remote() => {
                bail!(
                    InvalidArgument,
                    "{name} is in another process, which only a function can reach"
                )
            }
            found => self.ordinal(found?),
        }
    }

    #[inline]
    fn ordinal(&self, device: &Arc<Device>) -> Result<usize> {
        let ordinal = self.devices().iter().position(|own| Arc::ptr_eq(own, device));
        ordinal.ok_or_else(|| {
            status!(InvalidArgument, "a handle on {device} belongs to another context")
        })
    }

    fn run(
        &self,
        prepared: Cow<'_, Arc<Prepared>>,
        inputs: &[&Handle],
    ) -> Result<SmallVec<[Handle; 1]>> {
        let step = match prepared.body {
            Body::Kernel { is_stateful: false, .. } => None,
            Body::Joint(..) => Some(self.runtime().next_step_id()),
            Body::Function(_) if !self.reuse_rendezvous => Some(self.core.steps.next_id()),
            _ => Some(GLOBAL_STEP),
        };
        if let Some(queues) = &self.queues {
            return self.enqueue(queues, prepared.into_owned(), step, inputs);
        }
        let mut outputs = Slots::new();
        let mut handles = SmallVec::new();
        self.core.run(&prepared, step, inputs.iter().copied(), &mut outputs)?;
        for (output, (_, device)) in outputs.iter_mut().zip(&prepared.outputs) {
            handles.push(Handle::ready(output.take().expect("a run sets every output"), device));
        }
        Ok(handles)
    }

    fn enqueue(
        &self,
        queues: &Queues,
        prepared: Arc<Prepared>,
        step: Option<i64>,
        inputs: &[&Handle],
    ) -> Result<SmallVec<[Handle; 1]>> {
        let pending = prepared
            .outputs
            .iter()
            .map(|(dtype, device)| Handle::pending(*dtype, device, self.core.steps.timeout));
        let (handles, fillers): (SmallVec<_>, Vec<_>) = pending.unzip();
        let core = self.core.clone();
        let inputs = Vec::from_iter(inputs.iter().copied().cloned());
        let job = prepared.clone();
        queues.push(&prepared.devices, self.core.steps.deadline(), move || {
            let mut outputs = Slots::new();
            let outcome = core
                .steps
                .check_alive()
                .and_then(|()| core.run(&job, step, inputs.iter(), &mut outputs));
            for (index, filler) in fillers.iter().enumerate() {
                filler.fill(
                    outcome
                        .clone()
                        .map(|()| outputs[index].take().expect("a run sets every output")),
                );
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
            if let (Some(_), Body::Kernel { device, .. }) = (value.device_buffer(), &prepared.body)
            {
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
        copy.wait(self.steps.deadline()).unwrap_or_else(|_| {
            Err(status!(DeadlineExceeded, "a copy from {from} to {to} did not finish"))
        })
    }
}
