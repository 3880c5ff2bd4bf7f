//! The life of a step in one process.
//!
//! | A step is | From | And a message for it |
//! |---|---|---|
//! | *unknown* | the start | makes it open, since a peer may begin the step first |
//! | *open* | [`StepTable::find_or_create`], or its first message | finds its state |
//! | *ended* | [`StepTable::remove`] | is refused with `Aborted`, "Cleanup `<id>`" |
//!
//! So nothing of a step outlasts its clean-up. An ended step may be begun again under the same id,
//! but no message can do that. All changes are made under the table's lock, and states are failed
//! and dropped after it.

use std::collections::VecDeque;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use foldhash::HashMap;
use rondel_status::{Result, Status, status};
use rondel_sync::{Mutex, MutexGuard};

use crate::{Exchange, Rendezvous};

/// The step that an eager context owns. [`StepTable::clear`] spares it.
pub const GLOBAL_STEP: i64 = -1;

/// How many runs of ended steps are remembered. A message is late only by as long as it takes to cross a
/// link.
const REMEMBERED: usize = 4096;

/// What a process holds of one step: a [`Rendezvous`], perhaps with more around it.
pub trait StepState: Default + Send + Sync + 'static {
    /// Fails all that waits in the step, and all that comes later.
    fn fail(&self, cause: Status);

    /// Whether it holds nothing, so that a new one could take its place.
    fn is_unused(&self) -> bool;
}

impl<T: Send + 'static> StepState for Rendezvous<T> {
    fn fail(&self, cause: Status) {
        self.abort(cause);
    }

    fn is_unused(&self) -> bool {
        self.is_empty() && self.status().is_ok()
    }
}

/// One state for each step id. The table holds one reference to each, until the step is removed.
#[derive(Default)]
pub struct StepTable<S>(Mutex<Steps<S>>);

#[derive(Default)]
struct Steps<S> {
    open: HashMap<i64, Arc<S>>,
    /// The steps that ended last, as runs of consecutive ids, the newest first.
    ended: VecDeque<RangeInclusive<i64>>,
    /// Ids mostly count up, so this saves searching `ended`.
    highest_ended: Option<i64>,
    /// The cause of [`StepTable::fail_all`].
    failure: Option<Status>,
}

impl<S> Steps<S> {
    fn has_ended(&self, step: i64) -> bool {
        Some(step) <= self.highest_ended
            && !self.open.contains_key(&step)
            && self.ended.iter().any(|run| run.contains(&step))
    }

    fn end(&mut self, step: i64) -> Option<Arc<S>> {
        match self.ended.front_mut() {
            Some(run) if run.contains(&step) => {}
            Some(run) if run.end().checked_add(1) == Some(step) => *run = *run.start()..=step,
            _ => {
                self.ended.truncate(REMEMBERED - 1);
                self.ended.push_front(step..=step);
            }
        }
        self.highest_ended = self.highest_ended.max(Some(step));
        self.open.remove(&step)
    }
}

impl<T: Send + 'static> StepTable<Rendezvous<T>> {
    /// An empty table of plain rendezvous. For another state, use `default`.
    pub fn new() -> Self {
        Self::default()
    }
}

impl<S: StepState> StepTable<S> {
    /// The state of a step that begins or runs here. Equal ids give the same instance.
    pub fn find_or_create(&self, step: i64) -> Arc<S> {
        Self::open(self.0.lock(), step)
    }

    /// The state of a step, for a message that may be early or late. If the step has ended, that
    /// is a failed state outside the table.
    pub fn find_unless_ended(&self, step: i64) -> Arc<S> {
        let steps = self.0.lock();
        if !steps.has_ended(step) {
            return Self::open(steps, step);
        }
        drop(steps);
        let ended = S::default();
        ended.fail(cleaned_up(step));
        Arc::new(ended)
    }

    /// The state of a step, if that is open.
    pub fn find(&self, step: i64) -> Option<Arc<S>> {
        self.0.lock().open.get(&step).cloned()
    }

    /// Ends a step, and fails its state with `Aborted`, "Cleanup `<id>`". Holders keep a valid
    /// handle.
    pub fn remove(&self, step: i64) {
        self.remove_because(step, || cleaned_up(step));
    }

    /// Like [`remove`](Self::remove), with a cause of the caller's.
    pub fn remove_because(&self, step: i64, cause: impl FnOnce() -> Status) {
        let Some(state) = self.0.lock().end(step) else { return };
        // If nobody is left to hear the cause, it need not be written.
        if Arc::strong_count(&state) + Arc::weak_count(&state) > 1 || !state.is_unused() {
            state.fail(cause());
        }
    }

    /// Forgets a step if the table holds the only reference to its state, and that is unused.
    /// Returns whether it did. So a step that only a Recv has opened can go with its last waiter.
    pub fn remove_if_unused(&self, step: i64) -> bool {
        let mut steps = self.0.lock();
        // With one reference, and the table locked, nobody can reach the state to fill it.
        let is_unused = |state: &Arc<S>| Arc::strong_count(state) == 1 && state.is_unused();
        steps.open.get(&step).is_some_and(is_unused) && steps.open.remove(&step).is_some()
    }

    /// Removes every step but [`GLOBAL_STEP`].
    pub fn clear(&self) {
        for step in self.ids() {
            if step != GLOBAL_STEP {
                self.remove(step);
            }
        }
    }

    /// Fails every step, now and later. Returns whether this was the first such failure.
    pub fn fail_all(&self, cause: &Status) -> bool {
        let mut steps = self.0.lock();
        if steps.failure.is_some() {
            return false;
        }
        steps.failure = Some(cause.clone());
        let states = Vec::from_iter(steps.open.values().cloned());
        drop(steps);
        for state in states {
            state.fail(cause.clone());
        }
        true
    }

    /// Fails with the cause of [`fail_all`](Self::fail_all), if there was one.
    pub fn status(&self) -> Result<()> {
        self.0.lock().failure.clone().map_or(Ok(()), Err)
    }

    /// The open steps, in any order.
    pub fn ids(&self) -> Vec<i64> {
        self.0.lock().open.keys().copied().collect()
    }

    /// The number of open steps.
    pub fn len(&self) -> usize {
        self.0.lock().open.len()
    }

    /// Whether no step is open.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn open(mut steps: MutexGuard<'_, Steps<S>>, step: i64) -> Arc<S> {
        let state = steps.open.entry(step).or_default().clone();
        let failure = steps.failure.clone();
        drop(steps);
        if let Some(cause) = failure {
            state.fail(cause);
        }
        state
    }
}

impl<S: StepState> fmt::Debug for StepTable<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StepTable").field("open", &self.ids()).finish_non_exhaustive()
    }
}

fn cleaned_up(step: i64) -> Status {
    status!(Aborted, "Cleanup {step}")
}
