//! Finding extremes, ranks and distinct values.

use std::cmp::Ordering;
use std::collections::{HashMap, HashSet};

use crate::array::gather::take_rows;
use crate::support::args::Ints;
use crate::support::cast::cast;
use crate::support::number::{Number, numbers};
use crate::support::prelude::*;

pub(super) fn define(ops: &mut Registry) {
    for (name, max) in [("ArgMax", true), ("ArgMin", false)] {
        let attrs = "T: type, Tidx: type = int32, output_type: type = int64";
        ops.define(&format!("{name}(input: T, dimension: Tidx) -> (output: output_type) {{ {attrs} }}"), move |spec| {
            let index = spec.attr("output_type")?;
            match spec.attr("T")? {
                DType::Bool => single(move |context| arg_extreme::<i32>(context, max, index)),
                _ => numbers!(spec, T => single(move |context| arg_extreme::<T>(context, max, index))),
            }
        });
    }
    for signature in [
        "TopK(input: T) -> (values: T, indices: int32) { k: int, sorted: bool = true, T: type }",
        "TopKV2(input: T, k: Tk) -> (values: T, indices: index_type) \
         { sorted: bool = true, T: type, Tk: type = int32, index_type: type = int32 }",
    ] {
        ops.define(signature, |spec| {
            let k = spec.attr("k").unwrap_or(0);
            let index = spec.node().output_types()[1];
            numbers!(spec, T => kernel(move |context| top_k::<T>(context, k, index)))
        });
    }
    ops.define(
        "InTopK(predictions: float32, targets: T) -> (precision: bool) { k: int, T: type = int32 }",
        |spec| {
            let k = spec.attr("k")?;
            single(move |context| in_top_k(context, k))
        },
    );
    ops.define(
        "InTopKV2(predictions: float32, targets: T, k: T) -> (precision: bool) { T: type = int32 }",
        |_| single(|context| in_top_k(context, args::int(context.input(2), "k")?)),
    );

    let attrs = "{ T: type, out_idx: type = int32 }";
    for (name, counts) in [("Unique", ""), ("UniqueWithCounts", ", count: out_idx")] {
        ops.define(&format!("{name}(x: T) -> (y: T, idx: out_idx{counts}) {attrs}"), |spec| {
            let index = spec.attr("out_idx")?;
            kernel(move |context| unique(context, index))
        });
    }
    ops.define(&format!("ListDiff(x: T, y: T) -> (out: T, idx: out_idx) {attrs}"), |spec| {
        let index = spec.attr("out_idx")?;
        kernel(move |context| {
            let x = keys(context, 0)?;
            let excluded = HashSet::<Key>::from_iter(keys(context, 1)?);
            let kept: Vec<usize> = (0..x.len()).filter(|&at| !excluded.contains(&x[at])).collect();
            context.set_output(0, take_rows(context, context.input(0), &kept)?);
            context.set_output(1, args::size_vector(context, index, &kept)?);
            Ok(())
        })
    });
}

/// Ties go to the lowest index.
fn arg_extreme<T: Number>(context: &Context, max: bool, index: DType) -> Result<Tensor> {
    let x = cast(context, context.input(0).clone(), T::DTYPE)?;
    let axis = args::axis(args::int(context.input(1), "the axis")?, x.rank())?;
    let [_, len, inner] = args::around(x.dims(), axis);
    let mut shape = x.shape().clone();
    ensure!(len > 0, InvalidArgument, "the axis {axis} of the shape {shape} is empty");
    shape.remove(axis);
    let mut output = context.allocate(DType::I64, shape)?;
    let inner = inner.max(1);
    for (positions, block) in output
        .as_mut_slice()?
        .chunks_exact_mut(inner)
        .zip(x.as_slice::<T>()?.chunks_exact(len * inner))
    {
        for (column, position) in positions.iter_mut().enumerate() {
            *position = match max {
                true if inner == 1 => first_best(block.iter(), T::LEAST, T::gt),
                true => first_best(block[column..].iter().step_by(inner), T::LEAST, T::gt),
                false => first_best(block[column..].iter().step_by(inner), T::GREATEST, T::lt),
            };
        }
    }
    cast(context, output, index)
}

#[inline(always)]
fn first_best<'a, T: Number>(
    values: impl Iterator<Item = &'a T>,
    worst: T,
    better: impl Fn(&T, &T) -> bool,
) -> i64 {
    let mut best = worst;
    let mut best_at = 0;
    for (at, value) in values.enumerate() {
        best_at = std::hint::select_unpredictable(better(value, &best), at, best_at);
        best = if better(value, &best) { *value } else { best };
    }
    best_at as i64
}

fn top_k<T: Number>(context: &mut Context, k: usize, index: DType) -> Result<()> {
    let k = context.inputs().nth(1).map_or(Ok(k), |k| args::size(k, "k"))?;
    let x = context.take_input(0);
    args::expect_rank(&x, "the input", 1)?;
    let mut shape = x.shape().clone();
    let len = std::mem::replace(&mut shape[x.rank() - 1], k);
    ensure!(k <= len, InvalidArgument, "k is {k}, but the input has the shape {}", x.shape());
    let mut values = context.allocate(T::DTYPE, &shape)?;
    let mut positions = context.allocate(DType::I64, shape)?;
    if !values.is_empty() {
        let mut order = Vec::new();
        let outputs = values
            .as_mut_slice::<T>()?
            .chunks_exact_mut(k)
            .zip(positions.as_mut_slice()?.chunks_exact_mut(k));
        for ((values, positions), row) in outputs.zip(x.as_slice::<T>()?.chunks_exact(len)) {
            // A NaN counts as the greatest, which keeps the order total.
            let is_nan = |at: usize| row[at].partial_cmp(&row[at]).is_none();
            first_in_order(&mut order, len, k, &|a, b| {
                row[b].partial_cmp(&row[a]).unwrap_or_else(|| is_nan(b).cmp(&is_nan(a)))
            });
            for ((value, position), &at) in values.iter_mut().zip(positions).zip(&order) {
                *value = row[at];
                *position = at as i64;
            }
        }
    }
    context.set_output(0, values);
    context.set_output(1, cast(context, positions, index)?);
    Ok(())
}

/// Starts `order` with the first `k` of `len` positions. It is not generic, since sorting is much
/// code.
fn first_in_order(
    order: &mut Vec<usize>,
    len: usize,
    k: usize,
    compare: &dyn Fn(usize, usize) -> Ordering,
) {
    let compare = |a: &usize, b: &usize| compare(*a, *b).then(a.cmp(b));
    order.clear();
    order.extend(0..len);
    order.select_nth_unstable_by(k - 1, compare);
    order[..k].sort_unstable_by(compare);
}

fn in_top_k(context: &Context, k: i64) -> Result<Tensor> {
    let [batch, classes] = args::dims(context.input(0), "the predictions")?;
    args::expect_shape(context.input(1), "the targets", &[batch])?;
    let predictions = context.input(0).as_slice::<f32>()?;
    let targets = Ints::of(context.input(1))?;
    let mut output = context.allocate(DType::Bool, [batch])?;
    for (at, hit) in output.as_mut_slice::<bool>()?.iter_mut().enumerate() {
        let row = &predictions[at * classes..][..classes];
        let above = |score: &f32| row.iter().filter(|other| *other > score).count() as i64;
        *hit = row.iter().all(|value| value.is_finite())
            && row.get(targets.get(at) as usize).is_some_and(|it| above(it) < k);
    }
    Ok(output)
}

/// An element, such that equal elements have equal keys.
#[derive(PartialEq, Eq, Hash)]
enum Key {
    Bits(u64),
    Text(rondel_tensor::ByteString),
    /// A NaN equals nothing, so it is told apart by its input and position.
    Nan(usize, usize),
}

fn keys(context: &Context, input: usize) -> Result<Vec<Key>> {
    let x = context.input(input).clone();
    args::dims::<1>(&x, "the input")?;
    let float = |(at, x): (usize, &f64)| {
        if x.is_nan() { Key::Nan(input, at) } else { Key::Bits((x + 0.0).to_bits()) }
    };
    Ok(match x.dtype() {
        DType::String => x.as_strings()?.iter().cloned().map(Key::Text).collect(),
        dtype if dtype.is_float() => {
            cast(context, x, DType::F64)?.as_slice()?.iter().enumerate().map(float).collect()
        }
        _ => cast(context, x, DType::U64)?.as_slice()?.iter().copied().map(Key::Bits).collect(),
    })
}

fn unique(context: &mut Context, index: DType) -> Result<()> {
    let mut seen = HashMap::new();
    let mut firsts = Vec::new();
    let mut counts = Vec::new();
    let mut ids = Vec::new();
    for (at, key) in keys(context, 0)?.into_iter().enumerate() {
        let id = *seen.entry(key).or_insert(firsts.len());
        if id == firsts.len() {
            firsts.push(at);
            counts.push(0);
        }
        counts[id] += 1;
        ids.push(id);
    }
    context.set_output(0, take_rows(context, context.input(0), &firsts)?);
    for (output, values) in [(1, ids), (2, counts)].into_iter().take(context.output_count() - 1) {
        context.set_output(output, args::size_vector(context, index, &values)?);
    }
    Ok(())
}
