//! Counting values, and placing them among sorted boundaries.

use crate::support::args::Ints;
use crate::support::cast::cast;
use crate::support::combine::{Combine, Combiner};
use crate::support::copy::zeros;
use crate::support::prelude::*;

pub(super) fn define(ops: &mut Registry) {
    ops.define("Bincount(arr: int32, size: int32, weights: T) -> (bins: T) { T: type }", |_| {
        single(|context| count(context, &[], Combine::Add))
    });
    ops.define(
        "DenseBincount(input: Tidx, size: Tidx, weights: T) -> (output: T) \
         { Tidx: type, T: type, binary_output: bool = false }",
        |spec| {
            let combine = if spec.attr("binary_output")? { Combine::Update } else { Combine::Add };
            single(move |context| match context.input(0).dims() {
                [] | [_] => count(context, &[], combine),
                &[rows, _] => count(context, &[rows], combine),
                _ => bail!(
                    InvalidArgument,
                    "the input must be a vector or a matrix, not {}",
                    context.input(0).shape()
                ),
            })
        },
    );
    ops.define(
        "Bucketize(input: T) -> (output: int32) { T: type, boundaries: list(float) }",
        |spec| {
            let boundaries: Vec<f32> = spec.attr("boundaries")?;
            ensure!(boundaries.is_sorted(), InvalidArgument, "the boundaries must be sorted");
            single(move |context| {
                let x = cast(context, context.input(0).clone(), DType::F64)?;
                let bucket = |x: &f64| {
                    boundaries.partition_point(|&edge| x.is_nan() || f64::from(edge) <= *x) as i64
                };
                args::int_tensor(
                    context,
                    DType::I32,
                    x.shape().clone(),
                    &mut x.as_slice()?.iter().map(bucket),
                )
            })
        },
    );
}

/// Sums the weights of each value, or ones if there are no weights, for each of `rows`. An update
/// just marks a value.
fn count(context: &Context, rows: &[usize], combine: Combine) -> Result<Tensor> {
    let values = Ints::of(context.input(0))?;
    let size = args::size(context.input(1), "size")?;
    let weights = context.input(2);
    if !weights.is_empty() {
        args::expect_shape(weights, "the weights", context.input(0).dims())?;
    }
    let one = cast(context, 1.into(), weights.dtype())?;
    let weighted = !weights.is_empty() && combine == Combine::Add;
    let mut bins = zeros(context, weights.dtype(), args::joined(&[rows, &[size]])?)?;
    let mut combiner = Combiner::new(combine, &mut bins, if weighted { weights } else { &one })?;
    for (at, value) in values.iter().enumerate() {
        ensure!(value >= 0, InvalidArgument, "the value {value} is negative, so it has no bin");
        if (value as u64) < size as u64 {
            let row = rows.first().map_or(0, |rows| at / (values.len() / rows));
            combiner.run(row * size + value as usize, if weighted { at } else { 0 }, 1);
        }
    }
    Ok(bins)
}
