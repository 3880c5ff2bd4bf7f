//! A ragged tensor as a kernel reads it, and the ops that gather and enumerate.

use std::ops::Range;

use rondel_ops::support::args::Ints;
use rondel_ops::support::copy::take_rows;
use rondel_ops::support::prelude::*;

use crate::sparse::Pattern;

pub fn define(ops: &mut Registry) {
    ops.define(
        "RaggedGather(params_nested_splits: PARAMS_RAGGED_RANK*Tsplits, \
         params_dense_values: Tvalues, indices: Tindices) \
         -> (output_nested_splits: OUTPUT_RAGGED_RANK*Tsplits, output_dense_values: Tvalues) \
         { Tvalues: type, Tindices: type, Tsplits: type = int64, PARAMS_RAGGED_RANK: int, \
         OUTPUT_RAGGED_RANK: int }",
        |spec| {
            let dtype = spec.attr("Tsplits")?;
            several(move |context| gather(context)?.into_outputs(context, dtype))
        },
    );
    ops.define(
        "RaggedTensorToSparse(rt_nested_splits: RAGGED_RANK*Tsplits, rt_dense_values: T) \
         -> (sparse_indices: int64, sparse_values: T, sparse_dense_shape: int64) \
         { RAGGED_RANK: int, T: type, Tsplits: type = int64 }",
        |_| several(to_sparse),
    );
    ops.define(
        "RaggedRange(starts: T, limits: T, deltas: T) -> (rt_nested_splits: Tsplits, \
         rt_dense_values: T) { T: type = int32, Tsplits: type = int64 }",
        |spec| {
            let dtype = spec.attr("Tsplits")?;
            several(move |context| ranges(context)?.into_outputs(context, dtype))
        },
    );
}

#[derive(Clone)]
pub struct Ragged {
    /// The row splits of each level, from the outermost.
    pub levels: Vec<Vec<usize>>,
    pub values: Tensor,
}

impl Ragged {
    /// From the first inputs: the splits of `depth` levels, and then the values.
    pub fn read(context: &Context, depth: usize) -> Result<Self> {
        let values = context.input(depth).clone();
        args::expect_rank(&values, "the values", depth.min(1))?;
        let mut levels = Vec::<Vec<usize>>::new();
        for level in (0..depth).rev() {
            let count = levels.first().map_or_else(|| values.dims()[0], |inner| inner.len() - 1);
            levels.insert(0, args::splits(context.input(level), count)?);
        }
        Ok(Self { levels, values })
    }

    pub fn rows(&self) -> Result<usize> {
        let rows = self.levels.first().map(|splits| splits.len() - 1).or(self
            .values
            .dims()
            .first()
            .copied());
        rows.ok_or_else(|| status!(InvalidArgument, "a scalar has no rows"))
    }

    /// Some runs of its rows, one after another.
    pub fn select(&self, context: &Context, mut runs: Vec<Range<usize>>) -> Result<Self> {
        let mut levels = Vec::new();
        for splits in &self.levels {
            values::check_room(context, runs.iter().map(Range::len).sum(), size_of::<usize>())?;
            let lengths = runs.iter().cloned().flatten().map(|row| splits[row + 1] - splits[row]);
            levels.push(splits_of(lengths));
            runs.iter_mut().for_each(|run| *run = splits[run.start]..splits[run.end]);
        }
        values::check_room(
            context,
            runs.iter().map(Range::len).fold(0, usize::saturating_add),
            size_of::<usize>(),
        )?;
        let rows = Vec::from_iter(runs.into_iter().flatten());
        Ok(Self { levels, values: take_rows(context, &self.values, &rows)? })
    }

    pub fn into_outputs(self, context: &Context, splits_type: DType) -> Result<Vec<Tensor>> {
        let count = context.output_count() - 1;
        let depth = self.levels.len();
        ensure!(depth == count, InvalidArgument, "the result has {depth} ragged axes, not {count}");
        let levels =
            self.levels.iter().map(|splits| args::size_vector(context, splits_type, splits));
        levels.chain([Ok(self.values)]).collect()
    }
}

pub fn splits_of(lengths: impl Iterator<Item = usize>) -> Vec<usize> {
    let ends = lengths.scan(0usize, |end, length| {
        *end = end.saturating_add(length);
        Some(*end)
    });
    [0].into_iter().chain(ends).collect()
}

/// The levels that the axes of a dense shape after its first make.
pub fn uniform_levels(context: &Context, dims: &[usize]) -> Result<Vec<Vec<usize>>> {
    let level = |axis: usize| {
        let [rows, len, _] = args::around(dims, axis);
        values::check_room(context, rows, size_of::<usize>())?;
        Ok(splits_of(std::iter::repeat_n(len, rows)))
    };
    (1..dims.len()).map(level).collect()
}

fn gather(context: &Context) -> Result<Ragged> {
    let params = Ragged::read(context, context.input_count() - 2)?;
    let indices = context.input(context.input_count() - 1);
    let count = params.rows()?;
    let rows = Ints::of(indices)?;
    let runs = (0..rows.len()).map(|at| rows.index(at, count).map(|row| row..row + 1));
    let mut gathered = params.select(context, runs.collect::<Result<_>>()?)?;
    gathered.levels.splice(..0, uniform_levels(context, indices.dims())?);
    if indices.rank() == 0
        && !gathered.levels.is_empty()
        && context.output_count() == gathered.levels.len()
    {
        gathered.levels.remove(0);
    }
    Ok(gathered)
}

fn to_sparse(context: &Context) -> Result<[Tensor; 3]> {
    let mut ragged = Ragged::read(context, context.input_count() - 1)?;
    let mut pattern = Pattern::empty(vec![ragged.rows()? as i64]);
    values::check_room(context, ragged.rows()?, size_of::<i64>())?;
    (0..pattern.shape[0]).for_each(|row| pattern.push([row]));
    let ragged_axes = ragged.levels.len();
    ragged.levels.extend(uniform_levels(context, ragged.values.dims())?);
    for (level, splits) in ragged.levels.iter().enumerate() {
        let lengths = splits.windows(2).map(|bounds| (bounds[1] - bounds[0]) as i64);
        let size = match level.checked_sub(ragged_axes) {
            Some(axis) => ragged.values.dims()[axis + 1] as i64,
            None => lengths.clone().max().unwrap_or(0),
        };
        let mut deeper = Pattern::empty([&pattern.shape[..], &[size]].concat());
        values::check_room(context, splits[splits.len() - 1], deeper.rank() * size_of::<i64>())?;
        for (index, length) in pattern.indices().zip(lengths) {
            (0..length).for_each(|at| deeper.push(index.iter().copied().chain([at])));
        }
        pattern = deeper;
    }
    pattern.with_values(context, ragged.values.clone().reshape([ragged.values.len()])?)
}

fn ranges(context: &Context) -> Result<Ragged> {
    let inputs = [0, 1, 2].map(|input| context.input(input));
    let rows = inputs.iter().find(|input| input.rank() > 0).map_or(1, |input| input.len());
    let fits = inputs.iter().all(|input| input.rank() == 0 || input.dims() == [rows]);
    ensure!(
        fits,
        InvalidArgument,
        "starts, limits and deltas must be scalars, or vectors of one length"
    );
    let dtype = inputs[0].dtype();
    let (_, bounds) = values::broadcast::<f64>(context, &inputs)?;
    ensure!(!bounds[2].contains(&0.0), InvalidArgument, "a delta must not be 0");
    // The rounding of `float32` decides whether a value just below the limit is included.
    let round = |value: f64| if dtype == DType::F32 { f64::from(value as f32) } else { value };
    let length =
        |row: usize| round(round(bounds[1][row] - bounds[0][row]) / bounds[2][row]).ceil() as usize;
    let splits = splits_of((0..rows).map(length));
    values::check_room(context, splits[rows], size_of::<i64>())?;
    let places = (0..rows).flat_map(|row| (0..length(row)).map(move |at| (row, at)));
    let values = if dtype.is_float() {
        let values = places.map(|(row, at)| bounds[0][row] + at as f64 * bounds[2][row]);
        values::tensor_as(context, dtype, [splits[rows]], &Vec::from_iter(values))?
    } else {
        let (_, exact) = values::broadcast::<i64>(context, &inputs)?;
        let values = places
            .map(|(row, at)| exact[0][row].wrapping_add((at as i64).wrapping_mul(exact[2][row])));
        values::tensor_as(context, dtype, [splits[rows]], &Vec::from_iter(values))?
    };
    Ok(Ragged { levels: vec![splits], values })
}
