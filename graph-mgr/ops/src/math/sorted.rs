//! Placing values among sorted ones, and in bins of equal width.

use rondel_tensor::Element;

use crate::support::number::numbers;
use crate::support::prelude::*;

pub(super) fn define(ops: &mut Registry) {
    for (signature, is_upper) in [
        (
            "LowerBound(sorted_inputs: T, values: T) -> (output: out_type) { T: type, \
         out_type: type = int32 }",
            false,
        ),
        (
            "UpperBound(sorted_inputs: T, values: T) -> (output: out_type) { T: type, \
         out_type: type = int32 }",
            true,
        ),
    ] {
        ops.define(signature, move |spec| {
            let index = spec.attr("out_type")?;
            if spec.attr::<DType>("T")? == DType::String {
                return single(move |context| {
                    let [sorted, values] = [0, 1].map(|input| context.input(input).as_strings());
                    bounds(context, sorted?, values?, is_upper, index)
                });
            }
            numbers!(spec, T => single(move |context| {
                let [sorted, values] = [0, 1].map(|input| context.input(input).as_slice::<T>());
                bounds(context, sorted?, values?, is_upper, index)
            }))
        });
    }
    ops.define(
        "HistogramFixedWidth(values: T, value_range: T, nbins: int32) -> (out: dtype) \
         { T: type, dtype: type = int32 }",
        |spec| {
            let dtype = spec.attr("dtype")?;
            single(move |context| histogram(context, dtype))
        },
    );
}

fn bounds<T: PartialOrd>(
    context: &Context,
    sorted: &[T],
    values: &[T],
    is_upper: bool,
    index: DType,
) -> Result<Tensor> {
    let [rows, len] = args::dims(context.input(0), "the sorted inputs")?;
    let [value_rows, count] = args::dims(context.input(1), "the values")?;
    ensure!(rows == value_rows, InvalidArgument, "{rows} sorted rows cannot serve {value_rows}");
    let mut positions = values.iter().enumerate().map(|(at, value)| {
        let row = &sorted[at / count * len..][..len];
        let is_above = |other: &T| value < other;
        row.partition_point(|other| if is_upper { !is_above(other) } else { other < value }) as i64
    });
    args::int_tensor(context, index, [rows, count].into(), &mut positions)
}

/// Values outside the range count in the bins at its ends.
fn histogram(context: &Context, dtype: DType) -> Result<Tensor> {
    args::expect_shape(context.input(1), "value_range", &[2])?;
    let range = values::read::<f64>(context, context.input(1))?;
    let count = values::scalar::<i64>(context, 2, "nbins")?;
    ensure!(range[0] < range[1], InvalidArgument, "value_range must rise, but is {range:?}");
    ensure!(count > 0, InvalidArgument, "nbins must be positive, but is {count}");
    let mut bins = values::zeros::<i64>(context, &[count as usize])?;
    let width = range[1] / count as f64 - range[0] / count as f64;
    let is_single = context.input(0).dtype() == f32::DTYPE;
    for value in values::read::<f64>(context, context.input(0))? {
        ensure!(!value.is_nan(), InvalidArgument, "the values of a histogram must not be NaN");
        // The rounding decides the bin of a value on an edge.
        let offset =
            if is_single { f64::from((value - range[0]) as f32) } else { value - range[0] };
        bins[((offset / width) as usize).min(count as usize - 1)] += 1;
    }
    values::tensor_as(context, dtype, [bins.len()], &bins)
}
