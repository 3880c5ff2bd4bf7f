//! How tensors move through one partition in one step. There are no threads and no kernels here.
//!
//! A [`Task`] becomes ready when its counter reaches zero. A dead tensor is an empty register, and
//! kills its consumers, up to a Merge.

mod loops;

use std::ops::Range;

use loops::Loop;
use rondel_graph::Frames;
use rondel_rendezvous::FrameIter;
use rondel_status::{Result, status};
use rondel_tensor::Tensor;

use crate::plan::{Action, Counter, Edge, EdgeKind, FramePlan, Plan, PlanNode};
use crate::registers::{Register, clear, fill, merge, switch_output, take_first};

/// In place of the index of a loop or an iteration.
const NONE: u32 = u32::MAX;

/// The iteration outside all loops.
pub(crate) const ROOT: u32 = 0;

/// A node in an iteration.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Task {
    pub node: u32,
    /// An index into [`Flow::iterations`], not the iteration's number in its loop.
    pub iteration: u32,
}

impl Task {
    pub fn at_root(node: u32) -> Self {
        Self { node, iteration: ROOT }
    }
}

/// The values that were fed, by position in [`Plan::feeds`].
#[derive(Default)]
pub(crate) struct Feeds(Vec<Option<Tensor>>);

impl Feeds {
    #[inline(always)]
    pub fn take(&mut self, position: u32) -> Result<Tensor> {
        self.0[position as usize].take().ok_or_else(|| status!(InvalidArgument, "it was not fed"))
    }
}

struct Iteration {
    first_register: usize,
    /// Added, wrapping, to a node's index, it gives the index of the node's counter.
    counter_offset: usize,
    position: FrameIter,
    /// Its loop, or [`NONE`] for the root and for a spare.
    in_loop: u32,
    /// The next iteration of that loop, or [`NONE`] until that opens.
    next: u32,
    /// The number of its tasks that are ready or running, and of its inner loops.
    outstanding: u32,
    /// The indices of its inner loops.
    inner_loops: Vec<u32>,
}

/// The registers and counters of a partition. It is reused from step to step.
#[derive(Default)]
pub(crate) struct Flow {
    pub registers: Vec<Register>,
    /// A stack of the tasks whose counters have reached zero.
    pub ready: Vec<Task>,
    /// The next task of each iteration that is in [sequential mode](crate::sequential). Their
    /// counters are out of date.
    pub sequential: Vec<Task>,
    pub feeds: Feeds,
    /// Aliases of the plan's, so that concurrent steps change no reference count in common.
    pub constants: Vec<Tensor>,
    /// Each with the index of its fetch.
    pub fetched: Vec<(usize, Tensor)>,
    counters: Vec<Counter>,
    iterations: Vec<Iteration>,
    /// Retired iterations, by frame.
    spare_iterations: Vec<Vec<u32>>,
    loops: Vec<Loop>,
    spare_loops: Vec<u32>,
    /// If every root node has run, their registers are empty and need no clearing.
    root_nodes_left: usize,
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
        self.root_nodes_left = plan.frames[Frames::ROOT].nodes.len();
        self.feeds.0.extend(plan.feeds.iter().map(|&index| feeds.get(index).cloned()));
    }

    /// Resets the counters of the root, and makes its nodes without inputs or slots ready.
    pub fn start_counting(&mut self, plan: &Plan) {
        let nodes = plan.frames[Frames::ROOT].nodes.clone();
        self.counters[nodes.clone()].copy_from_slice(&plan.counters[nodes]);
        self.ready.extend(plan.roots.iter().copied().map(Task::at_root));
    }

    /// Takes an iteration out of sequential mode, in which it has run up to `next`: sets its
    /// counters, and finds what is ready. `next` ends up on top.
    pub fn catch_up(&mut self, plan: &Plan, next: Task) {
        let nodes = self.frame(plan, next).nodes.clone();
        let iteration = &mut self.iterations[next.iteration as usize];
        let first_counter = iteration.counter_offset.wrapping_add(nodes.start);
        let counters = &mut self.counters[first_counter..][..nodes.len()];
        counters.copy_from_slice(&plan.counters[nodes.clone()]);

        let in_loop = self.loops.get(iteration.in_loop as usize);
        let invariants = in_loop.map_or(&[][..], |in_loop| &in_loop.invariants);
        let enters = invariants.iter().map(|(enter, _)| *enter as usize);
        for done in (nodes.start..next.node as usize).chain(enters) {
            // An Exit's edges lead out of the frame.
            if !matches!(plan.nodes[done].action, Action::Exit(_)) {
                for edge in plan.edges_of(&plan.nodes[done]) {
                    counters[edge.consumer as usize - nodes.start].pending -= 1;
                }
            }
        }

        iteration.outstanding = 0;
        for node in (next.node as usize..nodes.end).rev() {
            let counter = &mut counters[node - nodes.start];
            if matches!(plan.nodes[node].action, Action::Merge) {
                // Its value came from the iteration before.
                *counter = Counter { pending: 0, marks: 0 };
            }
            if counter.pending == 0 {
                self.ready.push(Task { node: node as u32, ..next });
                iteration.outstanding += 1;
            }
        }
        if next.iteration == ROOT {
            self.root_nodes_left = nodes.end - next.node as usize;
        }
    }

    /// Notes that every node of the root has run in sequential mode.
    pub fn finish_sequential(&mut self) {
        self.root_nodes_left = 0;
    }

    /// Drops whatever a step has left.
    pub fn end(&mut self, plan: &Plan) {
        self.feeds.0.clear();
        if self.root_nodes_left > 0 || self.spare_loops.len() < self.loops.len() {
            *self = Self { fetched: std::mem::take(&mut self.fetched), ..Self::new(plan) };
        }
    }

    #[inline]
    pub fn frame<'a>(&self, plan: &'a Plan, task: Task) -> &'a FramePlan {
        let in_loop = self.loops.get(self.iterations[task.iteration as usize].in_loop as usize);
        &plan.frames[in_loop.map_or(Frames::ROOT, |in_loop| in_loop.frame as usize)]
    }

    #[inline]
    pub fn first_register(&self, task: Task) -> usize {
        self.iterations[task.iteration as usize].first_register
    }

    #[inline]
    pub fn inputs(&self, node: &PlanNode, task: Task) -> Range<usize> {
        let first = self.first_register(task) + node.first_register as usize;
        first..first + node.inputs as usize
    }

    #[inline]
    pub fn marks(&mut self, task: Task) -> &mut u32 {
        let offset = self.iterations[task.iteration as usize].counter_offset;
        &mut self.counters[offset.wrapping_add(task.node as usize)].marks
    }

    #[inline]
    pub fn position(&self, task: Task) -> FrameIter {
        self.iterations[task.iteration as usize].position
    }

    /// The nodes that are [deferred](Counter::DEFERRED), each with its iteration.
    pub fn deferred(&self, plan: &Plan) -> Vec<(usize, FrameIter)> {
        let mut found = Vec::new();
        for (index, iteration) in self.iterations.iter().enumerate() {
            let frame = match self.loops.get(iteration.in_loop as usize) {
                Some(in_loop) => in_loop.frame as usize,
                None if index == ROOT as usize => Frames::ROOT,
                None => continue,
            };
            for node in plan.frames[frame].nodes.clone() {
                let marks = self.counters[iteration.counter_offset.wrapping_add(node)].marks;
                let is_kernel = matches!(plan.nodes[node].action, Action::Kernel(_));
                if is_kernel && marks & Counter::DEFERRED != 0 {
                    found.push((node, iteration.position));
                }
            }
        }
        found
    }

    /// Ends a task that stays in its iteration, taking its outputs.
    #[inline(always)]
    pub fn finish(
        &mut self,
        plan: &Plan,
        node: &PlanNode,
        task: Task,
        outputs: &mut [Register],
        is_dead: bool,
    ) {
        self.deliver(plan, node, task.iteration, outputs, is_dead);
        self.leave(plan, task.iteration);
    }

    /// Runs a task that needs no kernel. `outputs` is empty scratch space.
    #[inline]
    pub fn interpret(
        &mut self,
        plan: &Plan,
        node: &PlanNode,
        task: Task,
        outputs: &mut [Register],
    ) -> Result<()> {
        let inputs = self.inputs(node, task);
        let mut is_dead =
            !matches!(node.action, Action::Merge) && *self.marks(task) & Counter::DEAD != 0;
        let inputs = &mut self.registers[inputs];
        if is_dead {
            clear(inputs);
        }
        match node.action {
            Action::Constant(position) => {
                let value = (!is_dead).then(|| self.constants[position as usize].clone());
                fill(&mut outputs[0], value);
            }
            Action::Switch => {
                if let Some(output) = switch_output(node, inputs)? {
                    fill(&mut outputs[output], take_first(inputs));
                }
            }
            Action::Merge => match merge(inputs) {
                Some([value, position]) => {
                    fill(&mut outputs[0], Some(value));
                    fill(&mut outputs[1], Some(position));
                }
                None => is_dead = true,
            },
            // A ControlTrigger.
            Action::Pass if node.inputs == 0 => is_dead = false,
            Action::Pass => fill(&mut outputs[0], take_first(inputs)),
            Action::Arg(position) => fill(&mut outputs[0], Some(self.feeds.take(position)?)),
            Action::Retval(index) => {
                self.fetched.extend(take_first(inputs).map(|value| (index as usize, value)));
            }
            Action::Enter { frame, is_constant } => {
                let value = take_first(inputs);
                self.enter(plan, task, frame, is_constant, value);
                return Ok(());
            }
            Action::NextIteration => {
                if let Some(value) = take_first(inputs) {
                    self.next_iteration(plan, task, value);
                }
                self.leave(plan, task.iteration);
                return Ok(());
            }
            Action::Exit(position) => {
                if let Some(value) = take_first(inputs) {
                    self.exit(plan, task, position, value)?;
                }
                self.leave(plan, task.iteration);
                return Ok(());
            }
            Action::Kernel(_) => unreachable!("the partition runs kernels"),
        }
        self.finish(plan, node, task, outputs, is_dead);
        Ok(())
    }

    /// Moves a node's outputs along its edges, into `iteration`.
    #[inline(always)]
    fn deliver(
        &mut self,
        plan: &Plan,
        node: &PlanNode,
        iteration: u32,
        outputs: &mut [Register],
        is_dead: bool,
    ) {
        let target = &mut self.iterations[iteration as usize];
        let registers = &mut self.registers[target.first_register..];
        let offset = target.counter_offset;
        let before = self.ready.len();
        for edge in plan.edges_of(node) {
            let counter = &mut self.counters[offset.wrapping_add(edge.consumer as usize)];
            if arrive(edge, counter, registers, outputs, is_dead) {
                counter.pending -= 1;
                if counter.pending == 0 {
                    self.ready.push(Task { node: edge.consumer, iteration });
                }
            }
        }
        target.outstanding = target.outstanding.wrapping_add((self.ready.len() - before) as u32);
        if node.has_unused_outputs {
            clear(&mut outputs[..node.outputs as usize]);
        }
    }

    fn deliver_one(&mut self, plan: &Plan, node: u32, iteration: u32, value: Option<Tensor>) {
        let is_dead = value.is_none();
        self.deliver(plan, &plan.nodes[node as usize], iteration, &mut [value], is_dead);
    }

    /// Notes that a task of `iteration` has ended.
    #[inline(always)]
    fn leave(&mut self, plan: &Plan, iteration: u32) {
        if iteration == ROOT {
            self.root_nodes_left -= 1;
        } else {
            self.release(plan, iteration);
        }
    }
}

/// Puts what `edge` carries in its register. Returns whether the consumer now waits for one thing less.
#[inline(always)]
fn arrive(
    edge: &Edge,
    counter: &mut Counter,
    registers: &mut [Register],
    outputs: &mut [Register],
    is_dead: bool,
) -> bool {
    if edge.kind == EdgeKind::Control {
        if is_dead && !edge.to_merge {
            counter.marks |= Counter::DEAD;
        }
        return true;
    }
    let output = &mut outputs[edge.output as usize];
    if edge.to_merge {
        // The first live input decides a Merge, and so does the last dead one.
        let was_open = counter.marks > 0;
        counter.marks = if output.is_some() { 0 } else { counter.marks.saturating_sub(1) };
        if !was_open || counter.marks > 0 {
            if edge.kind == EdgeKind::Move {
                *output = None;
            }
            return false;
        }
    } else if output.is_none() {
        counter.marks |= Counter::DEAD;
        return true;
    }
    let value = if edge.kind == EdgeKind::Move { output.take() } else { output.clone() };
    fill(&mut registers[edge.register as usize], value); // An edge arrives once in an iteration.
    true
}
