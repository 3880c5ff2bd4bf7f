//! Arithmetic on the entries of sparse tensors.

use std::collections::{BTreeMap, HashMap};

use rondel_ops::support::args::Ints;
use rondel_ops::support::combine::{Combine, Combiner};
use rondel_ops::support::copy::{Mover, take_rows, zeros};
use rondel_ops::support::prelude::*;

use crate::sparse::{Pattern, Sparse, offset};

pub fn define(ops: &mut Registry) {
    ops.define(
        "SparseAdd(a_indices: int64, a_values: T, a_shape: int64, b_indices: int64, \
         b_values: T, b_shape: int64, thresh: Treal) -> (sum_indices: int64, sum_values: T, \
         sum_shape: int64) { T: type, Treal: type }",
        |_| several(add),
    );
    ops.define(
        "SparseAddGrad(backprop_val_grad: T, a_indices: int64, b_indices: int64, \
         sum_indices: int64) -> (a_val_grad: T, b_val_grad: T) { T: type }",
        |_| several(add_gradient),
    );
    for (signature, combine) in [
        (
            "SparseSparseMaximum(a_indices: int64, a_values: T, a_shape: int64, b_indices: int64, \
         b_values: T, b_shape: int64) -> (output_indices: int64, output_values: T) { T: type }",
            Combine::Max,
        ),
        (
            "SparseSparseMinimum(a_indices: int64, a_values: T, a_shape: int64, b_indices: int64, \
         b_values: T, b_shape: int64) -> (output_indices: int64, output_values: T) { T: type }",
            Combine::Min,
        ),
    ] {
        ops.define(signature, move |_| {
            several(move |context| merge(context, combine)?.0.into_outputs(context))
        });
    }
    for (signature, combine) in [
        (
            "SparseDenseCwiseAdd(sp_indices: int64, sp_values: T, sp_shape: int64, dense: T) \
             -> (output: T) { T: type }",
            Combine::Add,
        ),
        (
            "SparseDenseCwiseMul(sp_indices: int64, sp_values: T, sp_shape: int64, dense: T) \
             -> (output: T) { T: type }",
            Combine::Mul,
        ),
        (
            "SparseDenseCwiseDiv(sp_indices: int64, sp_values: T, sp_shape: int64, dense: T) \
             -> (output: T) { T: type }",
            Combine::Div,
        ),
    ] {
        ops.define(signature, move |_| single(move |context| with_dense(context, combine)));
    }
    ops.define(
        "SparseTensorDenseAdd(a_indices: Tindices, a_values: T, a_shape: Tindices, b: T) \
         -> (output: T) { T: type, Tindices: type }",
        |_| single(|context| add_to_dense(context)),
    );
    for (signature, combine) in [
        (
            "SparseReduceSum(input_indices: int64, input_values: T, input_shape: int64, \
             reduction_axes: int32) -> (output: T) { keep_dims: bool = false, T: type }",
            Combine::Add,
        ),
        (
            "SparseReduceMax(input_indices: int64, input_values: T, input_shape: int64, \
             reduction_axes: int32) -> (output: T) { keep_dims: bool = false, T: type }",
            Combine::Max,
        ),
        (
            "SparseReduceSumSparse(input_indices: int64, input_values: T, input_shape: int64, \
             reduction_axes: int32) -> (output_indices: int64, output_values: T, \
             output_shape: int64) { keep_dims: bool = false, T: type }",
            Combine::Add,
        ),
        (
            "SparseReduceMaxSparse(input_indices: int64, input_values: T, input_shape: int64, \
             reduction_axes: int32) -> (output_indices: int64, output_values: T, \
             output_shape: int64) { keep_dims: bool = false, T: type }",
            Combine::Max,
        ),
    ] {
        ops.define(signature, move |spec| {
            let keeps_axes = spec.attr("keep_dims")?;
            several(move |context| {
                let reduced = reduce(context, combine, keeps_axes)?;
                if context.output_count() > 1 {
                    return reduced.into_outputs(context).map(Vec::from);
                }
                Ok(vec![to_dense(context, &reduced)?])
            })
        });
    }
    ops.define(
        "SparseSoftmax(sp_indices: int64, sp_values: T, sp_shape: int64) -> (output: T) \
         { T: type }",
        |_| single(|context| softmax(context)),
    );
}

/// Combines the two sparse inputs wherever either has an entry. Also says where both have.
fn merge(context: &Context, combine: Combine) -> Result<(Sparse, Vec<bool>)> {
    let both = [Sparse::at(context, 0)?, Sparse::at(context, 3)?];
    let [a, b] = both.each_ref().map(|sparse| &sparse.pattern.shape);
    ensure!(a == b && !a.is_empty(), InvalidArgument, "the shapes {a:?} and {b:?} must be equal");
    let mut union = BTreeMap::<&[i64], [Option<usize>; 2]>::new();
    for (side, sparse) in both.iter().enumerate() {
        for (entry, index) in sparse.pattern.indices().enumerate() {
            union.entry(index).or_default()[side] = Some(entry);
        }
    }
    let spread = |side: usize| {
        let mut spread = zeros(context, both[side].values.dtype(), [union.len()].into())?;
        let mut mover = Mover::new(&mut spread, &both[side].values)?;
        for (place, entries) in union.values().enumerate() {
            entries[side].inspect(|&entry| mover.run(place, entry, 1));
        }
        Result::<_>::Ok(spread)
    };
    let mut values = spread(0)?;
    Combiner::new(combine, &mut values, &spread(1)?)?.run(0, 0, union.len());
    let mut pattern = Pattern::empty(a.clone());
    union.keys().for_each(|index| pattern.push(index.iter().copied()));
    Ok((Sparse { pattern, values }, union.values().map(|[a, b]| a.and(*b).is_some()).collect()))
}

/// A sum below the threshold is dropped.
fn add(context: &Context) -> Result<[Tensor; 3]> {
    let (sum, is_in_both) = merge(context, Combine::Add)?;
    let threshold = values::scalar::<f64>(context, 6, "thresh")?;
    let parts = values::read::<f64>(context, &sum.values.parts()?)?;
    let width = if sum.values.dtype().is_complex() { 2 } else { 1 };
    let size =
        |entry: usize| parts[entry * width..][..width].iter().fold(0.0, |size, &it| it.hypot(size));
    let kept =
        (0..is_in_both.len()).filter(|&entry| !is_in_both[entry] || size(entry) >= threshold);
    sum.select(context, &Vec::from_iter(kept))?.into_outputs(context)
}

fn add_gradient(context: &Context) -> Result<[Tensor; 2]> {
    let [_, rank] = args::dims(context.input(3), "the indices")?;
    let shape = context.zeros(DType::I64, [rank])?;
    let sum = Sparse::new(context, [context.input(3), context.input(0), &shape])?;
    let places: HashMap<&[i64], usize> = sum.pattern.indices().zip(0..).collect();
    let of_term = |input: usize| {
        let term = Pattern::read(context, context.input(input), &shape)?;
        let mut gradient = zeros(context, sum.values.dtype(), [term.len()].into())?;
        let mut mover = Mover::new(&mut gradient, &sum.values)?;
        for (entry, index) in term.indices().enumerate() {
            places.get(index).inspect(|&&place| mover.run(entry, place, 1));
        }
        Result::<_>::Ok(gradient)
    };
    Ok([of_term(1)?, of_term(2)?])
}

/// The dense operand is broadcast to the sparse one.
fn with_dense(context: &Context, combine: Combine) -> Result<Tensor> {
    let Sparse { pattern, mut values } = Sparse::checked_at(context, 0)?;
    let dense = context.input(3);
    let dims = dense.dims();
    let pairs = dims.iter().rev().zip(pattern.shape.iter().rev());
    let fits =
        dims.len() <= pattern.rank() && pairs.into_iter().all(|(&a, &b)| a == 1 || a as i64 == b);
    ensure!(fits, InvalidArgument, "cannot broadcast {} to {:?}", dense.shape(), pattern.shape);
    let place = |index: &[i64]| {
        let tail = index[index.len() - dims.len()..].iter().zip(dims);
        tail.fold(0, |place, (&at, &size)| place * size + at as usize % size)
    };
    let places = Vec::from_iter(pattern.indices().map(place));
    let operands = take_rows(context, &dense.clone().reshape([dense.len()])?, &places)?;
    Combiner::new(combine, &mut values, &operands)?.run(0, 0, places.len());
    Ok(values)
}

fn add_to_dense(context: &Context) -> Result<Tensor> {
    let sparse = Sparse::checked_at(context, 0)?;
    let shape = Shape::from_signed(&sparse.pattern.shape)?;
    args::expect_shape(context.input(3), "the dense operand", &shape)?;
    scatter(context.input(3).clone(), &sparse, Combine::Add)
}

fn to_dense(context: &Context, sparse: &Sparse) -> Result<Tensor> {
    let shape = Shape::from_signed(&sparse.pattern.shape)?;
    scatter(zeros(context, sparse.values.dtype(), shape)?, sparse, Combine::Update)
}

fn scatter(mut dense: Tensor, sparse: &Sparse, combine: Combine) -> Result<Tensor> {
    let shape = dense.shape().clone();
    let mut combiner = Combiner::new(combine, &mut dense, &sparse.values)?;
    for (entry, index) in sparse.pattern.indices().enumerate() {
        combiner.run(offset(index, &shape), entry, 1);
    }
    Ok(dense)
}

/// Only the entries take part, and not the zeros between them.
fn reduce(context: &Context, combine: Combine, keeps_axes: bool) -> Result<Sparse> {
    let Sparse { pattern, values } = Sparse::checked_at(context, 0)?;
    let mut is_reduced = vec![false; pattern.rank()];
    for axis in Ints::of(context.input(3))?.iter() {
        is_reduced[args::axis(axis, pattern.rank())?] = true;
    }
    let project = |all: &[i64], stand_in: i64| {
        let kept = all.iter().zip(&is_reduced).filter(|(_, it)| keeps_axes || !**it);
        Vec::from_iter(kept.map(|(&value, &is_reduced)| if is_reduced { stand_in } else { value }))
    };
    let mut groups = BTreeMap::<_, Vec<usize>>::new();
    for (entry, index) in pattern.indices().enumerate() {
        groups.entry(project(index, 0)).or_default().push(entry);
    }
    let firsts = Vec::from_iter(groups.values().map(|entries| entries[0]));
    let mut reduced = take_rows(context, &values, &firsts)?;
    let mut combiner = Combiner::new(combine, &mut reduced, &values)?;
    let mut pattern = Pattern::empty(project(&pattern.shape, 1));
    for (place, (index, entries)) in groups.into_iter().enumerate() {
        entries[1..].iter().for_each(|&entry| combiner.run(place, entry, 1));
        pattern.push(index);
    }
    Ok(Sparse { pattern, values: reduced })
}

fn softmax(context: &Context) -> Result<Tensor> {
    let Sparse { pattern, values } = Sparse::at(context, 0)?.sorted(context)?;
    ensure!(pattern.rank() >= 2, InvalidArgument, "the input needs a rank of 2 or more");
    let mut logits = values::read::<f64>(context, &values)?;
    let rows = Vec::from_iter(pattern.indices().map(|index| &index[..index.len() - 1]));
    let mut start = 0;
    for row in rows.chunk_by(|a, b| a == b) {
        let row = &mut logits[start..][..row.len()];
        let max = row.iter().copied().fold(f64::MIN, f64::max);
        let sum: f64 = row.iter().map(|logit| (logit - max).exp()).sum();
        row.iter_mut().for_each(|logit| *logit = (*logit - max).exp() / sum);
        start += row.len();
    }
    values::tensor_as(context, values.dtype(), values.shape(), &logits)
}
