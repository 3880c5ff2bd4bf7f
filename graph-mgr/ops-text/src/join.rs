//! Joining the strings along axes, or those of a segment.

use rondel_ops::support::args::Ints;
use rondel_ops::support::copy::transpose;
use rondel_ops::support::prelude::*;
use rondel_ops::support::strings::Strings;

pub fn define(ops: &mut Registry) {
    ops.define(
        "ReduceJoin(inputs: string, reduction_indices: int32) -> (output: string) \
         { keep_dims: bool = false, separator: string = '' }",
        |spec| {
            let separator = spec.attr::<&[u8]>("separator")?.to_vec();
            let keeps_axes = spec.attr("keep_dims")?;
            single(move |context| reduce(context, &separator, keeps_axes))
        },
    );
    ops.define(
        "UnsortedSegmentJoin(inputs: string, segment_ids: Tindices, \
         num_segments: Tnumsegments) -> (output: string) { separator: string = '', \
         Tindices: type, Tnumsegments: type = int32 }",
        |spec| {
            let separator = spec.attr::<&[u8]>("separator")?.to_vec();
            single(move |context| join_segments(context, &separator))
        },
    );
}

/// The axis that is named first runs fastest.
fn reduce(context: &Context, separator: &[u8], keeps_axes: bool) -> Result<Tensor> {
    let input = context.input(0);
    let axes = Ints::of(context.input(1))?;
    let rank = input.rank() as i64;
    if let Some(axis) = axes.iter().find(|axis| !(-rank..rank).contains(axis)) {
        bail!(OutOfRange, "the shape {} has no axis {axis}", input.shape());
    }
    let is_reduced = args::axis_set(axes.iter(), input.rank())?;
    let mut order = Vec::from_iter((0..input.rank()).filter(|&axis| !is_reduced[axis]));
    let kept = order.len();
    for at in (0..axes.len()).rev() {
        order.push(args::axis(axes.get(at), input.rank())?);
    }
    let ordered = transpose(context, input, &order)?;
    let (outer, inner) = ordered.dims().split_at(kept);
    let count = outer.iter().product();
    let width: usize = inner.iter().product();
    let mut joined = Strings::default();
    joined.check_room(count, 0)?;
    for row in 0..count {
        joined.push_joined(&ordered.as_strings()?[row * width..][..width], separator)?;
    }
    let with_ones =
        input.dims().iter().zip(is_reduced).map(|(&size, it)| if it { 1 } else { size });
    joined.into_tensor(if keeps_axes { with_ones.collect() } else { Shape::from(outer) })
}

fn join_segments(context: &Context, separator: &[u8]) -> Result<Tensor> {
    let [input, ids] = [0, 1].map(|index| context.input(index));
    args::expect_rank(ids, "segment_ids", 1)?;
    let count = args::size(context.input(2), "num_segments")?;
    let Some(rest) = input.dims().strip_prefix(ids.dims()) else {
        bail!(
            InvalidArgument,
            "the shape {} must start with the ids' {}",
            input.shape(),
            ids.shape()
        )
    };
    let shape = args::joined(&[&[count], rest])?;
    let mut parts = values::zeros::<Vec<&[u8]>>(context, &shape)?;
    let ids = Ints::of(ids)?;
    let width: usize = rest.iter().product();
    for (at, string) in input.as_strings()?.iter().enumerate() {
        parts[ids.index(at / width, count)? * width + at % width].push(string);
    }
    let mut joined = Strings::default();
    for parts in &parts {
        // TensorFlow puts no separator after the empty strings that a segment starts with.
        let first = parts.iter().take_while(|part| part.is_empty()).count();
        joined.push_joined(&parts[first..], separator)?;
    }
    joined.into_tensor(shape)
}
