//! The gradients of convolutions as matrix products.
//!
//! A tile of output pixels at a time has its windows copied out as *patches*, the rows of a matrix
//! that is multiplied. So scratch memory stays near the size of the second cache, whatever the input's
//! size.

use rondel_gemm::multiply;

use super::depthwise;
use super::geometry::Conv;
use crate::math::gemm::{Matrix, MatrixMut};
use crate::nn::window::Window;
use crate::support::args::List;
use crate::support::number::Real;
use crate::support::pieces_with_scratch;
use crate::support::prelude::*;

/// The elements in a tile of patches, and the fewest pixels that pay for reading the filter once.
const TILE_ELEMENTS: usize = 1 << 16;
const TILE_PIXELS: usize = 96;
/// The filter's gradient is summed in at most this many parts, which may run in parallel.
const FILTER_PARTS: usize = 8;

/// Copies between slices of one length, which is not zero. A short one takes two moves that may
/// overlap, and no call.
#[inline(always)]
fn copy_run<T: Copy>(to: &mut [T], from: &[T]) {
    macro_rules! both_ends {
        ($len:literal) => {{
            to[..$len].copy_from_slice(&from[..$len]);
            to[from.len() - $len..from.len()].copy_from_slice(&from[from.len() - $len..]);
        }};
    }
    match from.len() {
        33.. => to.copy_from_slice(from),
        16.. => both_ends!(16),
        8.. => both_ends!(8),
        4.. => both_ends!(4),
        2.. => both_ends!(2),
        _ => to[0] = from[0],
    }
}

impl Conv {
    /// The length of a patch, and the pixels in a tile out of `pixels`.
    fn sizes(&self, pixels: usize) -> (usize, usize) {
        let patch = self.window.taps() * (self.window.channels / self.groups);
        let tiles = (pixels / TILE_PIXELS.max(TILE_ELEMENTS / patch)).max(1);
        (patch, pixels.div_ceil(tiles))
    }

    /// A group's columns of a matrix with a column for each output channel.
    fn columns<'a, T>(&self, matrix: &'a [T], group: usize) -> Matrix<'a, T> {
        let width = self.filters / self.groups;
        Matrix::new(matrix, matrix.len() / self.filters, self.filters)
            .slice_columns(group * width..(group + 1) * width)
    }

    /// As [`columns`](Self::columns), for writing.
    fn columns_mut<'a, T>(&self, matrix: &'a mut [T], group: usize) -> MatrixMut<'a, T> {
        let rows = matrix.len() / self.filters;
        let width = self.filters / self.groups;
        let mut matrix = MatrixMut::new(matrix, rows, self.filters);
        matrix.split_off_columns(group * width);
        matrix.split_off_columns(width)
    }

    /// Visits the runs that the patch at a position takes from the input: the start of each in
    /// both, and its length.
    #[inline(always)]
    pub fn runs(
        &self,
        window: &Window,
        position: [usize; 4],
        group: usize,
        depth: usize,
        mut visit: impl FnMut(usize, usize, usize),
    ) {
        let dilation = window.axes[2].dilation;
        window.lines(position, |tap, pixel, count| {
            let (runs, len) =
                if self.groups == 1 && dilation == 1 { (1, count * depth) } else { (count, depth) };
            for run in 0..runs {
                visit(
                    (tap + run) * depth,
                    (pixel + run * dilation) * window.channels + group * depth,
                    len,
                );
            }
        });
    }

    /// The patches of some pixels, in `scratch` unless the input already is that matrix.
    pub fn patches<'a, T: Real>(
        &self,
        x: &'a [T],
        first: usize,
        pixels: usize,
        group: usize,
        scratch: &'a mut [T],
    ) -> Matrix<'a, T> {
        let window = &self.window;
        let depth = self.window.channels / self.groups;
        if window.is_pointwise() {
            let all = Matrix::new(&x[first * window.channels..], pixels, window.channels);
            return all.slice_columns(group * depth..(group + 1) * depth);
        }
        let taps = window.taps();
        let step = window.step();
        let patch = taps * depth;
        window.spans(first, pixels, |index, position, count| {
            let patches = &mut scratch[index * patch..][..count * patch];
            if window.taps_inside(position) < taps {
                patches.fill(T::ZERO);
            }
            self.runs(window, position, group, depth, |to, from, len| {
                for at in 0..count {
                    copy_run(&mut patches[at * patch + to..][..len], &x[at * step + from..][..len]);
                }
            });
        });
        Matrix::new(scratch, pixels, patch)
    }

    pub fn input_gradient<T: Real>(
        &self,
        context: &Context,
        filter: &[T],
        dy: &[T],
        dx: &mut [T],
    ) -> Result<()> {
        if self.is_depthwise() {
            depthwise::input_gradient(context.pool(), self, filter, dy, dx);
            return Ok(());
        }
        // Windows overlap, so a task takes whole items of the batch.
        let item = self.window.inputs() * self.window.channels;
        let outputs = self.window.outputs();
        let (patch, tile) = self.sizes(dy.len() / self.filters);
        let step = self.window.step();
        let depth = self.window.channels / self.groups;
        pieces_with_scratch(
            context.device(),
            dx,
            (tile / outputs).max(1) * item,
            tile.saturating_mul(patch),
            &|start, dx, scratch| {
                let first = start / item * outputs;
                let end = (start + dx.len()) / item * outputs;
                for (first, group) in (first..end)
                    .step_by(tile)
                    .flat_map(|at| (0..self.groups).map(move |group| (at, group)))
                {
                    let pixels = tile.min(end - first);
                    let dy =
                        self.columns(&dy[first * self.filters..][..pixels * self.filters], group);
                    let filter = self.columns(filter, group).transposed();
                    multiply(&mut MatrixMut::new(scratch, pixels, patch), dy, filter, false);
                    self.window.spans(first, pixels, |index, position, count| {
                        let mut runs = List::new();
                        self.runs(&self.window, position, group, depth, |from, to, len| {
                            runs.push((from, to - start, len));
                        });
                        for at in 0..count {
                            for &(from, to, len) in &runs {
                                let terms = &scratch[(index + at) * patch + from..][..len];
                                for (sum, &term) in
                                    dx[to + at * step..][..len].iter_mut().zip(terms)
                                {
                                    *sum += term;
                                }
                            }
                        }
                    });
                }
            },
        )
    }

    pub fn filter_gradient<T: Real>(
        &self,
        context: &Context,
        x: &[T],
        dy: &[T],
        gradient: &mut [T],
    ) -> Result<()> {
        let pixels = dy.len() / self.filters;
        let size = gradient.len();
        let (patch, tile) = self.sizes(pixels);
        let share = pixels.div_ceil(tile).div_ceil(FILTER_PARTS) * tile;
        let mut parts = context.zeros(T::DTYPE, [pixels.div_ceil(share), size])?;
        pieces_with_scratch(
            context.device(),
            parts.as_mut_slice()?,
            size,
            tile.saturating_mul(patch),
            &|start, sum, scratch| {
                let first = start / size * share;
                let end = pixels.min((start / size + 1) * share);
                if self.is_depthwise() {
                    return depthwise::filter_gradient(
                        self,
                        x,
                        first,
                        &dy[first * self.filters..end * self.filters],
                        sum,
                    );
                }
                for (first, group) in (first..end)
                    .step_by(tile)
                    .flat_map(|at| (0..self.groups).map(move |group| (at, group)))
                {
                    let pixels = tile.min(end - first);
                    let dy =
                        self.columns(&dy[first * self.filters..][..pixels * self.filters], group);
                    let patches = self.patches(x, first, pixels, group, scratch).transposed();
                    multiply(&mut self.columns_mut(sum, group), patches, dy, true);
                }
            },
        )?;
        for part in parts.as_slice::<T>()?.chunks_exact(size) {
            for (sum, &term) in gradient.iter_mut().zip(part) {
                *sum += term;
            }
        }
        Ok(())
    }
}
