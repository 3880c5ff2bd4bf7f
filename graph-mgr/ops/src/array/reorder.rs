//! Transposing, reversing, rolling and tiling.

use super::join::concat;
use crate::support::args::{Ints, List};
use crate::support::copy::{Layout, Mover, extract, narrow, transpose};
use crate::support::prelude::*;

pub(super) fn define(ops: &mut Registry) {
    ops.define("Transpose(x: T, perm: Tperm) -> (y: T) { T: type, Tperm: type = int32 }", |_| {
        single(|context| {
            let x = context.input(0);
            let order = args::per_axis(context.input(1), "perm", x.rank())?;
            let order: List<usize> =
                order.iter().map(|&axis| args::axis(axis, x.rank())).collect::<Result<_>>()?;
            ensure!(
                (0..x.rank()).all(|axis| order.contains(&axis)),
                InvalidArgument,
                "{order:?} is not a permutation"
            );
            transpose(context, x, &order)
        })
    });
    ops.define("InvertPermutation(x: T) -> (y: T) { T: type = int32 }", |_| {
        single(|context| {
            let [len] = args::dims(context.input(0), "the permutation")?;
            let order = Ints::of(context.input(0))?;
            let mut inverse = List::from_elem(len, len);
            for at in 0..len {
                inverse[order.index(at, len)?] = at;
            }
            ensure!(
                !inverse.contains(&len),
                InvalidArgument,
                "{:#} is not a permutation",
                context.input(0)
            );
            args::size_vector(context, context.input(0).dtype(), &inverse)
        })
    });
    ops.define("Tile(input: T, multiples: Tmultiples) -> (output: T) { T: type, Tmultiples: type = int32 }", |_| {
        single(|context| {
            let x = context.input(0);
            let times = Shape::from_signed(&args::per_axis(context.input(1), "multiples", x.rank())?)?;
            let strides = Layout::dense(x.dims()).strides.into_iter().flat_map(|stride| [0, stride]).collect();
            let pairs = times.iter().zip(x.dims());
            let tiles = extract(
                context,
                x,
                &Layout { start: 0, strides },
                pairs.clone().flat_map(|(&a, &b)| [a, b]).collect(),
            )?;
            tiles.reshape(pairs.map(|(a, b)| a * b).collect::<Shape>())
        })
    });
    ops.define(
        "ReverseV2(tensor: T, axis: Tidx) -> (output: T) { Tidx: type = int32, T: type }",
        |_| {
            single(|context| {
                let axes = args::ints(context.input(1), "the axes")?;
                reverse(context, &args::axis_set(axes.into_iter(), context.input(0).rank())?)
            })
        },
    );
    ops.define("Reverse(tensor: T, dims: bool) -> (output: T) { T: type }", |_| {
        single(|context| {
            if context.input(0).rank() == 0 {
                return Ok(context.take_input(0));
            }
            args::expect_shape(context.input(1), "dims", &[context.input(0).rank()])?;
            reverse(context, context.input(1).as_slice()?)
        })
    });
    ops.define(
        "ReverseSequence(input: T, seq_lengths: Tlen) -> (output: T) \
         { seq_dim: int, batch_dim: int = 0, T: type, Tlen: type = int64 }",
        |spec| {
            let axes = [spec.attr("batch_dim")?, spec.attr("seq_dim")?];
            single(move |context| reverse_sequences(context, axes))
        },
    );
    ops.define(
        "Roll(input: T, shift: Tshift, axis: Taxis) -> (output: T) { T: type, Tshift: type, Taxis: type }",
        |_| {
            single(|context| {
                let mut x = context.take_input(0);
                let shifts = args::ints(context.input(1), "shift")?;
                for (shift, axis) in shifts.iter().zip(args::per_axis(context.input(2), "axis", shifts.len())?) {
                    let at = args::axis(axis, x.rank())?;
                    let tail = shift.rem_euclid(x.dims()[at].max(1) as i64) as usize;
                    let head = x.dims()[at] - tail;
                    x = concat(
                        context,
                        &[&narrow(context, &x, at, head, tail)?, &narrow(context, &x, at, 0, head)?],
                        axis,
                    )?;
                }
                Ok(x)
            })
        },
    );
}

fn reverse(context: &Context, flipped: &[bool]) -> Result<Tensor> {
    let x = context.input(0);
    let mut layout = Layout::dense(x.dims());
    for axis in (0..x.rank()).filter(|&axis| flipped[axis]) {
        layout.flip(axis, x.dims()[axis]);
    }
    extract(context, x, &layout, x.shape().clone())
}

fn reverse_sequences(context: &Context, axes: [i64; 2]) -> Result<Tensor> {
    let x = context.input(0);
    let batch = args::axis(axes[0], x.rank())?;
    let sequence = args::axis(axes[1], x.rank())?;
    ensure!(batch != sequence, InvalidArgument, "batch_dim and seq_dim are the same axis");
    args::expect_shape(context.input(1), "seq_lengths", &[x.dims()[batch]])?;
    let lengths = Ints::of(context.input(1))?;
    let mut output = x.clone();
    let mut dims = x.shape().clone();
    let mut mover = Mover::new(&mut output, x)?;
    for item in 0..lengths.len() {
        dims[batch] = 1;
        dims[sequence] = lengths.index(item, x.dims()[sequence] + 1)?;
        let mut to = Layout::dense(x.dims());
        to.skip(batch, item);
        let mut from = to.clone();
        from.flip(sequence, dims[sequence]);
        mover.copy(&to, &from, &dims);
    }
    Ok(output)
}
