//! Ops that move a sparse tensor's entries.

use rondel_ops::support::args::Ints;
use rondel_ops::support::combine::{Combine, Combiner};
use rondel_ops::support::copy::{Mover, take_rows, zeros};
use rondel_ops::support::prelude::*;

use crate::sparse::{Pattern, Sparse, concatenate};

pub fn define(ops: &mut Registry) {
    ops.define(
        "SparseReorder(input_indices: int64, input_values: T, input_shape: int64) \
         -> (output_indices: int64, output_values: T) { T: type }",
        |_| several(|context| Sparse::at(context, 0)?.sorted(context)?.into_outputs(context)),
    );
    ops.define(
        "SparseReshape(input_indices: int64, input_shape: int64, new_shape: int64) \
         -> (output_indices: int64, output_shape: int64)",
        |_| several(reshape),
    );
    ops.define(
        "SparseConcat(indices: N*int64, values: N*T, shapes: N*int64) \
         -> (output_indices: int64, output_values: T, output_shape: int64) { concat_dim: int, \
         N: int, T: type }",
        |spec| {
            let axis = spec.attr("concat_dim")?;
            several(move |context| concat(context, axis))
        },
    );
    ops.define(
        "SparseSlice(indices: int64, values: T, shape: int64, start: int64, size: int64) \
         -> (output_indices: int64, output_values: T, output_shape: int64) { T: type }",
        |_| {
            several(|context| {
                let sparse = Sparse::at(context, 0)?;
                let per_axis =
                    |input, what| args::per_axis(context.input(input), what, sparse.pattern.rank());
                slice(context, &sparse, &per_axis(3, "start")?, &per_axis(4, "size")?)
            })
        },
    );
    ops.define(
        "SparseSliceGrad(backprop_val_grad: T, input_indices: int64, input_start: int64, \
         output_indices: int64) -> (val_grad: T) { T: type }",
        |_| single(|context| slice_gradient(context)),
    );
    ops.define(
        "SparseSplit(split_dim: int64, indices: int64, values: T, shape: int64) \
         -> (output_indices: num_split*int64, output_values: num_split*T, \
         output_shape: num_split*int64) { num_split: int, T: type }",
        |spec| {
            let count = spec.attr("num_split")?;
            several(move |context| split(context, count))
        },
    );
    ops.define(
        "SparseFillEmptyRows(indices: int64, values: T, dense_shape: int64, default_value: T) \
         -> (output_indices: int64, output_values: T, empty_row_indicator: bool, \
         reverse_index_map: int64) { T: type }",
        |_| {
            several(|context| {
                let (filled, is_empty, places) =
                    fill_empty_rows(context, &Sparse::at(context, 0)?)?;
                let [indices, values, _] = filled.into_outputs(context)?;
                Ok([indices, values, is_empty, places])
            })
        },
    );
    ops.define(
        "RaggedFillEmptyRows(value_rowids: int64, values: T, nrows: int64, default_value: T) \
         -> (output_value_rowids: int64, output_values: T, empty_row_indicator: bool, \
         reverse_index_map: int64) { T: type }",
        |_| {
            several(|context| {
                let [count] = args::dims(context.input(0), "value_rowids")?;
                let indices = context.input(0).clone().reshape([count, 1])?;
                let shape = context.input(2).clone().reshape([1])?;
                let sparse = Sparse::new(context, [&indices, context.input(1), &shape])?;
                let (filled, is_empty, places) = fill_empty_rows(context, &sparse)?;
                let [rows, values, _] = filled.into_outputs(context)?;
                Ok([rows.reshape([values.len()])?, values, is_empty, places])
            })
        },
    );
    for signature in [
        "SparseFillEmptyRowsGrad(reverse_index_map: int64, grad_values: T) -> (d_values: T, \
         d_default_value: T) { T: type }",
        "RaggedFillEmptyRowsGrad(reverse_index_map: int64, grad_values: T) -> (d_values: T, \
         d_default_value: T) { T: type }",
    ] {
        ops.define(signature, |_| several(fill_gradient));
    }
}

fn reshape(context: &Context) -> Result<[Tensor; 2]> {
    let from = Pattern::read(context, context.input(0), context.input(1))?;
    args::dims::<1>(context.input(2), "the new shape")?;
    let mut shape = context.input(2).to_vec::<i64>()?;
    let product = |sizes: &[i64]| {
        sizes.iter().filter(|&&it| it != -1).try_fold(1i64, |all, &it| all.checked_mul(it))
    };
    let count = product(&from.shape);
    if let Some(open) = shape.iter().position(|&size| size == -1) {
        shape[open] = count
            .zip(product(&shape))
            .and_then(|(all, known)| all.checked_div(known))
            .unwrap_or(-1);
    }
    ensure!(
        shape.iter().all(|&size| size >= 0) && count.is_some() && product(&shape) == count,
        InvalidArgument,
        "cannot reshape {:?} to {:#}",
        from.shape,
        context.input(2)
    );
    let mut to = Pattern::empty(shape);
    let mut coordinates = vec![0; to.rank()];
    for index in from.indices() {
        ensure!(count > Some(0), InvalidArgument, "an empty shape has no entries");
        let steps = index.iter().zip(&from.shape);
        let mut rest =
            steps.fold(0i64, |offset, (&at, &size)| offset.wrapping_mul(size).wrapping_add(at));
        for axis in (0..to.rank()).rev() {
            coordinates[axis] = if axis > 0 { rest % to.shape[axis] } else { rest };
            rest /= to.shape[axis];
        }
        to.push(coordinates.iter().copied());
    }
    let [indices, _, shape] = to.with_values(context, false.into())?;
    Ok([indices, shape])
}

fn concat(context: &Context, axis: i64) -> Result<[Tensor; 3]> {
    let count = context.input_count() / 3;
    let read = |at| Sparse::new(context, [0, 1, 2].map(|part| context.input(part * count + at)));
    let parts = (0..count).map(read).collect::<Result<Vec<_>>>()?;
    let Some(first) = parts.first() else { bail!(InvalidArgument, "there is nothing to join") };
    let axis = args::axis(axis, first.pattern.rank())?;
    let mut pattern = Pattern::empty(first.pattern.shape.clone());
    pattern.shape[axis] = 0;
    for Sparse { pattern: part, .. } in &parts {
        let fits = part.rank() == pattern.rank()
            && (0..part.rank())
                .all(|other| other == axis || part.shape[other] == pattern.shape[other]);
        ensure!(
            fits,
            InvalidArgument,
            "cannot join {:?} and {:?}",
            first.pattern.shape,
            part.shape
        );
        let start = pattern.shape[axis];
        for index in part.indices() {
            pattern.push(
                (0..index.len())
                    .map(|at| index[at].wrapping_add(if at == axis { start } else { 0 })),
            );
        }
        pattern.shape[axis] = start.saturating_add(part.shape[axis]);
    }
    let values = Vec::from_iter(parts.iter().map(|part| &part.values));
    let values = concatenate(context, first.values.dtype(), &[], &values)?;
    Sparse { pattern, values }.sorted(context)?.into_outputs(context)
}

fn slice(context: &Context, sparse: &Sparse, starts: &[i64], sizes: &[i64]) -> Result<[Tensor; 3]> {
    let is_valid = starts.iter().chain(sizes).all(|&it| it >= 0);
    ensure!(is_valid, InvalidArgument, "a slice's start and size must not be negative");
    let bounds = sparse.pattern.shape.iter().zip(starts).zip(sizes);
    let mut pattern = Pattern::empty(
        bounds.map(|((whole, start), &size)| (whole - start).clamp(0, size)).collect(),
    );
    let mut kept = Vec::new();
    for (entry, index) in sparse.pattern.indices().enumerate() {
        let moved = index.iter().zip(starts).map(|(at, &start)| at.saturating_sub(start));
        if moved.clone().zip(sizes).all(|(at, &size)| (0..size).contains(&at)) {
            pattern.push(moved);
            kept.push(entry);
        }
    }
    pattern.with_values(context, take_rows(context, &sparse.values, &kept)?)
}

fn slice_gradient(context: &Context) -> Result<Tensor> {
    let start = context.input(2);
    let input = Pattern::read(context, context.input(1), start)?;
    let output = Sparse::new(context, [context.input(3), context.input(0), start])?;
    let mut gradient = zeros(context, output.values.dtype(), [input.len()].into())?;
    let mut mover = Mover::new(&mut gradient, &output.values)?;
    let mut matched = 0;
    for (entry, index) in input.indices().enumerate() {
        let moved = index.iter().zip(&input.shape).map(|(at, &start)| at.wrapping_sub(start));
        if matched < output.pattern.len() && moved.eq(output.pattern.index(matched).iter().copied())
        {
            mover.run(entry, matched, 1);
            matched += 1;
        }
    }
    ensure!(
        matched == output.pattern.len(),
        InvalidArgument,
        "the slice has entries that its input lacks"
    );
    Ok(gradient)
}

/// Earlier parts are the longer ones.
fn split(context: &Context, count: usize) -> Result<Vec<Tensor>> {
    let sparse = Sparse::at(context, 1)?;
    let axis = args::axis(args::int(context.input(0), "split_dim")?, sparse.pattern.rank())?;
    let len = sparse.pattern.shape[axis] as usize;
    ensure!((1..=len).contains(&count), InvalidArgument, "cannot split {len} into {count} parts");
    let mut starts = vec![0; sparse.pattern.rank()];
    let mut sizes = sparse.pattern.shape.clone();
    let mut parts = Vec::new();
    for part in 0..count {
        sizes[axis] = (len / count + usize::from(part < len % count)) as i64;
        parts.push(slice(context, &sparse, &starts, &sizes)?);
        starts[axis] += sizes[axis];
    }
    Ok((0..3).flat_map(|output| parts.iter().map(move |part| part[output].clone())).collect())
}

/// Also says which rows were empty, and where each entry has gone. Input 3 is the filling.
fn fill_empty_rows(context: &Context, sparse: &Sparse) -> Result<(Sparse, Tensor, Tensor)> {
    let pattern = &sparse.pattern;
    let Some(&rows) = pattern.shape.first() else { bail!(InvalidArgument, "a scalar has no rows") };
    args::expect_shape(context.input(3), "the default", &[])?;
    let mut by_row = values::zeros::<Vec<usize>>(context, &[rows as usize])?;
    for (entry, index) in pattern.indices().enumerate() {
        let outside = || status!(InvalidArgument, "the index {index:?} is outside the {rows} rows");
        by_row.get_mut(index[0] as usize).ok_or_else(outside)?.push(entry);
    }
    let mut filled = Pattern::empty(pattern.shape.clone());
    let mut sources = Vec::new();
    let mut places = vec![0; pattern.len()];
    for (entries, row) in by_row.iter().zip(0..) {
        if entries.is_empty() {
            filled.push([row].into_iter().chain(std::iter::repeat_n(0, pattern.rank() - 1)));
            sources.push(pattern.len());
        }
        for &entry in entries {
            places[entry] = sources.len() as i64;
            filled.push(pattern.index(entry).iter().copied());
            sources.push(entry);
        }
    }
    let default = context.input(3).clone().reshape([1])?;
    let all = concatenate(context, default.dtype(), &[], &[&sparse.values, &default])?;
    let filled = Sparse { pattern: filled, values: take_rows(context, &all, &sources)? };
    let is_empty = values::vector(context, &Vec::from_iter(by_row.iter().map(Vec::is_empty)))?;
    Ok((filled, is_empty, values::vector(context, &places)?))
}

fn fill_gradient(context: &Context) -> Result<[Tensor; 2]> {
    args::dims::<1>(context.input(0), "reverse_index_map")?;
    let gradient = context.input(1);
    let [count] = args::dims(gradient, "the gradient")?;
    let places = Ints::of(context.input(0))?;
    let places = (0..places.len()).map(|at| places.index(at, count)).collect::<Result<Vec<_>>>()?;
    let mut is_filling = vec![true; count];
    for &place in &places {
        is_filling[place] = false;
    }
    let mut sum = zeros(context, gradient.dtype(), Shape::SCALAR)?;
    let mut adder = Combiner::new(Combine::Add, &mut sum, gradient)?;
    for place in (0..count).filter(|&place| is_filling[place]) {
        adder.run(0, place, 1);
    }
    Ok([take_rows(context, gradient, &places)?, sum])
}
