//! The ops of convolutions and their gradients: their signatures and shapes.

mod depthwise;
mod forward;
mod geometry;
mod margins;
mod tiles;
mod winograd;

use self::geometry::Conv;
use self::winograd::Winograd;
use super::fused::Fusion;
use super::sliding::Sliding;
use crate::support::number::{Real, as_doubles, floats};
use crate::support::prelude::*;

/// What an op computes from the other two of the input, the filter and the output's gradient.
#[derive(Clone, Copy, PartialEq)]
enum Unknown {
    Output,
    Input,
    Filter,
}

pub(super) fn define(ops: &mut Registry) {
    use Unknown::{Filter, Input, Output};
    let planar = "T: type, strides: list(int), padding: string, explicit_paddings: list(int) = [], \
                  data_format: string = 'NHWC', dilations: list(int) = [1, 1, 1, 1]";
    let solid = "T: type, strides: list(int), padding: string, data_format: string = 'NDHWC', \
                 dilations: list(int) = [1, 1, 1, 1, 1]";
    let dense = format!("{planar}, use_cudnn_on_gpu: bool = true");
    let sized = format!("{solid}, Tshape: type = int32");
    let fused = format!("{planar}, {}", Fusion::ATTRS);
    let fused_dense = format!(
        "{dense}, TArgs: list(type), num_host_args: int = 0, filter_format: string = 'HWIO', {}",
        Fusion::ATTRS
    );
    let forward = "input: T, filter: T";
    let both = "input: T, filter: T, out_backprop: T";
    let input_sizes = "input_sizes: int32, filter: T, out_backprop: T";
    let filter_sizes = "input: T, filter_sizes: int32, out_backprop: T";
    for (name, inputs, attrs, unknown) in [
        ("Conv2D", forward, &*dense, Output),
        ("Conv2DBackpropInput", input_sizes, &dense, Input),
        ("Conv2DBackpropInputV2", both, &dense, Input),
        ("Conv2DBackpropFilter", filter_sizes, &dense, Filter),
        ("Conv2DBackpropFilterV2", both, &dense, Filter),
        (
            "_FusedConv2D",
            "input: T, filter: T, args: TArgs, host_args: num_host_args*float32",
            &fused_dense,
            Output,
        ),
        ("Conv3D", forward, solid, Output),
        ("Conv3DBackpropInputV2", "input_sizes: Tshape, filter: T, out_backprop: T", &sized, Input),
        ("Conv3DBackpropFilterV2", filter_sizes, solid, Filter),
        ("DepthwiseConv2dNative", forward, planar, Output),
        ("DepthwiseConv2dNativeBackpropInput", input_sizes, planar, Input),
        ("DepthwiseConv2dNativeBackpropFilter", filter_sizes, planar, Filter),
        ("_FusedDepthwiseConv2dNative", "input: T, filter: T, args: num_args*T", &fused, Output),
    ] {
        ops.define(&format!("{name}({inputs}) -> (output: T) {{ {attrs} }}"), move |spec| {
            make(spec, if name.contains("3D") { 3 } else { 2 }, unknown)
        });
    }
    ops.define(
        "Conv(input: T, filter: T) -> (output: T) { T: type, strides: list(int), padding: string, \
         explicit_paddings: list(int) = [], data_format: string = 'CHANNELS_LAST', dilations: list(int) = [], \
         batch_dims: int = 1, groups: int = 1 }",
        |spec| match spec.attr::<Vec<i64>>("strides")?.len() {
            axes @ 3..=5 => with_batch_axes(make(spec, axes - 2, Output)?, spec.attr("batch_dims")?),
            axes => bail!(InvalidArgument, "there must be 3 to 5 strides, for 1 to 3 spatial axes, not {axes}"),
        },
    );
}

/// Adapts a kernel for one axis of the batch to `count` of them.
fn with_batch_axes(inner: Box<dyn rondel_kernel::Kernel>, count: usize) -> Made {
    kernel(move |context| {
        let x = context.take_input(0);
        args::expect_rank(&x, "the input", count)?;
        let (batch, image) = x.dims().split_at(count);
        context
            .set_input(0, x.clone().reshape(args::joined(&[&[batch.iter().product()], image])?)?);
        inner.compute(context)?;
        if let Some(y) = context.take_output(0) {
            let shape = args::joined(&[batch, &y.dims()[1..]])?;
            context.set_output(0, y.reshape(shape)?);
        }
        Ok(())
    })
}

fn make(spec: &KernelSpec, rank: usize, unknown: Unknown) -> Made {
    match spec.attr("T")? {
        DType::I32 if !spec.node().op().starts_with("_Fused") => {
            as_doubles(spec, make_for::<f64>(spec, rank, unknown))
        }
        _ => floats!(spec, T => make_for::<T>(spec, rank, unknown)),
    }
}

fn make_for<T: Real>(spec: &KernelSpec, rank: usize, unknown: Unknown) -> Made {
    let sliding = Sliding::new(spec, rank)?;
    let fusion = Fusion::new(spec)?;
    let depthwise = spec.node().op().contains("Depthwise");
    single(move |context| {
        let (conv, [first, second], shape) = prepare(context, &sliding, depthwise, unknown)?;
        if unknown == Unknown::Output {
            let result = match Winograd::new(&conv).filter(|_| T::DTYPE == DType::F32) {
                Some(winograd) => fusion.run(context, shape, |y, steps| {
                    winograd.forward(context, first.as_slice()?, &second, y, steps)
                }),
                None => fusion.run::<T>(context, shape, |y, steps| {
                    conv.forward(context, &first, &second, y, steps)
                }),
            };
            return sliding.format.restore(context, result?);
        }
        let mut result = context.zeros(T::DTYPE, shape)?;
        let first = first.as_slice::<T>()?;
        let second = second.as_slice::<T>()?;
        let values = result.as_mut_slice::<T>()?;
        match unknown {
            _ if first.is_empty() || second.is_empty() || values.is_empty() => {}
            Unknown::Input => conv.input_gradient(context, first, second, values)?,
            _ => conv.filter_gradient(context, first, second, values)?,
        }
        if unknown == Unknown::Filter {
            Ok(result)
        } else {
            sliding.format.restore(context, result)
        }
    })
}

/// Checks the shapes. Returns the two known tensors, and the shape of the third.
fn prepare(
    context: &Context,
    sliding: &Sliding,
    depthwise: bool,
    unknown: Unknown,
) -> Result<(Conv, [Tensor; 2], Shape)> {
    // The unknown's shape is given by a vector of sizes, or by a tensor like it.
    let shape_in = |index: usize| match context.input(index) {
        sizes if sizes.dtype().is_integer() => args::shape(sizes),
        tensor => Ok(tensor.shape().clone()),
    };
    let mut input = shape_in(0)?;
    let filter = shape_in(1)?;
    let rank = sliding.rank;
    let format = sliding.format;
    format.reorder(&mut input);
    ensure!(
        filter.rank() == rank + 2,
        InvalidArgument,
        "the filter must have the rank {}, not {filter}",
        rank + 2
    );
    if unknown == Unknown::Input && input.rank() == rank {
        // Just the spatial sizes are given.
        input = args::joined(&[
            context.input(2).dims().get(..1).unwrap_or_default(),
            &input,
            &[filter[rank]],
        ])?;
    }
    let window = sliding.over(&input, &filter[..rank])?;
    let channels = window.channels;
    let depth = filter[rank];
    let count = filter[rank + 1];
    let groups = if depthwise { channels } else { channels.checked_div(depth).unwrap_or(0) };
    let fits = if depthwise {
        depth == channels
    } else {
        groups > 0 && groups * depth == channels && count % groups == 0
    };
    ensure!(
        fits,
        InvalidArgument,
        "the filter {filter} does not fit an input of {channels} channels"
    );
    let conv = Conv { window, groups, filters: if depthwise { depth * count } else { count } };
    let output = conv.window.output_shape(conv.filters)?;
    if unknown == Unknown::Output {
        return Ok((conv, [format.read(context, 0)?, context.input(1).clone()], output));
    }
    let gradient = format.read(context, 2)?;
    args::expect_shape(&gradient, "the output's gradient", &output)?;
    Ok(match unknown {
        Unknown::Input => (conv, [context.input(1).clone(), gradient], input),
        _ => (conv, [format.read(context, 0)?, gradient], filter),
    })
}
