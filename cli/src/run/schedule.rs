//! Which steps a run makes, and how a checkpoint remembers where it was.
//!
//! A *position* counts steps from the first that was ever run. A *plan* is what `--epochs`, or else
//! `--steps`, asks for, counted from its *origin*. Beside `--epochs`, `--steps` asks for a *leg* of
//! the plan. A checkpoint of an unfinished plan or leg keeps where that began, so the same command
//! finishes it. After a finished one, the next begins where it ended.

use std::ops::Range;

/// What the options ask for.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub epochs: Option<u64>,
    pub steps: Option<u64>,
    pub per_epoch: u64,
}

/// How far some work has come. The fields never decrease in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Progress {
    pub origin: u64,
    pub leg_start: u64,
    pub position: u64,
}

#[derive(Clone, Debug)]
pub struct Schedule {
    origin: u64,
    leg_start: u64,
    plan_end: u64,
    /// The positions of this run's steps.
    pub steps: Range<u64>,
}

impl Plan {
    fn end_from(&self, origin: u64) -> u64 {
        match (self.epochs, self.steps) {
            (None, Some(steps)) => origin.saturating_add(steps),
            (epochs, _) => {
                let last = (origin / self.per_epoch).saturating_add(epochs.unwrap_or(1));
                last.saturating_mul(self.per_epoch)
            }
        }
    }
}

impl Schedule {
    pub fn new(plan: Plan, saved: Progress) -> Self {
        let start = saved.position;
        // A plan or a leg that the checkpoint has already outrun must be a new one.
        let origin = if plan.end_from(saved.origin) > start { saved.origin } else { start };
        let plan_end = plan.end_from(origin).max(start);
        let leg_end = |leg_start: u64| leg_start.saturating_add(plan.steps.unwrap_or(u64::MAX));
        let goes_on = saved.leg_start >= origin && leg_end(saved.leg_start) > start;
        let leg_start = if goes_on { saved.leg_start } else { start };
        Self { origin, leg_start, plan_end, steps: start..plan_end.min(leg_end(leg_start)) }
    }

    /// What a checkpoint must hold for a run to go on from `position`.
    pub fn progress(&self, position: u64) -> Progress {
        Progress {
            origin: if position < self.plan_end { self.origin } else { position },
            leg_start: if position < self.steps.end { self.leg_start } else { position },
            position,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::option;
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    fn plans(per_epoch: u64) -> impl Strategy<Value = Plan> {
        let counts = (option::of(1..4u64), option::of(1..20u64));
        counts.prop_map(move |(epochs, steps)| Plan { epochs, steps, per_epoch })
    }

    proptest! {
        #[test]
        fn however_often_a_command_is_cut_short_it_ends_where_an_unbroken_run_does(
            earlier in prop::collection::vec(plans(7), 0..3),
            plan in plans(7),
            cuts: Vec<Index>,
        ) {
            let mut saved = Progress::default();
            for plan in earlier {
                let schedule = Schedule::new(plan, saved);
                saved = schedule.progress(schedule.steps.end);
            }
            let unbroken = Schedule::new(plan, saved);
            let end = unbroken.steps.end;
            let mut resumed = unbroken.clone();
            for cut in cuts {
                let position = resumed.steps.start + cut.index((end - resumed.steps.start) as usize) as u64;
                resumed = Schedule::new(plan, resumed.progress(position));
                prop_assert_eq!(resumed.steps.clone(), position..end);
            }
            prop_assert_eq!(resumed.progress(end), unbroken.progress(end));
        }
    }
}
