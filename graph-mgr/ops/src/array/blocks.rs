//! Moving blocks of space into the batch or the channels, and back.

use super::pad::pad;
use crate::nn::sliding::Format;
use crate::support::args::List;
use crate::support::copy::{Layout, extract, transpose};
use crate::support::prelude::*;

pub(super) fn define(ops: &mut Registry) {
    type Move = fn(&Context, &[i64], &Tensor) -> Result<Tensor>;
    for (name, margins, index, old_index, apply) in [
        ("SpaceToBatch", "paddings", "Tpaddings", "Tpaddings", space_to_batch as Move),
        ("BatchToSpace", "crops", "Tcrops", "Tidx", batch_to_space),
    ] {
        let tail =
            |index| format!("{margins}: {index}) -> (output: T) {{ T: type, {index}: type = int32");
        let signature = format!(
            "{name}ND(input: T, block_shape: Tblock_shape, {}, Tblock_shape: type = int32 }}",
            tail(index)
        );
        ops.define(&signature, move |_| {
            single(move |context| {
                apply(context, &args::ints(context.input(1), "block_shape")?, context.input(2))
            })
        });
        ops.define(
            &format!("{name}(input: T, {}, block_size: int }}", tail(old_index)),
            move |spec| {
                let block = spec.attr("block_size")?;
                single(move |context| {
                    args::dims::<4>(context.input(0), "the input")?;
                    apply(context, &[block; 2], context.input(1))
                })
            },
        );
    }
    for (name, to_depth) in [("SpaceToDepth", true), ("DepthToSpace", false)] {
        let attrs = "{ T: type, block_size: int, data_format: string = 'NHWC' }";
        ops.define(&format!("{name}(input: T) -> (output: T) {attrs}"), move |spec| {
            let block = block_shape(&[spec.attr("block_size")?; 2], 4)?[0];
            let format = Format::of(spec)?;
            single(move |context| {
                format.restore(
                    context,
                    shuffle_depth(context, format.read(context, 0)?, block, to_depth)?,
                )
            })
        });
    }
}

fn block_shape(sizes: &[i64], rank: usize) -> Result<Shape> {
    ensure!(
        sizes.iter().all(|&size| size > 0),
        InvalidArgument,
        "the block sizes {sizes:?} must be positive"
    );
    ensure!(
        sizes.len() < rank,
        InvalidArgument,
        "{rank} dimensions are too few for the blocks {sizes:?}"
    );
    Shape::from_signed(sizes)
}

/// Views `x` as `split`, reorders that, and views the result as `shape`.
fn regroup(
    context: &Context,
    x: Tensor,
    split: &[usize],
    order: &[usize],
    shape: Shape,
) -> Result<Tensor> {
    transpose(context, &x.reshape(split)?, order)?.reshape(shape)
}

fn shuffle_depth(context: &Context, x: Tensor, block: usize, to_depth: bool) -> Result<Tensor> {
    let [n, h, w, c] = args::dims(&x, "the input")?;
    let area = block * block;
    let fits = if to_depth { h % block == 0 && w % block == 0 } else { c % area == 0 };
    ensure!(fits, InvalidArgument, "blocks of {block} do not divide the shape {}", x.shape());
    let (split, shape) = if to_depth {
        (
            [n, h / block, block, w / block, block, c],
            [n, h / block, w / block, c.saturating_mul(area)],
        )
    } else {
        (
            [n, h, w, block, block, c / area],
            [n, h.saturating_mul(block), w.saturating_mul(block), c / area],
        )
    };
    regroup(context, x, &split, &[0, 1, 3, 2, 4, 5], shape.into())
}

fn space_to_batch(context: &Context, blocks: &[i64], paddings: &Tensor) -> Result<Tensor> {
    let x = context.input(0);
    let spatial = blocks.len();
    let blocks = block_shape(blocks, x.rank())?;
    let mut margins = args::margins(paddings, "paddings", spatial)?;
    margins.insert(0, [0, 0]);
    margins.resize(x.rank(), [0, 0]);
    let x = pad(context, x, &margins, None)?;
    let mut split = Shape::from([x.dims()[0]]);
    let mut shape = x.shape().clone();
    shape[0] = shape[0].saturating_mul(blocks.elements());
    for (size, &block) in shape[1..].iter_mut().zip(&*blocks) {
        ensure!(
            *size % block == 0,
            InvalidArgument,
            "the blocks {blocks} do not divide the padded {}",
            x.shape()
        );
        *size /= block;
        split.extend([*size, block]);
    }
    split.push(x.dims()[1 + spatial..].iter().product());
    let offsets = (0..spatial).map(|axis| 2 + 2 * axis);
    let cells = (0..=spatial).map(|axis| 1 + 2 * axis);
    regroup(context, x, &split, &offsets.chain([0]).chain(cells).collect::<List<_>>(), shape)
}

fn batch_to_space(context: &Context, blocks: &[i64], crops: &Tensor) -> Result<Tensor> {
    let x = context.input(0);
    let spatial = blocks.len();
    let blocks = block_shape(blocks, x.rank())?;
    let mut shape = x.shape().clone();
    ensure!(
        shape[0].is_multiple_of(blocks.elements()),
        InvalidArgument,
        "the blocks {blocks} do not divide the batch of {shape}"
    );
    shape[0] /= blocks.elements();
    let split =
        args::joined(&[&blocks, &shape[..=spatial], &[shape[1 + spatial..].iter().product()]])?;
    let pairs = (0..spatial).flat_map(|axis| [spatial + 1 + axis, axis]);
    let order: List<usize> = [spatial].into_iter().chain(pairs).chain([1 + 2 * spatial]).collect();
    for (size, block) in shape[1..].iter_mut().zip(&*blocks) {
        *size *= block;
    }
    let whole = regroup(context, x.clone(), &split, &order, shape.clone())?;
    let mut layout = Layout::dense(&shape);
    for (axis, [before, after]) in (1..).zip(args::margins(crops, "crops", spatial)?) {
        ensure!(
            before + after <= shape[axis],
            InvalidArgument,
            "the crops {crops:#} exceed {}",
            whole.shape()
        );
        shape[axis] -= before + after;
        layout.skip(axis, before);
    }
    extract(context, &whole, &layout, shape)
}
