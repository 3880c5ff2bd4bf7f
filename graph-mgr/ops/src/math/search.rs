//! Finding extremes, ranks and distinct values.

use std::cmp::Ordering;
use std::collections::{HashMap, HashSet};

use crate::support::args::Ints;
use crate::support::cast::cast;
use crate::support::copy::{take_rows, transpose};
use crate::support::number::{Number, Real, floats, numbers};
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
    for signature in [
        "UniqueV2(x: T, axis: Taxis) -> (y: T, idx: out_idx) { T: type, Taxis: type = int64, \
         out_idx: type = int32 }",
        "UniqueWithCountsV2(x: T, axis: Taxis) -> (y: T, idx: out_idx, count: out_idx) \
         { T: type, Taxis: type = int64, out_idx: type = int32 }",
    ] {
        ops.define(signature, |spec| {
            let index = spec.attr("out_idx")?;
            kernel(move |context| unique(context, index))
        });
    }
    ops.define(
        "NthElement(input: T, n: int32) -> (values: T) { reverse: bool = false, T: type }",
        |spec| {
            let is_reversed = spec.attr("reverse")?;
            numbers!(spec, T => single(move |context| nth_element::<T>(context, is_reversed)))
        },
    );
    ops.define(
        "ApproxTopK(input: T) -> (values: T, indices: int32) { k: int, \
         reduction_dimension: int = -1, recall_target: float = 0.95, is_max_k: bool = true, \
         reduction_input_size_override: int = -1, aggregate_to_topk: bool = true, T: type }",
        |spec| {
            let k = spec.attr("k")?;
            let axis = spec.attr("reduction_dimension")?;
            let is_max = spec.attr("is_max_k")?;
            floats!(spec, T => kernel(move |context| top_k_along::<T>(context, k, axis, is_max)))
        },
    );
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
            first_in_order(&mut order, len, k, &|a, b| total_order(row[b], row[a]));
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

/// The order of axes in which two have changed places.
fn swapped(rank: usize, a: usize, b: usize) -> Vec<usize> {
    let mut order = Vec::from_iter(0..rank);
    order.swap(a, b);
    order
}

/// The exact answer, which meets any target of recall.
fn top_k_along<T: Real>(context: &mut Context, k: usize, axis: i64, is_max: bool) -> Result<()> {
    let orient = |x: &mut Tensor| {
        for value in x.as_mut_slice::<T>()?.iter_mut().filter(|_| !is_max) {
            *value = -*value;
        }
        Result::<()>::Ok(())
    };
    let x = context.take_input(0);
    let swap = swapped(x.rank().max(1), args::axis(axis, x.rank())?, x.rank().max(1) - 1);
    let mut x = transpose(context, &x, &swap)?;
    orient(&mut x)?;
    context.set_input(0, x);
    top_k::<T>(context, k, DType::I32)?;
    for index in 0..2 {
        let mut output = context.take_output(index).expect("both were set");
        if index == 0 {
            orient(&mut output)?;
        }
        context.set_output(index, transpose(context, &output, &swap)?);
    }
    Ok(())
}

fn nth_element<T: Number>(context: &Context, is_reversed: bool) -> Result<Tensor> {
    let x = context.input(0);
    args::expect_rank(x, "the input", 1)?;
    let n = args::size(context.input(1), "n")?;
    let mut shape = x.shape().clone();
    let len = shape.remove(x.rank() - 1);
    ensure!(n < len, InvalidArgument, "n is {n}, but the input has the shape {}", x.shape());
    let n = if is_reversed { len - 1 - n } else { n };
    let mut output = context.allocate(T::DTYPE, shape)?;
    let mut order = Vec::new();
    for (nth, row) in output.as_mut_slice()?.iter_mut().zip(x.as_slice::<T>()?.chunks_exact(len)) {
        first_in_order(&mut order, len, n + 1, &|a, b| total_order(row[a], row[b]));
        *nth = row[order[n]];
    }
    Ok(output)
}

/// A NaN counts as the greatest.
fn total_order<T: Number>(a: T, b: T) -> Ordering {
    let is_nan = |x: T| x.partial_cmp(&x).is_none();
    a.partial_cmp(&b).unwrap_or_else(|| is_nan(a).cmp(&is_nan(b)))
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
    args::dims::<1>(context.input(input), "the input")?;
    keys_of(context, context.input(input).clone(), input)
}

fn keys_of(context: &Context, x: Tensor, input: usize) -> Result<Vec<Key>> {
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
    let x = context.input(0).clone();
    let axis = match context
        .inputs()
        .nth(1)
        .map(|axis| args::ints(axis, "the axis"))
        .transpose()?
        .as_deref()
    {
        Some(&[axis]) => args::axis(axis, x.rank())?,
        None | Some([]) => args::dims::<1>(&x, "the input").map(|_| 0)?,
        Some(_) => bail!(InvalidArgument, "at most one axis may be given"),
    };
    let swap = swapped(x.rank(), 0, axis);
    let x = transpose(context, &x, &swap)?;
    values::check_room(context, x.dims()[0], size_of::<usize>())?;
    let keys = keys_of(context, x.clone(), 0)?;
    let width = x.dims()[1..].iter().product::<usize>();
    let mut seen = HashMap::new();
    let mut firsts = Vec::new();
    let mut counts = Vec::new();
    let mut ids = Vec::new();
    for at in 0..x.dims()[0] {
        let id = *seen.entry(&keys[at * width..][..width]).or_insert(firsts.len());
        if id == firsts.len() {
            firsts.push(at);
            counts.push(0);
        }
        counts[id] += 1;
        ids.push(id);
    }
    context.set_output(0, transpose(context, &take_rows(context, &x, &firsts)?, &swap)?);
    for (output, values) in [(1, ids), (2, counts)].into_iter().take(context.output_count() - 1) {
        context.set_output(output, args::size_vector(context, index, &values)?);
    }
    Ok(())
}
