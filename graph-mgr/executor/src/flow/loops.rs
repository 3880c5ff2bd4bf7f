//! The life of loops.
//!
//! A *loop* is one instance of a frame: a chain of iterations, of which a bounded number are open.
//! The oldest retires when it has no tasks or inner loops left and no Enter is missing. When the
//! last has retired, the Exits that never fired send dead tensors, and the loop ends.

use rondel_rendezvous::FrameIter;
use rondel_status::{Result, ensure};
use rondel_tensor::Tensor;

use super::{Flow, Iteration, NONE, ROOT, Task};
use crate::plan::Plan;
use crate::registers::{clear, forward};

#[derive(Default)]
pub(super) struct Loop {
    pub frame: u32,
    /// The iteration that entered it.
    parent: u32,
    /// The position of the iteration that opens next.
    position: FrameIter,
    /// The ends of its chain of open iterations, and their number.
    oldest: u32,
    newest: u32,
    open: u32,
    missing_enters: u32,
    /// Each constant Enter with its value, which every iteration gets.
    pub invariants: Vec<(u32, Option<Tensor>)>,
    /// Each NextIteration that ran while no more iterations could open, with its value.
    held: Vec<(u32, Option<Tensor>)>,
    /// By position in the frame's Exits: whether that has sent a value.
    exited: Vec<bool>,
    /// Whether its kernels are so short that it opens one iteration at a time, in sequential mode.
    is_sequential: bool,
}

impl Flow {
    #[inline]
    pub(super) fn release(&mut self, plan: &Plan, iteration: u32) {
        let iteration = &mut self.iterations[iteration as usize];
        iteration.outstanding -= 1;
        if iteration.outstanding == 0 {
            let in_loop = iteration.in_loop;
            self.retire(plan, in_loop);
        }
    }

    pub(super) fn enter(
        &mut self,
        plan: &Plan,
        task: Task,
        frame: u32,
        is_constant: bool,
        value: Option<Tensor>,
    ) {
        let started = &self.iterations[task.iteration as usize].inner_loops;
        let known =
            started.iter().copied().find(|&index| self.loops[index as usize].frame == frame);
        let index = known.unwrap_or_else(|| self.start_loop(plan, task.iteration, frame));
        let in_loop = &mut self.loops[index as usize];
        in_loop.missing_enters -= 1;
        let mut iteration = in_loop.oldest; // The first, since none retires while an Enter is missing.
        if is_constant {
            while iteration != NONE {
                self.deliver_one(plan, task.node, iteration, value.clone());
                iteration = self.iterations[iteration as usize].next;
            }
            self.loops[index as usize].invariants.push((task.node, value));
        } else {
            self.deliver_one(plan, task.node, iteration, value);
        }
        self.retire(plan, index);
        self.leave(plan, task.iteration);
    }

    fn start_loop(&mut self, plan: &Plan, parent: u32, frame: u32) -> u32 {
        let index = self.spare_loops.pop().unwrap_or_else(|| {
            self.loops.push(Loop::default());
            self.loops.len() as u32 - 1
        });
        let outer = &mut self.iterations[parent as usize];
        let new = &mut self.loops[index as usize];
        let frame_plan = &plan.frames[frame as usize];
        outer.inner_loops.push(index);
        outer.outstanding = outer.outstanding.wrapping_add(1);
        new.frame = frame;
        new.parent = parent;
        new.position = outer.position.enter(frame_plan.name);
        new.missing_enters = frame_plan.enters;
        new.is_sequential = false;
        new.exited.clear();
        new.exited.resize(frame_plan.exits.len(), false);
        self.open_iteration(plan, index);
        index
    }

    pub(super) fn next_iteration(&mut self, plan: &Plan, task: Task, value: Tensor) {
        let Iteration { in_loop: index, mut next, .. } = self.iterations[task.iteration as usize];
        if next == NONE {
            let in_loop = &mut self.loops[index as usize];
            let frame = &plan.frames[in_loop.frame as usize];
            let opened = in_loop.position.iteration;
            // The kernels have been timed after two iterations. Later looks get rarer.
            if frame.is_sequential && opened > 1 && opened.is_power_of_two() {
                in_loop.is_sequential = plan.is_short(frame);
            }
            if in_loop.is_sequential || in_loop.open >= frame.parallel_iterations {
                return in_loop.held.push((task.node, Some(value)));
            }
            next = self.open_iteration(plan, index);
        }
        self.deliver_one(plan, task.node, next, Some(value));
    }

    pub(super) fn exit(
        &mut self,
        plan: &Plan,
        task: Task,
        position: u32,
        value: Tensor,
    ) -> Result<()> {
        let in_loop = &mut self.loops[self.iterations[task.iteration as usize].in_loop as usize];
        ensure!(!in_loop.exited[position as usize], InvalidArgument, "it left its loop twice");
        in_loop.exited[position as usize] = true;
        let parent = in_loop.parent;
        self.deliver_one(plan, task.node, parent, Some(value));
        Ok(())
    }

    /// Adds an iteration with empty registers to the end of a loop.
    fn append_iteration(&mut self, plan: &Plan, index: u32) -> u32 {
        let frame = self.loops[index as usize].frame as usize;
        let opened =
            self.spare_iterations[frame].pop().unwrap_or_else(|| self.new_iteration(plan, frame));
        let iteration = &mut self.iterations[opened as usize];
        let in_loop = &mut self.loops[index as usize];
        iteration.in_loop = index;
        iteration.next = NONE;
        iteration.position = in_loop.position;
        let nodes = plan.frames[frame].nodes.clone();
        self.counters[iteration.counter_offset.wrapping_add(nodes.start)..][..nodes.len()]
            .copy_from_slice(&plan.counters[nodes]);

        match in_loop.open {
            0 => in_loop.oldest = opened,
            _ => self.iterations[in_loop.newest as usize].next = opened,
        }
        in_loop.newest = opened;
        in_loop.open += 1;
        in_loop.position.iteration += 1;
        opened
    }

    fn open_iteration(&mut self, plan: &Plan, index: u32) -> u32 {
        let opened = self.append_iteration(plan, index);
        for position in 0..self.loops[index as usize].invariants.len() {
            let (node, value) = self.loops[index as usize].invariants[position].clone();
            self.deliver_one(plan, node, opened, value);
        }
        while let Some((node, value)) = self.loops[index as usize].held.pop() {
            self.deliver_one(plan, node, opened, value);
        }
        opened
    }

    /// Opens the only iteration of a sequential loop. If something in it is dead, it needs its
    /// counters after all.
    fn open_alone(&mut self, plan: &Plan, index: u32) {
        let Loop { frame, held, invariants, .. } = &self.loops[index as usize];
        let frame = &plan.frames[*frame as usize];
        if held.len() < frame.variables || invariants.iter().any(|(_, value)| value.is_none()) {
            self.open_iteration(plan, index);
            return;
        }
        let opened = self.append_iteration(plan, index);
        let iteration = &mut self.iterations[opened as usize];
        let in_loop = &mut self.loops[index as usize];
        iteration.outstanding = 1; // Until its counters catch up.
        for (node, value) in in_loop.held.drain(..).chain(in_loop.invariants.iter().cloned()) {
            forward(
                plan,
                &plan.nodes[node as usize],
                &mut self.registers[iteration.first_register..],
                0,
                value,
            );
        }
        self.sequential.push(Task { node: frame.nodes.start as u32, iteration: opened });
    }

    /// Turns an iteration that has run to its end in sequential mode into the next one, whose Merges it has
    /// fed already.
    #[inline]
    pub fn advance(&mut self, plan: &Plan, iteration: u32) -> FrameIter {
        let iteration = &mut self.iterations[iteration as usize];
        let in_loop = &mut self.loops[iteration.in_loop as usize];
        let registers = &mut self.registers[iteration.first_register..];
        iteration.position = in_loop.position;
        in_loop.position.iteration += 1;
        for (node, value) in &in_loop.invariants {
            forward(plan, &plan.nodes[*node as usize], registers, 0, value.clone());
        }
        iteration.position
    }

    pub(super) fn new_iteration(&mut self, plan: &Plan, frame: usize) -> u32 {
        let frame = &plan.frames[frame];
        self.iterations.push(Iteration {
            first_register: self.registers.len(),
            counter_offset: self.counters.len().wrapping_sub(frame.nodes.start),
            position: FrameIter::default(),
            in_loop: NONE,
            next: NONE,
            outstanding: 0,
            inner_loops: Vec::new(),
        });
        self.registers.resize(self.registers.len() + frame.registers, None);
        self.counters.extend(&plan.counters[frame.nodes.clone()]);
        self.iterations.len() as u32 - 1
    }

    /// Retires a loop's finished iterations, and ends it after the last.
    fn retire(&mut self, plan: &Plan, index: u32) {
        loop {
            let in_loop = &mut self.loops[index as usize];
            let oldest = &mut self.iterations[in_loop.oldest as usize];
            if in_loop.missing_enters > 0 || oldest.outstanding > 0 {
                return;
            }
            clear(
                &mut self.registers[oldest.first_register..]
                    [..plan.frames[in_loop.frame as usize].registers],
            );
            self.spare_iterations[in_loop.frame as usize].push(in_loop.oldest);
            in_loop.oldest = oldest.next;
            in_loop.open -= 1;
            oldest.in_loop = NONE;
            if in_loop.held.is_empty() {
                if in_loop.open == 0 {
                    return self.end_loop(plan, index);
                }
            } else if !in_loop.is_sequential {
                self.open_iteration(plan, index);
            } else if in_loop.open == 0 {
                self.open_alone(plan, index);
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
        self.iterations[parent as usize].inner_loops.retain(|&inner| inner != index);
        if parent != ROOT {
            self.release(plan, parent);
        }
    }
}
