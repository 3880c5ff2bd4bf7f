//! Convolutions in which each channel has filters of its own. They have too little to sum for a
//! matrix product.

use rondel_device::Pool;

use super::geometry::Conv;
use crate::nn::fused::Epilogue;
use crate::support::number::{Real, vectorize};
use crate::support::{pieces, rows_piece};

/// Adds the products of `a` and `b` to `sums`. The shortest of the three repeats each element
/// `times`.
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
    pool: &Pool,
    conv: &Conv,
    x: &[T],
    filter: &[T],
    y: &mut [T],
    epilogue: &Epilogue<T>,
) {
    let window = &conv.window;
    let channels = conv.groups;
    let filters = conv.filters;
    let times = filters / channels;
    pieces(pool, y, rows_piece(filters, window.taps() / 4), &|start, y| {
        let first = start / filters;
        if times == 1 {
            vectorize::<T>(
                #[inline(always)]
                || {
                    window.fold(x, Some(filter), first, y, T::ZERO, |sum, x, weight| {
                        sum + x * weight
                    });
                },
            );
        } else {
            y.fill(T::ZERO);
            window.each_pixel(first, y.len() / filters, |at, position| {
                let y = &mut y[at * filters..][..filters];
                window.each_tap(position, |tap, pixel| {
                    add_products(
                        y,
                        &x[pixel * channels..][..channels],
                        &filter[tap * filters..][..filters],
                        times,
                    );
                });
            });
        }
        epilogue.apply(start, y);
    });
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
