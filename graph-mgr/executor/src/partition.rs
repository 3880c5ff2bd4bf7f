//! Running the nodes of one partition, on whichever thread owns it at the moment.
//!
//! Kernels are timed: at first, whenever they are long, and in a sample of the steps. Short ones
//! run back to back. Long ones wait until no short one is ready, since those may feed other
//! devices.
//!
//! The newest task runs first, since its inputs are in the cache. A loop would then starve all
//! others for as long as it lasts. So a partition's turn on a thread ends with its oldest long
//! task, and its next turn begins with the oldest short ones.

use rondel_graph::Frames;
use rondel_kernel::Outputs;
use rondel_rendezvous::FrameIter;
use rondel_status::{Result, Status};
use rondel_tensor::Tensor;

use crate::cost::{LONG, NODE_OVERHEAD};
use crate::flow::{Flow, Task};
use crate::invocation::{Environment, Invocation, check_outputs, read_references};
use crate::plan::{Action, Counter, Plan, PlanNode};
use crate::registers::{Register, clear, fill};
use crate::sequential::{self, Stop};

/// One step in this many times its short kernels, in case they have grown.
const SAMPLE_EVERY: u32 = 64;

/// In such a step, a loop is timed for this many iterations.
const SAMPLED_ITERATIONS: u64 = 2;

/// The outputs of a [deferred](Counter::DEFERRED) task.
pub(crate) enum Arrival {
    /// From its completion, or from the thread that took its kernel over.
    Completed(Task, Result<Outputs>),
    /// From the slot of a node.
    Received(u32, Option<Tensor>),
}

/// Why [`Partition::run_short_tasks`] returned.
pub(crate) enum Pause {
    /// Nothing is ready.
    Idle,
    /// More short tasks are ready, but the thread should look at the step's other work first.
    Checkpoint,
    /// This task is next, through [`Partition::run_long_task`].
    Long(Task),
}

/// A task with its inputs, for another thread to run.
pub(crate) struct Offload {
    pub partition: usize,
    task: Task,
    position: FrameIter,
    inputs: Vec<Register>,
}

/// One partition in one step. It is reused from step to step.
pub(crate) struct Partition {
    pub flow: Flow,
    /// What its owner has fetched from the scheduler, and not yet passed on.
    pub arrivals: Vec<Arrival>,
    /// The number of [`Arrival::Completed`] still to come. They come even if the step is cancelled.
    pub awaited_completions: usize,
    /// The number of [`Arrival::Received`] still to come. A cancelled step stops waiting for them.
    pub awaited_slots: usize,
    /// Whether it has dropped work because the step was cancelled.
    pub gave_up: bool,
    pub has_started: bool,
    /// A stack of the ready tasks whose kernels are long.
    long: Vec<Task>,
    /// Space for the outputs of one node, which is empty between nodes.
    outputs: Vec<Register>,
    /// The number of steps that it has served.
    steps: u32,
}

impl Partition {
    pub fn new(plan: &Plan) -> Self {
        Self {
            flow: Flow::new(plan),
            arrivals: Vec::new(),
            awaited_completions: 0,
            awaited_slots: 0,
            gave_up: false,
            has_started: false,
            long: Vec::new(),
            outputs: vec![None; plan.max_outputs],
            steps: 0,
        }
    }

    /// Takes the feeds of a new step.
    pub fn reset(&mut self, plan: &Plan, feeds: &[Tensor]) {
        self.steps = self.steps.wrapping_add(1);
        self.gave_up = false;
        self.has_started = false;
        self.flow.begin(plan, feeds);
    }

    /// Makes the first tasks ready. If the step has subscribed to its slots, the nodes that have
    /// one only wait. Otherwise their kernels run like any others.
    #[inline]
    pub fn start(&mut self, environment: &Environment<'_>, is_subscribed: bool) {
        let plan = environment.plan;
        self.has_started = true;
        if plan.frames[Frames::ROOT].is_sequential && !self.is_sampled() {
            return self.flow.sequential.push(Task::at_root(0));
        }
        self.flow.start_counting(plan);
        let slot_tasks = plan.slot_nodes.iter().map(|slot_node| Task::at_root(slot_node.node));
        if !is_subscribed {
            return self.flow.ready.extend(slot_tasks);
        }
        self.awaited_slots = plan.slot_nodes.len();
        for task in slot_tasks {
            *self.flow.marks(task) = Counter::DEFERRED;
            if let Some(trace) = environment.trace {
                trace.begin(environment.partition, task);
            }
        }
    }

    /// Passes on the arrivals, and runs short tasks for about [`LONG`].
    #[inline]
    pub fn run_short_tasks(&mut self, environment: &Environment<'_>, ends_turn: bool) -> Pause {
        while let Some(arrival) = self.arrivals.pop() {
            self.accept(environment, arrival);
        }
        if let Some(task) = self.flow.sequential.pop() {
            self.run_sequential(environment, task);
        }
        let stopped_early = !self.flow.ready.is_empty() && self.run_ready(environment);
        if environment.step.cancel_token().is_cancelled() {
            self.give_up();
            return Pause::Idle;
        }

        let has_short_tasks = stopped_early || !self.flow.sequential.is_empty();
        if ends_turn {
            favour_oldest(&mut self.long);
        }
        match self.long.pop_if(|_| ends_turn || !has_short_tasks) {
            Some(task) => Pause::Long(task),
            None if has_short_tasks => Pause::Checkpoint,
            None => Pause::Idle,
        }
    }

    pub fn run_long_task(&mut self, environment: &Environment<'_>, task: Task) {
        let node = &environment.plan.nodes[task.node as usize];
        let mut invocation = Invocation::new(environment, task, self.flow.position(task));
        let inputs = self.flow.inputs(node, task);
        let inputs = &mut self.flow.registers[inputs];
        let outputs = &mut self.outputs[..node.outputs as usize];
        let outcome = read_references(environment.plan, task, inputs)
            .and_then(|()| invocation.run_timed(inputs, outputs));
        self.conclude(environment, task, invocation.is_deferred, outcome);
    }

    /// Takes out the next long tasks, for as long as they are worth it and `has_thread` finds a
    /// thread for one more than the number that it is given.
    pub fn take_offloads(
        &mut self,
        environment: &Environment<'_>,
        has_thread: impl Fn(usize) -> bool,
    ) -> Vec<Offload> {
        let Environment { plan, partition, .. } = *environment;
        let mut offloads = Vec::new();
        while let Some(task) = self.long.pop_if(|task| {
            plan.nodes[task.node as usize].cost.is_worth_offloading() && has_thread(offloads.len())
        }) {
            self.defer(task);
            let inputs = self.flow.inputs(&plan.nodes[task.node as usize], task);
            let inputs = self.flow.registers[inputs].iter_mut().map(Option::take).collect();
            offloads.push(Offload { partition, task, position: self.flow.position(task), inputs });
        }
        offloads
    }

    pub fn end_turn(&mut self) {
        favour_oldest(&mut self.flow.sequential);
        favour_oldest(&mut self.flow.ready);
    }

    fn is_sampled(&self) -> bool {
        self.steps.is_multiple_of(SAMPLE_EVERY)
    }

    #[inline]
    fn run_sequential(&mut self, environment: &Environment<'_>, first: Task) {
        let mut invocation = Invocation::new(environment, first, self.flow.position(first));
        let stop = sequential::run(environment, &mut invocation, &mut self.flow, &mut self.outputs);
        let task = invocation.task;
        match stop {
            Stop::End => self.flow.finish_sequential(),
            Stop::Checkpoint => self.flow.sequential.push(task),
            Stop::Declined => self.flow.catch_up(environment.plan, task),
            Stop::Unfinished(outcome) => {
                self.flow.catch_up(environment.plan, task);
                // That made the task ready, but it has run.
                self.flow.ready.pop();
                self.conclude(environment, task, invocation.is_deferred, outcome);
            }
        }
    }

    /// Runs ready tasks for about [`LONG`], and sets the long ones aside. Returns whether it
    /// stopped before the last.
    #[inline(never)]
    fn run_ready(&mut self, environment: &Environment<'_>) -> bool {
        let plan = environment.plan;
        let cancel = environment.step.cancel_token();
        let timed_iterations = if self.is_sampled() { SAMPLED_ITERATIONS } else { 0 };
        let mut spent = 0;
        while spent < LONG && !cancel.is_cancelled() {
            let Some(task) = self.flow.ready.pop() else { return false };
            let node = &plan.nodes[task.node as usize];
            spent += NODE_OVERHEAD;
            let Action::Kernel(kernel) = &node.action else {
                self.interpret(environment, node, task);
                continue;
            };
            let inputs = self.flow.inputs(node, task);
            if *self.flow.marks(task) & Counter::DEAD != 0 {
                clear(&mut self.flow.registers[inputs.clone()]);
                if !node.is_transfer {
                    self.flow.finish(plan, node, task, &mut self.outputs, true);
                    continue;
                }
            }
            let cost = node.cost.get();
            if cost >= LONG {
                self.long.push(task);
                continue;
            }
            spent += cost;
            let mut invocation = Invocation::new(environment, task, self.flow.position(task));
            let inputs = &mut self.flow.registers[inputs];
            let outputs = &mut self.outputs[..node.outputs as usize];
            let outcome = match read_references(plan, task, inputs) {
                Ok(()) if invocation.position.iteration < timed_iterations => {
                    invocation.run_timed(inputs, outputs)
                }
                Ok(()) => invocation.run(node, &**kernel, inputs, outputs),
                failed => failed,
            };
            self.conclude(environment, task, invocation.is_deferred, outcome);
        }
        true
    }

    #[inline(always)]
    fn interpret(&mut self, environment: &Environment<'_>, node: &PlanNode, task: Task) {
        let plan = environment.plan;
        let inputs = self.flow.inputs(node, task);
        let outcome = read_references(plan, task, &mut self.flow.registers[inputs])
            .and_then(|()| self.flow.interpret(plan, node, task, &mut self.outputs));
        if let Err(error) = outcome {
            self.fail(environment, task, error);
        }
    }

    #[inline]
    fn accept(&mut self, environment: &Environment<'_>, arrival: Arrival) {
        let (task, outcome) = match arrival {
            Arrival::Received(node, value) => {
                // The count is zero already if the partition has given up.
                self.awaited_slots = self.awaited_slots.saturating_sub(1);
                fill(&mut self.outputs[0], value);
                (Task::at_root(node), Ok(()))
            }
            Arrival::Completed(task, outcome) => {
                self.awaited_completions -= 1;
                let node = &environment.plan.nodes[task.node as usize];
                (task, outcome.and_then(|outputs| self.set_outputs(node, outputs)))
            }
        };
        *self.flow.marks(task) &= !Counter::DEFERRED;
        if let Some(trace) = environment.trace {
            trace.end(environment.plan, environment.partition, task, true, &self.outputs);
        }
        self.conclude(environment, task, false, outcome);
    }

    fn set_outputs(&mut self, node: &PlanNode, values: Outputs) -> Result<()> {
        let outputs = &mut self.outputs[..node.outputs as usize];
        for (output, value) in outputs.iter_mut().zip(values) {
            *output = value;
        }
        check_outputs(node, outputs)
    }

    /// Acts on how a kernel has returned.
    #[inline(always)]
    fn conclude(
        &mut self,
        environment: &Environment<'_>,
        task: Task,
        is_deferred: bool,
        outcome: Result<()>,
    ) {
        // A kernel that defers and then fails still reports through its completion.
        if is_deferred {
            self.defer(task);
        }
        match outcome {
            Err(error) => self.fail(environment, task, error),
            Ok(()) if is_deferred => clear(&mut self.outputs),
            Ok(()) => {
                let node = &environment.plan.nodes[task.node as usize];
                let is_dead = node.is_transfer && *self.flow.marks(task) & Counter::DEAD != 0;
                if is_dead {
                    clear(&mut self.outputs);
                }
                self.flow.finish(environment.plan, node, task, &mut self.outputs, is_dead);
            }
        }
    }

    fn defer(&mut self, task: Task) {
        self.awaited_completions += 1;
        *self.flow.marks(task) |= Counter::DEFERRED;
    }

    #[cold]
    fn fail(&mut self, environment: &Environment<'_>, task: Task, error: Status) {
        clear(&mut self.outputs);
        self.gave_up = true;
        environment.fail(task, error);
    }

    #[cold]
    fn give_up(&mut self) {
        for tasks in [&mut self.flow.sequential, &mut self.flow.ready, &mut self.long] {
            self.gave_up |= !tasks.is_empty();
            tasks.clear();
        }
        self.gave_up |= self.awaited_slots > 0;
        self.awaited_slots = 0;
    }
}

impl Offload {
    /// Runs the kernel. Unless that defers, this returns what its partition awaits.
    pub fn run(mut self, environment: &Environment<'_>) -> Option<Arrival> {
        let plan = environment.plan;
        let mut invocation = Invocation::new(environment, self.task, self.position);
        let mut outputs =
            Outputs::from_elem(None, plan.nodes[self.task.node as usize].outputs as usize);
        let outcome = read_references(plan, self.task, &mut self.inputs)
            .and_then(|()| invocation.run_timed(&mut self.inputs, &mut outputs));
        if !invocation.is_deferred {
            return Some(Arrival::Completed(self.task, outcome.map(|()| outputs)));
        }
        if let Err(error) = outcome {
            environment.fail(self.task, error);
        }
        None
    }
}

/// Moves the bottom of a stack to its top.
fn favour_oldest(tasks: &mut [Task]) {
    tasks.rotate_left(tasks.len().min(1));
}
