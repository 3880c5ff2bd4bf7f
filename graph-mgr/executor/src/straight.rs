//! Running a partition with no control flow in the order of its items, which needs no counters and no ready list.
//!
//! This lasts while kernels are short and finish at once. At the first that does not, the counters catch up and the
//! step goes on in the usual way. Both ways use the same slots.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rondel_kernel::Context;
use rondel_rendezvous::FrameIter;
use rondel_status::{Result, Status, status};
use rondel_tensor::Tensor;

use crate::call::{Call, check_outputs};
use crate::crew::Crew;
use crate::drive::LONG;
use crate::flow::{Flow, ROOT, Task, clear};
use crate::plan::{Action, Carries, Item, Plan};

/// Why [`run`] stopped at an item.
pub(crate) enum Stop {
    /// There are no more.
    End,
    /// It is time to look around. The item has not run.
    Checkpoint,
    /// The item's kernel is long, and has not run.
    Long,
    /// The item has deferred or failed.
    Kernel(Result<()>),
}

/// Runs items from `first` on. Returns the call at which it stopped, and why. `scratch` is empty.
#[inline]
pub(crate) fn run<'a>(
    crew: &'a Arc<Crew>,
    part: usize,
    first: usize,
    flow: &mut Flow,
    scratch: &mut [Option<Tensor>],
) -> (Call<'a>, Stop) {
    let task = Task { item: first as u32, iteration: ROOT };
    let mut call = Call { crew, part, task, position: FrameIter::default(), deferred: false };
    let stop = catch_unwind(AssertUnwindSafe(|| run_items(&mut call, flow, scratch)));
    (call, stop.unwrap_or_else(|payload| Stop::Kernel(Err(Status::from_panic("the kernel", &*payload)))))
}

#[inline(never)]
fn run_items(call: &mut Call<'_>, flow: &mut Flow, scratch: &mut [Option<Tensor>]) -> Stop {
    let (plan, cancel) = (call.crew.plan(call.part), call.crew.step.cancel_token());
    let (slots, mut spent) = (&mut flow.slots[..], 0u32);
    for item in &plan.items[call.task.item as usize..] {
        let Action::Kernel(kernel) = &item.action else {
            match item.action {
                Action::Arg(index) => scratch[0] = flow.feeds[index as usize].take(),
                Action::Retval(index) => {
                    flow.fetched.extend(slots[item.first_slot as usize].take().map(|value| (index as usize, value)))
                }
                _ => unreachable!("a straight plan has no control flow"),
            }
            if item.outputs == 1 && scratch[0].is_none() {
                return Stop::Kernel(Err(status!(InvalidArgument, "it was not fed")));
            }
            deliver(plan, item, slots, scratch);
            call.task.item += 1;
            continue;
        };
        let cost = item.cost.load(Relaxed);
        spent = spent.saturating_add(cost);
        if spent >= LONG || cancel.is_cancelled() {
            return if cost >= LONG { Stop::Long } else { Stop::Checkpoint };
        }

        // A consumer's slots come after its producer's, so a lone output can be written where it is needed.
        let end = (item.first_slot + item.inputs) as usize;
        let (earlier, later) = slots.split_at_mut(end);
        let inputs = &mut earlier[item.first_slot as usize..];
        let direct = later.get_mut((item.only_slot as usize).wrapping_sub(end)).filter(|_| item.only_slot > 0);
        if let Some(output) = direct {
            let outcome = kernel.compute(&mut Context::new(inputs, std::slice::from_mut(output), &plan.device, call));
            clear(inputs);
            if outcome.is_err() || output.is_none() || call.deferred {
                let outputs = [output.take()];
                return Stop::Kernel(
                    outcome.and_then(|()| if call.deferred { Ok(()) } else { check_outputs(item, &outputs) }),
                );
            }
        } else {
            let outputs = &mut scratch[..item.outputs as usize];
            let outcome = kernel.compute(&mut Context::new(inputs, outputs, &plan.device, call));
            clear(inputs);
            if outcome.is_err() || call.deferred || outputs.iter().any(Option::is_none) {
                return Stop::Kernel(
                    outcome.and_then(|()| if call.deferred { Ok(()) } else { check_outputs(item, outputs) }),
                );
            }
            deliver(plan, item, slots, outputs);
        }
        call.task.item += 1;
    }
    Stop::End
}

#[inline]
fn deliver(plan: &Plan, item: &Item, slots: &mut [Option<Tensor>], outputs: &mut [Option<Tensor>]) {
    for edge in plan.edges_of(item) {
        let value = match edge.carries {
            Carries::Control => continue,
            Carries::Clone => outputs[edge.output as usize].clone(),
            Carries::Last => outputs[edge.output as usize].take(),
        };
        std::mem::forget(std::mem::replace(&mut slots[edge.slot as usize], value)); // The slot is empty.
    }
    if item.has_unused_outputs {
        clear(&mut outputs[..item.outputs as usize]);
    }
}
