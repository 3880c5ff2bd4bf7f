//! Running the kernels of one partition, on whichever thread owns it at the moment.
//!
//! Kernels are timed: at first, whenever they are long, and in a sample of the steps. Short ones
//! run back to back. Long ones wait until no short one is ready, since those may feed other
//! devices; and before each, the thread offers the step's other work to other threads.
//!
//! The newest task runs first, since its inputs are in the cache. A loop would then starve all
//! others for as long as it lasts, so a *turn* ends with the oldest long task, and the next begins
//! with the oldest short ones.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use rondel_graph::{Frames, Role};
use rondel_kernel::Outputs;
use rondel_status::{Result, Status};
use rondel_tensor::Tensor;

use crate::call::{Call, Offload, check_outputs, read_references, record};
use crate::crew::{Crew, Mail, Member, Post};
use crate::flow::{Flow, ROOT, Task, clear};
use crate::plan::{Action, Count, Plan, UNMEASURED};
use crate::straight::{self, Stop};

/// Nanoseconds of work that are worth a hand-over to a spinning thread; tuned on `train-digits` and
/// `ping-pong-1k`.
pub(crate) const LONG: u32 = 3_000;

/// Nanoseconds from which a single kernel is worth running away from its partition, whose cache it
/// leaves behind.
pub(crate) const OFFLOAD: u32 = 40_000;

/// What a node counts for on top of its kernel, in nanoseconds.
pub(crate) const NODE_COST: u32 = 10;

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
    pub post: Post,
    /// Kernels that will report by mail.
    pub awaited: usize,
    /// [Linked](crate::links) Recvs whose mail has not come. A cancelled step stops waiting for
    /// them.
    pub awaited_links: usize,
    /// Whether it has dropped work because the step was cancelled.
    pub gave_up: bool,
    uses_links: bool,
    long: Vec<Task>,
    outputs: Vec<Option<Tensor>>,
    steps: u32,
    /// When each deferred kernel began, if there is a collector.
    deferred_at: HashMap<(u32, u32), Instant>,
}

impl Partition {
    pub fn new(plan: &Plan) -> Self {
        let (post, long, deferred_at) = Default::default();
        let outputs = vec![None; plan.max_outputs];
        Self {
            flow: Flow::new(plan),
            post,
            awaited: 0,
            awaited_links: 0,
            gave_up: false,
            uses_links: false,
            long,
            outputs,
            steps: 0,
            deferred_at,
        }
    }

    pub fn begin(&mut self, plan: &Plan, feeds: &[Tensor], is_traced: bool, uses_links: bool) {
        (self.steps, self.gave_up) = (self.steps.wrapping_add(1), false);
        (self.flow.allows_straight, self.uses_links) = (!is_traced, uses_links);
        self.flow.begin(plan, feeds);
        if plan.frames[Frames::ROOT].is_straight
            && !is_traced
            && !self.steps.is_multiple_of(SAMPLE_EVERY)
        {
            self.flow.straight.push(Task { item: 0, iteration: ROOT });
        } else if !uses_links {
            self.flow.start_counting(plan, &plan.roots);
        } else {
            self.flow.start_counting(plan, &plan.links.roots);
            self.awaited_links = plan.links.recvs.len();
            for &item in &plan.links.recvs {
                *self.flow.marks(Task { item, iteration: ROOT }) = Count::DEFERRED;
            }
        }
    }

    /// Runs ready tasks until there are none, or until others should have a turn.
    pub fn drive(&mut self, member: &mut Member<'_>, part: usize) -> Pause {
        let crew = member.crew;
        let plan = member.crew.plan(part);
        for round in 1..=TURN {
            self.read_mail(crew, part);
            self.run_straight(crew, part);
            let more_short = !self.flow.ready.is_empty() && self.run_short(crew, part);
            if crew.step.cancel_token().is_cancelled() {
                for tasks in [&mut self.flow.straight, &mut self.flow.ready, &mut self.long] {
                    self.gave_up |= tasks.drain(..).len() > 0;
                }
                self.gave_up |= std::mem::take(&mut self.awaited_links) > 0;
                return Pause::Idle;
            }
            let is_overdue = round == TURN && favour_oldest(&mut self.long);
            if (more_short || !self.flow.straight.is_empty()) && !is_overdue {
                member.checkpoint(part, &mut self.post);
            } else if let Some(task) = self.long.pop() {
                let offloads = self.pick_offloads(crew, part);
                let (deferred, outcome) =
                    member.away(offloads, Some((part, &mut self.post)), || {
                        let mut call = Call {
                            crew,
                            part,
                            task,
                            position: self.flow.position(task),
                            deferred: false,
                        };
                        let inputs = self.flow.inputs(&plan.items[task.item as usize], task);
                        let outcome = call.timed(
                            &mut self.flow.slots[inputs],
                            &mut self.outputs,
                            &mut self.deferred_at,
                        );
                        (call.deferred, outcome)
                    });
                self.conclude(crew, plan, task, deferred, outcome);
            } else {
                return Pause::Idle;
            }
        }
        favour_oldest(&mut self.flow.straight);
        favour_oldest(&mut self.flow.ready);
        Pause::GaveWay
    }

    /// Runs one iteration's items in order, for about [`LONG`].
    #[inline]
    fn run_straight(&mut self, crew: &Arc<Crew>, part: usize) {
        let Some(first) = self.flow.straight.pop() else { return };
        let plan = crew.plan(part);
        let (Call { task, deferred, .. }, stop) =
            straight::run(crew, part, first, &mut self.flow, &mut self.outputs);
        match stop {
            Stop::End => self.flow.finish_straight(),
            Stop::Checkpoint => self.flow.straight.push(task),
            Stop::Declined => self.flow.catch_up(plan, task),
            Stop::Kernel(outcome) => {
                self.flow.catch_up(plan, task);
                self.flow.ready.pop(); // That task.
                self.conclude(crew, plan, task, deferred, outcome);
            }
        }
    }

    /// Runs short tasks for about [`LONG`]. Returns whether it stopped early.
    #[inline(never)]
    fn run_short(&mut self, crew: &Arc<Crew>, part: usize) -> bool {
        let plan = crew.plan(part);
        let cancel = crew.step.cancel_token();
        let is_sampled = self.steps.is_multiple_of(SAMPLE_EVERY) || crew.collector.is_some();
        let mut spent = 0;
        while spent < LONG && !cancel.is_cancelled() {
            let Some(task) = self.flow.ready.pop() else { return false };
            let item = &plan.items[task.item as usize];
            spent += NODE_COST;
            let Action::Kernel(kernel) = &item.action else {
                let inputs = self.flow.inputs(item, task);
                let outcome = read_references(plan, task, &mut self.flow.slots[inputs]);
                if let Err(error) =
                    outcome.and_then(|()| self.flow.interpret(plan, item, task, &mut self.outputs))
                {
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
            if item.role == Role::Send
                && self.uses_links
                && let Some(recv) = plan.labels[task.item as usize].link
            {
                let inputs = &mut self.flow.slots[inputs];
                let outcome = read_references(plan, task, inputs).map(|()| {
                    let task = Task { item: recv.item, iteration: ROOT };
                    let value = [inputs[0].take()];
                    self.post.outgoing.push((
                        recv.part as usize,
                        Mail { task, outcome: Ok(Outputs::from_buf(value)) },
                    ));
                });
                self.conclude(crew, plan, task, false, outcome);
                continue;
            }
            let cost = item.cost.load(Relaxed);
            if cost >= LONG {
                self.long.push(task);
                continue;
            }
            spent += cost;
            let mut call =
                Call { crew, part, task, position: self.flow.position(task), deferred: false };
            let inputs = &mut self.flow.slots[inputs];
            let outcome = if is_sampled && (call.position.iteration < 2 || crew.collector.is_some())
            {
                call.timed(inputs, &mut self.outputs, &mut self.deferred_at)
            } else {
                call.run(plan, item, &**kernel, inputs, &mut self.outputs)
            };
            self.conclude(crew, plan, task, call.deferred, outcome);
        }
        true
    }

    #[inline(always)]
    fn conclude(
        &mut self,
        crew: &Crew,
        plan: &Plan,
        task: Task,
        deferred: bool,
        outcome: Result<()>,
    ) {
        if deferred {
            self.awaited += 1;
            *self.flow.marks(task) |= Count::DEFERRED;
        }
        match outcome {
            Err(error) => self.fail(crew, plan, task, error),
            Ok(()) if deferred => clear(&mut self.outputs),
            Ok(()) => {
                let item = &plan.items[task.item as usize];
                let is_dead =
                    item.role != Role::Compute && *self.flow.marks(task) & Count::DEAD != 0;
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
        while let Some(Mail { task, outcome }) = self.post.incoming.pop() {
            let item = &plan.items[task.item as usize];
            if item.role == Role::Recv
                && self.uses_links
                && plan.labels[task.item as usize].link.is_some()
            {
                self.awaited_links = self.awaited_links.saturating_sub(1);
            } else {
                self.awaited -= 1;
            }
            *self.flow.marks(task) &= !Count::DEFERRED;
            let outcome = outcome.and_then(|outputs| {
                let slots = &mut self.outputs[..item.outputs as usize];
                slots.iter_mut().zip(outputs).for_each(|(slot, output)| *slot = output);
                check_outputs(item, slots)
            });
            if let Some(start) = crew
                .collector
                .as_ref()
                .and_then(|_| self.deferred_at.remove(&(task.item, task.iteration)))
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
            if !(OFFLOAD..UNMEASURED).contains(&item.cost.load(Relaxed))
                || offloads.len() >= crew.idle_threads()
            {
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

/// Moves the bottom of a stack to its top. Returns whether there is one.
fn favour_oldest(tasks: &mut [Task]) -> bool {
    tasks.rotate_left(tasks.len().min(1));
    !tasks.is_empty()
}
