//! The geometry of sliding windows.
//!
//! Kernels see one form only: channels last, with three spatial axes. An image has a depth of one, and a tensor with
//! channels first is transposed on its way in and out.

use std::ops::Range;

use crate::support::args::List;
use crate::support::copy::transpose;
use crate::support::prelude::*;

/// Strides, dilations and paddings stay below this, so that no arithmetic on them overflows.
const MAX_STEP: i64 = 1 << 30;

/// Where a node has its channels.
#[derive(Clone, Copy)]
pub(crate) struct Format {
    channels_first: bool,
}

impl Format {
    pub fn of(spec: &KernelSpec) -> Result<Self> {
        match spec.node().attrs.optional("data_format")?.unwrap_or("NHWC") {
            "NHWC" | "NDHWC" | "CHANNELS_LAST" => Ok(Self { channels_first: false }),
            "NCHW" | "NCDHW" | "CHANNELS_FIRST" => Ok(Self { channels_first: true }),
            other => bail!(Unimplemented, "the data format {other:?} is not supported"),
        }
    }

    /// Puts a list with an item for each axis in the order that kernels use.
    pub fn reorder<T>(self, items: &mut [T]) {
        if self.channels_first && items.len() > 2 {
            items[1..].rotate_left(1);
        }
    }

    /// An input with its channels last.
    pub fn read(self, context: &Context, input: usize) -> Result<Tensor> {
        self.permute(context, context.input(input).clone(), <[usize]>::rotate_left)
    }

    /// A result in the node's own format.
    pub fn restore(self, context: &Context, x: Tensor) -> Result<Tensor> {
        self.permute(context, x, <[usize]>::rotate_right)
    }

    fn permute(self, context: &Context, x: Tensor, rotate: fn(&mut [usize], usize)) -> Result<Tensor> {
        if !self.channels_first || x.rank() < 3 {
            return Ok(x);
        }
        let mut order: List<usize> = (0..x.rank()).collect();
        rotate(&mut order[1..], 1);
        transpose(context, &x, &order)
    }
}

#[derive(Clone, Copy)]
enum Padding {
    Same,
    Explicit([[usize; 2]; 3]),
}

/// How a node's window slides.
#[derive(Clone, Copy)]
pub(super) struct Sliding {
    pub format: Format,
    /// The number of spatial axes.
    pub rank: usize,
    pub strides: [usize; 3],
    dilations: [usize; 3],
    padding: Padding,
}

impl Sliding {
    pub fn new(spec: &KernelSpec, rank: usize) -> Result<Self> {
        let (attrs, format) = (&spec.node().attrs, Format::of(spec)?);
        let list = |name| attrs.optional::<Vec<i64>>(name).map(Option::unwrap_or_default);
        let mut margins = [[0; 2]; 3];
        let padding = match spec.attr("padding")? {
            "SAME" => Padding::Same,
            "VALID" => Padding::Explicit(margins),
            "EXPLICIT" => {
                let sizes = list("explicit_paddings")?;
                let mut pairs = sizes.as_chunks::<2>().0.to_vec();
                format.reorder(&mut pairs);
                let valid = sizes.len() == 2 * (rank + 2) && sizes.iter().all(|size| (0..MAX_STEP).contains(size));
                let valid = valid && pairs[0] == [0, 0] && pairs[rank + 1] == [0, 0];
                ensure!(valid, InvalidArgument, "the paddings {sizes:?} must be sizes, on the spatial axes only");
                margins[3 - rank..].iter_mut().zip(&pairs[1..]).for_each(|(to, from)| *to = from.map(|it| it as usize));
                Padding::Explicit(margins)
            }
            other => bail!(InvalidArgument, "the padding must be SAME, VALID or EXPLICIT, not {other:?}"),
        };
        let mut sliding = Self { format, rank, strides: [1; 3], dilations: [1; 3], padding };
        let optional =
            |name| list(name).and_then(|it| if it.is_empty() { Ok([1; 3]) } else { sliding.spatial(name, &it) });
        (sliding.strides, sliding.dilations) = (optional("strides")?, optional("dilations")?);
        Ok(sliding)
    }

    /// The spatial part of a list with a positive number for each axis.
    pub fn spatial(&self, what: &str, values: &[i64]) -> Result<[usize; 3]> {
        let (mut list, rank, mut spatial) = (List::from_slice(values), self.rank, [1; 3]);
        self.format.reorder(&mut list);
        let valid = list.len() == rank + 2 && list.iter().all(|value| (1..MAX_STEP).contains(value));
        ensure!(valid, InvalidArgument, "{what} must be {} positive numbers, not {values:?}", rank + 2);
        ensure!(
            list[0] == 1 && list[rank + 1] == 1,
            Unimplemented,
            "{what} must be 1 along the batch and the channels"
        );
        spatial[3 - rank..].iter_mut().zip(&list[1..]).for_each(|(to, &from)| *to = from as usize);
        Ok(spatial)
    }

    /// Lays a window of the sizes `taps` over a tensor with its channels last.
    pub fn over(&self, dims: &[usize], taps: &[usize]) -> Result<Window> {
        let (rank, shape) = (self.rank, || Shape::from(dims));
        ensure!(dims.len() == rank + 2, InvalidArgument, "the input must have the rank {}, not {}", rank + 2, shape());
        let mut axes = [Axis { input: 1, taps: 1, stride: 1, dilation: 1, before: 0, output: 1 }; 3];
        for at in 3 - rank..3 {
            let (input, taps) = (dims[at + rank - 2], taps[taps.len() + at - 3]);
            let (stride, dilation) = (self.strides[at], self.dilations[at]);
            ensure!((1..MAX_STEP as usize).contains(&taps), InvalidArgument, "a window cannot have the size {taps}");
            let span = (taps - 1) * dilation + 1;
            let (before, output) = match self.padding {
                Padding::Same => {
                    let output = input.div_ceil(stride);
                    ((output.saturating_sub(1) * stride + span).saturating_sub(input) / 2, output)
                }
                Padding::Explicit(margins) => {
                    let room = (input + margins[at][0] + margins[at][1] + stride).checked_sub(span);
                    let Some(room) = room else {
                        bail!(InvalidArgument, "a window of {span} does not fit {}", shape())
                    };
                    (margins[at][0], room / stride)
                }
            };
            axes[at] = Axis { input, taps, stride, dilation, before, output };
        }
        Ok(Window { batch: dims[0], axes, channels: dims[rank + 1], rank })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub input: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    pub before: usize,
    pub output: usize,
}

impl Axis {
    /// The taps of the window at `position` that fall inside the input.
    #[inline(always)]
    pub fn inside(&self, position: usize) -> Range<usize> {
        let origin = position * self.stride;
        let taps = |distance: usize| if self.dilation == 1 { distance } else { distance.div_ceil(self.dilation) };
        let end = taps((self.input + self.before).saturating_sub(origin)).min(self.taps);
        taps(self.before.saturating_sub(origin)).min(end)..end
    }

    /// Where a tap that falls inside the input lies.
    #[inline(always)]
    pub fn source(&self, position: usize, tap: usize) -> usize {
        position * self.stride + tap * self.dilation - self.before
    }
}

/// A window over one input. A *pixel* is a position in the batch and in space, and a *tap* one within the window; both
/// are counted in row-major order.
pub(super) struct Window {
    pub batch: usize,
    pub axes: [Axis; 3],
    pub channels: usize,
    rank: usize,
}

impl Window {
    pub fn output_shape(&self, channels: usize) -> Result<Shape> {
        args::joined(&[&[self.batch], &self.axes.map(|axis| axis.output)[3 - self.rank..], &[channels]])
    }

    /// The output's pixels for one item of the batch.
    pub fn outputs(&self) -> usize {
        self.axes.iter().map(|axis| axis.output).product()
    }

    pub fn inputs(&self) -> usize {
        self.axes.iter().map(|axis| axis.input).product()
    }

    pub fn taps(&self) -> usize {
        self.axes.iter().fold(1, |taps, axis| axis.taps.saturating_mul(taps))
    }

    /// Whether each output pixel sees just its own input pixel.
    pub fn is_pointwise(&self) -> bool {
        self.axes.iter().all(|axis| axis.taps == 1 && axis.stride == 1 && axis.input == axis.output)
    }

    /// The item and the spatial position of each output pixel from `first` on, without end.
    #[inline(always)]
    pub fn positions(&self, first: usize) -> impl Iterator<Item = [usize; 4]> + use<> {
        let [depth, height, width] = self.axes.map(|axis| axis.output);
        let start =
            [first / width / height / depth, first / width / height % depth, first / width % height, first % width];
        std::iter::successors(Some(start), move |&[n, z, y, x]| {
            Some(match (z + 1 < depth, y + 1 < height, x + 1 < width) {
                (_, _, true) => [n, z, y, x + 1],
                (_, true, _) => [n, z, y + 1, 0],
                (true, _, _) => [n, z + 1, 0, 0],
                _ => [n + 1, 0, 0, 0],
            })
        })
    }

    /// Visits the taps at a position that fall inside the input, a line at a time: the first tap, the input pixel
    /// under it, and their number. The pixels of a line lie the last axis's dilation apart.
    #[inline(always)]
    pub fn lines(&self, [n, z, y, x]: [usize; 4], mut visit: impl FnMut(usize, usize, usize)) {
        let [depth, height, width] = &self.axes;
        let along = width.inside(x);
        for i in if along.is_empty() { 0..0 } else { depth.inside(z) } {
            for j in height.inside(y) {
                let row = (n * depth.input + depth.source(z, i)) * height.input + height.source(y, j);
                let tap = (i * height.taps + j) * width.taps + along.start;
                visit(tap, row * width.input + width.source(x, along.start), along.len());
            }
        }
    }

    /// Visits each tap at a position that falls inside the input, with the input pixel under it.
    #[inline(always)]
    pub fn each_tap(&self, position: [usize; 4], mut visit: impl FnMut(usize, usize)) {
        self.lines(
            position,
            #[inline(always)]
            |tap, pixel, count| {
                for step in 0..count {
                    visit(tap + step, pixel + step * self.axes[2].dilation);
                }
            },
        );
    }
}
