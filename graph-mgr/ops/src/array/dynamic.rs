//! Reading and writing at places that a step computes, and converting such places.

use crate::support::args::{Ints, List};
use crate::support::combine::{Combine, Combiner};
use crate::support::copy::{Layout, Mover, extract, take_rows, zeros};
use crate::support::prelude::*;

pub(super) fn define(ops: &mut Registry) {
    ops.define(
        "XlaDynamicSlice(input: T, start_indices: Tindices, size_indices: Tindices) \
         -> (output: T) { T: type, Tindices: type }",
        |_| {
            single(|context| {
                let x = context.input(0);
                let shape = args::shape(context.input(2))?;
                extract(context, x, &clamped_box(x, &shape, context.input(1))?, shape)
            })
        },
    );
    ops.define(
        "XlaDynamicUpdateSlice(input: T, update: T, indices: Tindices) -> (output: T) \
         { T: type, Tindices: type }",
        |_| {
            single(|context| {
                let mut x = context.take_input(0);
                let update = context.input(1);
                let layout = clamped_box(&x, update.dims(), context.input(2))?;
                Mover::new(&mut x, update)?.copy(
                    &layout,
                    &Layout::dense(update.dims()),
                    update.dims(),
                );
                Ok(x)
            })
        },
    );
    for (name, combine) in
        [("Update", Combine::Update), ("Add", Combine::Add), ("Sub", Combine::Sub)]
    {
        let signature = format!("Inplace{name}(x: T, i: int32, v: T) -> (y: T) {{ T: type }}");
        ops.define(&signature, move |_| single(move |context| update_rows(context, combine)));
    }
    ops.define(
        "UnravelIndex(indices: Tidx, dims: Tidx) -> (output: Tidx) { Tidx: type = int32 }",
        |_| single(|context| unravel(context)),
    );
    ops.define("Diag(diagonal: T) -> (output: T) { T: type }", |_| {
        single(|context| {
            let x = context.input(0);
            args::expect_rank(x, "the diagonal", 1)?;
            let mut output = zeros(context, x.dtype(), args::joined(&[x.dims(), x.dims()])?)?;
            Mover::new(&mut output, x)?.copy(
                &diagonal(x.len()),
                &Layout::dense(&[x.len()]),
                &[x.len()],
            );
            Ok(output)
        })
    });
    ops.define("DiagPart(input: T) -> (diagonal: T) { T: type }", |_| {
        single(|context| {
            let x = context.input(0);
            let (first, second) = x.dims().split_at(x.rank() / 2);
            ensure!(first == second, InvalidArgument, "{} has no diagonal", x.shape());
            let len = first.iter().product();
            extract(context, x, &diagonal(len), [len].into())?.reshape(first)
        })
    });
    ops.define(
        "DataFormatVecPermute(x: T) -> (y: T) { T: type = int32, src_format: string = 'NHWC', \
         dst_format: string = 'NCHW' }",
        |spec| {
            let [from, to] = formats(spec)?;
            single(move |context| {
                let x = context.input(0);
                args::expect_rank(x, "the input", 1)?;
                let is_kept = |axis: &&u8| x.dims()[0] == from.len() || !b"NC".contains(axis);
                let [from, to] =
                    [&from, &to].map(|format| Vec::from_iter(format.iter().filter(is_kept)));
                let fits = x.dims() == [from.len()] || x.dims() == [from.len(), 2];
                ensure!(fits, InvalidArgument, "the shape {} does not fit the format", x.shape());
                take_rows(context, x, &positions(&to, &from))
            })
        },
    );
    ops.define(
        "DataFormatDimMap(x: T) -> (y: T) { T: type = int32, src_format: string = 'NHWC', \
         dst_format: string = 'NCHW' }",
        |spec| {
            let [from, to] = formats(spec)?;
            let map = positions(&from, &to);
            single(move |context| {
                let x = context.input(0);
                let axes = Ints::of(x)?;
                let mut mapped =
                    axes.iter().map(|axis| map[axis.rem_euclid(map.len() as i64) as usize] as i64);
                args::int_tensor(context, x.dtype(), x.shape().clone(), &mut mapped)
            })
        },
    );
}

/// A box of `dims` in `x`, moved as far as it must be to lie inside.
fn clamped_box(x: &Tensor, dims: &[usize], starts: &Tensor) -> Result<Layout> {
    let fits =
        dims.len() == x.rank() && dims.iter().zip(x.dims()).all(|(part, whole)| part <= whole);
    ensure!(fits, InvalidArgument, "{} does not fit into {}", Shape::from(dims), x.shape());
    let mut layout = Layout::dense(x.dims());
    for (axis, start) in args::per_axis(starts, "the indices", x.rank())?.into_iter().enumerate() {
        layout.skip(axis, (start.max(0) as usize).min(x.dims()[axis] - dims[axis]));
    }
    Ok(layout)
}

fn diagonal(len: usize) -> Layout {
    Layout { start: 0, strides: List::from_elem(len as isize + 1, 1) }
}

/// Rows are counted round, so that any index is valid.
fn update_rows(context: &mut Context, combine: Combine) -> Result<Tensor> {
    let mut x = context.take_input(0);
    args::expect_rank(&x, "x", 1)?;
    let [count] = args::dims(context.input(1), "i")?;
    args::expect_shape(context.input(2), "v", &args::joined(&[&[count], &x.dims()[1..]])?)?;
    let [_, rows, width] = args::around(x.dims(), 0);
    if !x.is_empty() {
        let mut combiner = Combiner::new(combine, &mut x, context.input(2))?;
        for (at, row) in Ints::of(context.input(1))?.iter().enumerate() {
            combiner.run(row.rem_euclid(rows as i64) as usize * width, at * width, width);
        }
    }
    Ok(x)
}

fn unravel(context: &Context) -> Result<Tensor> {
    let indices = args::ints(context.input(0), "the indices")?;
    args::dims::<1>(context.input(1), "dims")?;
    let dims = args::shape(context.input(1))?;
    let count = dims.checked_elements()? as i64;
    let fits = count > 0 && !indices.is_empty() && indices.iter().all(|&index| index < count);
    ensure!(fits, InvalidArgument, "the indices must be positions in the shape {dims}");
    let strides = Layout::dense(&dims).strides;
    let mut coordinates = dims.iter().zip(strides).flat_map(|(&size, stride)| {
        indices.iter().map(move |index| index.rem_euclid(count) / stride as i64 % size as i64)
    });
    let shape = args::joined(&[&[dims.rank()], context.input(0).dims()])?;
    args::int_tensor(context, context.input(0).dtype(), shape, &mut coordinates)
}

fn formats(spec: &KernelSpec) -> Result<[Vec<u8>; 2]> {
    let from = spec.attr::<&[u8]>("src_format")?;
    let to = spec.attr::<&[u8]>("dst_format")?;
    let is_once_in =
        |format: &[u8], axis| format.iter().filter(|&other| other == axis).count() == 1;
    let is_permutation = from.len() == to.len()
        && from.iter().all(|axis| is_once_in(from, axis) && is_once_in(to, axis));
    ensure!(
        is_permutation && (4..=5).contains(&from.len()),
        InvalidArgument,
        "the formats must be two orders of the same 4 or 5 axes"
    );
    Ok([from.into(), to.into()])
}

/// Where each of `items` is in `list`.
fn positions<T: PartialEq>(items: &[T], list: &[T]) -> Vec<usize> {
    items.iter().filter_map(|item| list.iter().position(|other| other == item)).collect()
}
