//! Running a frame in the order of its items, which needs no counters and no ready list.
//!
//! It suits a frame in which nothing is dead and nothing waits: a partition with no control flow or
//! transfers, and the iterations of a plain loop but for its first and last. It lasts while kernels
//! are short and finish at once. At the first item that is otherwise, the counters catch up and the
//! step goes on in the usual way, in the same slots.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rondel_graph::{Frames, Role};
use rondel_kernel::Context;
use rondel_status::{Result, Status, status};
use rondel_tensor::Tensor;

use crate::call::{Call, check_outputs};
use crate::crew::Crew;
use crate::drive::{LONG, NODE_COST};
use crate::flow::{Flow, ROOT, Task, clear, deliver_straight, pass_on};
use crate::plan::{Action, Carries, Edge, FramePlan, Item, Plan};

/// Sets [`FramePlan::is_straight`].
pub(crate) fn mark_frames(plan: &mut Plan) {
    // In a plain loop, Merges get just the loop's variables, and only Exits get a Switch's first
    // output.
    let is_plain_edge = |from: &Item, edge: &Edge| {
        let is_data = edge.carries != Carries::Control;
        let is_variable =
            matches!(from.action, Action::NextIteration | Action::Enter { is_constant: false, .. });
        let leaves = is_data && from.role == Role::Switch && edge.output == 0;
        let to = plan.items[edge.item as usize].role;
        (to == Role::Merge) == is_variable
            && (is_data || !is_variable)
            && (to == Role::Exit) == leaves
    };
    let mut straight = vec![true; plan.frames.len()];
    for (index, frame) in plan.frames.iter().enumerate() {
        for (item, count) in
            plan.items[frame.items.clone()].iter().zip(&plan.counts[frame.items.clone()])
        {
            let has_plain_edges = plan.edges_of(item).iter().all(|edge| is_plain_edge(item, edge));
            straight[index] &= !item.reads_references
                && match item.action {
                    Action::Kernel(_) => item.role == Role::Compute && has_plain_edges,
                    Action::Constant(_) => has_plain_edges,
                    Action::Arg(_) | Action::Retval(_) => index == Frames::ROOT,
                    _ if index == Frames::ROOT => false,
                    Action::Merge => (item.inputs, count.marks) == (2, 1) && has_plain_edges,
                    Action::Switch | Action::NextIteration | Action::Pass => has_plain_edges,
                    Action::Exit(_) => true,
                    Action::Enter { .. } => false,
                };
            if let Action::Enter { frame, .. } = item.action {
                straight[frame as usize] &= has_plain_edges;
            }
        }
    }
    plan.frames
        .iter_mut()
        .zip(straight)
        .for_each(|(frame, is_straight)| frame.is_straight = is_straight);
}

/// Whether no kernel of `frame` is worth sharing with another thread.
pub(crate) fn is_short(plan: &Plan, frame: &FramePlan) -> bool {
    plan.items[frame.items.clone()].iter().all(|item| item.cost.load(Relaxed) < LONG)
}

/// Why [`run`] stopped at an item.
pub(crate) enum Stop {
    /// There are no more.
    End,
    /// It is time to look around. The item has not run.
    Checkpoint,
    /// The item has not run: its kernel is long, or it ends the loop.
    Declined,
    /// The item has deferred or failed.
    Kernel(Result<()>),
}

/// Runs items from `task` on. Returns the call at which it stopped, and why. `scratch` is empty.
#[inline]
pub(crate) fn run<'a>(
    crew: &'a Arc<Crew>,
    part: usize,
    task: Task,
    flow: &mut Flow,
    scratch: &mut [Option<Tensor>],
) -> (Call<'a>, Stop) {
    let mut call = Call { crew, part, task, position: flow.position(task), deferred: false };
    let stop = catch_unwind(AssertUnwindSafe(|| run_items(&mut call, flow, scratch)));
    (
        call,
        stop.unwrap_or_else(|payload| {
            Stop::Kernel(Err(Status::from_panic("the kernel", &*payload)))
        }),
    )
}

#[inline(never)]
fn run_items(call: &mut Call<'_>, flow: &mut Flow, scratch: &mut [Option<Tensor>]) -> Stop {
    let plan = call.crew.plan(call.part);
    let cancel = call.crew.step.cancel_token();
    let items = flow.frame(plan, call.task).items.clone();
    let first_slot = flow.first_slot(call.task);
    let mut spent = 0u32;
    while spent < LONG {
        let slots = &mut flow.slots[first_slot..];
        for item in &plan.items[call.task.item as usize..items.end] {
            let first = item.first_slot as usize;
            match &item.action {
                Action::Kernel(kernel) => {
                    let cost = item.cost.load(Relaxed);
                    spent = spent.saturating_add(cost);
                    if spent >= LONG || cancel.is_cancelled() {
                        return if cost >= LONG { Stop::Declined } else { Stop::Checkpoint };
                    }
                    // A consumer's slots come after its producer's, so a lone output can be written
                    // where it is needed.
                    let end = first + item.inputs as usize;
                    let (earlier, later) = slots.split_at_mut(end);
                    let direct = later.get_mut((item.only_slot as usize).wrapping_sub(end));
                    let direct = direct.filter(|_| item.only_slot > 0).map(std::slice::from_mut);
                    let inputs = &mut earlier[first..];
                    let is_direct = direct.is_some();
                    let outputs = direct.unwrap_or_else(|| &mut scratch[..item.outputs as usize]);
                    let outcome =
                        kernel.compute(&mut Context::new(inputs, outputs, &plan.device, call));
                    clear(inputs);
                    if outcome.is_err() || call.deferred || outputs.iter().any(Option::is_none) {
                        return interrupted(item, outcome, call.deferred, outputs);
                    }
                    if !is_direct {
                        deliver_straight(plan, item, slots, scratch);
                    }
                }
                Action::Constant(index) => {
                    pass_on(plan, item, slots, 0, Some(flow.constants[*index as usize].clone()))
                }
                Action::Merge => {
                    let index = usize::from(slots[first].is_none());
                    let value = slots[first + index].take();
                    drop(slots[first + 1].take());
                    pass_on(plan, item, slots, 0, value);
                    pass_on(plan, item, slots, 1, Some(Tensor::scalar(index as i32)));
                }
                Action::Switch => {
                    if slots[first + 1].as_ref().and_then(Tensor::as_scalar) != Some(true) {
                        return Stop::Declined;
                    }
                    let value = slots[first].take();
                    let _choice = slots[first + 1].take();
                    pass_on(plan, item, slots, 1, value);
                }
                Action::Pass | Action::NextIteration if item.inputs > 0 => {
                    let value = slots[first].take();
                    pass_on(plan, item, slots, 0, value);
                }
                Action::Arg(index) => match flow.feeds[*index as usize].take() {
                    None => return Stop::Kernel(Err(status!(InvalidArgument, "it was not fed"))),
                    fed => pass_on(plan, item, slots, 0, fed),
                },
                Action::Retval(index) => {
                    flow.fetched.extend(slots[first].take().map(|value| (*index as usize, value)))
                }
                _ => {}
            }
            call.task.item += 1;
        }
        if call.task.iteration == ROOT {
            return Stop::End;
        }
        (call.task.item, call.position) =
            (items.start as u32, flow.advance(plan, call.task.iteration));
        spent += NODE_COST;
    }
    Stop::Checkpoint
}

#[cold]
fn interrupted(
    item: &Item,
    outcome: Result<()>,
    deferred: bool,
    outputs: &mut [Option<Tensor>],
) -> Stop {
    let outcome =
        outcome.and_then(|()| if deferred { Ok(()) } else { check_outputs(item, outputs) });
    clear(outputs);
    Stop::Kernel(outcome)
}
