//! The life of loops.
//!
//! A *loop* is one instance of a frame: a chain of iterations, of which a bounded number are open.
//! The oldest retires when it has no tasks or inner loops left and no Enter is missing. When the
//! last has retired, the Exits that never fired send dead tensors, and the loop ends.

use rondel_rendezvous::FrameIter;
use rondel_tensor::Tensor;

use super::{Flow, Iteration, NONE, ROOT, Task, clear, pass_on};
use crate::plan::Plan;
use crate::straight;

#[derive(Default)]
pub(super) struct Loop {
    pub frame: u32,
    pub parent: u32,
    /// Of the iteration that opens next.
    position: FrameIter,
    oldest: u32,
    newest: u32,
    open: u32,
    missing_enters: u32,
    /// What constant Enters gave, for each new iteration.
    pub invariants: Vec<(u32, Option<Tensor>)>,
    /// What NextIterations gave while no more iterations could open.
    held: Vec<(u32, Option<Tensor>)>,
    pub exited: Vec<bool>,
    /// Whether its kernels are so short that it opens one iteration at a time, and runs that
    /// straight.
    is_serial: bool,
}

impl Flow {
    #[inline]
    pub(super) fn release(&mut self, plan: &Plan, iteration: u32) {
        let iteration = &mut self.iterations[iteration as usize];
        iteration.outstanding -= 1;
        if iteration.outstanding == 0 {
            let owner = iteration.owner;
            self.retire(plan, owner);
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
        let outer = &mut self.iterations[parent as usize];
        let new = &mut self.loops[index as usize];
        let frame_plan = &plan.frames[frame as usize];
        outer.children.push((frame, index));
        outer.outstanding = outer.outstanding.wrapping_add(1);
        (new.frame, new.parent, new.position) =
            (frame, parent, outer.position.enter(frame_plan.name));
        (new.missing_enters, new.is_serial) = (frame_plan.enters, false);
        new.exited.clear();
        new.exited.resize(frame_plan.exits.len(), false);
        self.open_iteration(plan, index);
        index
    }

    pub(super) fn next_iteration(&mut self, plan: &Plan, task: Task, value: Tensor) {
        let Iteration { owner: index, mut next, .. } = self.iterations[task.iteration as usize];
        if next == NONE {
            let owner = &mut self.loops[index as usize];
            let frame = &plan.frames[owner.frame as usize];
            let count = owner.position.iteration;
            // The kernels have been timed after two iterations. Later looks get rarer.
            if frame.is_straight && self.allows_straight && count > 1 && count.is_power_of_two() {
                owner.is_serial = straight::is_short(plan, frame);
            }
            if owner.is_serial || owner.open >= frame.parallel_iterations {
                return owner.held.push((task.item, Some(value)));
            }
            next = self.open_iteration(plan, index);
        }
        self.deliver_one(plan, task.item, next, Some(value));
    }

    /// Adds an iteration with empty slots to the end of a loop.
    fn append_iteration(&mut self, plan: &Plan, index: u32) -> u32 {
        let frame = self.loops[index as usize].frame as usize;
        let opened =
            self.spare_iterations[frame].pop().unwrap_or_else(|| self.new_iteration(plan, frame));
        let iteration = &mut self.iterations[opened as usize];
        let owner = &mut self.loops[index as usize];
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
        opened
    }

    fn open_iteration(&mut self, plan: &Plan, index: u32) -> u32 {
        let opened = self.append_iteration(plan, index);
        for position in 0..self.loops[index as usize].invariants.len() {
            let (item, value) = self.loops[index as usize].invariants[position].clone();
            self.deliver_one(plan, item, opened, value);
        }
        while let Some((item, value)) = self.loops[index as usize].held.pop() {
            self.deliver_one(plan, item, opened, value);
        }
        opened
    }

    /// Opens the only iteration of a serial loop. It runs straight unless something in it is dead.
    fn open_alone(&mut self, plan: &Plan, index: u32) {
        let Loop { frame, held, invariants, .. } = &self.loops[index as usize];
        let frame = &plan.frames[*frame as usize];
        if held.len() < frame.variables || invariants.iter().any(|(_, value)| value.is_none()) {
            self.open_iteration(plan, index);
            return;
        }
        let opened = self.append_iteration(plan, index);
        let iteration = &mut self.iterations[opened as usize];
        let owner = &mut self.loops[index as usize];
        iteration.outstanding = 1; // Until its counters catch up.
        for (item, value) in owner.held.drain(..).chain(owner.invariants.iter().cloned()) {
            pass_on(
                plan,
                &plan.items[item as usize],
                &mut self.slots[iteration.first_slot..],
                0,
                value,
            );
        }
        self.straight.push(Task { item: frame.items.start as u32, iteration: opened });
    }

    /// Turns an iteration that has run straight to its end into the next one, whose Merges it has
    /// fed already.
    #[inline]
    pub fn advance(&mut self, plan: &Plan, iteration: u32) -> FrameIter {
        let iteration = &mut self.iterations[iteration as usize];
        let owner = &mut self.loops[iteration.owner as usize];
        let slots = &mut self.slots[iteration.first_slot..];
        iteration.position = owner.position;
        owner.position.iteration += 1;
        for (item, value) in &owner.invariants {
            pass_on(plan, &plan.items[*item as usize], slots, 0, value.clone());
        }
        iteration.position
    }

    pub(super) fn new_iteration(&mut self, plan: &Plan, frame: usize) -> u32 {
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
            match (owner.held.is_empty(), owner.is_serial, owner.open) {
                (true, _, 0) => return self.end_loop(plan, index),
                (false, true, 0) => self.open_alone(plan, index),
                (false, false, _) => _ = self.open_iteration(plan, index),
                _ => {}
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
