//! Sums of chosen rows by segment, as embeddings of sparse features take them.

use num_traits::Float;
use rondel_ops::support::args::Ints;
use rondel_ops::support::cast::{cast, wide};
use rondel_ops::support::combine::{Combine, Combiner};
use rondel_ops::support::copy::zeros;
use rondel_ops::support::prelude::*;
use rondel_tensor::Element;

/// What a segment's sum is divided by, given its number of rows.
type Divisor = Option<fn(f64) -> f64>;

pub fn define(ops: &mut Registry) {
    let kinds: [(&str, Divisor); 3] =
        [("Sum", None), ("Mean", Some(|count| count)), ("SqrtN", Some(f64::sqrt))];
    let picks = "indices: Tidx, segment_ids: Tsegmentids";
    let types = "T: type, Tidx: type = int32, Tsegmentids: type = int32";
    for (kind, divisor) in kinds {
        for (form, count, count_type) in [
            ("", "", ""),
            ("WithNumSegments", ", num_segments: Tnumsegments", ", Tnumsegments: type = int32"),
        ] {
            let head = format!("SparseSegment{kind}{form}(data: T, {picks}{count}) -> (output: T)");
            let signature =
                format!("{head} {{ {types}{count_type}, sparse_gradient: bool = false }}");
            ops.define(&signature, move |_| single(move |context| forward(context, divisor)));
        }
        for (form, size, indices) in
            [("", "output_dim0", ""), ("V2", "dense_output_dim0", ", sorted_unique_indices: Tidx")]
        {
            let head = format!("SparseSegment{kind}Grad{form}(grad: T, {picks}, {size}: int32)");
            let signature = format!("{head} -> (output: T{indices}) {{ {types} }}");
            ops.define(&signature, move |_| several(move |context| backward(context, divisor)));
        }
    }
}

/// An input of positions below `size`.
fn positions(context: &Context, input: usize, size: usize) -> Result<Vec<usize>> {
    let [count] = args::dims(context.input(1), "the indices")?;
    args::expect_shape(context.input(2), "segment_ids", &[count])?;
    let ids = Ints::of(context.input(input))?;
    (0..count).map(|at| ids.index(at, size)).collect()
}

fn forward(context: &Context, divisor: Divisor) -> Result<Tensor> {
    let data = context.input(0);
    args::expect_rank(data, "the data", 1)?;
    let count = match context.inputs().nth(3) {
        Some(count) => args::size(count, "num_segments")?,
        None => {
            Ints::of(context.input(2))?.iter().last().map_or(0, |last| last.max(0) as usize + 1)
        }
    };
    let segments = positions(context, 2, count)?;
    ensure!(segments.is_sorted(), InvalidArgument, "segment ids must rise");
    let rows = positions(context, 1, data.dims()[0])?;
    let wide_data = cast(context, data.clone(), wide(data.dtype()))?;
    let mut sums = add_rows(context, &wide_data, &rows, &segments, count)?;
    divide(&mut sums, &segments, divisor)?;
    cast(context, sums, data.dtype())
}

/// The second version gives only the rows that have a gradient.
fn backward(context: &Context, divisor: Divisor) -> Result<[Tensor; 2]> {
    let gradient = context.input(0);
    args::expect_rank(gradient, "the gradient", 1)?;
    let mut count = args::size(context.input(3), "the number of rows")?;
    let segments = positions(context, 2, gradient.dims()[0])?;
    let mut rows = positions(context, 1, count)?;
    let mut distinct = rows.clone();
    distinct.sort_unstable();
    distinct.dedup();
    if context.output_count() > 1 {
        rows.iter_mut().for_each(|row| *row = distinct.partition_point(|other| other < row));
        count = distinct.len();
    }
    let mut shares = cast(context, gradient.clone(), wide(gradient.dtype()))?;
    divide(&mut shares, &segments, divisor)?;
    let sums =
        cast(context, add_rows(context, &shares, &segments, &rows, count)?, gradient.dtype())?;
    Ok([sums, args::size_vector(context, context.input(1).dtype(), &distinct)?])
}

fn add_rows(
    context: &Context,
    data: &Tensor,
    from: &[usize],
    to: &[usize],
    count: usize,
) -> Result<Tensor> {
    let [_, _, width] = args::around(data.dims(), 0);
    let mut sums = zeros(context, data.dtype(), args::joined(&[&[count], &data.dims()[1..]])?)?;
    let mut adder = Combiner::new(Combine::Add, &mut sums, data)?;
    for (from, to) in from.iter().zip(to) {
        adder.run(to * width, from * width, width);
    }
    Ok(sums)
}

fn divide(rows: &mut Tensor, segments: &[usize], divisor: Divisor) -> Result<()> {
    fn each<T: Element + Float>(
        rows: &mut Tensor,
        sorted: &[usize],
        divisor: fn(f64) -> f64,
    ) -> Result<()> {
        let [_, _, width] = args::around(rows.dims(), 0);
        let values = rows.as_mut_slice::<T>()?;
        for segment in sorted.chunk_by(usize::eq) {
            let divisor = T::from(divisor(segment.len() as f64)).unwrap_or_else(T::one);
            values[segment[0] * width..][..width].iter_mut().for_each(|it| *it = *it / divisor);
        }
        Ok(())
    }
    let Some(divisor) = divisor else { return Ok(()) };
    let mut sorted = segments.to_vec();
    sorted.sort_unstable();
    match rows.dtype() {
        DType::F32 => each::<f32>(rows, &sorted, divisor),
        _ => each::<f64>(rows, &sorted, divisor),
    }
}
