//! Batch normalisation and local response normalisation.

use super::sliding::Format;
use crate::math::reduce::Fold;
use crate::support::number::{Real, floats, vectorize};
use crate::support::prelude::*;
use crate::support::{pieces, repeated, rows_piece};

pub(super) fn define(ops: &mut Registry) {
    let common = "epsilon: float = 0.0001, data_format: string = 'NHWC', is_training: bool = true";
    for (version, u, scale, types) in [
        ("", "T", "T", "T: type"),
        ("V2", "U", "float32", "T: type, U: type"),
        ("V3", "U", "float32", "T: type, U: type"),
    ] {
        let third = usize::from(version == "V3");
        let reserves = |first: usize, count| {
            (first..first + count)
                .map(|at| format!(", reserve_space_{at}: {u}"))
                .collect::<String>()
        };
        let saved = reserves(1, 2 + third);
        let unused = reserves(3 + third, 2);
        let signature = format!(
            "FusedBatchNorm{version}(x: T, scale: {u}, offset: {u}, mean: {u}, variance: {u}) \
             -> (y: T, batch_mean: {u}, batch_variance: {u}{saved}) \
             {{ {types}, exponential_avg_factor: float = 1, {common} }}"
        );
        ops.define(&signature, |spec| {
            let norm = Norm::new(spec)?;
            let factor = spec.attr("exponential_avg_factor")?;
            floats!(spec, T => kernel(move |context| norm.forward::<T>(context, factor)))
        });
        let signature = format!(
            "FusedBatchNormGrad{version}(y_backprop: T, x: T, scale: {scale}{saved}) \
             -> (x_backprop: T, scale_backprop: {u}, offset_backprop: {u}{unused}) {{ {types}, {common} }}"
        );
        ops.define(&signature, |spec| {
            let norm = Norm::new(spec)?;
            floats!(spec, T => kernel(move |context| norm.backward::<T>(context)))
        });
    }
    ops.define(
        "BatchNormWithGlobalNormalization(t: T, m: T, v: T, beta: T, gamma: T) -> (result: T) \
         { T: type, variance_epsilon: float, scale_after_normalization: bool }",
        |spec| {
            let epsilon: f32 = spec.attr("variance_epsilon")?;
            let scaled: bool = spec.attr("scale_after_normalization")?;
            floats!(spec, T => single(move |context| {
                let x = context.take_input(0);
                let [mean, variance, offset, scale] = per_channel::<T, 4>(context, x.shape(), 1)?;
                let factor = |c: usize| (if scaled { scale[c] } else { 1.0 }) / (variance[c] + T::from(epsilon)).sqrt();
                normalise(context, x, mean, &Vec::from_iter((0..mean.len()).map(factor)), offset)
            }))
        },
    );
    ops.define(
        "LRN(input: T) -> (output: T) \
         { depth_radius: int = 5, bias: float = 1, alpha: float = 1, beta: float = 0.5, T: type = float32 }",
        |spec| {
            let radius: usize = spec.attr("depth_radius")?;
            let [bias, alpha, beta]: [f32; 3] = [spec.attr("bias")?, spec.attr("alpha")?, spec.attr("beta")?];
            floats!(spec, T => single(move |context| {
                let [.., depth] = args::dims::<4>(context.input(0), "the input")?;
                let x = context.input(0);
                let mut output = context.allocate(x.dtype(), x.shape())?;
                let x = x.as_slice::<T>()?;
                for (at, y) in output.as_mut_slice::<T>()?.iter_mut().enumerate() {
                    let near = &x[at - (at % depth).min(radius)..=at + (depth - 1 - at % depth).min(radius)];
                    *y = x[at] * (T::from(bias) + T::from(alpha) * near.iter().map(|x| x * x).sum::<T>()).powf(T::from(-beta));
                }
                Ok(output)
            }))
        },
    );
}

/// `N` inputs from `first` on, each with a number for each channel of `shape`.
pub(super) fn per_channel<'a, T: Real, const N: usize>(
    context: &'a Context,
    shape: &Shape,
    first: usize,
) -> Result<[&'a [T]; N]> {
    ensure!(shape.rank() >= 2, InvalidArgument, "the shape {shape} has no channels");
    let mut vectors = [&[][..]; N];
    for (index, vector) in (first..).zip(&mut vectors) {
        args::expect_shape(
            context.input(index),
            "each scale, offset and statistic",
            &shape[shape.rank() - 1..],
        )?;
        *vector = context.input(index).as_slice()?;
    }
    Ok(vectors)
}

/// `(x - mean) * factor + offset`, along the last axis.
fn normalise<T: Real>(
    context: &Context,
    mut x: Tensor,
    mean: &[T],
    factor: &[T],
    offset: &[T],
) -> Result<Tensor> {
    let [mean, factor, offset] = [mean, factor, offset].map(|channels| repeated(channels, x.len()));
    let mean = &*mean;
    let factor = &*factor;
    let offset = &*offset;
    pieces(context.pool(), x.as_mut_slice::<T>()?, rows_piece(mean.len(), 1), &|_, rows| {
        vectorize::<T>(
            #[inline(always)]
            || {
                for row in rows.chunks_mut(mean.len()) {
                    for at in 0..row.len().min(mean.len()).min(factor.len()).min(offset.len()) {
                        row[at] = (row[at] - mean[at]) * factor[at] + offset[at];
                    }
                }
            },
        );
    });
    Ok(x)
}

/// The sum for each channel.
fn sums<T: Real>(context: &Context, x: Tensor) -> Result<Vec<T>> {
    let channels = x.dims()[x.rank() - 1];
    let rows = x.len() / channels.max(1);
    Ok(Fold::<T>::sum()
        .apply(context, x.reshape([rows, channels])?, &[true, false], [channels].into())?
        .as_slice()?
        .to_vec())
}

/// For each channel, the sum of `term(x - mean, other)`.
fn moments<T: Real>(
    context: &Context,
    x: &Tensor,
    mean: &[T],
    other: &[T],
    term: impl Fn(T, T) -> T,
) -> Result<Vec<T>> {
    let mut terms = x.clone();
    let mean = &*repeated(mean, x.len());
    for (row, other) in terms
        .as_mut_slice::<T>()?
        .chunks_mut(mean.len().max(1))
        .zip(other.chunks(mean.len().max(1)))
    {
        for ((x, &mean), &other) in row.iter_mut().zip(mean).zip(other) {
            *x = term(*x - mean, other);
        }
    }
    sums(context, terms)
}

#[derive(Clone, Copy)]
struct Norm {
    format: Format,
    epsilon: f64,
    training: bool,
}

impl Norm {
    fn new(spec: &KernelSpec) -> Result<Self> {
        let types = spec.node().output_types();
        ensure!(
            types[1] == crate::support::number::wide(types[0]),
            InvalidArgument,
            "statistics of {} cannot be {}",
            types[0],
            types[1]
        );
        Ok(Self {
            format: Format::of(spec)?,
            epsilon: spec.attr::<f32>("epsilon")?.into(),
            training: spec.attr("is_training")?,
        })
    }

    /// Input 0, with its channels last.
    fn take_images(&self, context: &mut Context) -> Result<Tensor> {
        let x = self.format.read(context, 0)?;
        let given = context.take_input(0);
        ensure!(
            matches!(x.rank(), 4 | 5),
            InvalidArgument,
            "the input must have the rank 4 or 5, not {}",
            given.shape()
        );
        Ok(x)
    }

    fn inverse_deviations<T: Real>(&self, variance: &[T]) -> Vec<T> {
        variance
            .iter()
            .map(|&variance| (variance + T::from_f64(self.epsilon)).sqrt().recip())
            .collect()
    }

    fn forward<T: Real>(&self, context: &mut Context, momentum: f32) -> Result<()> {
        let x = self.take_images(context)?;
        let [scale, offset] = per_channel::<T, 2>(context, x.shape(), 1)?;
        let mut statistics = [3, 4, 3, 4].map(|index| context.input(index).clone());
        if !self.training || momentum != 1.0 {
            per_channel::<T, 2>(context, x.shape(), 3)?;
        }
        // TensorFlow gives the statistics of an empty batch, which are NaN, even when it is not
        // training.
        if self.training || x.is_empty() {
            let count = T::from_count(x.len() / scale.len().max(1));
            let mean: Vec<T> =
                sums::<T>(context, x.clone())?.into_iter().map(|sum| sum / count).collect();
            let squares =
                moments(context, &x, &mean, x.as_slice()?, |centred, _| centred * centred)?;
            let variance =
                |count: T| Tensor::vector(&Vec::from_iter(squares.iter().map(|&sum| sum / count)));
            let mut fresh =
                [Tensor::vector(&mean), variance((count - T::ONE).max(count.min(T::ONE)))];
            for (fresh, old) in fresh.iter_mut().zip(&statistics).filter(|_| momentum != 1.0) {
                let pairs = fresh.as_mut_slice::<T>()?.iter_mut().zip(old.as_slice::<T>()?);
                let share = T::from_f64(momentum.into());
                for (fresh, &old) in pairs {
                    *fresh = (T::ONE - share) * old + share * *fresh;
                }
            }
            let [running_mean, running_variance] = fresh;
            statistics = [running_mean, running_variance, Tensor::vector(&mean), variance(count)];
        }
        let mut factor = self.inverse_deviations::<T>(statistics[3].as_slice()?);
        for (factor, &scale) in factor.iter_mut().zip(scale) {
            *factor *= scale;
        }
        let y = normalise(context, x, statistics[2].as_slice()?, &factor, offset)?;
        context.set_output(0, self.format.restore(context, y)?);
        for (index, statistic) in (1..).zip(statistics) {
            context.set_output(index, statistic);
        }
        for unused in 5..context.output_count() {
            context.set_output(unused, Tensor::scalar(T::ZERO));
        }
        Ok(())
    }

    fn backward<T: Real>(&self, context: &mut Context) -> Result<()> {
        let mut dy = self.take_images(context)?;
        let x = self.format.read(context, 1)?;
        args::expect_shape(&dy, "y_backprop", x.dims())?;
        let [scale, mean, variance] = per_channel::<T, 3>(context, x.shape(), 2)?;
        let inverse = self.inverse_deviations(variance);
        let channels = scale.len().max(1);
        let totals = sums::<T>(context, dy.clone())?;
        let mut along = moments(context, &x, mean, dy.as_slice()?, T::times)?;
        for (along, &inverse) in along.iter_mut().zip(&inverse) {
            *along *= inverse;
        }
        // In training, each input also moves the batch's mean and variance.
        let share = if self.training { T::from_count(x.len() / channels).recip() } else { T::ZERO };
        let vectors =
            [scale, mean, &inverse, &totals, &along].map(|channels| repeated(channels, x.len()));
        let period = vectors[0].len().max(1);
        for (dy, x) in
            dy.as_mut_slice::<T>()?.chunks_mut(period).zip(x.as_slice::<T>()?.chunks(period))
        {
            let [scale, mean, inverse, totals, along] =
                vectors.each_ref().map(|it| &it[..dy.len()]);
            let x = &x[..dy.len()];
            for (c, dy) in dy.iter_mut().enumerate() {
                *dy = scale[c]
                    * inverse[c]
                    * (*dy - share * (totals[c] + (x[c] - mean[c]) * inverse[c] * along[c]));
            }
        }
        context.set_output(0, self.format.restore(context, dy)?);
        for (index, values) in (1..).zip([&along[..], &totals, &[], &[]]) {
            context.set_output(index, Tensor::vector(values));
        }
        Ok(())
    }
}
