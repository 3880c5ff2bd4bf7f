//! A number for each channel, added or summed.

use rondel_simd::Accumulator;

use crate::math::elementwise::Binary;
use crate::math::reduce::Fold;
use crate::support::args::List;
use crate::support::number::numbers;
use crate::support::prelude::*;

fn channel_axis(x: &Tensor, channels_first: bool) -> Result<usize> {
    args::expect_rank(x, "the input", 2)?;
    Ok(if channels_first { 1 } else { x.rank() - 1 })
}

pub(super) fn define(ops: &mut Registry) {
    let channels_first = |spec: &KernelSpec| spec.attr("data_format") == Ok("NCHW");
    for (name, format) in [("BiasAdd", ", data_format: string = 'NHWC'"), ("BiasAddV1", "")] {
        ops.define(&format!("{name}(value: T, bias: T) -> (output: T) {{ T: type{format} }}"), move |spec| {
            let first = channels_first(spec);
            numbers!(spec, T => {
                let add = Binary::new(T::plus);
                single(move |context| operands(context, first).and_then(|(x, bias)| add.apply(context, x, bias)))
            })
        });
    }
    ops.define(
        "BiasAddGrad(out_backprop: T) -> (output: T) { T: type, data_format: string = 'NHWC' }",
        move |spec| {
            let first = channels_first(spec);
            numbers!(spec, T => single(move |context| {
                let x = context.take_input(0);
                let axis = channel_axis(&x, first)?;
                let reduced: List<bool> = (0..x.rank()).map(|at| at != axis).collect();
                let shape = [x.dims()[axis]];
                Fold::<T>::sum().apply(context, x, &reduced, shape.into())
            }))
        },
    );
}

/// The input, and the bias in a shape that broadcasts along its channels.
fn operands(context: &mut Context, channels_first: bool) -> Result<(Tensor, Tensor)> {
    let x = context.take_input(0);
    let bias = context.take_input(1);
    let axis = channel_axis(&x, channels_first)?;
    args::expect_shape(&bias, "the bias", &[x.dims()[axis]])?;
    let shape: Shape = (axis..x.rank()).map(|at| if at == axis { bias.len() } else { 1 }).collect();
    Ok((x, bias.reshape(shape)?))
}
