//! Inputs with their margins written out.

use crate::nn::window::{Axis, Window};
use crate::support::number::Real;
use crate::support::prelude::*;
use crate::support::{pieces, rows_piece};

/// A copy of `x` with zeros wherever a window reaches beyond it, for which `padded` is the window.
pub(super) fn pad<T: Real>(
    context: &Context,
    window: &Window,
    padded: &Window,
    x: &[T],
) -> Result<Tensor> {
    let [depth, height, width] = window.axes;
    let [slices, lines, pixels] = padded.axes.map(|axis| axis.input);
    let channels = window.channels;
    let line = pixels * channels;
    let before = width.before * channels;
    let len = width.input * channels;
    let source = |axis: Axis, at: usize| at.checked_sub(axis.before).filter(|&at| at < axis.input);
    let mut output = context.allocate(T::DTYPE, [window.batch, padded.inputs(), channels])?;
    pieces(context.pool(), output.as_mut_slice()?, rows_piece(line, 4), &|start, values| {
        for (index, to) in (start / line..).zip(values.chunks_exact_mut(line)) {
            let item = index / lines / slices;
            match (source(depth, index / lines % slices), source(height, index % lines)) {
                (Some(z), Some(y)) => {
                    let from = ((item * depth.input + z) * height.input + y) * len;
                    to[..before].fill(T::ZERO);
                    to[before..][..len].copy_from_slice(&x[from..][..len]);
                    to[before + len..].fill(T::ZERO);
                }
                _ => to.fill(T::ZERO),
            }
        }
    });
    Ok(output)
}
