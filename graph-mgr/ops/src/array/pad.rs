//! Padding with a constant or with a mirror image.

use super::join::concat;
use crate::support::combine::{Combine, combine_all};
use crate::support::copy::{Layout, Mover, blank, extract, filled, narrow};
use crate::support::prelude::*;

pub(super) fn define(ops: &mut Registry) {
    let inputs = "input: T, paddings: Tpaddings";
    let attrs = "T: type, Tpaddings: type = int32";
    for (name, value) in [("Pad", ""), ("PadV2", ", constant_values: T")] {
        ops.define(&format!("{name}({inputs}{value}) -> (output: T) {{ {attrs} }}"), |_| {
            single(|context| {
                let margins = args::margins(context.input(1), "paddings", context.input(0).rank())?;
                pad(context, context.input(0), &margins, context.inputs().nth(2))
            })
        });
    }
    type Along = fn(&Context, &Tensor, usize, [usize; 2], usize) -> Result<Tensor>;
    for (name, along) in [("MirrorPad", mirror as Along), ("MirrorPadGrad", fold_back)] {
        ops.define(
            &format!("{name}({inputs}) -> (output: T) {{ {attrs}, mode: string }}"),
            move |spec| {
                // How many elements at the edge the mirror leaves out.
                let edge = match spec.attr("mode")? {
                    "REFLECT" => 1,
                    "SYMMETRIC" => 0,
                    other => bail!(
                        InvalidArgument,
                        "the mode must be REFLECT or SYMMETRIC, not {other:?}"
                    ),
                };
                single(move |context| {
                    let margins =
                        args::margins(context.input(1), "paddings", context.input(0).rank())?;
                    margins.into_iter().enumerate().try_fold(
                        context.take_input(0),
                        |x, (axis, margins)| match margins {
                            [0, 0] => check_mirror(x.dims()[axis], margins, edge).map(|()| x),
                            _ => along(context, &x, axis, margins, edge),
                        },
                    )
                })
            },
        );
    }
}

/// Surrounds `x` with `value`, or with zeros.
pub(super) fn pad(
    context: &Context,
    x: &Tensor,
    margins: &[[usize; 2]],
    value: Option<&Tensor>,
) -> Result<Tensor> {
    let shape: Shape =
        x.dims().iter().zip(margins).map(|(size, [before, after])| before + size + after).collect();
    if shape == *x.shape() {
        return Ok(x.clone());
    }
    let mut output = match value {
        Some(value) => filled(context, shape.clone(), value)?,
        None => blank(context, x.dtype(), shape.clone())?,
    };
    if output.is_empty() {
        return Ok(output);
    }
    // The slabs lie along the outermost axis that has several.
    let axis = shape.iter().position(|&size| size > 1).unwrap_or(0);
    let slab = output.len() / shape[axis];
    let before = margins[axis][0];
    Mover::new(&mut output, x)?.by_slabs(context.pool(), slab, &|slabs, mover| {
        if value.is_none() {
            mover.clear();
        }
        let inside = slabs.start.max(before)..slabs.end.min(before + x.dims()[axis]);
        let mut to = Layout::dense(&shape);
        for (other, [margin, _]) in margins.iter().enumerate() {
            to.skip(other, if other == axis { inside.start - slabs.start } else { *margin });
        }
        let mut from = Layout::dense(x.dims());
        from.skip(axis, inside.start - before);
        let mut dims = x.shape().clone();
        dims[axis] = inside.len();
        mover.copy(&to, &from, &dims);
    });
    Ok(output)
}

/// The part `start..start + len` of an axis, backwards.
fn flipped(context: &Context, x: &Tensor, axis: usize, start: usize, len: usize) -> Result<Tensor> {
    let mut layout = Layout::dense(x.dims());
    let mut shape = x.shape().clone();
    layout.skip(axis, start);
    layout.flip(axis, len);
    shape[axis] = len;
    extract(context, x, &layout, shape)
}

fn check_mirror(size: usize, [before, after]: [usize; 2], edge: usize) -> Result<()> {
    ensure!(
        before.max(after) + edge <= size,
        InvalidArgument,
        "cannot mirror {before} and {after} of {size} elements"
    );
    Ok(())
}

fn mirror(
    context: &Context,
    x: &Tensor,
    axis: usize,
    [before, after]: [usize; 2],
    edge: usize,
) -> Result<Tensor> {
    let size = x.dims()[axis];
    check_mirror(size, [before, after], edge)?;
    let head = flipped(context, x, axis, edge, before)?;
    let tail = flipped(context, x, axis, size - edge - after, after)?;
    concat(context, &[&head, x, &tail], axis as i64)
}

/// Adds the margins to the elements that they mirror.
fn fold_back(
    context: &Context,
    x: &Tensor,
    axis: usize,
    [before, after]: [usize; 2],
    edge: usize,
) -> Result<Tensor> {
    let size = x.dims()[axis].saturating_sub(before + after);
    check_mirror(size, [before, after], edge)?;
    let mut sum = narrow(context, x, axis, before, size)?;
    for (start, len, lands_at) in [(0, before, edge), (before + size, after, size - edge - after)] {
        let mut margins = args::List::from_elem([0, 0], x.rank());
        margins[axis] = [lands_at, size - lands_at - len];
        combine_all(
            Combine::Add,
            &mut sum,
            &pad(context, &flipped(context, x, axis, start, len)?, &margins, None)?,
        )?;
    }
    Ok(sum)
}
