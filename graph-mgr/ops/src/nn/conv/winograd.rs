//! Convolutions with 3 by 3 filters by Winograd's F(2×2, 3×3), which takes 16 multiplications for a
//! *square* of four output pixels in place of 36.
//!
//! The 4 by 4 input pixels under a square, and each filter, are transformed to 16 *points*. Each
//! point is one matrix product over the channels, and the 16 results are transformed back. The
//! transforms only add and halve, so the rounding is close to that of the plain sum.

use rondel_gemm::{Packed, Stencil, Tap};
use rondel_simd::vectorize;

use super::geometry::Conv;
use super::margins::pad;
use crate::math::gemm::{Matrix, MatrixMut, Right, Step, multiply_on, steps_at};
use crate::math::weights::{Form, derived};
use crate::nn::window::Window;
use crate::support::lanes::{LANES, zip};
use crate::support::prelude::*;
use crate::support::{pieces, pieces_with_scratch, rows_piece};

const POINTS: usize = 16;
/// With fewer channels the transforms take more than they save, and with fewer squares reading the
/// larger filter does.
const MIN_CHANNELS: usize = 32;
const MIN_SQUARES: usize = 24;
/// The elements of a round's points, which should stay in the second caches.
const ROUND_ELEMENTS: usize = 1 << 18;
/// A round has at least this many squares, which pay for reading the filter.
const ROUND_SQUARES: usize = 96;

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

        let all = window.batch * self.lines;
        let squares = ROUND_SQUARES.max(ROUND_ELEMENTS / POINTS / self.channels.max(*filters));
        let round = all.div_ceil((all * self.squares / squares).clamp(1, all));
        for first in (0..all).step_by(round) {
            let lines = first..all.min(first + round);
            let count = lines.len() * self.squares;
            let points = self.transform_input(context, x.as_slice()?, &padded, first, count)?;
            let points = Matrix::new(points.as_slice()?, count, self.square_stride());
            let mut products = context.allocate(DType::F32, [POINTS, count, *filters])?;
            let pool = context.pool();
            pieces(pool, products.as_mut_slice()?, count * filters, &|start, product| {
                let point = start / product.len();
                let a = points.slice_columns(point * self.channels..(point + 1) * self.channels);
                let b = Packed::new(&weights[point * room..], self.channels, *filters);
                multiply_on(pool, product, a, Right::Packed(b), &[]);
            });
            self.transform_output(context, products.as_slice()?, lines, y, steps)?;
        }
        Ok(())
    }

    /// A packed matrix for each point.
    fn transform_filter(&self, context: &Context, filter: &[f32]) -> Result<Tensor> {
        const WEIGHTS: [[f32; 3]; 4] =
            [[1.0, 0.0, 0.0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0.0, 0.0, 1.0]];
        let len = self.channels * self.conv.filters;
        let room = Packed::<f32>::room(self.channels, self.conv.filters);
        let mut packed = context.allocate(DType::F32, [POINTS, room])?;
        pieces_with_scratch(context, packed.as_mut_slice()?, room, len, &|start, packed, sums| {
            let point = start / room;
            sums.fill(0.0);
            for (tap, values) in filter.chunks_exact(len).enumerate() {
                let weight = WEIGHTS[point / 4][tap / 3] * WEIGHTS[point % 4][tap % 3];
                if weight != 0.0 {
                    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * value);
                }
            }
            Packed::pack(Matrix::new(sums, self.channels, self.conv.filters), packed);
        })?;
        Ok(packed)
    }

    /// The points of `count` squares from the line `first` on. `window` lies inside `x`.
    fn transform_input(
        &self,
        context: &Context,
        x: &[f32],
        window: &Window,
        first: usize,
        count: usize,
    ) -> Result<Tensor> {
        let channels = self.channels;
        let row = window.axes[2].input * channels;
        let line = self.squares * self.square_stride();
        let mut points = context.allocate(DType::F32, [count, self.square_stride()])?;
        let transform = |start: usize, points: &mut [f32], mixed: &mut [f32]| {
            for (index, points) in (first + start / line..).zip(points.chunks_exact_mut(line)) {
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
        pieces_with_scratch(context, points.as_mut_slice()?, rows_piece(line, 2), row, &transform)?;
        Ok(points)
    }

    /// Writes the rows of `y` that belong to some lines, from the products of their points.
    fn transform_output(
        &self,
        context: &Context,
        products: &[f32],
        lines: std::ops::Range<usize>,
        y: &mut [f32],
        steps: &[Step<f32>],
    ) -> Result<()> {
        let filters = self.conv.filters;
        let [_, height, width] = self.conv.window.axes.map(|axis| axis.output);
        let first_row = |line: usize| line / self.lines * height + line % self.lines * 2;
        let first = first_row(lines.start);
        let row = width * filters;
        let point = products.len() / POINTS;
        let line = self.squares * filters;
        let ones = &vec![1.0; filters];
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
                // A stencil of one tap applies the steps.
                let taps = &[Tap { input: 0, weight: 0, rows: 0..width }];
                let steps = &steps_at(steps, index * width, 0);
                let stencil =
                    Stencil { input: pixels, stride: filters, weights: ones, taps, steps };
                stencil.write(&mut MatrixMut::new(y, width, filters));
            }
        };
        let y = &mut y[first * row..first_row(lines.end) * row];
        pieces_with_scratch(context, y, rows_piece(2 * row, 8), 6 * line, &transform)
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
