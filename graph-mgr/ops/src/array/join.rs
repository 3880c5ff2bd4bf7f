//! Joining tensors and taking them apart.

use crate::support::args::List;
use crate::support::copy::{Mover, blank, narrow};
use crate::support::prelude::*;

pub(super) fn define(ops: &mut Registry) {
    ops.define(
        "ConcatV2(values: N*T, axis: Tidx) -> (output: T) { N: int, T: type, Tidx: type = int32 }",
        |_| {
            single(|context| {
                let scalars = context.input_count() > 1 && context.input(0).rank() == 0;
                ensure!(!scalars, InvalidArgument, "scalars cannot be concatenated; stack them");
                concat_inputs(context, context.input_count() - 1)
            })
        },
    );
    ops.define("Concat(concat_dim: int32, values: N*T) -> (output: T) { N: int, T: type }", |_| {
        single(|context| concat_inputs(context, 0))
    });
    ops.define(
        "ConcatOffset(concat_dim: int32, shape: N*shape_type) -> (offset: N*shape_type) \
         { N: int, shape_type: type = int32 }",
        |_| kernel(concat_offset),
    );
    ops.define("Pack(values: N*T) -> (output: T) { N: int, T: type, axis: int = 0 }", |spec| {
        let axis = spec.attr("axis")?;
        single(move |context| stack(context, &context.inputs().collect::<List<_>>(), axis))
    });
    ops.define(
        "Unpack(value: T) -> (output: num*T) { num: int, T: type, axis: int = 0 }",
        |spec| {
            let axis = spec.attr("axis")?;
            kernel(move |context| {
                let x = context.take_input(0);
                let count = context.output_count();
                let axis = args::axis(axis, x.rank())?;
                let mut shape = x.shape().clone();
                ensure!(
                    shape.remove(axis) == count,
                    InvalidArgument,
                    "the axis {axis} of {} must be {count}",
                    x.shape()
                );
                for index in 0..count {
                    context
                        .set_output(index, narrow(context, &x, axis, index, 1)?.reshape(&shape)?);
                }
                Ok(())
            })
        },
    );
    ops.define(
        "Split(split_dim: int32, value: T) -> (output: num_split*T) { num_split: int, T: type }",
        |_| {
            kernel(|context| {
                let x = context.take_input(1);
                let count = context.output_count();
                let axis = args::axis(args::int(context.input(0), "the axis")?, x.rank())?;
                let even = count > 0 && x.dims()[axis] % count == 0;
                ensure!(
                    even,
                    InvalidArgument,
                    "the axis {axis} of {} does not split evenly into {count}",
                    x.shape()
                );
                let len = x.dims()[axis] / count;
                (0..count).try_for_each(|at| {
                    narrow(context, &x, axis, at * len, len).map(|it| context.set_output(at, it))
                })
            })
        },
    );
    ops.define(
        "SplitV(value: T, size_splits: Tlen, split_dim: int32) -> (output: num_split*T) \
         { num_split: int, T: type, Tlen: type = int64 }",
        |_| kernel(split_unevenly),
    );
}

fn concat_inputs(context: &mut Context, axis_input: usize) -> Result<Tensor> {
    let axis = args::int(&context.take_input(axis_input), "the axis")?;
    concat(context, &context.inputs().collect::<List<_>>(), axis)
}

fn joinable(a: &[usize], b: &[usize], axis: usize) -> bool {
    a.len() == b.len() && (0..a.len()).all(|at| at == axis || a[at] == b[at])
}

pub(crate) fn concat(context: &Context, parts: &[&Tensor], axis: i64) -> Result<Tensor> {
    // The oldest graphs join scalars.
    let Some(first) = parts.first().filter(|first| first.rank() > 0) else {
        return stack(context, parts, axis);
    };
    let axis = args::axis(axis, first.rank())?;
    let mut shape = first.shape().clone();
    for part in &parts[1..] {
        let fits = joinable(&shape, part.dims(), axis);
        ensure!(
            fits,
            InvalidArgument,
            "cannot join {} and {} along the axis {axis}",
            first.shape(),
            part.shape()
        );
        shape[axis] = shape[axis].saturating_add(part.dims()[axis]);
    }
    join(context, parts, axis, shape)
}

pub(crate) fn stack(context: &Context, parts: &[&Tensor], axis: i64) -> Result<Tensor> {
    let Some(first) = parts.first() else { bail!(InvalidArgument, "there is nothing to join") };
    parts
        .iter()
        .try_for_each(|part| args::expect_shape(part, "each tensor to stack", first.dims()))?;
    let axis = args::axis(axis, first.rank() + 1)?;
    let mut shape = first.shape().clone();
    shape.insert(axis, parts.len());
    if first.dtype() == DType::Variant && axis == 0 {
        let variants = parts.iter().map(|part| part.as_variants()).collect::<Result<Vec<_>>>()?;
        return Tensor::from_variants(shape, variants.concat());
    }
    join(context, parts, axis, shape)
}

fn join(context: &Context, parts: &[&Tensor], axis: usize, shape: Shape) -> Result<Tensor> {
    let mut output = blank(context, parts[0].dtype(), shape)?;
    if !output.is_empty() {
        let rows: usize = output.dims()[..axis].iter().product();
        let width = output.len() / rows;
        let mut start = 0;
        for part in parts {
            let len = part.len() / rows;
            let mut mover = Mover::new(&mut output, part)?;
            for row in 0..rows {
                mover.run(row * width + start, row * len, len);
            }
            start += len;
        }
    }
    Ok(output)
}

fn concat_offset(context: &mut Context) -> Result<()> {
    let axis = args::int(context.input(0), "the axis")?;
    let mut offset = 0usize;
    for index in 0..context.output_count() {
        let mut shape = args::shape(context.input(index + 1))?;
        let axis = args::axis(axis, shape.rank())?;
        let len = shape[axis];
        let first = args::shape(context.input(1))?;
        ensure!(
            joinable(&first, &shape, axis),
            InvalidArgument,
            "cannot join {first} and {shape} along the axis {axis}"
        );
        shape.fill(0);
        shape[axis] = offset;
        offset = offset.saturating_add(len);
        context.set_output(index, args::size_vector(context, context.input(1).dtype(), &shape)?);
    }
    Ok(())
}

fn split_unevenly(context: &mut Context) -> Result<()> {
    let x = context.take_input(0);
    let mut sizes = args::per_axis(context.input(1), "size_splits", context.output_count())?;
    let axis = args::axis(args::int(context.input(2), "the axis")?, x.rank())?;
    let total =
        |sizes: &[i64]| sizes.iter().fold(0i64, |total, &size| total.saturating_add(size.max(0)));
    let size = x.dims()[axis] as i64;
    let mut start = 0;
    if let Some(open) = sizes.iter().position(|&size| size == -1) {
        sizes[open] = size - total(&sizes);
    }
    let fits = total(&sizes) == size && sizes.iter().all(|&size| size >= 0);
    ensure!(
        fits,
        InvalidArgument,
        "cannot split the axis {axis} of {} into {:#}",
        x.shape(),
        context.input(1)
    );
    for (index, len) in sizes.into_iter().enumerate() {
        context.set_output(index, narrow(context, &x, axis, start, len as usize)?);
        start += len as usize;
    }
    Ok(())
}
