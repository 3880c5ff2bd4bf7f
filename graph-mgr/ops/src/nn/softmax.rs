//! Softmax and the losses that are built on it.

use rondel_simd::Simd;

use crate::support::args::Ints;
use crate::support::copy::expand;
use crate::support::number::{Real, floats, vectorize};
use crate::support::prelude::*;
use crate::support::{pieces, rows_piece};

/// An exponential costs about this many additions.
const EXP_COST: usize = 8;
/// The elements that stay in the first cache from one pass to the next.
const BLOCK: usize = 4096;

pub(super) fn define(ops: &mut Registry) {
    ops.define(
        "Softmax(logits: T) -> (softmax: T) { T: type }",
        |spec| floats!(spec, T => single(softmax::<T>)),
    );
    ops.define(
        "LogSoftmax(logits: T) -> (logsoftmax: T) { T: type }",
        |spec| floats!(spec, T => single(log_softmax::<T>)),
    );
    let outputs = "-> (loss: T, backprop: T) { T: type";
    ops.define(
        &format!("SoftmaxCrossEntropyWithLogits(features: T, labels: T) {outputs} }}"),
        |spec| floats!(spec, T => kernel(cross_entropy::<T>)),
    );
    let head = "SparseSoftmaxCrossEntropyWithLogits(features: T, labels: Tlabels)";
    ops.define(
        &format!("{head} {outputs}, Tlabels: type = int64 }}"),
        |spec| floats!(spec, T => kernel(sparse_cross_entropy::<T>)),
    );
}

/// The logits in input 0, and the length of a row, or 1 if they are empty.
fn logits(context: &mut Context) -> Result<(Tensor, usize)> {
    let x = context.take_input(0);
    args::expect_rank(&x, "the logits", 1)?;
    let classes = x.dims()[x.rank() - 1].max(1);
    Ok((x, classes))
}

/// Rows up to this long are faster in plain loops than in the vector library's.
const SHORT: usize = 24;

#[inline]
fn sum<T: Real>(row: &[T]) -> T {
    if row.len() <= SHORT {
        row.iter().fold(T::ZERO, |sum, &x| sum + x)
    } else {
        Simd::best().sum(row)
    }
}

/// Subtracts its maximum from each row. A NaN may be skipped, since it reaches the row's sum
/// anyway.
#[inline(always)]
fn shift<T: Real>(values: &mut [T], classes: usize) {
    for row in values.chunks_exact_mut(classes) {
        let max = T::peak(row);
        for x in row.iter_mut() {
            *x -= max;
        }
    }
}

/// Divides a row by its sum, and returns that.
#[inline(always)]
fn normalise<T: Real>(row: &mut [T]) -> T {
    let total = sum(row);
    let scale = total.recip();
    for x in row.iter_mut() {
        *x *= scale;
    }
    total
}

fn softmax<T: Real>(context: &mut Context) -> Result<Tensor> {
    let (mut x, classes) = logits(context)?;
    pieces(context.pool(), x.as_mut_slice::<T>()?, rows_piece(classes, EXP_COST), &|_, rows| {
        for rows in rows.chunks_mut(BLOCK.next_multiple_of(classes)) {
            vectorize::<T>(
                #[inline(always)]
                || {
                    shift(rows, classes);
                    T::exp_in_place(rows);
                    for row in rows.chunks_exact_mut(classes) {
                        _ = normalise(row);
                    }
                },
            );
        }
    });
    Ok(x)
}

/// Turns logits into logarithms of probabilities, and returns the probabilities.
fn both<T: Real>(context: &Context, x: &mut Tensor, classes: usize) -> Result<Tensor> {
    let mut output = context.allocate(T::DTYPE, x.shape())?;
    let logs = x.as_mut_slice::<T>()?;
    let probabilities = output.as_mut_slice::<T>()?;
    shift(logs, classes);
    probabilities.copy_from_slice(logs);
    T::exp_in_place(probabilities);
    for (logs, probabilities) in
        logs.chunks_exact_mut(classes).zip(probabilities.chunks_exact_mut(classes))
    {
        let log_total = normalise(probabilities).ln();
        for x in logs.iter_mut() {
            *x -= log_total;
        }
    }
    Ok(output)
}

fn log_softmax<T: Real>(context: &mut Context) -> Result<Tensor> {
    let (mut x, classes) = logits(context)?;
    both::<T>(context, &mut x, classes).map(|_| x)
}

fn cross_entropy<T: Real>(context: &mut Context) -> Result<()> {
    let x = context.take_input(0);
    let labels = context.take_input(1);
    let shape = args::broadcast(x.dims(), labels.dims())?;
    let full = |x: Tensor| expand(context, &x, &shape);
    let mut logs = full(x)?;
    let labels = full(labels)?;
    let [batch, classes] = args::dims(&logs, "the logits")?;
    let mut backprop = both::<T>(context, &mut logs, classes.max(1))?;
    let mut loss = context.zeros(T::DTYPE, [batch])?;
    let logs = logs.as_slice::<T>()?;
    let labels = labels.as_slice::<T>()?;
    for (row, loss) in loss.as_mut_slice::<T>()?.iter_mut().enumerate() {
        *loss = -Simd::best()
            .dot(&logs[row * classes..][..classes], &labels[row * classes..][..classes]);
    }
    for (probability, &label) in backprop.as_mut_slice::<T>()?.iter_mut().zip(labels) {
        *probability -= label;
    }
    context.set_output(0, loss);
    context.set_output(1, backprop);
    Ok(())
}

fn sparse_cross_entropy<T: Real>(context: &mut Context) -> Result<()> {
    let mut x = context.take_input(0);
    let labels = context.take_input(1);
    let [batch, classes] = args::dims(&x, "the logits")?;
    args::expect_shape(&labels, "the labels", &[batch])?;
    let labels = Ints::of(&labels)?;
    let mut loss = context.allocate(T::DTYPE, [batch])?;
    let values = x.as_mut_slice::<T>()?;
    let losses = loss.as_mut_slice::<T>()?;
    shift(values, classes.max(1));
    for (row, (loss, label)) in losses.iter_mut().zip(labels.iter()).enumerate() {
        ensure!(
            (label as u64) < classes as u64,
            InvalidArgument,
            "the label {label} is not in [0, {classes})"
        );
        *loss = -values[row * classes + label as usize];
    }
    T::exp_in_place(values);
    for ((row, loss), label) in
        values.chunks_exact_mut(classes.max(1)).zip(losses).zip(labels.iter())
    {
        *loss += normalise(row).ln();
        row[label as usize] -= T::ONE;
    }
    context.set_output(0, loss);
    context.set_output(1, x);
    Ok(())
}
