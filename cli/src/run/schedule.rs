//! Which steps a run makes, and how a checkpoint remembers where it was.
//!
//! A *position* counts steps from the first that was ever run. A *plan* is what `--epochs` or
//! `--steps` asks for, counted from its *origin*. A checkpoint of an unfinished plan keeps that
//! origin, so the same command finishes the plan; one of a finished plan starts the next where it
//! ended.

use std::collections::BTreeMap;
use std::ops::Range;

use rondel_tensor::Tensor;

use super::Args;
use super::data::Data;

/// `int64[2]`: the origin and the position.
const PROGRESS: &str = "progress";

/// A string that says what the steps were. A run with other steps, such as a prediction, starts
/// from the top.
const WORK: &str = "work";

pub struct Schedule {
    work: String,
    origin: u64,
    plan_end: u64,
    /// The positions of this run's steps.
    pub steps: Range<u64>,
}

impl Schedule {
    pub fn new(args: &Args, data: &Data, notes: &BTreeMap<String, Tensor>) -> Self {
        let work = format!(
            "signature {}; targets {}; {}",
            args.signature.as_deref().unwrap_or(""),
            args.target.join(" "),
            data.layout()
        );
        let progress =
            notes.get(PROGRESS).filter(|_| notes.get(WORK) == Some(&Tensor::string(&work)));
        let (origin, start) = match progress.and_then(|progress| progress.as_slice::<i64>().ok()) {
            Some(&[origin, position]) if (0..=position).contains(&origin) => {
                (origin as u64, position as u64)
            }
            _ => (0, 0),
        };
        let per_epoch = data.steps_per_epoch();
        let end_from = |origin: u64| match (args.epochs, args.steps) {
            (None, Some(steps)) => origin.saturating_add(steps),
            (epochs, _) => {
                (origin / per_epoch).saturating_add(epochs.unwrap_or(1)).saturating_mul(per_epoch)
            }
        };
        // A plan that the checkpoint has already outrun must be a new one.
        let origin = if end_from(origin) > start { origin } else { start };
        let plan_end = end_from(origin).max(start);
        let end = args.steps.map_or(plan_end, |steps| plan_end.min(start.saturating_add(steps)));
        Self { work, origin, plan_end, steps: start..end }
    }

    /// What a checkpoint must hold for a run to go on from `position`.
    pub fn notes(&self, position: u64) -> [(&'static str, Tensor); 2] {
        let origin = if position >= self.plan_end { position } else { self.origin };
        [
            (PROGRESS, [origin, position].map(u64::cast_signed).into()),
            (WORK, Tensor::string(&self.work)),
        ]
    }
}
