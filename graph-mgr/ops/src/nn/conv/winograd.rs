//! Convolutions with 3 by 3 filters by Winograd's F(2×2, 3×3), which takes 16 multiplications for a
//! *square* of four output pixels in place of 36.
//!
//! The 4 by 4 input pixels under a square, and each filter, are transformed to 16 *points*. Each
//! point is one matrix product over the channels, and the 16 results are transformed back. The
//! transforms only add and halve, so the rounding is close to that of the plain sum.

use std::ops::Range;

use rondel_device::Device;
use rondel_gemm::{Line, Packed, Product, Slide, Stencil};
use rondel_simd::vectorize;

use super::geometry::Conv;
use super::margins::pad;
use crate::math::gemm::{Matrix, MatrixMut, Right, Step, steps_at};
use crate::math::weights::{Form, derived};
use crate::nn::window::Window;
use crate::support::lanes::{LANES, zip};
use crate::support::prelude::*;
use crate::support::{pieces, pieces_with_scratch, rows_piece, try_pieces};

const POINTS: usize = 16;
/// With fewer channels the transforms take more than they save, and with fewer squares reading the
/// larger filter does.
const MIN_CHANNELS: usize = 32;
const MIN_SQUARES: usize = 16;
/// A round reads the whole filter, so it has at least this many squares if there are several.
const ROUND_SQUARES: usize = 24;
/// The elements of a round's points, which should stay in the second cache.
const ROUND_ELEMENTS: usize = 1 << 16;

/// A convolution in *lines* of squares, each of which is two rows of an image.
pub(super) struct Winograd<'a> {
    conv: &'a Conv,
    channels: usize,
    /// The lines of an image.
    lines: usize,
    /// The squares of a line.
    squares: usize,
}

impl<'a> Winograd<'a> {
    /// `None` unless it pays. That depends on the shapes alone.
    pub fn new(conv: &'a Conv) -> Option<Self> {
        let Window { batch, axes: [depth, height, width], channels, .. } = conv.window;
        let is_flat = [depth.taps, depth.input, depth.output] == [1; 3] && depth.before == 0;
        let is_plain = [height, width].iter().all(|axis| {
            [axis.taps, axis.stride, axis.dilation] == [3, 1, 1]
                && (4..=axis.input + 2).contains(&axis.output)
        });
        let [lines, squares] = [height, width].map(|axis| axis.output.div_ceil(2));
        let pays =
            channels.min(conv.filters) >= MIN_CHANNELS && batch * lines * squares >= MIN_SQUARES;
        (is_flat && is_plain && conv.groups == 1 && pays).then_some(Self {
            conv,
            channels,
            lines,
            squares,
        })
    }

    /// From one square's points to the next one's. The gap spreads them over the cache's sets.
    fn square_stride(&self) -> usize {
        POINTS * self.channels + LANES
    }

    pub fn forward(
        &self,
        context: &Context,
        x: &[f32],
        filter: &Tensor,
        y: &mut [f32],
        steps: &[Step<f32>],
    ) -> Result<()> {
        let Conv { window, filters, .. } = self.conv;
        let room = Packed::<f32>::room(self.channels, *filters);
        let transform = || self.transform_filter(context, filter.as_slice()?);
        let matrix = Matrix::new(filter.as_slice::<f32>()?, 9 * self.channels, *filters);
        let weights = derived(context, filter, matrix, Form::Winograd, POINTS * room, &transform);
        let weights = weights.map_or_else(transform, Ok)?;
        let weights = weights.as_slice::<f32>()?;

        let mut even = Window { ..*window };
        even.axes[1].output = 2 * self.lines;
        even.axes[2].output = 2 * self.squares;
        let padded = even.padded();
        let x = pad(context, window, &padded, x)?;
        let x = x.as_slice()?;

        let device = context.device();
        let mut rest = y;
        let mut rounds = Vec::new();
        for lines in self.rounds(device.pool().threads()) {
            let rows = self.first_row(lines.end) - self.first_row(lines.start);
            let y = rest.split_off_mut(..rows * window.axes[2].output * filters);
            rounds.push((lines, y.expect("the lines make up the output")));
        }
        try_pieces(device.pool(), &mut rounds, 1, &|_, round| {
            let (lines, y) = &mut round[0];
            let points = self.transform_input(device, x, &padded, lines)?;
            let products = self.multiply(device, &points, weights)?;
            self.transform_output(device, products.as_slice()?, lines, y, steps)
        })
    }

    /// Cuts the lines into *rounds*, each of which a thread takes through all three stages.
    fn rounds(&self, threads: usize) -> impl Iterator<Item = Range<usize>> {
        let lines = self.conv.window.batch * self.lines;
        let squares = lines * self.squares;
        let fitting = ROUND_ELEMENTS / POINTS / self.channels.max(self.conv.filters);
        let wanted = squares.div_ceil(fitting.max(3 * ROUND_SQUARES)).next_multiple_of(threads);
        let count = wanted.min(squares / ROUND_SQUARES).clamp(1, lines);
        let bound = move |round: usize| (lines * round).div_ceil(count);
        (0..count).map(move |round| bound(round)..bound(round + 1))
    }

    /// The output's row at which a line starts, counted through the batch.
    fn first_row(&self, line: usize) -> usize {
        line / self.lines * self.conv.window.axes[1].output + line % self.lines * 2
    }

    /// For each point, its product with the filter's.
    fn multiply(&self, device: &Device, points: &Tensor, weights: &[f32]) -> Result<Tensor> {
        let filters = self.conv.filters;
        let squares = points.dims()[0];
        let points = Matrix::new(points.as_slice()?, squares, self.square_stride());
        let mut products = device.allocate(DType::F32, [POINTS, squares, filters].into())?;
        pieces(device.pool(), products.as_mut_slice()?, squares * filters, &|start, product| {
            let point = start / product.len();
            let left = points.slice_columns(point * self.channels..(point + 1) * self.channels);
            let weights = &weights[point * weights.len() / POINTS..];
            let right = Right::Packed(Packed::new(weights, self.channels, filters));
            let product = &mut MatrixMut::new(product, squares, filters);
            Product { left: left.into(), right, steps: &[] }.write(product);
        });
        Ok(products)
    }

    /// A packed matrix for each point.
    fn transform_filter(&self, context: &Context, filter: &[f32]) -> Result<Tensor> {
        const WEIGHTS: [[f32; 3]; 4] =
            [[1.0, 0.0, 0.0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0.0, 0.0, 1.0]];
        let len = self.channels * self.conv.filters;
        let room = Packed::<f32>::room(self.channels, self.conv.filters);
        let mut packed = context.allocate(DType::F32, [POINTS, room])?;
        pieces_with_scratch(
            context.device(),
            packed.as_mut_slice()?,
            room,
            len,
            &|start, packed, sums| {
                let point = start / room;
                sums.fill(0.0);
                for (tap, values) in filter.chunks_exact(len).enumerate() {
                    let weight = WEIGHTS[point / 4][tap / 3] * WEIGHTS[point % 4][tap % 3];
                    if weight != 0.0 {
                        sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * value);
                    }
                }
                Packed::pack(Matrix::new(sums, self.channels, self.conv.filters), packed);
            },
        )?;
        Ok(packed)
    }

    /// The points of the squares of some lines. `window` lies inside `x`.
    fn transform_input(
        &self,
        device: &Device,
        x: &[f32],
        window: &Window,
        lines: &Range<usize>,
    ) -> Result<Tensor> {
        let channels = self.channels;
        let row = window.axes[2].input * channels;
        let line = self.squares * self.square_stride();
        let mut points = device
            .allocate(DType::F32, [lines.len() * self.squares, self.square_stride()].into())?;
        let transform = |start: usize, points: &mut [f32], mixed: &mut [f32]| {
            for (index, points) in (lines.start + start / line..).zip(points.chunks_exact_mut(line))
            {
                let origin = window.origin([index / self.lines, 0, index % self.lines * 2, 0]);
                vectorize(
                    #[inline(always)]
                    || {
                        for part in 0..4 {
                            mix(mixed, &x[origin * channels..], row, part);
                            for square in 0..self.squares {
                                let start = square * self.square_stride() + 4 * part * channels;
                                for point in 0..4 {
                                    let to = &mut points[start + point * channels..][..channels];
                                    mix(to, &mixed[2 * square * channels..], channels, point);
                                }
                            }
                        }
                    },
                );
            }
        };
        pieces_with_scratch(device, points.as_mut_slice()?, rows_piece(line, 2), row, &transform)?;
        Ok(points)
    }

    /// Writes the rows of some lines, from the products of their points.
    fn transform_output(
        &self,
        device: &Device,
        products: &[f32],
        lines: &Range<usize>,
        y: &mut [f32],
        steps: &[Step<f32>],
    ) -> Result<()> {
        let filters = self.conv.filters;
        let [_, height, width] = self.conv.window.axes.map(|axis| axis.output);
        let first = self.first_row(lines.start);
        let row = width * filters;
        let point = products.len() / POINTS;
        let line = self.squares * filters;
        // A stencil of one tap applies the steps.
        let ones = &vec![1.0; filters];
        let only = &[Line { input: 0, weights: 0 }];
        let slide = Slide { pixels: width, taps: 1, stride: 1, dilation: 1, margin: 0, first: 0 };
        let transform = |start: usize, y: &mut [f32], scratch: &mut [f32]| {
            let (mixed, pixels) = scratch.split_at_mut(4 * line);
            for (index, y) in (first + start / row..).zip(y.chunks_exact_mut(row)) {
                let own = index / height * self.lines + index % height / 2 - lines.start;
                vectorize(
                    #[inline(always)]
                    || {
                        for (part, mixed) in mixed.chunks_exact_mut(line).enumerate() {
                            unmix(
                                mixed,
                                &products[part * point + own * line..],
                                4 * point,
                                index % height % 2,
                            );
                        }
                        for (at, pixel) in pixels.chunks_exact_mut(filters).enumerate() {
                            unmix(pixel, &mixed[at / 2 * filters..], line, at % 2);
                        }
                    },
                );
                let steps = &steps_at(steps, index * width, 0);
                let stencil = Stencil { input: pixels, weights: ones, lines: only, slide, steps };
                stencil.write(&mut MatrixMut::new(y, width, filters));
            }
        };
        pieces_with_scratch(device, y, rows_piece(2 * row, 8), 6 * line, &transform)
    }
}

/// One of the four points of four runs that lie `stride` apart.
#[inline(always)]
fn mix(output: &mut [f32], runs: &[f32], stride: usize, point: usize) {
    let [a, b] = [[0, 2], [1, 2], [2, 1], [1, 3]][point];
    let runs = [&runs[a * stride..], &runs[b * stride..]];
    match point {
        1 => zip(output, runs, |[a, b]| a + b),
        _ => zip(output, runs, |[a, b]| a - b),
    }
}

/// One of the two results of four points that lie `stride` apart.
#[inline(always)]
fn unmix(output: &mut [f32], points: &[f32], stride: usize, result: usize) {
    let points = &points[result * stride..];
    let points = [points, &points[stride..], &points[2 * stride..]];
    match result {
        0 => zip(output, points, |[a, b, c]| a + b + c),
        _ => zip(output, points, |[a, b, c]| a - b - c),
    }
}
