//! How tensors move through one partition in one step. There are no threads and no kernels here.
//!
//! A *task* is an item in an iteration. It becomes ready when its counter reaches zero. A dead
//! tensor is an empty slot, and kills its consumers, up to a Merge.

mod loops;

use std::ops::Range;

use loops::Loop;
use rondel_graph::Frames;
use rondel_rendezvous::FrameIter;
use rondel_status::{Result, bail, ensure};
use rondel_tensor::Tensor;

use crate::plan::{Action, Carries, Count, Edge, FramePlan, Item, Plan};

const NONE: u32 = u32::MAX;

/// The iteration outside all loops.
pub(crate) const ROOT: u32 = 0;

#[derive(Clone, Copy)]
pub(crate) struct Task {
    pub item: u32,
    pub iteration: u32,
}

struct Iteration {
    first_slot: usize,
    /// Added, wrapping, to an item's index, it gives the item's counter.
    count_offset: usize,
    position: FrameIter,
    /// Its loop, or [`NONE`] for the root and for a spare.
    owner: u32,
    next: u32,
    /// Tasks that are ready or running, and inner loops.
    outstanding: u32,
    /// Its inner loops, each with its frame.
    children: Vec<(u32, u32)>,
}

/// The slots and counters of a partition. It is reused from step to step.
#[derive(Default)]
pub(crate) struct Flow {
    pub slots: Vec<Option<Tensor>>,
    pub ready: Vec<Task>,
    /// The next item of each iteration that runs [straight](crate::straight). Their counters are
    /// out of date.
    pub straight: Vec<Task>,
    /// Whether loops may run straight.
    pub allows_straight: bool,
    pub feeds: Vec<Option<Tensor>>,
    /// Aliases of the plan's, so that concurrent steps change no reference count in common.
    pub constants: Vec<Tensor>,
    pub fetched: Vec<(usize, Tensor)>,
    counts: Vec<Count>,
    iterations: Vec<Iteration>,
    /// Retired iterations, by frame.
    spare_iterations: Vec<Vec<u32>>,
    loops: Vec<Loop>,
    spare_loops: Vec<u32>,
    /// If every root item ran, their slots are empty and need no clearing.
    root_items_left: usize,
}

impl Flow {
    pub fn new(plan: &Plan) -> Self {
        let constants = plan.constants.iter().map(Tensor::alias).collect();
        let mut flow = Self {
            constants,
            spare_iterations: vec![Vec::new(); plan.frames.len()],
            ..Self::default()
        };
        flow.new_iteration(plan, Frames::ROOT);
        flow
    }

    pub fn begin(&mut self, plan: &Plan, feeds: &[Tensor]) {
        self.root_items_left = plan.frames[Frames::ROOT].items.len();
        self.feeds.extend(plan.feeds.iter().map(|&index| feeds.get(index).cloned()));
    }

    /// Starts the step with counters, from `roots`.
    pub fn start_counting(&mut self, plan: &Plan, roots: &[u32]) {
        let items = plan.frames[Frames::ROOT].items.clone();
        self.counts[items.clone()].copy_from_slice(&plan.counts[items]);
        self.ready.extend(roots.iter().map(|&item| Task { item, iteration: ROOT }));
    }

    /// Sets the counters of an iteration that has run straight up to `next`, and finds what is
    /// ready.
    pub fn catch_up(&mut self, plan: &Plan, next: Task) {
        let items = self.frame(plan, next).items.clone();
        let iteration = &mut self.iterations[next.iteration as usize];
        let before = self.ready.len();
        let counts =
            &mut self.counts[iteration.count_offset.wrapping_add(items.start)..][..items.len()];
        counts.copy_from_slice(&plan.counts[items.clone()]);

        let invariants = self
            .loops
            .get(iteration.owner as usize)
            .into_iter()
            .flat_map(|owner| &owner.invariants);
        let done =
            (items.start..next.item as usize).chain(invariants.map(|(item, _)| *item as usize));
        for item in done
            .map(|item| &plan.items[item])
            .filter(|item| !matches!(item.action, Action::Exit(_)))
        {
            plan.edges_of(item)
                .iter()
                .for_each(|edge| counts[edge.item as usize - items.start].pending -= 1);
        }
        for item in (next.item as usize..items.end).rev() {
            let count = &mut counts[item - items.start];
            if matches!(plan.items[item].action, Action::Merge) {
                *count = Count { pending: 0, marks: 0 }; // Its value came from the iteration before.
            }
            if count.pending == 0 {
                self.ready.push(Task { item: item as u32, ..next });
            }
        }
        iteration.outstanding = (self.ready.len() - before) as u32;
        if next.iteration == ROOT {
            self.root_items_left = items.end - next.item as usize;
        }
    }

    /// Notes that every item has run without the counters.
    pub fn finish_straight(&mut self) {
        self.root_items_left = 0;
    }

    /// Drops whatever a step has left.
    pub fn end(&mut self, plan: &Plan) {
        self.feeds.clear();
        if self.root_items_left > 0 || self.spare_loops.len() < self.loops.len() {
            *self = Self { fetched: std::mem::take(&mut self.fetched), ..Self::new(plan) };
        }
    }

    #[inline]
    pub fn frame<'a>(&self, plan: &'a Plan, task: Task) -> &'a FramePlan {
        let owner = self.loops.get(self.iterations[task.iteration as usize].owner as usize);
        &plan.frames[owner.map_or(Frames::ROOT, |owner| owner.frame as usize)]
    }

    #[inline]
    pub fn first_slot(&self, task: Task) -> usize {
        self.iterations[task.iteration as usize].first_slot
    }

    #[inline]
    pub fn inputs(&self, item: &Item, task: Task) -> Range<usize> {
        let first = self.first_slot(task) + item.first_slot as usize;
        first..first + item.inputs as usize
    }

    #[inline]
    pub fn marks(&mut self, task: Task) -> &mut u32 {
        let offset = self.iterations[task.iteration as usize].count_offset;
        &mut self.counts[offset.wrapping_add(task.item as usize)].marks
    }

    #[inline]
    pub fn position(&self, task: Task) -> FrameIter {
        self.iterations[task.iteration as usize].position
    }

    /// The items whose kernels have deferred and not finished.
    pub fn deferred(&self, plan: &Plan) -> Vec<(u32, FrameIter)> {
        let mut found = Vec::new();
        for (index, iteration) in self.iterations.iter().enumerate() {
            let frame = self.loops.get(iteration.owner as usize).map(|owner| owner.frame as usize);
            let Some(frame) = frame.or((index == ROOT as usize).then_some(Frames::ROOT)) else {
                continue;
            };
            let is_deferred = |&item: &usize| {
                let marks = self.counts[iteration.count_offset.wrapping_add(item)].marks;
                matches!(plan.items[item].action, Action::Kernel(_)) && marks & Count::DEFERRED != 0
            };
            found.extend(
                plan.frames[frame]
                    .items
                    .clone()
                    .filter(is_deferred)
                    .map(|item| (item as u32, iteration.position)),
            );
        }
        found
    }

    /// Ends a task that stays in its iteration, taking its outputs.
    #[inline(always)]
    pub fn finish(
        &mut self,
        plan: &Plan,
        item: &Item,
        task: Task,
        outputs: &mut [Option<Tensor>],
        is_dead: bool,
    ) {
        self.deliver(plan, item, task.iteration, outputs, is_dead);
        self.leave(plan, task.iteration);
    }

    /// Runs a task that needs no kernel. `outputs` is empty scratch space.
    #[inline]
    pub fn interpret(
        &mut self,
        plan: &Plan,
        item: &Item,
        task: Task,
        outputs: &mut [Option<Tensor>],
    ) -> Result<()> {
        let mut is_dead = *self.marks(task) & Count::DEAD != 0;
        let inputs = self.inputs(item, task);
        let inputs = &mut self.slots[inputs];
        let mut first = || inputs[0].take().filter(|_| !is_dead);
        match item.action {
            Action::Constant(index) => {
                outputs[0] = (!is_dead).then(|| self.constants[index as usize].clone())
            }
            Action::Switch => {
                if let (Some(data), Some(choice)) = (first(), inputs[1].take()) {
                    outputs[branch(&choice, item.outputs as usize)?] = Some(data);
                }
            }
            Action::Merge => {
                let live = inputs.iter().position(Option::is_some);
                is_dead = live.is_none();
                if let Some(index) = live {
                    outputs[0] = inputs[index].take();
                    if plan.edges_of(item).iter().any(|edge| edge.output == 1) {
                        outputs[1] = Some(Tensor::scalar(index as i32));
                    }
                }
            }
            Action::Pass if item.inputs == 0 => is_dead = false,
            Action::Pass => outputs[0] = first(),
            Action::Arg(index) => {
                outputs[0] = self.feeds[index as usize].take();
                ensure!(outputs[0].is_some(), InvalidArgument, "it was not fed");
            }
            Action::Retval(index) => {
                self.fetched.extend(first().map(|value| (index as usize, value)))
            }
            Action::Enter { frame, is_constant } => {
                let value = first();
                self.enter(plan, task, frame, is_constant, value);
                return Ok(());
            }
            Action::NextIteration => {
                if let Some(value) = first() {
                    self.next_iteration(plan, task, value);
                }
                self.leave(plan, task.iteration);
                return Ok(());
            }
            Action::Exit(position) => {
                if let Some(value) = first() {
                    let owner =
                        &mut self.loops[self.iterations[task.iteration as usize].owner as usize];
                    let again = std::mem::replace(&mut owner.exited[position as usize], true);
                    ensure!(!again, InvalidArgument, "it left its loop twice");
                    let parent = owner.parent;
                    self.deliver_one(plan, task.item, parent, Some(value));
                }
                self.leave(plan, task.iteration);
                return Ok(());
            }
            Action::Kernel(_) => unreachable!("the driver runs kernels"),
        }
        self.finish(plan, item, task, outputs, is_dead);
        Ok(())
    }

    /// Moves an item's outputs along its edges, into `iteration`.
    #[inline(always)]
    fn deliver(
        &mut self,
        plan: &Plan,
        item: &Item,
        iteration: u32,
        outputs: &mut [Option<Tensor>],
        is_dead: bool,
    ) {
        let target = &mut self.iterations[iteration as usize];
        let slots = &mut self.slots[target.first_slot..];
        let offset = target.count_offset;
        let before = self.ready.len();
        for edge in plan.edges_of(item) {
            let count = &mut self.counts[offset.wrapping_add(edge.item as usize)];
            if arrive(edge, count, slots, outputs, is_dead) {
                count.pending -= 1;
                if count.pending == 0 {
                    self.ready.push(Task { item: edge.item, iteration });
                }
            }
        }
        target.outstanding = target.outstanding.wrapping_add((self.ready.len() - before) as u32);
        if item.has_unused_outputs {
            clear(&mut outputs[..item.outputs as usize]);
        }
    }

    fn deliver_one(&mut self, plan: &Plan, item: u32, iteration: u32, value: Option<Tensor>) {
        let is_dead = value.is_none();
        self.deliver(plan, &plan.items[item as usize], iteration, &mut [value], is_dead);
    }

    /// Notes that a task of `iteration` has ended.
    #[inline(always)]
    fn leave(&mut self, plan: &Plan, iteration: u32) {
        if iteration == ROOT {
            self.root_items_left -= 1;
        } else {
            self.release(plan, iteration);
        }
    }
}

/// Puts what `edge` carries in its slot. Returns whether the consumer now waits for one thing less.
#[inline(always)]
fn arrive(
    edge: &Edge,
    count: &mut Count,
    slots: &mut [Option<Tensor>],
    outputs: &mut [Option<Tensor>],
    is_dead: bool,
) -> bool {
    if edge.carries == Carries::Control {
        count.marks |= u32::from(is_dead && !edge.to_merge) * Count::DEAD;
        return true;
    }
    let output = &mut outputs[edge.output as usize];
    if edge.to_merge {
        let was_open = count.marks > 0;
        count.marks = if output.is_some() { 0 } else { count.marks.saturating_sub(1) };
        if !was_open || count.marks > 0 {
            output.take_if(|_| edge.carries == Carries::Last);
            return false;
        }
    } else if output.is_none() {
        count.marks |= Count::DEAD;
        return true;
    }
    let value = if edge.carries == Carries::Last { output.take() } else { output.clone() };
    fill(&mut slots[edge.slot as usize], value); // An edge arrives once in an iteration.
    true
}

/// Moves an item's outputs along its edges, into `slots`, and leaves the counters alone.
#[inline(always)]
pub(crate) fn deliver_straight(
    plan: &Plan,
    item: &Item,
    slots: &mut [Option<Tensor>],
    outputs: &mut [Option<Tensor>],
) {
    for edge in plan.edges_of(item) {
        let value = match edge.carries {
            Carries::Control => continue,
            Carries::Clone => outputs[edge.output as usize].clone(),
            Carries::Last => outputs[edge.output as usize].take(),
        };
        fill(&mut slots[edge.slot as usize], value);
    }
    if item.has_unused_outputs {
        clear(&mut outputs[..item.outputs as usize]);
    }
}

/// Like [`deliver_straight`] for one output, which stays in registers.
#[inline(always)]
pub(crate) fn pass_on(
    plan: &Plan,
    item: &Item,
    slots: &mut [Option<Tensor>],
    output: u32,
    mut value: Option<Tensor>,
) {
    for edge in plan.edges_of(item).iter().filter(|edge| edge.output == output) {
        match edge.carries {
            Carries::Control => {}
            Carries::Clone => fill(&mut slots[edge.slot as usize], value.clone()),
            Carries::Last => return fill(&mut slots[edge.slot as usize], value.take()),
        }
    }
}

/// Assigns to an empty slot. A plain assignment may have to drop the old value, so the new one
/// waits on the stack, and loading it from there in one piece stalls the processor.
#[inline(always)]
fn fill(slot: &mut Option<Tensor>, value: Option<Tensor>) {
    debug_assert!(slot.is_none(), "the slot is taken");
    std::mem::forget(std::mem::replace(slot, value));
}

#[inline(always)]
pub(crate) fn clear(slots: &mut [Option<Tensor>]) {
    match slots {
        [] => {}
        [only] => drop(only.take()),
        [first, second] => drop((first.take(), second.take())),
        _ => slots.iter_mut().for_each(|slot| drop(slot.take())),
    }
}

/// The output of a Switch that its second input picks. An index out of range picks the last.
#[inline]
fn branch(choice: &Tensor, outputs: usize) -> Result<usize> {
    match (choice.as_scalar::<bool>(), choice.as_scalar::<i32>()) {
        (Some(taken), _) => Ok(taken.into()),
        (_, Some(index)) if outputs > 0 => {
            Ok(usize::try_from(index).unwrap_or(outputs).min(outputs - 1))
        }
        _ => bail!(
            InvalidArgument,
            "the second input must be a scalar that picks an output, but is {choice}"
        ),
    }
}
