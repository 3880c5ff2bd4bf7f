//! Collectives that take a tensor of any layout and return a new one, outside the graph of
//! gradients.

use candle_core::{Device, Error, Result, Shape, Tensor, WithDType, bail};
use rondel_collectives::{Element, Group, ReduceOp};

use crate::elements::{or_abort, typed, with_elements};

type Outcome = rondel_collectives::Result<()>;

/// The elementwise reduction of all ranks' tensors.
pub fn all_reduce(group: &mut Group, tensor: &Tensor, op: ReduceOp) -> Result<Tensor> {
    or_abort(
        group,
        "all_reduce",
        |group| typed!(tensor.dtype(), T => on_copy::<T>(tensor, |v| group.all_reduce(v, op))),
    )
}

/// As [`all_reduce`] at `root`. The other ranks get their own values.
pub fn reduce(group: &mut Group, tensor: &Tensor, op: ReduceOp, root: usize) -> Result<Tensor> {
    or_abort(
        group,
        "reduce",
        |group| typed!(tensor.dtype(), T => on_copy::<T>(tensor, |v| group.reduce(v, op, root))),
    )
}

/// The tensor of `root`. The other ranks' give only the type and the shape.
pub fn broadcast(group: &mut Group, tensor: &Tensor, root: usize) -> Result<Tensor> {
    or_abort(
        group,
        "broadcast",
        |group| typed!(tensor.dtype(), T => on_copy::<T>(tensor, |v| group.broadcast(v, root))),
    )
}

/// All ranks' tensors, stacked in rank order along a new first dimension.
pub fn all_gather(group: &mut Group, tensor: &Tensor) -> Result<Tensor> {
    or_abort(group, "all_gather", |group| {
        let shape = [&[group.size()], tensor.dims()].concat().into();
        typed!(tensor.dtype(), T => into_new::<T>(tensor, shape, |mine, all| group.all_gather(mine, all)))
    })
}

/// This rank's part of the reduction, which is cut into equal parts along the first dimension.
pub fn reduce_scatter(group: &mut Group, tensor: &Tensor, op: ReduceOp) -> Result<Tensor> {
    or_abort(group, "reduce_scatter", |group| {
        let shape = part_of(tensor, group.size())?;
        typed!(tensor.dtype(), T => into_new::<T>(tensor, shape, |all, mine| group.reduce_scatter(all, mine, op)))
    })
}

/// Cuts the tensor into equal parts along the first dimension, sends part `r` to rank `r`, and
/// joins those that come.
pub fn all_to_all(group: &mut Group, tensor: &Tensor) -> Result<Tensor> {
    or_abort(group, "all_to_all", |group| {
        let shape = part_of(tensor, group.size()).map(|_| tensor.shape().clone())?;
        typed!(tensor.dtype(), T => into_new::<T>(tensor, shape, |input, output| group.all_to_all(input, output)))
    })
}

fn part_of(tensor: &Tensor, parts: usize) -> Result<Shape> {
    match tensor.dims() {
        [first, rest @ ..] if first.is_multiple_of(parts) => {
            Ok([&[first / parts], rest].concat().into())
        }
        dims => {
            bail!("the shape {dims:?} has no first dimension that {parts} ranks can share equally")
        }
    }
}

fn on_copy<T: WithDType>(
    tensor: &Tensor,
    call: impl FnOnce(&mut [T]) -> Outcome,
) -> Result<Tensor> {
    let mut values = with_elements(tensor, <[T]>::to_vec)?;
    call(&mut values).map_err(Error::wrap)?;
    Tensor::from_vec(values, tensor.shape(), &Device::Cpu)
}

fn into_new<T: WithDType + Element>(
    tensor: &Tensor,
    shape: Shape,
    call: impl FnOnce(&[T], &mut [T]) -> Outcome,
) -> Result<Tensor> {
    let mut output = vec![T::zeroed(); shape.elem_count()];
    with_elements(tensor, |input| call(input, &mut output))?.map_err(Error::wrap)?;
    Tensor::from_vec(output, shape, &Device::Cpu)
}
