//! Counting the values in each row of a dense, sparse or ragged tensor.

use std::collections::BTreeMap;

use rondel_ops::support::cast::cast;
use rondel_ops::support::combine::{Combine, Combiner};
use rondel_ops::support::copy::zeros;
use rondel_ops::support::prelude::*;

use crate::sparse::{Pattern, Sparse};

/// The values of an input, each with its row.
struct Rows {
    /// `None` for a vector.
    count: Option<usize>,
    row_of: Vec<usize>,
    values: Vec<i64>,
}

type Reader = fn(&Context) -> Result<Rows>;

pub fn define(ops: &mut Registry) {
    for (signature, read) in [
        (
            "SparseBincount(indices: int64, values: Tidx, dense_shape: int64, size: Tidx, \
         weights: T) -> (output: T) { Tidx: type, T: type, binary_output: bool = false }",
            sparse as Reader,
        ),
        (
            "RaggedBincount(splits: int64, values: Tidx, size: Tidx, weights: T) -> (output: T) \
         { Tidx: type, T: type, binary_output: bool = false }",
            ragged,
        ),
    ] {
        ops.define(signature, move |spec| {
            let is_binary = spec.attr("binary_output")?;
            single(move |context| {
                let rows = read(context)?;
                let size = args::size(context.input(context.input_count() - 2), "size")?;
                let shape = args::joined(&[rows.count.as_slice(), &[size]])?;
                rows.count_into(context, shape, is_binary, |row, value| {
                    (value < size).then(|| row * size + value)
                })
            })
        });
    }
    for (signature, read) in [
        (
            "DenseCountSparseOutput(values: T, weights: output_type) \
             -> (output_indices: int64, output_values: output_type, output_dense_shape: int64) \
             { T: type, minlength: int = -1, maxlength: int = -1, binary_output: bool, \
             output_type: type }",
            dense as Reader,
        ),
        (
            "SparseCountSparseOutput(indices: int64, values: T, dense_shape: int64, \
             weights: output_type) -> (output_indices: int64, output_values: output_type, \
             output_dense_shape: int64) { T: type, minlength: int = -1, maxlength: int = -1, \
             binary_output: bool, output_type: type }",
            sparse,
        ),
        (
            "RaggedCountSparseOutput(splits: int64, values: T, weights: output_type) \
             -> (output_indices: int64, output_values: output_type, output_dense_shape: int64) \
             { T: type, minlength: int = -1, maxlength: int = -1, binary_output: bool, \
             output_type: type }",
            ragged,
        ),
    ] {
        ops.define(signature, move |spec| {
            let is_binary = spec.attr("binary_output")?;
            let least = spec.attr("minlength")?;
            let most = spec.attr::<usize>("maxlength").ok();
            several(move |context| read(context)?.count_sparsely(context, is_binary, least, most))
        });
    }
}

fn dense(context: &Context) -> Result<Rows> {
    let values = values::read::<i64>(context, context.input(0))?;
    let (count, width) = match *context.input(0).dims() {
        [width] => (None, width),
        [count, width] => (Some(count), width),
        _ => bail!(InvalidArgument, "the input must be a vector or a matrix"),
    };
    Ok(Rows { count, row_of: (0..values.len()).map(|at| at / width).collect(), values })
}

fn sparse(context: &Context) -> Result<Rows> {
    let Sparse { pattern, values } = Sparse::checked_at(context, 0)?;
    let count = (pattern.rank() > 1).then(|| pattern.shape[0] as usize);
    let row_of = pattern.indices().map(|index| count.map_or(0, |_| index[0] as usize)).collect();
    Ok(Rows { count, row_of, values: values::read(context, &values)? })
}

fn ragged(context: &Context) -> Result<Rows> {
    let values = values::read::<i64>(context, context.input(1))?;
    let splits = args::splits(context.input(0), values.len())?;
    let rows = splits.windows(2).enumerate();
    let row_of =
        rows.flat_map(|(row, bounds)| std::iter::repeat_n(row, bounds[1] - bounds[0])).collect();
    Ok(Rows { count: Some(splits.len() - 1), row_of, values })
}

impl Rows {
    /// Adds each value's weight, from the last input, to the bin that `place` gives it.
    fn count_into(
        &self,
        context: &Context,
        shape: Shape,
        is_binary: bool,
        place: impl Fn(usize, usize) -> Option<usize>,
    ) -> Result<Tensor> {
        let weights = context.input(context.input_count() - 1);
        let fits = weights.is_empty() || weights.len() == self.values.len();
        ensure!(fits, InvalidArgument, "there must be a weight for each value, or none");
        let is_weighted = !weights.is_empty() && !is_binary;
        let one = cast(context, 1.into(), weights.dtype())?;
        let mut bins = zeros(context, weights.dtype(), shape)?;
        let combine = if is_binary { Combine::Update } else { Combine::Add };
        let mut combiner =
            Combiner::new(combine, &mut bins, if is_weighted { weights } else { &one })?;
        for (at, (&row, &value)) in self.row_of.iter().zip(&self.values).enumerate() {
            ensure!(value >= 0, InvalidArgument, "the value {value} is negative, so it has no bin");
            if let Some(bin) = place(row, value as usize) {
                combiner.run(bin, if is_weighted { at } else { 0 }, 1);
            }
        }
        Ok(bins)
    }

    fn count_sparsely(
        &self,
        context: &Context,
        is_binary: bool,
        least: i64,
        most: Option<usize>,
    ) -> Result<[Tensor; 3]> {
        let pairs =
            self.row_of.iter().zip(&self.values).map(|(&row, &value)| (row, value as usize));
        let kept = pairs.filter(|&(_, value)| most.is_none_or(|most| value < most));
        let mut bins: BTreeMap<_, _> = kept.map(|pair| (pair, 0)).collect();
        let needed =
            bins.keys().map(|&(_, value)| (value as i64).saturating_add(1)).max().unwrap_or(1);
        let width = most.map_or(needed.max(least), |most| most as i64);
        let mut pattern =
            Pattern::empty(self.count.iter().map(|&it| it as i64).chain([width]).collect());
        for (&(row, value), bin) in &mut bins {
            *bin = pattern.len();
            pattern.push(self.count.map(|_| row as i64).into_iter().chain([value as i64]));
        }
        let place = |row, value| bins.get(&(row, value)).copied();
        pattern
            .with_values(context, self.count_into(context, [bins.len()].into(), is_binary, place)?)
    }
}
