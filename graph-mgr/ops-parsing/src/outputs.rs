//! A feature as a dense, a sparse or a ragged tensor.

use rondel_ops::support::copy::{Mover, expand, filled, zeros};
use rondel_ops::support::prelude::*;
use rondel_ops::support::strings::quoted;
use rondel_tensor::PartialShape;

use crate::example::Feature;

/// Whether the outputs have an axis for the Examples.
#[derive(Clone, Copy)]
pub enum Batching {
    Single,
    Batch(usize),
}

impl Batching {
    fn dims(&self) -> &[usize] {
        match self {
            Self::Single => &[],
            Self::Batch(count) => std::slice::from_ref(count),
        }
    }
}

fn counts(lengths: &[Option<usize>]) -> impl Iterator<Item = usize> + Clone {
    lengths.iter().map(|length| length.unwrap_or(0))
}

fn longest(lengths: &[Option<usize>]) -> usize {
    counts(lengths).max().unwrap_or(0)
}

pub fn splits(context: &Context, dtype: DType, lengths: &[Option<usize>]) -> Result<Tensor> {
    let mut splits = vec![0];
    for length in counts(lengths) {
        splits.push(splits[splits.len() - 1] + length);
    }
    args::size_vector(context, dtype, &splits)
}

impl Feature<'_> {
    /// The indices, the values and the shape. With `has_steps`, there is an axis for those.
    pub fn sparse(
        &self,
        context: &Context,
        batching: Batching,
        has_steps: bool,
    ) -> Result<[Tensor; 3]> {
        let mut shape = batching.dims().to_vec();
        shape.extend(has_steps.then(|| longest(&self.steps)));
        shape.push(longest(&self.lengths));
        let mut indices = Vec::with_capacity(self.values.len() * shape.len());
        let mut lengths = counts(&self.lengths);
        for (steps, example) in counts(&self.steps).zip(0..) {
            for (step, length) in (0..if has_steps { steps as i64 } else { 1 }).zip(&mut lengths) {
                for position in 0..length as i64 {
                    indices.extend(matches!(batching, Batching::Batch(_)).then_some(example));
                    indices.extend(has_steps.then_some(step));
                    indices.push(position);
                }
            }
        }
        let indices = values::tensor(context, [self.values.len(), shape.len()], &indices)?;
        Ok([indices, self.values.clone(), args::size_vector(context, DType::I64, &shape)?])
    }

    /// If the first size of `shape` is unknown, rows are padded with `default`. Otherwise that
    /// stands for a missing feature, unless it is empty.
    pub fn dense(
        &self,
        context: &Context,
        batching: Batching,
        shape: &PartialShape,
        default: &Tensor,
    ) -> Result<Tensor> {
        let key = quoted(self.key);
        if let Some([None, inner @ ..]) = shape.dims() {
            return self.padded(
                context,
                batching,
                &PartialShape::new(inner.iter().copied()),
                default,
            );
        }
        let shape = known(shape)?;
        let width = shape.elements();
        let whole = args::joined(&[batching.dims(), &shape])?;
        for (index, length) in self.lengths.iter().enumerate() {
            ensure!(
                length.is_some() || !default.is_empty(),
                InvalidArgument,
                "Example {index} lacks the feature {key}, which has no default"
            );
            ensure!(
                length.is_none_or(|length| length == width),
                InvalidArgument,
                "the feature {key} of Example {index} has {} values, but its shape is {shape}",
                length.unwrap_or(0)
            );
        }
        if !default.is_empty() {
            args::expect_shape(default, "the default", &shape)?;
        }
        if self.lengths.iter().all(Option::is_some) {
            return self.values.clone().reshape(whole);
        }
        self.spread(expand(context, default, &whole)?, counts(&self.lengths))
    }

    fn padded(
        &self,
        context: &Context,
        batching: Batching,
        inner: &PartialShape,
        default: &Tensor,
    ) -> Result<Tensor> {
        let inner = known(inner)?;
        let stride = inner.elements().max(1);
        if let Some(index) = counts(&self.lengths).position(|length| length % stride != 0) {
            let key = quoted(self.key);
            bail!(
                InvalidArgument,
                "the feature {key} of Example {index} does not fill rows of {inner}"
            );
        }
        let shape = args::joined(&[batching.dims(), &[longest(&self.lengths) / stride], &inner])?;
        self.spread(filled(context, shape, default)?, counts(&self.lengths))
    }

    /// A feature list, padded with zeros, and its number of steps in each Example.
    pub fn dense_list(
        &self,
        context: &Context,
        batching: Batching,
        shape: &PartialShape,
        may_be_missing: bool,
    ) -> Result<[Tensor; 2]> {
        let key = quoted(self.key);
        let shape = known(shape)?;
        if let Some(index) = self.steps.iter().position(Option::is_none).filter(|_| !may_be_missing)
        {
            bail!(InvalidArgument, "Example {index} lacks the feature list {key}");
        }
        if let Some(length) = counts(&self.lengths).find(|&length| length != shape.elements()) {
            bail!(InvalidArgument, "a step of {key} has {length} values, but its shape is {shape}");
        }
        let whole = args::joined(&[batching.dims(), &[longest(&self.steps)], &shape])?;
        let lengths = counts(&self.steps).map(|steps| steps * shape.elements());
        let dense = self.spread(zeros(context, self.values.dtype(), whole)?, lengths)?;
        let steps = Vec::from_iter(counts(&self.steps).map(|steps| steps as i64));
        Ok([dense, values::tensor(context, batching.dims(), &steps)?])
    }

    /// Writes each Example's values to the start of its part of `output`.
    fn spread(&self, mut output: Tensor, lengths: impl Iterator<Item = usize>) -> Result<Tensor> {
        let width = output.len() / self.steps.len().max(1);
        let mut mover = Mover::new(&mut output, &self.values)?;
        let mut start = 0;
        for (example, length) in lengths.enumerate() {
            ensure!(
                length <= width,
                InvalidArgument,
                "{} has values, but its shape is empty",
                quoted(self.key)
            );
            mover.run(example * width, start, length);
            start += length;
        }
        Ok(output)
    }
}

fn known(shape: &PartialShape) -> Result<Shape> {
    let unknown =
        || status!(InvalidArgument, "only a feature's first size may be unknown, not {shape}");
    args::joined(&[&shape.to_shape().ok_or_else(unknown)?])
}
