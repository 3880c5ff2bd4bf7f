//! Reductions of the rows that share an id.

use rondel_tensor::{bf16, f16};

use super::reduce::extremes;
use crate::support::args::Ints;
use crate::support::cast::cast;
use crate::support::combine::{Combine, Combiner};
use crate::support::copy::filled;
use crate::support::number::{computed_in, summed_in};
use crate::support::prelude::*;

pub(super) fn define(ops: &mut Registry) {
    let kinds = [
        ("Sum", Combine::Add),
        ("Prod", Combine::Mul),
        ("Max", Combine::Max),
        ("Min", Combine::Min),
    ];
    let inputs = "data: T, segment_ids: Tindices";
    let attrs = "T: type, Tindices: type";
    for (kind, combine) in kinds {
        let head =
            format!("UnsortedSegment{kind}({inputs}, num_segments: Tnumsegments) -> (output: T)");
        ops.define(&format!("{head} {{ {attrs}, Tnumsegments: type = int32 }}"), move |_| {
            single(move |context| unsorted(context, combine))
        });
    }
    for (kind, combine) in kinds.into_iter().chain([("Mean", Combine::Add)]) {
        let signature = format!("Segment{kind}({inputs}) -> (output: T) {{ {attrs} }}");
        ops.define(&signature, move |spec| {
            let dtype: DType = spec.attr("T")?;
            let mean = kind == "Mean";
            let inner = single(move |context| sorted(context, combine, mean));
            if mean { computed_in(spec, dtype, summed_in(dtype), inner) } else { inner }
        });
    }
    for (kind, combine) in kinds {
        let head = format!("Segment{kind}V2({inputs}, num_segments: Tnumsegments) -> (output: T)");
        ops.define(&format!("{head} {{ {attrs}, Tnumsegments: type = int32 }}"), move |_| {
            single(move |context| unsorted(context, combine))
        });
    }
}

fn unsorted(context: &Context, combine: Combine) -> Result<Tensor> {
    let data = context.input(0);
    let ids = context.input(1);
    let count = args::size(context.input(2), "num_segments")?;
    let Some(rest) = data.dims().strip_prefix(ids.dims()) else {
        bail!(
            InvalidArgument,
            "the data's shape {} must start with that of the ids, {}",
            data.shape(),
            ids.shape()
        );
    };
    let pick =
        |least: Tensor, greatest: Tensor| if combine == Combine::Max { least } else { greatest };
    let start = match (combine, data.dtype()) {
        (Combine::Add | Combine::Mul, _) => Tensor::scalar(combine == Combine::Mul),
        (_, DType::F16) => pick(f16::MIN.into(), f16::MAX.into()),
        (_, DType::BF16) => pick(bf16::MIN.into(), bf16::MAX.into()),
        (_, DType::F32) => pick(f32::MIN.into(), f32::MAX.into()),
        (_, DType::F64) => pick(f64::MIN.into(), f64::MAX.into()),
        (_, DType::U64) => pick(u64::MIN.into(), u64::MAX.into()),
        (_, dtype) => pick(extremes::<i64>(dtype).0.into(), extremes::<i64>(dtype).1.into()),
    };
    let mut output =
        filled(context, args::joined(&[&[count], rest])?, &cast(context, start, data.dtype())?)?;
    let ids = Ints::of(ids)?;
    let width = rest.iter().product();
    let mut combiner = Combiner::new(combine, &mut output, data)?;
    for row in (0..ids.len()).filter(|&row| width > 0 && ids.get(row) >= 0) {
        combiner.run(ids.index(row, count)? * width, row * width, width);
    }
    Ok(output)
}

fn sorted(context: &Context, combine: Combine, mean: bool) -> Result<Tensor> {
    let data = context.input(0);
    args::expect_rank(data, "the data", 1)?;
    args::expect_shape(context.input(1), "segment_ids", &data.dims()[..1])?;
    let ids: Vec<i64> = Ints::of(context.input(1))?.iter().collect();
    ensure!(
        ids.is_sorted() && ids.first().is_none_or(|&id| id >= 0),
        InvalidArgument,
        "segment ids must rise from 0"
    );
    let constant = |shape, value: usize| {
        filled(context, shape, &cast(context, (value as i64).into(), data.dtype())?)
    };
    let shape =
        args::joined(&[&[ids.last().map_or(0, |&last| last as usize + 1)], &data.dims()[1..]])?;
    let mut output = constant(shape, usize::from(combine == Combine::Mul))?;
    let width = data.dims()[1..].iter().product();
    let mut row = 0;
    for segment in ids.chunk_by(i64::eq) {
        let start = segment[0] as usize * width;
        Combiner::new(Combine::Update, &mut output, data)?.run(start, row * width, width);
        let mut combiner = Combiner::new(combine, &mut output, data)?;
        for step in 1..segment.len() {
            combiner.run(start, (row + step) * width, width);
        }
        if mean {
            Combiner::new(Combine::Div, &mut output, &constant([width].into(), segment.len())?)?
                .run(start, 0, width);
        }
        row += segment.len();
    }
    Ok(output)
}
