//! Calling a kernel. Both modes, and the threads that take a kernel over, do it through this.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use rondel_kernel::{Completion, Context, Kernel, Site, Step, Variable};
use rondel_rendezvous::FrameIter;
use rondel_status::{Result, Status, ensure};

use crate::flow::Task;
use crate::plan::{Action, Plan, PlanNode};
use crate::registers::{Register, clear};
use crate::trace::Trace;

/// What the nodes of one partition need of their step.
pub(crate) struct Environment<'a> {
    pub plan: &'a Plan,
    /// The index of the partition.
    pub partition: usize,
    pub step: &'a Arc<Step>,
    pub trace: Option<&'a Trace>,
    /// Makes the means by which a task that defers reports back.
    pub completion: &'a dyn Fn(Task) -> Completion,
}

impl Environment<'_> {
    /// Fails the step because of a task.
    #[cold]
    pub fn fail(&self, task: Task, error: Status) {
        self.step.cancel_token().cancel(error.context(&self.plan.details[task.node as usize]));
    }
}

/// One call of a kernel.
pub(crate) struct Invocation<'a> {
    environment: &'a Environment<'a>,
    pub task: Task,
    pub position: FrameIter,
    /// Whether the kernel has taken a completion.
    pub is_deferred: bool,
}

impl<'a> Invocation<'a> {
    #[inline(always)]
    pub fn new(environment: &'a Environment<'a>, task: Task, position: FrameIter) -> Self {
        Self { environment, task, position, is_deferred: false }
    }

    /// Calls the kernel, and drops what it has left of its inputs. Unless it fails or defers,
    /// `outputs` then has its outputs.
    #[inline(always)]
    pub fn run(
        &mut self,
        node: &PlanNode,
        kernel: &dyn Kernel,
        inputs: &mut [Register],
        outputs: &mut [Register],
    ) -> Result<()> {
        if self.environment.trace.is_some() {
            return self.run_observed(inputs, outputs, false);
        }
        self.compute(node, kernel, inputs, outputs)
    }

    /// Like [`run`](Self::run), and updates the node's cost.
    pub fn run_timed(&mut self, inputs: &mut [Register], outputs: &mut [Register]) -> Result<()> {
        self.run_observed(inputs, outputs, true)
    }

    #[inline(never)]
    fn run_observed(
        &mut self,
        inputs: &mut [Register],
        outputs: &mut [Register],
        updates_cost: bool,
    ) -> Result<()> {
        let Environment { plan, partition, trace, .. } = *self.environment;
        let node = &plan.nodes[self.task.node as usize];
        let Action::Kernel(kernel) = &node.action else { unreachable!("only kernels are invoked") };
        if let Some(trace) = trace {
            trace.begin(partition, self.task);
        }
        let start = (updates_cost && !node.is_transfer).then(Instant::now);
        let outcome = self.compute(node, &**kernel, inputs, outputs);
        if let Some(start) = start {
            node.cost.update(start.elapsed());
        }
        if let Some(trace) = trace.filter(|_| !self.is_deferred) {
            trace.end(plan, partition, self.task, false, outputs);
        }
        outcome
    }

    #[inline(always)]
    fn compute(
        &mut self,
        node: &PlanNode,
        kernel: &dyn Kernel,
        inputs: &mut [Register],
        outputs: &mut [Register],
    ) -> Result<()> {
        let device = &self.environment.plan.device;
        let compute = || kernel.compute(&mut Context::new(inputs, outputs, device, self));
        let outcome = catch_unwind(AssertUnwindSafe(compute));
        clear(inputs);
        outcome.unwrap_or_else(|payload| Err(Status::from_panic("the kernel", &*payload)))?;
        if self.is_deferred { Ok(()) } else { check_outputs(node, outputs) }
    }
}

impl Site for Invocation<'_> {
    fn step(&self) -> &Arc<Step> {
        self.environment.step
    }

    fn frame(&self) -> FrameIter {
        self.position
    }

    fn defer(&mut self) -> Completion {
        assert!(!self.is_deferred, "a kernel may defer only once");
        self.is_deferred = true;
        (self.environment.completion)(self.task)
    }
}

/// Replaces each reference that a task wants as a value by the value of its variable.
#[inline(always)]
pub(crate) fn read_references(plan: &Plan, task: Task, inputs: &mut [Register]) -> Result<()> {
    if plan.nodes[task.node as usize].reads_references {
        for &index in &plan.details[task.node as usize].references {
            if let Some(input) = &mut inputs[index as usize] {
                *input = input.as_object::<Variable>()?.read()?;
            }
        }
    }
    Ok(())
}

#[inline(always)]
pub(crate) fn check_outputs(node: &PlanNode, outputs: &[Register]) -> Result<()> {
    let are_set = outputs.iter().all(Option::is_some);
    ensure!(are_set || node.is_transfer, Internal, "the kernel left an output unset");
    Ok(())
}
