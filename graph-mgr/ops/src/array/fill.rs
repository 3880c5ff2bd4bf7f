//! Tensors made from a shape and a rule.

use crate::state::variant;
use crate::support::args::Ints;
use crate::support::cast::cast;
use crate::support::copy::{Mover, expand, filled, zeros};
use crate::support::number::{Number, floats, typed};
use crate::support::prelude::*;

pub(super) fn define(ops: &mut Registry) {
    ops.define(
        "Fill(dims: index_type, value: T) -> (output: T) { T: type, index_type: type = int32 }",
        |_| single(|context| filled(context, args::shape(context.input(0))?, context.input(1))),
    );
    ops.define(
        "stateful Empty(shape: int32) -> (output: dtype) { dtype: type, init: bool = false }",
        |spec| {
            let dtype = spec.attr("dtype")?;
            single(move |context| zeros(context, dtype, args::shape(context.input(0))?))
        },
    );
    ops.define("ZerosLike(x: T) -> (y: T) { T: type }", |_| {
        single(|context| variant::zeros_like(context, context.input(0)))
    });
    ops.define("OnesLike(x: T) -> (y: T) { T: type }", |_| {
        single(|context| {
            filled(
                context,
                context.input(0).shape().clone(),
                &cast(context, 1.into(), context.input(0).dtype())?,
            )
        })
    });
    ops.define(
        "BroadcastTo(input: T, shape: Tidx) -> (output: T) { T: type, Tidx: type = int32 }",
        |_| single(|context| expand(context, context.input(0), &args::shape(context.input(1))?)),
    );
    ops.define("Range(start: Tidx, limit: Tidx, delta: Tidx) -> (output: Tidx) { Tidx: type = int32 }", |spec| {
        typed!(spec, spec.attr("Tidx")?, T:
            f32 | f64 => range::<T>(|start, limit, delta| ((limit - start) / delta).abs().ceil() as usize),
            i32 | i64 | u64 => range::<T>(|start, limit, delta| limit.abs_diff(start).div_ceil(delta.abs_diff(0)) as usize),
        )
    });
    ops.define(
        "LinSpace(start: T, stop: T, num: Tidx) -> (output: T) { T: type, Tidx: type = int32 }",
        |spec| {
            floats!(spec, T => single(|context| {
                let start = context.input(0).item::<T>()?;
                let stop = context.input(1).item::<T>()?;
                let count = args::size(context.input(2), "num")?;
                ensure!(count > 0, InvalidArgument, "num must be positive");
                let mut output = steps(context, start, (stop - start) / (count - 1) as T, count)?;
                let values = output.as_mut_slice()?;
values[count - 1] = stop;
values[0] = start;
                Ok(output)
            }))
        },
    );
    ops.define(
        "OneHot(indices: TI, depth: int32, on_value: T, off_value: T) -> (output: T) \
         { axis: int = -1, T: type, TI: type = int64 }",
        |spec| {
            let axis = spec.attr("axis")?;
            single(move |context| one_hot(context, axis))
        },
    );
}

fn steps<T: Number>(context: &Context, start: T, delta: T, count: usize) -> Result<Tensor> {
    let mut output = context.allocate(T::DTYPE, [count])?;
    for (at, x) in output.as_mut_slice()?.iter_mut().enumerate() {
        *x = start.plus(delta.times(T::from_f64(at as f64)));
    }
    Ok(output)
}

fn range<T: Number>(count: fn(T, T, T) -> usize) -> Made {
    single(move |context| {
        let [start, limit, delta]: [T; 3] =
            [context.input(0).item()?, context.input(1).item()?, context.input(2).item()?];
        let leads = delta > T::ZERO && start <= limit || delta < T::ZERO && start >= limit;
        ensure!(leads, InvalidArgument, "steps of {delta} do not lead from {start} to {limit}");
        steps(context, start, delta, count(start, limit, delta))
    })
}

fn one_hot(context: &Context, axis: i64) -> Result<Tensor> {
    let indices = Ints::of(context.input(0))?;
    let depth = args::size(context.input(1), "the depth")?;
    let on = context.input(2);
    args::expect_shape(on, "on_value", &[])?;
    let mut shape = context.input(0).shape().clone();
    let axis = args::axis(axis, shape.rank() + 1)?;
    let inner: usize = shape[axis..].iter().product();
    shape.insert(axis, depth);
    let mut output = filled(context, shape, context.input(3))?;
    let mut mover = Mover::new(&mut output, on)?;
    for (at, index) in
        indices.iter().enumerate().filter(|&(_, index)| (index as u64) < depth as u64)
    {
        mover.run((at / inner * depth + index as usize) * inner + at % inner, 0, 1);
    }
    Ok(output)
}
