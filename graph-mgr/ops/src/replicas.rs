//! The ops that replicas add to a step. They only make views, so they work in any memory.

use crate::support::prelude::*;

pub(crate) fn define(ops: &mut Registry) {
    ops.define(
        "_SplitBucket(bucket: T, shapes: N*int64) -> (tensors: N*T) { T: type, N: int }",
        |_| kernel(split_bucket),
    );
    ops.define(
        "_OwnRows(input: T, is_active: bool, rows: int64) -> (output: T) \
         { T: type, may_be_squeezed: bool }",
        |spec| {
            let may_be_squeezed = spec.attr("may_be_squeezed")?;
            single(move |context| own_rows(context, may_be_squeezed))
        },
    );
}

fn split_bucket(context: &mut Context<'_>) -> Result<()> {
    let bucket = context.take_input(0);
    let mut start = 0;
    for output in 0..context.output_count() {
        let tensor = bucket.view(start, args::shape(context.input(1 + output))?)?;
        start += tensor.len();
        context.set_output(output, tensor);
    }
    Ok(())
}

/// A replica's part of a tensor that is joined along its first axis. An idle replica's is empty.
fn own_rows(context: &mut Context<'_>, may_be_squeezed: bool) -> Result<Tensor> {
    let input = context.take_input(0);
    let mut shape = input.shape().clone();
    // A `Squeeze` without axes drops that of the rows too, if a share has only one.
    let has_one_row = context.input(2).item::<i64>()? == 1;
    if may_be_squeezed && has_one_row && shape.first() != Some(&1) {
        shape.insert(0, 1);
    }
    ensure!(shape.rank() > 0, InvalidArgument, "a scalar has no rows that replicas could join");
    if !context.input(1).item::<bool>()? {
        shape[0] = 0;
    }
    input.view(0, shape)
}
