//! The attributes that say how a node's [`Window`] slides.
//!
//! Kernels see one form only: channels last, with three spatial axes. An image has a depth of one,
//! and a tensor with channels first is transposed on its way in and out.

use super::window::{Axis, Window};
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

    fn permute(
        self,
        context: &Context,
        x: Tensor,
        rotate: fn(&mut [usize], usize),
    ) -> Result<Tensor> {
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
        let attrs = &spec.node().attrs;
        let format = Format::of(spec)?;
        let list = |name| attrs.optional::<Vec<i64>>(name).map(Option::unwrap_or_default);
        let mut margins = [[0; 2]; 3];
        let padding = match spec.attr("padding")? {
            "SAME" => Padding::Same,
            "VALID" => Padding::Explicit(margins),
            "EXPLICIT" => {
                let sizes = list("explicit_paddings")?;
                let mut pairs = sizes.as_chunks::<2>().0.to_vec();
                format.reorder(&mut pairs);
                let valid = sizes.len() == 2 * (rank + 2)
                    && sizes.iter().all(|size| (0..MAX_STEP).contains(size));
                let valid = valid && pairs[0] == [0, 0] && pairs[rank + 1] == [0, 0];
                ensure!(
                    valid,
                    InvalidArgument,
                    "the paddings {sizes:?} must be sizes, on the spatial axes only"
                );
                for (to, from) in margins[3 - rank..].iter_mut().zip(&pairs[1..]) {
                    *to = from.map(|it| it as usize);
                }
                Padding::Explicit(margins)
            }
            other => {
                bail!(InvalidArgument, "the padding must be SAME, VALID or EXPLICIT, not {other:?}")
            }
        };
        let mut sliding = Self { format, rank, strides: [1; 3], dilations: [1; 3], padding };
        let optional = |name| {
            list(name)
                .and_then(|it| if it.is_empty() { Ok([1; 3]) } else { sliding.spatial(name, &it) })
        };
        let strides = optional("strides")?;
        sliding.dilations = optional("dilations")?;
        sliding.strides = strides;
        Ok(sliding)
    }

    /// The spatial part of a list with a positive number for each axis.
    pub fn spatial(&self, what: &str, values: &[i64]) -> Result<[usize; 3]> {
        let mut list = List::from_slice(values);
        let rank = self.rank;
        let mut spatial = [1; 3];
        self.format.reorder(&mut list);
        let valid =
            list.len() == rank + 2 && list.iter().all(|value| (1..MAX_STEP).contains(value));
        ensure!(
            valid,
            InvalidArgument,
            "{what} must be {} positive numbers, not {values:?}",
            rank + 2
        );
        ensure!(
            list[0] == 1 && list[rank + 1] == 1,
            Unimplemented,
            "{what} must be 1 along the batch and the channels"
        );
        for (to, &from) in spatial[3 - rank..].iter_mut().zip(&list[1..]) {
            *to = from as usize;
        }
        Ok(spatial)
    }

    /// Whether every window of the sizes `taps` reaches beyond the padding.
    pub fn pads_less_than(&self, taps: [usize; 3]) -> bool {
        let Padding::Explicit(margins) = self.padding else { return true };
        margins.iter().zip(taps).all(|(&[before, after], taps)| before.max(after) < taps)
    }

    /// Lays a window of the sizes `taps` over a tensor with its channels last.
    pub fn over(&self, dims: &[usize], taps: &[usize]) -> Result<Window> {
        let rank = self.rank;
        let shape = || Shape::from(dims);
        ensure!(
            dims.len() == rank + 2,
            InvalidArgument,
            "the input must have the rank {}, not {}",
            rank + 2,
            shape()
        );
        let mut axes =
            [Axis { input: 1, taps: 1, stride: 1, dilation: 1, before: 0, output: 1 }; 3];
        for at in 3 - rank..3 {
            let input = dims[at + rank - 2];
            let taps = taps[taps.len() + at - 3];
            let stride = self.strides[at];
            let dilation = self.dilations[at];
            ensure!(
                (1..MAX_STEP as usize).contains(&taps),
                InvalidArgument,
                "a window cannot have the size {taps}"
            );
            let span = (taps - 1) * dilation + 1;
            let (before, output) = match self.padding {
                Padding::Same => {
                    let output = input.div_ceil(stride);
                    ((output.saturating_sub(1) * stride + span).saturating_sub(input) / 2, output)
                }
                Padding::Explicit(margins) => {
                    // TensorFlow rounds towards zero, so a window that lacks less than two strides
                    // gives no output.
                    let room = input + margins[at][0] + margins[at][1] + stride;
                    ensure!(
                        span < room + stride,
                        InvalidArgument,
                        "a window of {span} does not fit {}",
                        shape()
                    );
                    (margins[at][0], room.saturating_sub(span) / stride)
                }
            };
            axes[at] = Axis { input, taps, stride, dilation, before, output };
        }
        Ok(Window { batch: dims[0], axes, channels: dims[rank + 1], rank })
    }
}
