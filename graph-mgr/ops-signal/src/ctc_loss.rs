//! The CTC loss and its gradient, by the forward-backward algorithm.

use rondel_ops::support::prelude::*;

use crate::ctc_decode::{Logits, NEVER, log_add};

pub fn define(ops: &mut Registry) {
    for signature in [
        "CTCLoss(inputs: T, labels_indices: int64, labels_values: int32, \
         sequence_length: int32) -> (loss: T, gradient: T) \
         { preprocess_collapse_repeated: bool = false, ctc_merge_repeated: bool = true, \
         ignore_longer_outputs_than_inputs: bool = false, T: type = float32 }",
        "CTCLossV2(inputs: float32, labels_indices: int64, labels_values: int32, \
         sequence_length: int32) -> (loss: float32, gradient: float32) \
         { preprocess_collapse_repeated: bool = false, ctc_merge_repeated: bool = true, \
         ignore_longer_outputs_than_inputs: bool = false }",
    ] {
        ops.define(signature, |spec| {
            let loss = Loss {
                is_blank_first: spec.node().op().ends_with("V2"),
                collapses: spec.attr("preprocess_collapse_repeated")?,
                merges: spec.attr("ctc_merge_repeated")?,
                skips_long_labels: spec.attr("ignore_longer_outputs_than_inputs")?,
            };
            several(move |context| loss.compute(context))
        });
    }
}

struct Loss {
    is_blank_first: bool,
    collapses: bool,
    merges: bool,
    skips_long_labels: bool,
}

impl Loss {
    fn compute(&self, context: &Context) -> Result<[Tensor; 2]> {
        let logits = Logits::read(context, context.input(3), Code::InvalidArgument)?;
        let blank = if self.is_blank_first { 0 } else { logits.classes - 1 };
        let mut losses = vec![0.0; logits.lengths.len()];
        let mut gradient = vec![0.0; logits.values.len()];
        for (sequence, labels) in self.labels(context, &logits, blank)?.into_iter().enumerate() {
            let steps = logits.normalised(sequence);
            if steps.is_empty() || self.skips_long_labels && labels.len() > steps.len() {
                continue;
            }
            ensure!(
                labels.len() <= steps.len(),
                InvalidArgument,
                "sequence {sequence} has more labels than steps"
            );
            let mut states =
                Vec::from_iter(labels.into_iter().flat_map(|label| [blank, label]).chain([blank]));
            values::check_room(context, steps.len() * states.len(), 2 * size_of::<f64>())?;
            let forward = self.arrivals(steps.iter(), &states, blank);
            states.reverse();
            let backward = self.arrivals(steps.iter().rev(), &states, blank);
            states.reverse();

            // The paths through each state at a time, and those through any.
            let through = |time: usize| {
                let ways = forward[time].iter().zip(backward[steps.len() - 1 - time].iter().rev());
                Vec::from_iter(
                    ways.zip(&states)
                        .map(|((before, after), &class)| before + steps[time][class] + after),
                )
            };
            let total = through(0).into_iter().fold(NEVER, log_add);
            losses[sequence] = -total;
            for (time, step) in steps.iter().enumerate() {
                let slopes = &mut gradient[logits.start(sequence, time)..];
                slopes
                    .iter_mut()
                    .zip(step)
                    .for_each(|(slope, likelihood)| *slope = likelihood.exp());
                for (paths, &class) in
                    through(time).into_iter().zip(&states).filter(|_| total > NEVER)
                {
                    slopes[class] -= (paths - total).exp();
                }
            }
        }
        let input = context.input(0);
        Ok([
            values::tensor_as(context, input.dtype(), [losses.len()], &losses)?,
            values::tensor_as(context, input.dtype(), input.shape(), &gradient)?,
        ])
    }

    fn labels(&self, context: &Context, logits: &Logits, blank: usize) -> Result<Vec<Vec<usize>>> {
        let [count] = args::dims(context.input(2), "the labels")?;
        args::expect_shape(context.input(1), "the labels' indices", &[count, 2])?;
        let mut all = vec![Vec::new(); logits.lengths.len()];
        let rows = context.input(1).as_slice::<i64>()?.iter().step_by(2);
        for (&row, &label) in rows.zip(context.input(2).as_slice::<i32>()?) {
            let is_class = (label as usize) < logits.classes && label as usize != blank;
            ensure!(is_class, InvalidArgument, "the label {label} is the blank, or no class");
            let outside = || status!(InvalidArgument, "a label is for the absent sequence {row}");
            all.get_mut(row as usize).ok_or_else(outside)?.push(label as usize);
        }
        all.iter_mut().filter(|_| self.collapses).for_each(Vec::dedup);
        Ok(all)
    }

    /// For each step and state, the logarithm of the probability of arriving there.
    fn arrivals<'a>(
        &self,
        steps: impl Iterator<Item = &'a Vec<f64>>,
        states: &[usize],
        blank: usize,
    ) -> Vec<Vec<f64>> {
        let mut arrivals = vec![Vec::from_iter(
            (0..states.len()).map(|state| if state < 2 { 0.0 } else { NEVER }),
        )];
        for step in steps {
            let before = &arrivals[arrivals.len() - 1];
            let arrive = |state: usize| {
                let class = states[state];
                let may_stay = self.merges || class == blank;
                let may_skip =
                    class != blank && state >= 2 && !(self.merges && states[state - 2] == class);
                let sources =
                    state.saturating_sub(1 + usize::from(may_skip))..state + usize::from(may_stay);
                sources.map(|source| before[source] + step[states[source]]).fold(NEVER, log_add)
            };
            arrivals.push((0..states.len()).map(arrive).collect());
        }
        arrivals
    }
}
