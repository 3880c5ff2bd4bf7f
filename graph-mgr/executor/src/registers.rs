//! What nodes do to registers, in either mode. An empty register is a dead tensor.

use rondel_status::{Result, bail};
use rondel_tensor::Tensor;

use crate::plan::{EdgeKind, Plan, PlanNode};

pub type Register = Option<Tensor>;

/// The output that a Switch picks, or `None` if an input is dead. An index out of range picks the
/// last.
#[inline(always)]
pub fn switch_output(node: &PlanNode, inputs: &[Register]) -> Result<Option<usize>> {
    let [Some(_), Some(choice)] = inputs else { return Ok(None) };
    if let Some(is_taken) = choice.as_scalar::<bool>() {
        return Ok(Some(is_taken.into()));
    }
    match (choice.as_scalar::<i32>(), (node.outputs as usize).checked_sub(1)) {
        (Some(index), Some(last)) => Ok(Some(usize::try_from(index).map_or(last, |i| i.min(last)))),
        _ => bail!(
            InvalidArgument,
            "the second input must be a scalar that picks an output, but is {choice}"
        ),
    }
}

/// Takes a node's first input, and drops the others. That is the data of a Switch.
#[inline(always)]
pub fn take_first(inputs: &mut [Register]) -> Option<Tensor> {
    let (first, others) = inputs.split_first_mut()?;
    clear(others);
    first.take()
}

/// Takes the outputs of a Merge: its first live input, and the position of that. `None` is dead.
#[inline(always)]
pub fn merge(inputs: &mut [Register]) -> Option<[Tensor; 2]> {
    let position = inputs.iter().position(Option::is_some)?;
    Some([take_first(&mut inputs[position..])?, Tensor::scalar(position as i32)])
}

/// Moves all of a node's outputs along its edges.
#[inline(always)]
pub fn forward_all(
    plan: &Plan,
    node: &PlanNode,
    registers: &mut [Register],
    outputs: &mut [Register],
) {
    for edge in plan.edges_of(node) {
        let value = match edge.kind {
            EdgeKind::Control => continue,
            EdgeKind::Clone => outputs[edge.output as usize].clone(),
            EdgeKind::Move => outputs[edge.output as usize].take(),
        };
        fill(&mut registers[edge.register as usize], value);
    }
    if node.has_unused_outputs {
        clear(&mut outputs[..node.outputs as usize]);
    }
}

/// Like [`forward_all`] for one output, which then need not pass through memory.
#[inline(always)]
pub fn forward(
    plan: &Plan,
    node: &PlanNode,
    registers: &mut [Register],
    output: u32,
    value: Option<Tensor>,
) {
    for edge in plan.edges_of(node).iter().filter(|edge| edge.output == output) {
        match edge.kind {
            EdgeKind::Control => {}
            EdgeKind::Clone => fill(&mut registers[edge.register as usize], value.clone()),
            EdgeKind::Move => return fill(&mut registers[edge.register as usize], value),
        }
    }
}

/// Assigns to an empty register. A plain assignment may have to drop the old value, so the new one
/// waits on the stack, and loading it from there in one piece stalls the processor.
#[inline(always)]
pub fn fill(register: &mut Register, value: Option<Tensor>) {
    debug_assert!(register.is_none(), "the register is taken");
    std::mem::forget(std::mem::replace(register, value));
}

/// The usual lengths are spelt out, which saves a loop in every node.
#[inline(always)]
pub fn clear(registers: &mut [Register]) {
    match registers {
        [] => {}
        [only] => drop(only.take()),
        [first, second] => drop((first.take(), second.take())),
        _ => {
            for register in registers {
                drop(register.take());
            }
        }
    }
}
