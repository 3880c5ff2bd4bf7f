//! The last axis of a tensor as a set, or as a sequence to be edited.

use std::collections::{BTreeMap, BTreeSet};

use rondel_ops::support::copy::take_rows;
use rondel_ops::support::prelude::*;

use crate::sparse::{Pattern, Sparse, concatenate, offset};

type Operand = fn(&Context, usize) -> Result<Sparse>;

pub fn define(ops: &mut Registry) {
    for (signature, first, second, second_at) in [
        (
            "DenseToDenseSetOperation(set1: T, set2: T) -> (result_indices: int64, \
             result_values: T, result_shape: int64) { set_operation: string, \
             validate_indices: bool = true, T: type }",
            dense as Operand,
            dense as Operand,
            1,
        ),
        (
            "DenseToSparseSetOperation(set1: T, set2_indices: int64, set2_values: T, \
             set2_shape: int64) -> (result_indices: int64, result_values: T, \
             result_shape: int64) { set_operation: string, validate_indices: bool = true, \
             T: type }",
            dense,
            Sparse::checked_at,
            1,
        ),
        (
            "SparseToSparseSetOperation(set1_indices: int64, set1_values: T, \
             set1_shape: int64, set2_indices: int64, set2_values: T, set2_shape: int64) \
             -> (result_indices: int64, result_values: T, result_shape: int64) \
             { set_operation: string, validate_indices: bool = true, T: type }",
            Sparse::checked_at,
            Sparse::checked_at,
            3,
        ),
    ] {
        ops.define(signature, move |spec| {
            let keeps: fn(bool, bool) -> bool =
                match &*spec.attr::<&str>("set_operation")?.to_lowercase() {
                    "a-b" => |a, b| a && !b,
                    "b-a" => |a, b| b && !a,
                    "intersection" => |a, b| a && b,
                    "union" => |a, b| a || b,
                    other => bail!(InvalidArgument, "there is no set operation {other:?}"),
                };
            several(move |context| {
                operate(context, [first(context, 0)?, second(context, second_at)?], keeps)
            })
        });
    }
    ops.define(
        "SetSize(set_indices: int64, set_values: T, set_shape: int64) -> (size: int32) \
         { validate_indices: bool = true, T: type }",
        |_| {
            single(|context| {
                let sets = Sparse::checked_at(context, 0)?;
                let shape = Shape::from_signed(group_shape(&sets.pattern)?)?;
                let ranks = ranks(context, &sets.values)?;
                let mut sizes = values::zeros::<i32>(context, &shape)?;
                for (group, members) in groups(&sets.pattern, &ranks) {
                    sizes[offset(group, &shape)] = BTreeSet::from_iter(members).len() as i32;
                }
                values::tensor(context, shape, &sizes)
            })
        },
    );
    ops.define(
        "EditDistance(hypothesis_indices: int64, hypothesis_values: T, \
         hypothesis_shape: int64, truth_indices: int64, truth_values: T, truth_shape: int64) \
         -> (output: float32) { normalize: bool = true, T: type }",
        |spec| {
            let normalises = spec.attr("normalize")?;
            single(move |context| edit_distances(context, normalises))
        },
    );
}

fn dense(context: &Context, input: usize) -> Result<Sparse> {
    let dense = context.input(input);
    let mut pattern = Pattern::empty(dense.dims().iter().map(|&size| size as i64).collect());
    for element in 0..dense.len() {
        let coordinate = |axis| element / args::around(dense.dims(), axis)[2] % dense.dims()[axis];
        pattern.push((0..dense.rank()).map(|axis| coordinate(axis) as i64));
    }
    Ok(Sparse { pattern, values: dense.clone().reshape([dense.len()])? })
}

fn group_shape(pattern: &Pattern) -> Result<&[i64]> {
    ensure!(pattern.rank() >= 2, InvalidArgument, "the inputs need a rank of 2 or more");
    Ok(&pattern.shape[..pattern.rank() - 1])
}

/// A value of any type, by its place in the sorted values and by one of its positions.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Ranked {
    rank: usize,
    position: usize,
}

fn ranks(context: &Context, values: &Tensor) -> Result<Vec<Ranked>> {
    fn of<T>(values: &[T], compare: impl Fn(&T, &T) -> std::cmp::Ordering) -> Vec<Ranked> {
        let mut order = Vec::from_iter(0..values.len());
        order.sort_by(|&a, &b| compare(&values[a], &values[b]));
        let mut ranks = vec![Ranked::default(); values.len()];
        for (rank, equal) in
            order.chunk_by(|&a, &b| compare(&values[a], &values[b]).is_eq()).enumerate()
        {
            equal.iter().for_each(|&at| ranks[at] = Ranked { rank, position: equal[0] });
        }
        ranks
    }
    Ok(match values.dtype() {
        DType::String => of(values.as_strings()?, Ord::cmp),
        dtype if dtype.is_float() => of(&values::read(context, values)?, f64::total_cmp),
        dtype if dtype.is_complex() => {
            let bits = |parts: &[f64; 2]| parts.map(f64::to_bits);
            of(&values::read_complex(context, values)?, |a, b| bits(a).cmp(&bits(b)))
        }
        _ => of(&values::read(context, values)?, i64::cmp),
    })
}

type Groups<'a> = BTreeMap<&'a [i64], Vec<Ranked>>;
type Pairs<'a> = BTreeMap<&'a [i64], [Vec<Ranked>; 2]>;

fn groups<'a>(pattern: &'a Pattern, ranks: &[Ranked]) -> Groups<'a> {
    let mut groups = Groups::new();
    for (index, &rank) in pattern.indices().zip(ranks) {
        groups.entry(&index[..index.len() - 1]).or_default().push(rank);
    }
    groups
}

/// The values of both, and for each index but the last, the values that each has there.
fn pair_up<'a>(context: &Context, [a, b]: &'a [Sparse; 2]) -> Result<(Tensor, Pairs<'a>)> {
    let values = concatenate(context, a.values.dtype(), &[], &[&a.values, &b.values])?;
    let ranks = ranks(context, &values)?;
    let mut pairs = Pairs::new();
    for (side, (sparse, start)) in [(a, 0), (b, a.values.len())].into_iter().enumerate() {
        for (group, members) in groups(&sparse.pattern, &ranks[start..]) {
            pairs.entry(group).or_default()[side] = members;
        }
    }
    Ok((values, pairs))
}

fn operate(
    context: &Context,
    both: [Sparse; 2],
    keeps: fn(bool, bool) -> bool,
) -> Result<[Tensor; 3]> {
    let [a, b] = [group_shape(&both[0].pattern)?, group_shape(&both[1].pattern)?];
    ensure!(a == b, InvalidArgument, "the sets come in the shapes {a:?} and {b:?}");
    let (values, pairs) = pair_up(context, &both)?;
    let mut pattern = Pattern::empty([a, &[0]].concat());
    let mut kept = Vec::new();
    for (group, members) in pairs {
        let [first, second] = members.map(BTreeSet::from_iter);
        let members =
            first.union(&second).filter(|it| keeps(first.contains(it), second.contains(it)));
        for (member, place) in members.zip(0..) {
            pattern.push(group.iter().copied().chain([place]));
            pattern.shape[a.len()] = pattern.shape[a.len()].max(place + 1);
            kept.push(member.position);
        }
    }
    pattern.with_values(context, take_rows(context, &values, &kept)?)
}

fn edit_distances(context: &Context, normalises: bool) -> Result<Tensor> {
    let both = [Sparse::checked_at(context, 0)?, Sparse::checked_at(context, 3)?];
    let [a, b] = [group_shape(&both[0].pattern)?, group_shape(&both[1].pattern)?];
    ensure!(a.len() == b.len(), InvalidArgument, "the hypothesis and the truth differ in rank");
    let shape = Shape::from_signed(&Vec::from_iter(a.iter().zip(b).map(|(a, b)| *a.max(b))))?;
    let mut distances = values::zeros::<f32>(context, &shape)?;
    for (group, [hypothesis, truth]) in pair_up(context, &both)?.1 {
        let divisor = if normalises { truth.len() } else { 1 };
        distances[offset(group, &shape)] = levenshtein(&hypothesis, &truth) as f32 / divisor as f32;
    }
    values::tensor(context, shape, &distances)
}

fn levenshtein(from: &[Ranked], to: &[Ranked]) -> usize {
    let mut row = Vec::from_iter(0..=to.len());
    for item in from {
        let mut diagonal = row[0];
        row[0] += 1;
        for (at, other) in to.iter().enumerate() {
            let best = (diagonal + usize::from(item != other)).min(row[at].min(row[at + 1]) + 1);
            diagonal = std::mem::replace(&mut row[at + 1], best);
        }
    }
    row[to.len()]
}
