//! A convolution as one matrix product, whose left operand is the input's windows where they lie.

use std::sync::OnceLock;

use rondel_gemm::Left;

use super::depthwise;
use super::geometry::Conv;
use super::margins::pad;
use crate::math::gemm::{Matrix, Right, Step, Tile, each_tile, multiply_on};
use crate::math::weights::Weights;
use crate::nn::window::Window;
use crate::support::number::Real;
use crate::support::prelude::*;

/// An input whose margins would make it this many times larger has its windows copied instead.
const MAX_GROWTH: usize = 8;

impl Conv {
    pub fn forward<T: Real>(
        &self,
        context: &Context,
        x: &Tensor,
        filter: &Tensor,
        y: &mut [T],
        steps: &[Step<T>],
    ) -> Result<()> {
        if y.is_empty() {
            return Ok(());
        }
        if self.is_depthwise() {
            return depthwise::forward(context, self, x, filter.as_slice()?, y, steps);
        }
        let window = &self.window;
        let x = x.as_slice::<T>()?;
        let matrix = Matrix::new(filter.as_slice()?, filter.len() / self.filters, self.filters);
        let weights = (self.groups == 1).then(|| Weights::new(context, filter, matrix));
        let right = weights.as_ref().map_or(Right::Matrix(matrix), Weights::right);
        if window.is_pointwise() && self.groups == 1 {
            let pixels = Matrix::new(x, y.len() / self.filters, window.channels);
            multiply_on(context.pool(), y, pixels, right, steps);
            return Ok(());
        }
        let padded = window.padded();
        if window.is_inside() {
            self.in_place(context, window, x, y, right, steps);
        } else if padded.inputs() / MAX_GROWTH <= window.inputs() && !x.is_empty() {
            let x = pad(context, window, &padded, x)?;
            self.in_place(context, &padded, x.as_slice()?, y, right, steps);
        } else {
            return self.by_patches(context, x, y, right, steps);
        }
        Ok(())
    }

    /// `window` must lie inside `x` everywhere.
    fn in_place<T: Real>(
        &self,
        context: &Context,
        window: &Window,
        x: &[T],
        y: &mut [T],
        right: Right<T>,
        steps: &[Step<T>],
    ) {
        let depth = window.channels / self.groups;
        let mut runs = Vec::new();
        let mut run_len = 0;
        self.runs(window, [0; 4], 0, depth, |_, from, len| {
            runs.push(from);
            run_len = len;
        });
        each_tile(context.pool(), y, right, &|tile| {
            let mut starts = Vec::with_capacity(tile.values.rows());
            window.spans(tile.row, tile.values.rows(), |_, position, len| {
                let first = window.origin(position) * window.channels;
                starts.extend((0..len).map(|at| first + at * window.step()));
            });
            while let Some((group, mut part)) = self.next_group(tile) {
                part.write(
                    Left::windows(&x[group * depth..], &starts, &runs, run_len),
                    right,
                    steps,
                );
            }
        });
    }

    fn by_patches<T: Real>(
        &self,
        context: &Context,
        x: &[T],
        y: &mut [T],
        right: Right<T>,
        steps: &[Step<T>],
    ) -> Result<()> {
        let device = context.device();
        let write = |tile: &mut Tile<T>| {
            let pixels = tile.values.rows();
            let mut scratch = device.allocate(T::DTYPE, [pixels, right.size()[0]].into())?;
            while let Some((group, mut part)) = self.next_group(tile) {
                let patches = self.patches(x, part.row, pixels, group, scratch.as_mut_slice()?);
                part.write(patches.into(), right, steps);
            }
            Ok(())
        };
        let failure = OnceLock::new();
        each_tile(context.pool(), y, right, &|tile| {
            if let Err(error) = write(tile) {
                _ = failure.set(error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Removes the columns of its first group from a tile, and returns that group with them.
    fn next_group<'a, T>(&self, tile: &mut Tile<'a, T>) -> Option<(usize, Tile<'a, T>)> {
        let width = self.filters / self.groups;
        let Tile { row, column, .. } = *tile;
        let values = tile.values.split_off_columns(width - column % width);
        tile.column += values.columns();
        (values.columns() > 0).then_some((column / width, Tile { row, column, values }))
    }
}
