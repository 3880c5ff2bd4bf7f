//! One call of a kernel, on the thread that owns its partition or on another.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use rondel_graph::Role;
use rondel_kernel::{Completion, Context, Kernel, Outputs, Site, Step, Variable};
use rondel_rendezvous::FrameIter;
use rondel_status::{Result, Status, ensure};
use rondel_tensor::Tensor;

use crate::NodeEvent;
use crate::crew::{Crew, Mail};
use crate::drive::OFFLOAD;
use crate::flow::{Task, clear};
use crate::plan::{Action, Item, Plan, UNMEASURED};

/// A kernel with its inputs, to run on another thread.
pub(crate) struct Offload {
    pub part: usize,
    pub task: Task,
    pub position: FrameIter,
    pub inputs: Vec<Option<Tensor>>,
}

/// One call of a kernel.
pub(crate) struct Call<'a> {
    pub crew: &'a Arc<Crew>,
    pub part: usize,
    pub task: Task,
    pub position: FrameIter,
    pub deferred: bool,
}

impl Offload {
    /// Runs the kernel. Unless it defers, this returns the mail for its partition.
    pub fn run(mut self, crew: &Arc<Crew>) -> Option<(usize, Mail)> {
        let Self { part, task, position, .. } = self;
        let mut call = Call { crew, part, task, position, deferred: false };
        let mut outputs =
            Outputs::from_elem(None, crew.plan(part).items[task.item as usize].outputs as usize);
        match call.timed(&mut self.inputs, &mut outputs, &mut HashMap::new()) {
            outcome if !call.deferred => {
                return Some((part, Mail { task, outcome: outcome.map(|()| outputs) }));
            }
            Err(error) => {
                _ = crew
                    .step
                    .cancel_token()
                    .cancel(error.context(&crew.plan(part).labels[task.item as usize]))
            }
            Ok(()) => {}
        }
        None
    }
}

impl Call<'_> {
    #[inline(always)]
    pub fn run(
        &mut self,
        plan: &Plan,
        item: &Item,
        kernel: &dyn Kernel,
        inputs: &mut [Option<Tensor>],
        outputs: &mut [Option<Tensor>],
    ) -> Result<()> {
        read_references(plan, self.task, inputs)?;
        let outputs = &mut outputs[..item.outputs as usize];
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            kernel.compute(&mut Context::new(inputs, outputs, &plan.device, self))
        }));
        clear(inputs);
        outcome.unwrap_or_else(|payload| Err(Status::from_panic("the kernel", &*payload)))?;
        if self.deferred { Ok(()) } else { check_outputs(item, outputs) }
    }

    #[inline(never)]
    pub fn timed(
        &mut self,
        inputs: &mut [Option<Tensor>],
        outputs: &mut [Option<Tensor>],
        deferred_at: &mut HashMap<(u32, u32), Instant>,
    ) -> Result<()> {
        let plan = self.crew.plan(self.part);
        let item = &plan.items[self.task.item as usize];
        let Action::Kernel(kernel) = &item.action else { unreachable!("only kernels are timed") };
        let start = Instant::now();
        let outcome = self.run(plan, item, &**kernel, inputs, outputs);
        let end = Instant::now();

        // Steps on other threads read this cache line, so only news is written. loom needs a
        // repeatable schedule.
        let cost = if cfg!(rondel_loom) {
            OFFLOAD
        } else {
            (end - start).as_nanos().min(u128::from(UNMEASURED - 1)) as u32
        };
        if item.role == Role::Compute && item.cost.load(Relaxed).abs_diff(cost) > cost / 4 + 100 {
            item.cost.store(cost, Relaxed);
        }
        if self.crew.collector.is_some() && self.deferred {
            deferred_at.insert((self.task.item, self.task.iteration), start);
        } else {
            record(self.crew, plan, self.task, (start, end), false, outputs);
        }
        outcome
    }
}

impl Site for Call<'_> {
    fn step(&self) -> &Arc<Step> {
        &self.crew.step
    }

    fn frame(&self) -> FrameIter {
        self.position
    }

    fn defer(&mut self) -> Completion {
        assert!(!std::mem::replace(&mut self.deferred, true), "a kernel may defer only once");
        self.crew.completion(self.part, self.task)
    }
}

#[inline(always)]
pub(crate) fn read_references(
    plan: &Plan,
    task: Task,
    inputs: &mut [Option<Tensor>],
) -> Result<()> {
    if plan.items[task.item as usize].reads_references {
        for &index in &plan.labels[task.item as usize].references {
            if let Some(input) = &mut inputs[index as usize] {
                *input = input.as_object::<Variable>()?.read()?;
            }
        }
    }
    Ok(())
}

#[inline(always)]
pub(crate) fn check_outputs(item: &Item, outputs: &[Option<Tensor>]) -> Result<()> {
    ensure!(
        outputs.iter().all(Option::is_some) || item.role == Role::Recv,
        Internal,
        "the kernel left an output unset"
    );
    Ok(())
}

pub(crate) fn record(
    crew: &Crew,
    plan: &Plan,
    task: Task,
    (start, end): (Instant, Instant),
    deferred: bool,
    outputs: &[Option<Tensor>],
) {
    let Some(collector) = &crew.collector else { return };
    let label = &plan.labels[task.item as usize];
    collector.record(NodeEvent {
        step: crew.step.id(),
        device: plan.device.clone(),
        node: label.name.clone(),
        op: label.op.clone(),
        start,
        end,
        deferred,
        output_bytes: outputs.iter().flatten().map(Tensor::byte_len).sum(),
        bytes_in_use: plan.device.memory_stats().bytes_in_use,
    });
}
