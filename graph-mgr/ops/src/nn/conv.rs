//! Convolutions and their gradients.
//!
//! A tile of output pixels at a time has its windows copied out as *patches*, the rows of a matrix that the filter
//! multiplies. So scratch memory stays near the size of the second cache, whatever the input's size.

use super::depthwise;
use super::fused::{Epilogue, Fusion};
use super::window::{Sliding, Window};
use crate::math::gemm::{Matrix, multiply};
use crate::support::number::{Real, floats};
use crate::support::pieces;
use crate::support::prelude::*;

/// The elements in a tile of patches, and the fewest pixels that pay for reading the filter once.
const TILE_ELEMENTS: usize = 1 << 16;
const TILE_PIXELS: usize = 96;
/// The filter's gradient is summed in at most this many parts, which may run in parallel.
const FILTER_PARTS: usize = 8;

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
    let (dense, sized) = (format!("{planar}, use_cudnn_on_gpu: bool = true"), format!("{solid}, Tshape: type = int32"));
    let fused = format!("{planar}, {}", Fusion::ATTRS);
    let fused_dense = format!(
        "{dense}, TArgs: list(type), num_host_args: int = 0, filter_format: string = 'HWIO', {}",
        Fusion::ATTRS
    );
    let (forward, both) = ("input: T, filter: T", "input: T, filter: T, out_backprop: T");
    let input_sizes = "input_sizes: int32, filter: T, out_backprop: T";
    let filter_sizes = "input: T, filter_sizes: int32, out_backprop: T";
    for (name, inputs, attrs, unknown) in [
        ("Conv2D", forward, &*dense, Output),
        ("Conv2DBackpropInput", input_sizes, &dense, Input),
        ("Conv2DBackpropInputV2", both, &dense, Input),
        ("Conv2DBackpropFilter", filter_sizes, &dense, Filter),
        ("Conv2DBackpropFilterV2", both, &dense, Filter),
        ("_FusedConv2D", "input: T, filter: T, args: TArgs, host_args: num_host_args*float32", &fused_dense, Output),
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
        |spec| match (spec.attr::<Vec<i64>>("strides")?.len(), spec.attr::<i64>("batch_dims")?) {
            (axes @ 3..=5, 1) => make(spec, axes - 2, Output),
            _ => bail!(Unimplemented, "only one batch dimension and 1 to 3 spatial ones are supported"),
        },
    );
}

fn make(spec: &KernelSpec, rank: usize, unknown: Unknown) -> Made {
    let (sliding, fusion, depthwise) =
        (Sliding::new(spec, rank)?, Fusion::new(spec)?, spec.node().op().contains("Depthwise"));
    floats!(spec, T => single(move |context| {
        let (conv, [first, second], mut result) = prepare(context, &sliding, depthwise, unknown)?;
        let (first, second, shape) = (first.as_slice::<T>()?, second.as_slice::<T>()?, result.shape().clone());
        let values = result.as_mut_slice::<T>()?;
        match unknown {
            Unknown::Output => {
                let epilogue = fusion.bind(context, &shape)?;
                conv.forward(context, first, second, values, &epilogue)?;
                result = epilogue.finish(context, result)?;
            }
            _ if first.is_empty() || second.is_empty() || values.is_empty() => {}
            Unknown::Input => conv.input_gradient(context, first, second, values)?,
            Unknown::Filter => conv.filter_gradient(context, first, second, values)?,
        }
        if unknown == Unknown::Filter { Ok(result) } else { sliding.format.restore(context, result) }
    }))
}

/// Checks the shapes. Returns the two known tensors, and room for the third, which for a gradient holds zeros.
fn prepare(
    context: &Context,
    sliding: &Sliding,
    depthwise: bool,
    unknown: Unknown,
) -> Result<(Conv, [Tensor; 2], Tensor)> {
    // The unknown's shape is given by a vector of sizes, or by a tensor like it.
    let shape_in = |index: usize| match context.input(index) {
        sizes if sizes.dtype().is_integer() => args::shape(sizes),
        tensor => Ok(tensor.shape().clone()),
    };
    let (mut input, filter, rank, format) = (shape_in(0)?, shape_in(1)?, sliding.rank, sliding.format);
    format.reorder(&mut input);
    ensure!(filter.rank() == rank + 2, InvalidArgument, "the filter must have the rank {}, not {filter}", rank + 2);
    let window = sliding.over(&input, &filter[..rank])?;
    let (channels, depth, count) = (window.channels, filter[rank], filter[rank + 1]);
    let groups = if depthwise { channels } else { channels.checked_div(depth).unwrap_or(0) };
    let fits =
        groups > 0 && if depthwise { depth == channels } else { groups * depth == channels && count % groups == 0 };
    ensure!(fits, InvalidArgument, "the filter {filter} does not fit an input of {channels} channels");
    let conv = Conv { window, groups, filters: if depthwise { depth * count } else { count } };
    let (output, dtype) =
        (conv.window.output_shape(conv.filters)?, context.input(usize::from(unknown == Unknown::Input)).dtype());
    if unknown == Unknown::Output {
        return Ok((conv, [format.read(context, 0)?, context.input(1).clone()], context.allocate(dtype, output)?));
    }
    let gradient = format.read(context, 2)?;
    args::expect_shape(&gradient, "the output's gradient", &output)?;
    Ok(match unknown {
        Unknown::Input => (conv, [context.input(1).clone(), gradient], context.zeros(dtype, input)?),
        _ => (conv, [format.read(context, 0)?, gradient], context.zeros(dtype, filter)?),
    })
}

/// A convolution whose channels fall into groups. The filter is a matrix with a row for each tap and channel of one
/// group, and a column for each output channel. A depthwise filter is that too, with a group for each channel.
pub(super) struct Conv {
    pub window: Window,
    pub groups: usize,
    /// The output's channels.
    pub filters: usize,
}

impl Conv {
    fn is_depthwise(&self) -> bool {
        self.groups == self.window.channels && self.groups > 1
    }

    /// The length of a patch, the output channels of a group, and the pixels in a tile out of `pixels`.
    fn sizes(&self, pixels: usize) -> (usize, usize, usize) {
        let patch = self.window.taps() * (self.window.channels / self.groups);
        let tiles = (pixels / TILE_PIXELS.max(TILE_ELEMENTS / patch)).max(1);
        (patch, self.filters / self.groups, pixels.div_ceil(tiles))
    }

    /// A group's columns of a matrix with a column for each output channel.
    fn columns<'a, T>(&self, matrix: &'a [T], group: usize) -> Matrix<'a, T> {
        let (rows, columns) = (matrix.len() / self.filters, self.filters / self.groups);
        Matrix { data: &matrix[group * columns..], rows, columns, strides: [self.filters, 1] }
    }

    /// Visits the runs that the patches of `pixels` take from the input: the start of each in both, and its length.
    fn runs(&self, first: usize, pixels: usize, group: usize, mut visit: impl FnMut(usize, usize, usize)) {
        let Self { window, groups, .. } = self;
        let (depth, dilation) = (window.channels / groups, window.axes[2].dilation);
        for (row, position) in window.positions(first).take(pixels).enumerate() {
            window.lines(position, |tap, pixel, count| {
                let (to, from) = ((row * window.taps() + tap) * depth, pixel * window.channels + group * depth);
                if *groups == 1 && dilation == 1 {
                    return visit(to, from, count * depth);
                }
                (0..count).for_each(|step| visit(to + step * depth, from + step * dilation * window.channels, depth));
            });
        }
    }

    /// The patches of some pixels, in `scratch` unless the input already is that matrix.
    fn patches<'a, T: Real>(
        &self,
        x: &'a [T],
        first: usize,
        pixels: usize,
        group: usize,
        scratch: &'a mut [T],
    ) -> Matrix<'a, T> {
        let (patch, channels) = (self.sizes(1).0, self.window.channels);
        if self.window.is_pointwise() {
            return Matrix {
                data: &x[first * channels + group * patch..],
                rows: pixels,
                columns: patch,
                strides: [channels, 1],
            };
        }
        let mut done = 0;
        self.runs(first, pixels, group, |to, from, len| {
            if done < to {
                scratch[done..to].fill(T::ZERO);
            }
            scratch[to..][..len].copy_from_slice(&x[from..][..len]);
            done = to + len;
        });
        scratch[done..pixels * patch].fill(T::ZERO);
        Matrix::new(scratch, pixels, patch)
    }

    /// Runs `body` on pieces of `data` in parallel, each with `scratch` elements of its own.
    fn tasks<T: Real>(
        context: &Context,
        data: &mut [T],
        piece: usize,
        scratch: usize,
        body: &(dyn Fn(usize, &mut [T], &mut [T]) + Sync),
    ) -> Result<()> {
        let (device, failure) = (context.device(), std::sync::OnceLock::new());
        pieces(context.pool(), data, piece, &|start, piece| {
            let scratch = device.allocate(T::DTYPE, [scratch].into());
            if let Err(error) = scratch.and_then(|mut it| it.as_mut_slice().map(|it| body(start, piece, it))) {
                _ = failure.set(error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    fn forward<T: Real>(
        &self,
        context: &Context,
        x: &[T],
        filter: &[T],
        y: &mut [T],
        epilogue: &Epilogue<T>,
    ) -> Result<()> {
        if y.is_empty() {
            return Ok(());
        }
        if self.is_depthwise() {
            depthwise::forward(context.pool(), self, x, filter, y, epilogue);
            return Ok(());
        }
        let (patch, width, tile) = self.sizes(y.len() / self.filters);
        let scratch = if self.window.is_pointwise() { 0 } else { tile.saturating_mul(patch) };
        Self::tasks(context, y, tile * self.filters, scratch, &|start, y, scratch| {
            for group in 0..self.groups {
                let patches = self.patches(x, start / self.filters, y.len() / self.filters, group, scratch);
                multiply(&mut y[group * width..], self.filters, patches, self.columns(filter, group), false);
            }
            epilogue.apply(start, y);
        })
    }

    fn input_gradient<T: Real>(&self, context: &Context, filter: &[T], dy: &[T], dx: &mut [T]) -> Result<()> {
        if self.is_depthwise() {
            depthwise::input_gradient(context.pool(), self, filter, dy, dx);
            return Ok(());
        }
        // Windows overlap, so a task takes whole items of the batch.
        let (item, outputs) = (self.window.inputs() * self.window.channels, self.window.outputs());
        let (patch, _, tile) = self.sizes(dy.len() / self.filters);
        Self::tasks(context, dx, (tile / outputs).max(1) * item, tile.saturating_mul(patch), &|start, dx, scratch| {
            let (first, end) = (start / item * outputs, (start + dx.len()) / item * outputs);
            for (first, group) in
                (first..end).step_by(tile).flat_map(|at| (0..self.groups).map(move |group| (at, group)))
            {
                let pixels = tile.min(end - first);
                let dy = self.columns(&dy[first * self.filters..][..pixels * self.filters], group);
                multiply(scratch, patch, dy, self.columns(filter, group).transposed_if(true), false);
                self.runs(first, pixels, group, |from, to, len| {
                    dx[to - start..][..len].iter_mut().zip(&scratch[from..]).for_each(|(sum, &term)| *sum += term);
                });
            }
        })
    }

    fn filter_gradient<T: Real>(&self, context: &Context, x: &[T], dy: &[T], gradient: &mut [T]) -> Result<()> {
        let (pixels, size) = (dy.len() / self.filters, gradient.len());
        let (patch, width, tile) = self.sizes(pixels);
        let share = pixels.div_ceil(tile).div_ceil(FILTER_PARTS) * tile;
        let mut parts = context.zeros(T::DTYPE, [pixels.div_ceil(share), size])?;
        Self::tasks(context, parts.as_mut_slice()?, size, tile.saturating_mul(patch), &|start, sum, scratch| {
            let (first, end) = (start / size * share, pixels.min((start / size + 1) * share));
            if self.is_depthwise() {
                return depthwise::filter_gradient(self, x, first, &dy[first * self.filters..end * self.filters], sum);
            }
            for (first, group) in
                (first..end).step_by(tile).flat_map(|at| (0..self.groups).map(move |group| (at, group)))
            {
                let pixels = tile.min(end - first);
                let dy = self.columns(&dy[first * self.filters..][..pixels * self.filters], group);
                let patches = self.patches(x, first, pixels, group, scratch).transposed_if(true);
                multiply(&mut sum[group * width..], self.filters, patches, dy, true);
            }
        })?;
        for part in parts.as_slice::<T>()?.chunks_exact(size) {
            gradient.iter_mut().zip(part).for_each(|(sum, &term)| *sum += term);
        }
        Ok(())
    }
}
