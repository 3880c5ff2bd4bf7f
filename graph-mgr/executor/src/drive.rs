//! Running the kernels of one partition, on whichever thread owns it at the moment.
//!
//! Kernels are timed: at first, whenever they are long, and in a sample of the steps. Short ones run back to back.
//! Long ones wait until no short one is ready, since those may feed other devices; and before each, the thread offers
//! the step's other work to other threads.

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
use crate::crew::{Crew, Mail, Member};
use crate::flow::{Flow, Task, clear};
use crate::plan::{Action, Count, Item, Plan, UNMEASURED};

/// Nanoseconds of work that are worth a hand-over to a spinning thread; tuned on `train-digits` and `ping-pong-1k`.
const LONG: u32 = 3_000;

/// Nanoseconds from which a single kernel is worth running away from its partition, whose cache it leaves behind.
const OFFLOAD: u32 = 40_000;

/// What a node counts for on top of its kernel, in nanoseconds.
const NODE_COST: u32 = 10;

/// How many checkpoints a partition passes before it gives way to others that have no thread.
const TURN: u32 = 64;

/// One step in this many times its short kernels, in case they have grown.
const SAMPLE_EVERY: u32 = 64;

/// Why [`Partition::drive`] returned.
#[derive(PartialEq)]
pub(crate) enum Pause {
    /// Nothing is ready.
    Idle,
    /// Its turn is over.
    GaveWay,
}

/// One partition in one step.
pub(crate) struct Partition {
    pub flow: Flow,
    pub mail: Vec<Mail>,
    /// Kernels that will report by mail.
    pub awaited: usize,
    /// Whether it has dropped work because the step was cancelled.
    pub gave_up: bool,
    long: Vec<Task>,
    outputs: Vec<Option<Tensor>>,
    steps: u32,
    /// When each deferred kernel began, if there is a collector.
    deferred_at: HashMap<(u32, u32), Instant>,
}

/// A kernel with its inputs, to run on another thread.
pub(crate) struct Offload {
    part: usize,
    task: Task,
    position: FrameIter,
    inputs: Vec<Option<Tensor>>,
}

/// One call of a kernel.
struct Call<'a> {
    crew: &'a Arc<Crew>,
    part: usize,
    task: Task,
    position: FrameIter,
    deferred: bool,
}

impl Partition {
    pub fn new(plan: &Plan) -> Self {
        let (mail, long, deferred_at) = Default::default();
        let outputs = vec![None; plan.max_outputs];
        Self { flow: Flow::new(plan), mail, awaited: 0, gave_up: false, long, outputs, steps: 0, deferred_at }
    }

    pub fn begin(&mut self, plan: &Plan, feeds: &[Tensor]) {
        (self.steps, self.gave_up) = (self.steps.wrapping_add(1), false);
        self.flow.begin(plan, feeds);
    }

    /// Runs ready tasks until there are none, or until others should have a turn.
    pub fn drive(&mut self, member: &mut Member<'_>, part: usize) -> Pause {
        let (crew, plan) = (member.crew, member.crew.plan(part));
        for _ in 0..TURN {
            self.read_mail(crew, part);
            let more_short = self.run_short(crew, part);
            if crew.step.cancel_token().is_cancelled() {
                self.gave_up |= !self.flow.ready.is_empty() || !self.long.is_empty();
                self.flow.ready.clear();
                self.long.clear();
                return Pause::Idle;
            }
            if more_short {
                member.checkpoint(part, &mut self.mail);
            } else if let Some(task) = self.long.pop() {
                let offloads = self.pick_offloads(crew, part);
                let (deferred, outcome) = member.away(offloads, Some((part, &mut self.mail)), || {
                    let mut call = Call { crew, part, task, position: self.flow.position(task), deferred: false };
                    let inputs = self.flow.inputs(&plan.items[task.item as usize], task);
                    let outcome = call.timed(&mut self.flow.slots[inputs], &mut self.outputs, &mut self.deferred_at);
                    (call.deferred, outcome)
                });
                self.conclude(crew, plan, task, deferred, outcome);
            } else {
                return Pause::Idle;
            }
        }
        Pause::GaveWay
    }

    /// Runs short tasks for about [`LONG`]. Returns whether it stopped early.
    fn run_short(&mut self, crew: &Arc<Crew>, part: usize) -> bool {
        let (plan, cancel) = (crew.plan(part), crew.step.cancel_token());
        let is_sampled = self.steps.is_multiple_of(SAMPLE_EVERY) || crew.collector.is_some();
        let mut spent = 0;
        while spent < LONG && !cancel.is_cancelled() {
            let Some(task) = self.flow.ready.pop() else { return false };
            let item = &plan.items[task.item as usize];
            spent += NODE_COST;
            let Action::Kernel(kernel) = &item.action else {
                let inputs = self.flow.inputs(item, task);
                let outcome = read_references(plan, task, &mut self.flow.slots[inputs]);
                if let Err(error) = outcome.and_then(|()| self.flow.interpret(plan, item, task, &mut self.outputs)) {
                    self.fail(crew, plan, task, error);
                }
                continue;
            };
            let inputs = self.flow.inputs(item, task);
            if *self.flow.marks(task) != 0 {
                clear(&mut self.flow.slots[inputs.clone()]);
                if item.role == Role::Compute {
                    self.flow.finish(plan, item, task, &mut self.outputs, true);
                    continue;
                }
            }
            let cost = item.cost.load(Relaxed);
            if cost >= LONG {
                self.long.push(task);
                continue;
            }
            spent += cost;
            let mut call = Call { crew, part, task, position: self.flow.position(task), deferred: false };
            let inputs = &mut self.flow.slots[inputs];
            let outcome = if is_sampled && (call.position.iteration < 2 || crew.collector.is_some()) {
                call.timed(inputs, &mut self.outputs, &mut self.deferred_at)
            } else {
                call.run(plan, item, &**kernel, inputs, &mut self.outputs)
            };
            self.conclude(crew, plan, task, call.deferred, outcome);
        }
        true
    }

    #[inline(always)]
    fn conclude(&mut self, crew: &Crew, plan: &Plan, task: Task, deferred: bool, outcome: Result<()>) {
        if deferred {
            self.awaited += 1;
            *self.flow.marks(task) |= Count::DEFERRED;
        }
        match outcome {
            Err(error) => self.fail(crew, plan, task, error),
            Ok(()) if deferred => clear(&mut self.outputs),
            Ok(()) => {
                let item = &plan.items[task.item as usize];
                let is_dead = item.role != Role::Compute && *self.flow.marks(task) & Count::DEAD != 0;
                if is_dead {
                    clear(&mut self.outputs);
                }
                self.flow.finish(plan, item, task, &mut self.outputs, is_dead);
            }
        }
    }

    #[cold]
    fn fail(&mut self, crew: &Crew, plan: &Plan, task: Task, error: Status) {
        clear(&mut self.outputs);
        self.gave_up = true;
        crew.step.cancel_token().cancel(error.context(&plan.labels[task.item as usize]));
    }

    fn read_mail(&mut self, crew: &Arc<Crew>, part: usize) {
        let plan = crew.plan(part);
        while let Some(Mail { task, outcome }) = self.mail.pop() {
            self.awaited -= 1;
            *self.flow.marks(task) &= !Count::DEFERRED;
            let item = &plan.items[task.item as usize];
            let outcome = outcome.and_then(|outputs| {
                let slots = &mut self.outputs[..item.outputs as usize];
                slots.iter_mut().zip(outputs).for_each(|(slot, output)| *slot = output);
                check_outputs(item, slots)
            });
            if let Some(start) =
                crew.collector.as_ref().and_then(|_| self.deferred_at.remove(&(task.item, task.iteration)))
            {
                record(crew, plan, task, (start, Instant::now()), true, &self.outputs);
            }
            self.conclude(crew, plan, task, false, outcome);
        }
    }

    /// Takes out as many very long kernels as there are idle threads.
    fn pick_offloads(&mut self, crew: &Crew, part: usize) -> Vec<Offload> {
        let plan = crew.plan(part);
        let mut offloads = Vec::new();
        while let Some(&task) = self.long.last() {
            let item = &plan.items[task.item as usize];
            if !(OFFLOAD..UNMEASURED).contains(&item.cost.load(Relaxed)) || offloads.len() >= crew.idle_threads() {
                break;
            }
            self.long.pop();
            self.awaited += 1;
            *self.flow.marks(task) |= Count::DEFERRED;
            let inputs = self.flow.inputs(item, task);
            let inputs = self.flow.slots[inputs].iter_mut().map(Option::take).collect();
            offloads.push(Offload { part, task, position: self.flow.position(task), inputs });
        }
        offloads
    }
}

impl Offload {
    /// Runs the kernel. Unless it defers, this returns the mail for its partition.
    pub fn run(mut self, crew: &Arc<Crew>) -> Option<(usize, Mail)> {
        let Self { part, task, position, .. } = self;
        let mut call = Call { crew, part, task, position, deferred: false };
        let mut outputs = Outputs::from_elem(None, crew.plan(part).items[task.item as usize].outputs as usize);
        match call.timed(&mut self.inputs, &mut outputs, &mut HashMap::new()) {
            outcome if !call.deferred => return Some((part, Mail { task, outcome: outcome.map(|()| outputs) })),
            Err(error) => {
                _ = crew.step.cancel_token().cancel(error.context(&crew.plan(part).labels[task.item as usize]))
            }
            Ok(()) => {}
        }
        None
    }
}

impl Call<'_> {
    #[inline(always)]
    fn run(
        &mut self,
        plan: &Plan,
        item: &Item,
        kernel: &dyn Kernel,
        inputs: &mut [Option<Tensor>],
        outputs: &mut [Option<Tensor>],
    ) -> Result<()> {
        read_references(plan, self.task, inputs)?;
        let outputs = &mut outputs[..item.outputs as usize];
        let outcome =
            catch_unwind(AssertUnwindSafe(|| kernel.compute(&mut Context::new(inputs, outputs, &plan.device, self))));
        clear(inputs);
        outcome.unwrap_or_else(|payload| Err(Status::from_panic("the kernel", &*payload)))?;
        if self.deferred { Ok(()) } else { check_outputs(item, outputs) }
    }

    #[inline(never)]
    fn timed(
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

        // Steps on other threads read this cache line, so only news is written. loom needs a repeatable schedule.
        let cost =
            if cfg!(rondel_loom) { OFFLOAD } else { (end - start).as_nanos().min(u128::from(UNMEASURED - 1)) as u32 };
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
fn read_references(plan: &Plan, task: Task, inputs: &mut [Option<Tensor>]) -> Result<()> {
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
fn check_outputs(item: &Item, outputs: &[Option<Tensor>]) -> Result<()> {
    ensure!(
        outputs.iter().all(Option::is_some) || item.role == Role::Recv,
        Internal,
        "the kernel left an output unset"
    );
    Ok(())
}

fn record(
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
