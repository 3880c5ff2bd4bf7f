//! Reading and changing shapes. No element moves.

use crate::support::args::List;
use crate::support::prelude::*;

pub(super) fn define(ops: &mut Registry) {
    for signature in [
        "Shape(input: T) -> (output: out_type) { T: type, out_type: type = int32 }",
        "ShapeN(input: N*T) -> (output: N*out_type) { N: int, T: type, out_type: type = int32 }",
    ] {
        ops.define(signature, |spec| {
            let dtype = spec.attr("out_type")?;
            kernel(move |context| {
                for index in 0..context.input_count() {
                    context.set_output(
                        index,
                        args::size_vector(context, dtype, context.input(index).dims())?,
                    );
                }
                Ok(())
            })
        });
    }
    ops.define(
        "Size(input: T) -> (output: out_type) { T: type, out_type: type = int32 }",
        |spec| {
            let dtype = spec.attr("out_type")?;
            single(move |context| {
                args::size_vector(context, dtype, &[context.input(0).len()])?.reshape(Shape::SCALAR)
            })
        },
    );
    ops.define("Rank(input: T) -> (output: int32) { T: type }", |_| {
        single(|context| Ok((context.input(0).rank() as i32).into()))
    });
    ops.define(
        "Reshape(tensor: T, shape: Tshape) -> (output: T) { T: type, Tshape: type = int32 }",
        |_| single(reshape),
    );
    ops.define(
        "ExpandDims(input: T, dim: Tdim) -> (output: T) { T: type, Tdim: type = int32 }",
        |_| {
            single(|context| {
                let mut shape = context.input(0).shape().clone();
                shape.insert(
                    args::axis(args::int(context.input(1), "the axis")?, shape.rank() + 1)?,
                    1,
                );
                context.take_input(0).reshape(shape)
            })
        },
    );
    ops.define(
        "Squeeze(input: T) -> (output: T) { T: type, squeeze_dims: list(int) = [] }",
        |spec| {
            let axes: Vec<i64> = spec.attr("squeeze_dims")?;
            single(move |context| {
                let x = context.take_input(0);
                let mut dropped: List<bool> =
                    x.dims().iter().map(|&size| size == 1 && axes.is_empty()).collect();
                for &axis in &axes {
                    let axis = args::axis(axis, x.rank())?;
                    ensure!(
                        x.dims()[axis] == 1,
                        InvalidArgument,
                        "cannot squeeze the axis {axis} of {}",
                        x.shape()
                    );
                    dropped[axis] = true;
                }
                let shape: Shape = (0..x.rank())
                    .filter(|&axis| !dropped[axis])
                    .map(|axis| x.dims()[axis])
                    .collect();
                x.reshape(shape)
            })
        },
    );
    ops.define("Bitcast(input: T) -> (output: type) { T: type, type: type }", |spec| {
        let from: DType = spec.attr("T")?;
        let to: DType = spec.attr("type")?;
        let Some((from_size, to_size)) = from.size().zip(to.size()) else {
            bail!(InvalidArgument, "cannot read {from} as {to}")
        };
        single(move |context| {
            let mut shape = context.input(0).shape().clone();
            if from_size > to_size {
                shape.push(from_size / to_size);
            } else if from_size < to_size {
                ensure!(
                    shape.last() == Some(&(to_size / from_size)),
                    InvalidArgument,
                    "cannot read {from}{shape} as {to}"
                );
                shape.remove(shape.rank() - 1);
            }
            Tensor::from_bytes(to, shape, context.input(0).as_bytes()?)
        })
    });
    ops.define("BroadcastArgs(s0: T, s1: T) -> (r0: T) { T: type = int32 }", |_| {
        single(|context| {
            let shape =
                args::broadcast(&args::shape(context.input(0))?, &args::shape(context.input(1))?)?;
            args::size_vector(context, context.input(0).dtype(), &shape)
        })
    });
    ops.define("BroadcastGradientArgs(s0: T, s1: T) -> (r0: T, r1: T) { T: type = int32 }", |_| {
        kernel(|context| {
            let shapes = [args::shape(context.input(0))?, args::shape(context.input(1))?];
            let rank = args::broadcast(&shapes[0], &shapes[1])?.rank();
            for (side, own) in shapes.iter().enumerate() {
                let repeated = |axis: &usize| {
                    (axis + own.rank()).checked_sub(rank).is_none_or(|axis| own[axis] == 1)
                };
                let axes: List<usize> =
                    (0..if shapes[0] == shapes[1] { 0 } else { rank }).filter(repeated).collect();
                context
                    .set_output(side, args::size_vector(context, context.input(0).dtype(), &axes)?);
            }
            Ok(())
        })
    });
}

fn reshape(context: &mut Context) -> Result<Tensor> {
    let x = context.take_input(0);
    let mut sizes = args::ints(context.input(1), "the shape")?;
    let Some(open) = sizes.iter().position(|&size| size == -1) else {
        return x.reshape(Shape::from_signed(&sizes)?);
    };
    sizes[open] = 1;
    let mut shape = Shape::from_signed(&sizes)?;
    // Beside a zero, the open size follows from the sizes that are not zero, rounded down: any
    // would fit.
    let skip_zeros = shape.contains(&0);
    let span =
        |dims: &[usize]| dims.iter().filter(|&&size| size > 0 || !skip_zeros).product::<usize>();
    let total = span(x.dims());
    let known = span(&shape);
    let fits = if skip_zeros { x.is_empty() } else { total % known == 0 };
    ensure!(fits, InvalidArgument, "cannot reshape {} to {:#}", x.shape(), context.input(1));
    shape[open] = total / known;
    x.reshape(shape)
}
