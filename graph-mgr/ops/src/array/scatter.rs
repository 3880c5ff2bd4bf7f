//! Writing elements by index. Where indices repeat, updates apply in order.

use super::gather::Points;
use crate::support::args::Ints;
use crate::support::combine::{Combine, Combiner};
use crate::support::copy::{Mover, expand, filled, zeros};
use crate::support::prelude::*;

/// The ways in which the ops on [`Points`] combine, by the ending of their names.
pub(crate) const POINT_KINDS: [(&str, Combine); 5] = [
    ("Update", Combine::Update),
    ("Add", Combine::Add),
    ("Sub", Combine::Sub),
    ("Min", Combine::Min),
    ("Max", Combine::Max),
];

pub(super) fn define(ops: &mut Registry) {
    let tail = "-> (output: T) { T: type, Tindices: type, bad_indices_policy: string = '' }";
    ops.define(
        &format!("ScatterNd(indices: Tindices, updates: T, shape: Tindices) {tail}"),
        |spec| {
            let lenient = Points::lenient(spec)?;
            single(move |context| {
                let mut output =
                    zeros(context, context.input(1).dtype(), args::shape(context.input(2))?)?;
                scatter_points(
                    &mut output,
                    context.input(0),
                    context.input(1),
                    Combine::Add,
                    lenient,
                )
                .map(|()| output)
            })
        },
    );
    for (kind, combine) in POINT_KINDS {
        ops.define(
            &format!("TensorScatter{kind}(tensor: T, indices: Tindices, updates: T) {tail}"),
            move |spec| {
                let lenient = Points::lenient(spec)?;
                single(move |context| {
                    let mut output = context.take_input(0);
                    scatter_points(
                        &mut output,
                        context.input(1),
                        context.input(2),
                        combine,
                        lenient,
                    )
                    .map(|()| output)
                })
            },
        );
    }
    ops.define(
        "SparseToDense(sparse_indices: Tindices, output_shape: Tindices, sparse_values: T, default_value: T) \
         -> (dense: T) { validate_indices: bool = true, T: type, Tindices: type }",
        |spec| {
            let ordered = spec.attr("validate_indices")?;
            single(move |context| sparse_to_dense(context, ordered))
        },
    );
    for name in ["DynamicStitch", "ParallelDynamicStitch"] {
        ops.define(
            &format!("{name}(indices: N*int32, data: N*T) -> (merged: T) {{ N: int, T: type }}"),
            |_| single(stitch),
        );
    }
}

/// With `ordered`, the points must rise in row-major order, so that none repeats.
fn sparse_to_dense(context: &mut Context, ordered: bool) -> Result<Tensor> {
    let indices = context.take_input(0);
    let shape = args::shape(context.input(1))?;
    let count = indices.dims().first().copied().unwrap_or(1);
    let indices = indices.reshape([count, shape.rank()])?;
    let values = context.input(2);
    args::expect_shape(
        values,
        "the values",
        if values.rank() == 0 { &[] } else { &indices.dims()[..1] },
    )?;
    if ordered {
        let coordinates = Ints::of(&indices)?;
        let point =
            |at: usize| (at * shape.rank()..(at + 1) * shape.rank()).map(|at| coordinates.get(at));
        if let Some(at) = (1..count).find(|&at| point(at).le(point(at - 1))) {
            bail!(
                InvalidArgument,
                "indices[{at}] = {:?} repeats or is out of order",
                Vec::from_iter(point(at))
            );
        }
    }
    let values = expand(context, values, &[count].into())?;
    let mut output = filled(context, shape, context.input(3))?;
    update_points(&mut output, &indices, &values, Combine::Update, false).map(|()| output)
}

/// Updates the runs that `indices` name. A wrong index changes nothing.
pub(crate) fn scatter_points(
    target: &mut Tensor,
    indices: &Tensor,
    updates: &Tensor,
    combine: Combine,
    lenient: bool,
) -> Result<()> {
    args::expect_rank(target, "the target", 1)?;
    args::expect_rank(updates, "the updates", 1)?;
    let shape = target.shape();
    let stray =
        (indices.is_empty() != updates.is_empty()) || target.is_empty() && !indices.is_empty();
    ensure!(
        !stray,
        InvalidArgument,
        "the indices {} and updates {} do not fit {shape}",
        indices.shape(),
        updates.shape()
    );
    // A vector holds points of one coordinate each.
    let indices = &if indices.rank() == 1 {
        indices.clone().reshape([indices.len(), 1])?
    } else {
        indices.clone()
    };
    update_points(target, indices, updates, combine, lenient)
}

fn update_points(
    target: &mut Tensor,
    indices: &Tensor,
    updates: &Tensor,
    combine: Combine,
    lenient: bool,
) -> Result<()> {
    let shape = target.shape().clone();
    let points = Points::new(indices, &shape, lenient)?;
    args::expect_shape(updates, "the updates", &points.shape)?;
    (0..points.count).try_for_each(|point| points.start(point).map(drop))?;
    let mut combiner = Combiner::new(combine, target, updates)?;
    for point in 0..points.count {
        if let Some(start) = points.start(point)? {
            combiner.run(start, point * points.width, points.width);
        }
    }
    Ok(())
}

/// Updates the rows that input 1 names by input 2, which holds rows or one scalar. A wrong index
/// changes nothing.
pub(crate) fn scatter_rows(context: &Context, target: &mut Tensor, combine: Combine) -> Result<()> {
    args::expect_rank(target, "the variable", 1)?;
    let indices = context.input(1);
    let updates = context.input(2);
    let rows = target.dims()[0];
    let width = target.dims()[1..].iter().product();
    let shape = args::joined(&[indices.dims(), &target.dims()[1..]])?;
    let updates = if updates.rank() == 0 { &expand(context, updates, &shape)? } else { updates };
    args::expect_shape(updates, "the updates", &shape)?;
    let indices = Ints::of(indices)?;
    (0..indices.len()).try_for_each(|at| indices.index(at, rows).map(drop))?;
    let mut combiner = Combiner::new(combine, target, updates)?;
    for (at, row) in indices.iter().enumerate() {
        combiner.run(row as usize * width, at * width, width);
    }
    Ok(())
}

fn stitch(context: &mut Context) -> Result<Tensor> {
    let count = context.input_count() / 2;
    let mut rows = 0;
    ensure!(count > 0, InvalidArgument, "there is nothing to stitch");
    let run = context.input(count).dims().get(context.input(0).rank()..).unwrap_or_default();
    for indices in context.inputs().take(count) {
        rows = Ints::of(indices)?.iter().fold(rows, |rows, index| rows.max(index + 1));
    }
    let mut output =
        zeros(context, context.input(count).dtype(), args::joined(&[&[rows as usize], run])?)?;
    for (indices, data) in context.inputs().zip(context.inputs().skip(count)) {
        args::expect_shape(data, "the data", &args::joined(&[indices.dims(), run])?)?;
        let indices = Ints::of(indices)?;
        let width = run.iter().product();
        let mut mover = Mover::new(&mut output, data)?;
        for at in 0..indices.len() {
            mover.run(indices.index(at, rows as usize)? * width, at * width, width);
        }
    }
    Ok(output)
}
