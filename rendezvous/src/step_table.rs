use std::sync::Arc;

use foldhash::HashMap;
use rondel_status::status;
use rondel_sync::Mutex;

use crate::{Exchange, Rendezvous};

/// The step that an eager context owns. [`StepTable::clear`] spares it.
pub const GLOBAL_STEP: i64 = -1;

/// One rendezvous for each step id. The table holds one reference to each, until the step is
/// removed.
pub struct StepTable<T>(Mutex<HashMap<i64, Arc<Rendezvous<T>>>>);

impl<T> Default for StepTable<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Send + 'static> StepTable<T> {
    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    /// The rendezvous of a step. Equal ids give the same instance.
    pub fn find_or_create(&self, step: i64) -> Arc<Rendezvous<T>> {
        self.0.lock().entry(step).or_default().clone()
    }

    /// The rendezvous of a step, if it has one.
    pub fn find(&self, step: i64) -> Option<Arc<Rendezvous<T>>> {
        self.0.lock().get(&step).cloned()
    }

    /// Removes a step and aborts its rendezvous with `Aborted`, "Cleanup `<id>`". Holders keep a
    /// valid handle.
    pub fn remove(&self, step: i64) {
        let removed = self.0.lock().remove(&step);
        if let Some(rendezvous) = removed {
            clean_up(step, rendezvous);
        }
    }

    /// Removes a step if the table holds its only reference and it is empty. Returns whether it
    /// did.
    ///
    /// So an entry that only a Recv made can go with its last waiter.
    pub fn remove_if_unused(&self, step: i64) -> bool {
        let mut steps = self.0.lock();
        // With one reference, and the table locked, nobody can reach the rendezvous to fill it.
        let unused = |r: &Arc<Rendezvous<T>>| {
            Arc::strong_count(r) == 1 && r.is_empty() && r.status().is_ok()
        };
        steps.get(&step).is_some_and(unused) && steps.remove(&step).is_some()
    }

    /// Removes every step but [`GLOBAL_STEP`].
    pub fn clear(&self) {
        let removed: Vec<_> = self.0.lock().extract_if(|&step, _| step != GLOBAL_STEP).collect();
        for (step, rendezvous) in removed {
            clean_up(step, rendezvous);
        }
    }

    /// The number of steps.
    pub fn len(&self) -> usize {
        self.0.lock().len()
    }

    /// Whether there are no steps.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

fn clean_up<T: Send + 'static>(step: i64, rendezvous: Arc<Rendezvous<T>>) {
    // If nobody is left to hear of the abort, its message need not be written.
    if Arc::strong_count(&rendezvous) + Arc::weak_count(&rendezvous) > 1 || !rendezvous.is_empty() {
        rendezvous.abort(status!(Aborted, "Cleanup {step}"));
    }
}
