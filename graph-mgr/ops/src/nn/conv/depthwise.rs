//! Convolutions in which each channel has filters of its own. They have too little to sum for a
//! matrix product.

use rondel_device::Pool;
use rondel_gemm::{Line, Slide, Stencil};
use smallvec::SmallVec;

use super::geometry::Conv;
use crate::math::gemm::{MatrixMut, Step, steps_at};
use crate::nn::window::Axis;
use crate::support::copy::expand;
use crate::support::number::Real;
use crate::support::prelude::*;
use crate::support::{GRAIN, even_piece, pieces, rows_piece};

/// Adds the products of `a` and `b` to `sums`. The shorter of `sums` and `a` repeats each
/// element `times`.
#[inline(always)]
fn add_products<T: Real>(sums: &mut [T], a: &[T], b: &[T], times: usize) {
    if times == 1 {
        for at in 0..sums.len().min(a.len()).min(b.len()) {
            sums[at] += a[at] * b[at];
        }
    } else if sums.len() < b.len() {
        for at in 0..b.len() {
            sums[at / times] += a[at] * b[at];
        }
    } else {
        for at in 0..b.len() {
            sums[at] += a[at / times] * b[at];
        }
    }
}

pub(super) fn forward<T: Real>(
    context: &Context,
    conv: &Conv,
    x: &Tensor,
    weights: &[T],
    y: &mut [T],
    steps: &[Step<T>],
) -> Result<()> {
    let window = &conv.window;
    let filters = conv.filters;
    // Each filter gets an input channel of its own.
    let channels = x.clone().reshape([x.len(), 1])?;
    let x = expand(context, &channels, &[x.len(), filters / conv.groups].into())?;
    let x = x.as_slice()?;
    let width = &window.axes[2];
    let Axis { input: pixels, taps, stride, dilation, before: margin, .. } = *width;
    let slide = Slide { pixels, taps, stride, dilation, margin, first: 0 };
    // A line is cut only if it is long.
    let unit = if width.output * filters <= GRAIN { width.output * filters } else { filters };
    let piece = even_piece(context.pool(), y.len(), unit, window.taps() / 4);
    pieces(context.pool(), y, piece, &|start, y| {
        let mut pixel = start / filters;
        let pixels = y.len() / filters;
        let mut rest = MatrixMut::new(y, pixels, filters);
        let mut lines = SmallVec::<[Line; 8]>::new();
        while rest.rows() > 0 {
            let [item, z, y, first] = window.position(pixel);
            let mut line = rest.split_off_rows(width.output - first);
            lines.clear();
            window.rows([item, z, y], |tap, pixel| {
                lines.push(Line { input: pixel * filters, weights: tap * filters });
            });
            let slide = Slide { first, ..slide };
            let steps = &steps_at(steps, pixel, 0);
            Stencil { input: x, weights, lines: &lines, slide, steps }.write(&mut line);
            pixel += line.rows();
        }
    });
    Ok(())
}

pub(super) fn input_gradient<T: Real>(
    pool: &Pool,
    conv: &Conv,
    filter: &[T],
    dy: &[T],
    dx: &mut [T],
) {
    let window = &conv.window;
    let channels = conv.groups;
    let filters = conv.filters;
    let item = window.inputs() * channels;
    let outputs = window.outputs();
    pieces(pool, dx, rows_piece(item, window.taps()), &|start, dx| {
        let first = start / item * outputs;
        window.each_pixel(first, dx.len() / item * outputs, |at, position| {
            let dy = &dy[(first + at) * filters..][..filters];
            window.each_tap(position, |tap, pixel| {
                let dx = &mut dx[pixel * channels - start..][..channels];
                add_products(dx, dy, &filter[tap * filters..][..filters], filters / channels);
            });
        });
    });
}

/// Adds to `sums` what the output's pixels from `first` on contribute.
pub(super) fn filter_gradient<T: Real>(
    conv: &Conv,
    x: &[T],
    first: usize,
    dy: &[T],
    sums: &mut [T],
) {
    let window = &conv.window;
    let channels = conv.groups;
    let filters = conv.filters;
    window.each_pixel(first, dy.len() / filters, |at, position| {
        let dy = &dy[at * filters..][..filters];
        window.each_tap(position, |tap, pixel| {
            add_products(
                &mut sums[tap * filters..][..filters],
                &x[pixel * channels..][..channels],
                dy,
                filters / channels,
            );
        });
    });
}
