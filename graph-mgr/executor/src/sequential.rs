//! Sequential mode: running a frame in the order of its nodes, with no counters and no ready list.
//!
//! It suits a frame in which nothing is dead and nothing waits: a partition with no control flow or
//! transfers, and the iterations of a plain loop but for its first and last. It lasts while kernels
//! are short and finish at once. At the first node that is otherwise, the counters
//! [catch up](Flow::catch_up), and the step goes on with them in the same registers.

use rondel_status::Result;

use crate::cost::{LONG, NODE_OVERHEAD};
use crate::flow::{Flow, ROOT};
use crate::invocation::{Environment, Invocation};
use crate::plan::{Action, PlanNode};
use crate::registers::{Register, clear, forward, forward_all, merge, switch_output, take_first};

/// Why [`run`] stopped at a node.
pub(crate) enum Stop {
    /// The root has no more nodes.
    End,
    /// The thread should look at its step's other work. The node has not run.
    Checkpoint,
    /// The node has not run: its kernel is long, or it ends the loop.
    Declined,
    /// The node has deferred or failed.
    Unfinished(Result<()>),
}

/// Runs nodes from the task of `invocation` on, for about [`LONG`], and leaves `invocation` at the
/// one where it stopped. `scratch` is empty space for outputs.
#[inline(never)]
pub(crate) fn run(
    environment: &Environment<'_>,
    invocation: &mut Invocation<'_>,
    flow: &mut Flow,
    scratch: &mut [Register],
) -> Stop {
    let plan = environment.plan;
    let cancel = environment.step.cancel_token();
    let nodes = flow.frame(plan, invocation.task).nodes.clone();
    let first_register = flow.first_register(invocation.task);
    let mut spent = 0u32;
    while spent < LONG {
        let registers = &mut flow.registers[first_register..];
        for node in &plan.nodes[invocation.task.node as usize..nodes.end] {
            let start = node.first_register as usize;
            let inputs = start..start + node.inputs as usize;
            match &node.action {
                Action::Kernel(kernel) => {
                    let cost = node.cost.get();
                    spent = spent.saturating_add(cost);
                    if spent >= LONG || cancel.is_cancelled() {
                        return if cost >= LONG { Stop::Declined } else { Stop::Checkpoint };
                    }
                    let (earlier, later) = registers.split_at_mut(inputs.end);
                    let direct = destination(node, later, inputs.end);
                    let is_direct = direct.is_some();
                    let outputs = direct.unwrap_or_else(|| &mut scratch[..node.outputs as usize]);
                    let outcome = invocation.run(node, &**kernel, &mut earlier[start..], outputs);
                    if outcome.is_err() || invocation.is_deferred {
                        clear(outputs);
                        return Stop::Unfinished(outcome);
                    }
                    if !is_direct {
                        forward_all(plan, node, registers, scratch);
                    }
                }
                Action::Constant(position) => {
                    let value = flow.constants[*position as usize].clone();
                    forward(plan, node, registers, 0, Some(value));
                }
                Action::Merge => {
                    let Some([value, position]) = merge(&mut registers[inputs]) else {
                        return Stop::Declined;
                    };
                    forward(plan, node, registers, 0, Some(value));
                    forward(plan, node, registers, 1, Some(position));
                }
                Action::Switch => {
                    let inputs = &mut registers[inputs];
                    let stays_in_loop = matches!(switch_output(node, inputs), Ok(Some(1)));
                    if !stays_in_loop {
                        return Stop::Declined;
                    }
                    let value = take_first(inputs);
                    forward(plan, node, registers, 1, value);
                }
                Action::Pass | Action::NextIteration if node.inputs > 0 => {
                    let value = registers[start].take();
                    forward(plan, node, registers, 0, value);
                }
                Action::Arg(position) => match flow.feeds.take(*position) {
                    Ok(value) => forward(plan, node, registers, 0, Some(value)),
                    Err(error) => return Stop::Unfinished(Err(error)),
                },
                Action::Retval(index) => {
                    let value = registers[start].take();
                    flow.fetched.extend(value.map(|value| (*index as usize, value)));
                }
                // An Exit is dead until the loop ends, and a ControlTrigger has nothing to pass on.
                _ => {}
            }
            invocation.task.node += 1;
        }
        if invocation.task.iteration == ROOT {
            return Stop::End;
        }
        invocation.task.node = nodes.start as u32;
        invocation.position = flow.advance(plan, invocation.task.iteration);
        spent += NODE_OVERHEAD;
    }
    Stop::Checkpoint
}

/// The register in which a node's only output is needed, so that its kernel can write it there.
/// `later` holds the registers from the index `first` on, which follow the node's own.
#[inline(always)]
fn destination<'a>(
    node: &PlanNode,
    later: &'a mut [Register],
    first: usize,
) -> Option<&'a mut [Register]> {
    let register = later.get_mut((node.only_register as usize).wrapping_sub(first));
    register.filter(|_| node.only_register > 0).map(std::slice::from_mut)
}
