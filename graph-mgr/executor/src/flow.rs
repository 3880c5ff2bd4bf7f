//! How tensors move through one partition in one step. There are no threads and no kernels here.
//!
//! A *task* is an item in an iteration. It becomes ready when its counter reaches zero. A dead tensor is an empty
//! slot, and kills its consumers, up to a Merge.
//!
//! A *loop* is one instance of a frame: a chain of iterations, of which a bounded number are open. The oldest retires
//! when it has no tasks or inner loops left and no Enter is missing. When the last has retired, the Exits that never
//! fired send dead tensors, and the loop ends.

use std::ops::Range;

use rondel_graph::Frames;
use rondel_rendezvous::FrameIter;
use rondel_status::{Result, bail, ensure};
use rondel_tensor::Tensor;

use crate::plan::{Action, Carries, Count, Edge, Item, Plan};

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

#[derive(Default)]
struct Loop {
    frame: u32,
    parent: u32,
    /// Of the iteration that opens next.
    position: FrameIter,
    oldest: u32,
    newest: u32,
    open: u32,
    missing_enters: u32,
    /// What constant Enters gave, for each new iteration.
    invariants: Vec<(u32, Option<Tensor>)>,
    /// What NextIterations gave while no more iterations could open.
    held: Vec<(u32, Option<Tensor>)>,
    exited: Vec<bool>,
}

/// The slots and counters of a partition. It is reused from step to step.
#[derive(Default)]
pub(crate) struct Flow {
    pub slots: Vec<Option<Tensor>>,
    pub ready: Vec<Task>,
    pub feeds: Vec<Option<Tensor>>,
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
        let mut flow = Self { spare_iterations: vec![Vec::new(); plan.frames.len()], ..Self::default() };
        flow.new_iteration(plan, Frames::ROOT);
        flow
    }

    pub fn begin(&mut self, plan: &Plan, feeds: &[Tensor]) {
        self.root_items_left = plan.frames[Frames::ROOT].items.len();
        self.feeds.extend(plan.feeds.iter().map(|&index| feeds.get(index).cloned()));
    }

    /// Sets the counters, and finds what is ready, given that the first `done` items have run without them.
    pub fn start_counting(&mut self, plan: &Plan, done: usize) {
        let items = plan.frames[Frames::ROOT].items.clone();
        self.root_items_left = items.len() - done;
        self.counts[items.clone()].copy_from_slice(&plan.counts[items.clone()]);
        if done == 0 {
            return self.ready.extend(plan.roots.iter().map(|&item| Task { item, iteration: ROOT }));
        }
        for edge in &plan.edges[..plan.items[..done].iter().map(|item| item.edges.end as usize).max().unwrap_or(0)] {
            self.counts[edge.item as usize].pending -= 1;
        }
        let ready = (done..items.end).rev().filter(|&item| self.counts[item].pending == 0);
        self.ready.extend(ready.map(|item| Task { item: item as u32, iteration: ROOT }));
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
    pub fn inputs(&self, item: &Item, task: Task) -> Range<usize> {
        let first = self.iterations[task.iteration as usize].first_slot + item.first_slot as usize;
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
            let Some(frame) = frame.or((index == ROOT as usize).then_some(Frames::ROOT)) else { continue };
            let is_deferred = |&item: &usize| {
                let marks = self.counts[iteration.count_offset.wrapping_add(item)].marks;
                matches!(plan.items[item].action, Action::Kernel(_)) && marks & Count::DEFERRED != 0
            };
            found.extend(
                plan.frames[frame].items.clone().filter(is_deferred).map(|item| (item as u32, iteration.position)),
            );
        }
        found
    }

    /// Ends a task that stays in its iteration, taking its outputs.
    #[inline(always)]
    pub fn finish(&mut self, plan: &Plan, item: &Item, task: Task, outputs: &mut [Option<Tensor>], is_dead: bool) {
        self.deliver(plan, item, task.iteration, outputs, is_dead);
        self.leave(plan, task.iteration);
    }

    /// Runs a task that needs no kernel. `outputs` is empty scratch space.
    #[inline]
    pub fn interpret(&mut self, plan: &Plan, item: &Item, task: Task, outputs: &mut [Option<Tensor>]) -> Result<()> {
        let mut is_dead = *self.marks(task) & Count::DEAD != 0;
        let inputs = self.inputs(item, task);
        let inputs = &mut self.slots[inputs];
        let mut first = || inputs[0].take().filter(|_| !is_dead);
        match item.action {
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
            Action::Retval(index) => self.fetched.extend(first().map(|value| (index as usize, value))),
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
                    let owner = &mut self.loops[self.iterations[task.iteration as usize].owner as usize];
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
    fn deliver(&mut self, plan: &Plan, item: &Item, iteration: u32, outputs: &mut [Option<Tensor>], is_dead: bool) {
        let target = &mut self.iterations[iteration as usize];
        let (slots, offset, before) = (&mut self.slots[target.first_slot..], target.count_offset, self.ready.len());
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

    #[inline]
    fn release(&mut self, plan: &Plan, iteration: u32) {
        let iteration = &mut self.iterations[iteration as usize];
        iteration.outstanding -= 1;
        if iteration.outstanding == 0 {
            let owner = iteration.owner;
            self.retire(plan, owner);
        }
    }

    fn enter(&mut self, plan: &Plan, task: Task, frame: u32, is_constant: bool, value: Option<Tensor>) {
        let known = self.iterations[task.iteration as usize]
            .children
            .iter()
            .find(|child| child.0 == frame)
            .map(|child| child.1);
        let index = known.unwrap_or_else(|| self.start_loop(plan, task.iteration, frame));
        let owner = &mut self.loops[index as usize];
        owner.missing_enters -= 1;
        let mut iteration = owner.oldest; // The first, since none retires while an Enter is missing.
        if is_constant {
            while iteration != NONE {
                self.deliver_one(plan, task.item, iteration, value.clone());
                iteration = self.iterations[iteration as usize].next;
            }
            self.loops[index as usize].invariants.push((task.item, value));
        } else {
            self.deliver_one(plan, task.item, iteration, value);
        }
        self.retire(plan, index);
        self.leave(plan, task.iteration);
    }

    fn start_loop(&mut self, plan: &Plan, parent: u32, frame: u32) -> u32 {
        let index = self.spare_loops.pop().unwrap_or_else(|| {
            self.loops.push(Loop::default());
            self.loops.len() as u32 - 1
        });
        let (outer, new, frame_plan) =
            (&mut self.iterations[parent as usize], &mut self.loops[index as usize], &plan.frames[frame as usize]);
        outer.children.push((frame, index));
        outer.outstanding = outer.outstanding.wrapping_add(1);
        (new.frame, new.parent, new.position) = (frame, parent, outer.position.enter(frame_plan.name));
        new.missing_enters = frame_plan.enters;
        new.exited.clear();
        new.exited.resize(frame_plan.exits.len(), false);
        self.open_iteration(plan, index);
        index
    }

    fn next_iteration(&mut self, plan: &Plan, task: Task, value: Tensor) {
        let Iteration { owner: index, mut next, .. } = self.iterations[task.iteration as usize];
        if next == NONE {
            let owner = &mut self.loops[index as usize];
            if owner.open >= plan.frames[owner.frame as usize].parallel_iterations {
                return owner.held.push((task.item, Some(value)));
            }
            next = self.open_iteration(plan, index);
        }
        self.deliver_one(plan, task.item, next, Some(value));
    }

    fn open_iteration(&mut self, plan: &Plan, index: u32) -> u32 {
        let frame = self.loops[index as usize].frame as usize;
        let opened = self.spare_iterations[frame].pop().unwrap_or_else(|| self.new_iteration(plan, frame));
        let (iteration, owner) = (&mut self.iterations[opened as usize], &mut self.loops[index as usize]);
        (iteration.owner, iteration.next, iteration.position) = (index, NONE, owner.position);
        let items = plan.frames[frame].items.clone();
        self.counts[iteration.count_offset.wrapping_add(items.start)..][..items.len()]
            .copy_from_slice(&plan.counts[items]);

        match owner.open {
            0 => owner.oldest = opened,
            _ => self.iterations[owner.newest as usize].next = opened,
        }
        (owner.newest, owner.open) = (opened, owner.open + 1);
        owner.position.iteration += 1;
        for position in 0..owner.invariants.len() {
            let (item, value) = self.loops[index as usize].invariants[position].clone();
            self.deliver_one(plan, item, opened, value);
        }
        while let Some((item, value)) = self.loops[index as usize].held.pop() {
            self.deliver_one(plan, item, opened, value);
        }
        opened
    }

    fn new_iteration(&mut self, plan: &Plan, frame: usize) -> u32 {
        let frame = &plan.frames[frame];
        self.iterations.push(Iteration {
            first_slot: self.slots.len(),
            count_offset: self.counts.len().wrapping_sub(frame.items.start),
            position: FrameIter::default(),
            owner: NONE,
            next: NONE,
            outstanding: 0,
            children: Vec::new(),
        });
        self.slots.resize(self.slots.len() + frame.slots, None);
        self.counts.extend(&plan.counts[frame.items.clone()]);
        self.iterations.len() as u32 - 1
    }

    /// Retires a loop's finished iterations, and ends it after the last.
    fn retire(&mut self, plan: &Plan, index: u32) {
        loop {
            let owner = &mut self.loops[index as usize];
            let oldest = &mut self.iterations[owner.oldest as usize];
            if owner.missing_enters > 0 || oldest.outstanding > 0 {
                return;
            }
            clear(&mut self.slots[oldest.first_slot..][..plan.frames[owner.frame as usize].slots]);
            self.spare_iterations[owner.frame as usize].push(owner.oldest);
            (owner.oldest, owner.open, oldest.owner) = (oldest.next, owner.open - 1, NONE);
            if !owner.held.is_empty() {
                self.open_iteration(plan, index);
            } else if owner.open == 0 {
                return self.end_loop(plan, index);
            }
        }
    }

    fn end_loop(&mut self, plan: &Plan, index: u32) {
        let Loop { frame, parent, .. } = self.loops[index as usize];
        for (position, &exit) in plan.frames[frame as usize].exits.iter().enumerate() {
            if !self.loops[index as usize].exited[position] {
                self.deliver_one(plan, exit, parent, None);
            }
        }
        self.loops[index as usize].invariants.clear();
        self.spare_loops.push(index);
        self.iterations[parent as usize].children.retain(|child| child.1 != index);
        if parent != ROOT {
            self.release(plan, parent);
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
    // An edge arrives once in an iteration, so the slot is empty and there is nothing to drop.
    std::mem::forget(std::mem::replace(&mut slots[edge.slot as usize], value));
    true
}

#[inline(always)]
pub(crate) fn clear(slots: &mut [Option<Tensor>]) {
    match slots {
        [] => {}
        [only] => *only = None,
        [first, second] => (*first, *second) = (None, None),
        _ => slots.iter_mut().for_each(|slot| *slot = None),
    }
}

/// The output of a Switch that its second input picks. An index out of range picks the last.
#[inline]
fn branch(choice: &Tensor, outputs: usize) -> Result<usize> {
    match (choice.as_scalar::<bool>(), choice.as_scalar::<i32>()) {
        (Some(taken), _) => Ok(taken.into()),
        (_, Some(index)) if outputs > 0 => Ok(usize::try_from(index).unwrap_or(outputs).min(outputs - 1)),
        _ => bail!(InvalidArgument, "the second input must be a scalar that picks an output, but is {choice}"),
    }
}
