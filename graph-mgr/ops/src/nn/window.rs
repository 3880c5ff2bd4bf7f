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
    pub dilations: [usize; 3],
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

    /// Whether every window of the sizes `taps` reaches beyond the padding.
    pub fn pads_less_than(&self, taps: [usize; 3]) -> bool {
        let Padding::Explicit(margins) = self.padding else { return true };
        margins.iter().zip(taps).all(|(&[before, after], taps)| before.max(after) < taps)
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

    /// How many taps of the window at a position fall inside the input.
    pub fn taps_inside(&self, position: [usize; 4]) -> usize {
        self.axes.iter().zip(&position[1..]).map(|(axis, &at)| axis.inside(at).len()).product()
    }

    /// Whether each output pixel sees just its own input pixel.
    pub fn is_pointwise(&self) -> bool {
        self.axes.iter().all(|axis| axis.taps == 1 && axis.stride == 1 && axis.input == axis.output)
    }

    /// Cuts `pixels` output pixels from `first` on into *spans*: neighbours in a row whose windows have the same taps
    /// inside the input. Visits each with its index among those pixels, its first position and its length. From one
    /// pixel of a span to the next, each tap moves on by [`step`](Self::step).
    #[inline(always)]
    pub fn spans(&self, first: usize, pixels: usize, mut visit: impl FnMut(usize, [usize; 4], usize)) {
        let (axis, [depth, height, width]) = (&self.axes[2], self.axes.map(|axis| axis.output));
        let room = (axis.input + axis.before + axis.stride).saturating_sub((axis.taps - 1) * axis.dilation + 1);
        let whole = axis.before.div_ceil(axis.stride)..(room / axis.stride).min(width);
        let [mut n, mut z, mut y, mut x] =
            [first / width / height / depth, first / width / height % depth, first / width % height, first % width];
        let mut done = 0;
        while done < pixels {
            let len = if whole.contains(&x) { (whole.end - x).min(pixels - done) } else { 1 };
            visit(done, [n, z, y, x], len);
            (done, x) = (done + len, x + len);
            [n, z, y, x] = match (z + 1 < depth, y + 1 < height, x < width) {
                (_, _, true) => [n, z, y, x],
                (_, true, _) => [n, z, y + 1, 0],
                (true, _, _) => [n, z + 1, 0, 0],
                _ => [n + 1, 0, 0, 0],
            };
        }
    }

    /// Visits the output pixels one by one, each with its index among those and its position.
    #[inline(always)]
    pub fn each_pixel(&self, first: usize, pixels: usize, mut visit: impl FnMut(usize, [usize; 4])) {
        self.spans(
            first,
            pixels,
            #[inline(always)]
            |index, [n, z, y, x], len| {
                for at in 0..len {
                    visit(index + at, [n, z, y, x + at]);
                }
            },
        );
    }

    /// The input's elements between the windows of neighbours in a row.
    pub fn step(&self) -> usize {
        self.axes[2].stride.saturating_mul(self.channels)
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

    /// Sets each channel of the output's pixels in `y`, from `first` on, by folding the input's values under its taps
    /// into `start`. `fold` also gets the tap's value in `weights`, which has one for each tap and channel, or none.
    ///
    /// A block of channels at a time stays in registers. The last block may overlap the one before it.
    #[inline(always)]
    pub fn fold<T: Copy>(
        &self,
        x: &[T],
        weights: Option<&[T]>,
        first: usize,
        y: &mut [T],
        start: T,
        fold: impl Fn(T, T, T) -> T,
    ) {
        let (channels, step, mut taps) =
            (self.channels, self.step(), smallvec::SmallVec::<[(usize, usize); 32]>::new());
        self.spans(
            first,
            y.len() / channels,
            #[inline(always)]
            |index, position, len| {
                taps.clear();
                self.each_tap(position, |tap, pixel| taps.push((tap * channels, pixel * channels)));
                let taps = &taps[..];
                for at in 0..len {
                    let (y, mut done) = (&mut y[(index + at) * channels..][..channels], 0);
                    macro_rules! block {
                        ($len:literal) => {{
                            let (channel, mut folded) = (done.min(channels - $len), [start; $len]);
                            for &(tap, pixel) in taps {
                                let from = pixel + at * step + channel;
                                let x = &x[from..from + $len];
                                let weights =
                                    weights.map_or(x, |weights| &weights[tap + channel..tap + channel + $len]);
                                for lane in 0..$len {
                                    folded[lane] = fold(folded[lane], x[lane], weights[lane]);
                                }
                            }
                            y[channel..channel + $len].copy_from_slice(&folded);
                            $len
                        }};
                    }
                    while done < channels {
                        done += match (channels, channels - done) {
                            (64.., 49..) => block!(64),
                            (32.., 17..) => block!(32),
                            (16.., _) => block!(16),
                            (8.., _) => block!(8),
                            _ => block!(1),
                        };
                    }
                }
            },
        );
    }
}
