//! A row of a depthwise convolution's output, whose pixels are the rows of a matrix.
//!
//! A tile of pixels is summed in registers. For the common filters, each input vector is loaded
//! once and serves all the taps that fall on it.

use std::ops::Range;

use rondel_simd::Simd;

use crate::tile::{Step, Strip, Tile, unrolled};
use crate::vector::Vector;
use crate::{Float, MatrixMut};

/// The most pixels in a tile.
const PIXELS: usize = 8;

/// A row of the input, and the row of the filter that slides along it.
#[derive(Clone, Copy, Debug)]
pub struct Line {
    /// Where its first pixel is in the input.
    pub input: usize,
    /// Where its first tap is in the weights.
    pub weights: usize,
}

/// How a row of taps slides along a row of pixels. Tap `k` of output pixel `x` falls on the input
/// pixel `(first + x) * stride + k * dilation - margin`, and counts if there is one.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Slide {
    /// The pixels in a row of the input.
    pub pixels: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    pub margin: usize,
    pub first: usize,
}

/// The sums, over the lines and their taps in order, of input pixels times weights. Pixels and taps
/// have an element for each of the output's columns.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Stencil<'a, T> {
    pub input: &'a [T],
    pub weights: &'a [T],
    pub lines: &'a [Line],
    pub slide: Slide,
    /// They are applied in order.
    pub steps: &'a [Step<'a, T>],
}

impl<T: Float> Stencil<'_, T> {
    /// Sets `output` to the result. Panics unless the lines lie in the slices and the steps cover
    /// the output.
    #[inline]
    pub fn write(&self, output: &mut MatrixMut<T>) {
        T::stencil(Simd::best(), self, output);
    }
}

/// Requires `V`'s instruction set.
pub(crate) unsafe fn compute<V: Vector>(
    stencil: &Stencil<V::Lane>,
    output: &mut MatrixMut<V::Lane>,
) {
    let Slide { pixels, taps, stride, dilation, .. } = stencil.slide;
    let end =
        |start: usize, count: usize| count.saturating_mul(output.columns).saturating_add(start);
    for line in stencil.lines {
        assert!(end(line.input, pixels) <= stencil.input.len());
        assert!(end(line.weights, taps) <= stencil.weights.len());
    }
    assert!(stencil.steps.iter().all(|step| step.covers(output)));
    // SAFETY: the instruction set is the caller's, all that is read covers the output, and the
    // constants are the slide's.
    unsafe {
        match (taps, stride, dilation) {
            (3, 1, 1) => tiles::<V, 3, 1>(stencil, output),
            (5, 1, 1) => tiles::<V, 5, 1>(stencil, output),
            (7, 1, 1) => tiles::<V, 7, 1>(stencil, output),
            (3, 2, 1) => tiles::<V, 3, 2>(stencil, output),
            (5, 2, 1) => tiles::<V, 5, 2>(stencil, output),
            _ => tiles::<V, 1, 1>(stencil, output),
        }
    }
}

/// It takes `TAPS` taps at a time. Unless that is 1, it must be all of them, undilated, and `STRIDE`
/// must be the slide's.
///
/// Also requires `V`'s instruction set, and a stencil that [`compute`] has checked.
#[inline(always)]
#[allow(unsafe_op_in_unsafe_fn)] // It only passes that on.
unsafe fn tiles<V: Vector, const TAPS: usize, const STRIDE: usize>(
    stencil: &Stencil<V::Lane>,
    output: &mut MatrixMut<V::Lane>,
) {
    // The sums, the weights and the input must fit the registers.
    let width = V::PANEL / 2;
    let height = output.rows.div_ceil(output.rows.div_ceil(PIXELS).max(1)).max(1);
    V::enter(
        #[inline(always)]
        || {
            for first in (0..output.rows).step_by(height) {
                let rows = first..output.rows.min(first + height);
                for column in (0..output.columns).step_by(width) {
                    let strip = Strip {
                        output: output.start,
                        stride: output.stride,
                        column,
                        columns: width.min(output.columns - column),
                        accumulate: false,
                        steps: stencil.steps,
                    };
                    if const { V::WIDEST > 2 } && strip.columns > V::LANES {
                        sum::<V, TAPS, STRIDE, 2>(stencil, output.columns, &strip, &rows);
                    } else {
                        sum::<V, TAPS, STRIDE, 1>(stencil, output.columns, &strip, &rows);
                    }
                }
            }
        },
    );
}

/// Requires what [`tiles`] and [`Tile`] do, and 1 to [`PIXELS`] rows.
#[inline(always)]
#[allow(unsafe_op_in_unsafe_fn)] // All loads are of the strip's columns, in a line's taps and pixels.
#[allow(clippy::needless_range_loop)] // Constant ranges unroll, which keeps the arrays in registers.
unsafe fn sum<V: Vector, const TAPS: usize, const STRIDE: usize, const VECTORS: usize>(
    stencil: &Stencil<V::Lane>,
    channels: usize,
    strip: &Strip<V::Lane>,
    rows: &Range<usize>,
) {
    let slide = &stencil.slide;
    let load = Tile::<V, PIXELS, VECTORS>::load;
    let mut tile = Tile::<V, PIXELS, VECTORS>::new(rows.start, rows.end);
    // A pixel in the margin before the input wraps around, and so also lies beyond it.
    let origin = (slide.first + rows.start).wrapping_mul(slide.stride).wrapping_sub(slide.margin);
    let (step, groups) = if TAPS == 1 { (slide.stride, slide.taps) } else { (1, 1) };
    for line in stencil.lines {
        let input = stencil.input.as_ptr().wrapping_add(line.input + strip.column);
        for group in 0..groups {
            let taps = stencil.weights.as_ptr().add(line.weights + group * channels + strip.column);
            let mut weights = [tile.sums[0]; TAPS];
            for tap in 0..TAPS {
                weights[tap] = load(taps.add(tap * channels), strip.columns);
            }
            let mut pixel = origin.wrapping_add(group.wrapping_mul(slide.dilation));
            unrolled!(place, (PIXELS - 1) * STRIDE + TAPS, {
                if pixel < slide.pixels {
                    let values = load(input.add(pixel * channels), strip.columns);
                    for tap in 0..TAPS {
                        let distance = place.wrapping_sub(tap);
                        if distance.is_multiple_of(STRIDE) && distance / STRIDE < PIXELS {
                            let sums = &mut tile.sums[distance / STRIDE];
                            for at in 0..VECTORS {
                                sums[at] = values[at].mul_add(weights[tap][at], sums[at]);
                            }
                        }
                    }
                }
                pixel = pixel.wrapping_add(step);
            }, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19);
        }
    }
    tile.finish(strip);
}
