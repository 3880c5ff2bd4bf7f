//! Sums of rows that are weighted column by column, as a depthwise convolution's are.

use std::ops::Range;

use rondel_simd::Simd;

use crate::tile::{Step, Strip, Tile, unrolled};
use crate::vector::Vector;
use crate::{Float, MatrixMut};

/// The most rows in a tile.
const ROWS: usize = 8;

/// One term of a [`Stencil`].
#[derive(Clone, Debug)]
pub struct Tap {
    /// Where its factors start in the input, for the first of its rows.
    pub input: usize,
    /// Where they start in the weights.
    pub weight: usize,
    /// The rows that have it.
    pub rows: Range<usize>,
}

/// The matrix whose element is the sum, over its row's taps in order, of
/// `input[tap.input + (row - tap.rows.start) * stride + column] * weights[tap.weight + column]`.
#[derive(Clone, Copy, Debug)]
pub struct Stencil<'a, T> {
    /// The factors that differ between rows.
    pub input: &'a [T],
    /// From one row's part of the input to the next one's.
    pub stride: usize,
    /// The factors that the rows share.
    pub weights: &'a [T],
    /// The terms.
    pub taps: &'a [Tap],
    /// They are applied in order.
    pub steps: &'a [Step<'a, T>],
}

impl<T: Float> Stencil<'_, T> {
    /// Sets `output` to the result. Panics unless the factors and the steps cover it.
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
    for tap in stencil.taps.iter().filter(|tap| !tap.rows.is_empty()) {
        let last = (tap.rows.len() - 1).saturating_mul(stencil.stride).saturating_add(tap.input);
        assert!(last.saturating_add(output.columns) <= stencil.input.len());
        assert!(tap.weight.saturating_add(output.columns) <= stencil.weights.len());
    }
    assert!(stencil.steps.iter().all(|step| step.covers(output)));
    // The sums and the weights must fit the registers.
    let width = (V::WIDEST - 1) * V::LANES;
    let height = output.rows.div_ceil(output.rows.div_ceil(ROWS).max(1)).max(1);
    // SAFETY: the instruction set is the caller's, and all that is read covers the output.
    unsafe {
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
                        match strip.columns.div_ceil(V::LANES) {
                            _ if const { V::WIDEST == 2 } => sum::<V, 1>(stencil, &strip, &rows),
                            1 => sum::<V, 1>(stencil, &strip, &rows),
                            2 => sum::<V, 2>(stencil, &strip, &rows),
                            _ => sum::<V, 3>(stencil, &strip, &rows),
                        }
                    }
                }
            },
        );
    }
}

/// Requires what [`Tile`] does, 1 to [`ROWS`] rows, and a stencil that covers the strip.
#[inline(always)]
#[allow(unsafe_op_in_unsafe_fn)] // All loads are of the strip's columns, in a tap's own rows.
unsafe fn sum<V: Vector, const VECTORS: usize>(
    stencil: &Stencil<V::Lane>,
    strip: &Strip<V::Lane>,
    rows: &Range<usize>,
) {
    let mut tile = Tile::<V, ROWS, VECTORS>::new(rows.start, rows.end);
    for tap in stencil.taps {
        let first = tap.rows.start.max(rows.start);
        let end = tap.rows.end.min(rows.end);
        if first >= end {
            continue;
        }
        let present = (1u32 << (end - rows.start)) - (1 << (first - rows.start));
        let weights = stencil.weights.as_ptr().add(tap.weight + strip.column);
        let weights = Tile::<V, ROWS, VECTORS>::load(weights, strip.columns);
        let start = tap.input + (first - tap.rows.start) * stencil.stride + strip.column;
        let mut input = stencil.input.as_ptr().add(start);
        unrolled!(index in ROWS => {
            if present & (1 << index) != 0 {
                let inputs = Tile::<V, ROWS, VECTORS>::load(input, strip.columns);
                let sums = &mut tile.sums[index];
                unrolled!(at in VECTORS => { sums[at] = inputs[at].mul_add(weights[at], sums[at]) });
                input = input.wrapping_add(stencil.stride);
            }
        });
    }
    tile.finish(strip);
}
