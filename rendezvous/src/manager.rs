//! Who owns a step.

use std::fmt;
use std::sync::Arc;

use rondel_status::Result;
use rondel_sync::{CancelToken, Deadline, Registration};

use crate::{Exchange, Rendezvous, StepTable};

/// Gives each step its rendezvous, and cleans up after it.
///
/// A [`StepTable`] of plain rendezvous is the manager of one process. Those that reach other
/// processes keep their steps in a table too, with a larger [state](crate::StepState).
pub trait RendezvousMgr<T>: Send + Sync + 'static {
    /// The rendezvous of a step. Equal ids give the same one, until it is cleaned up.
    fn open(&self, step: i64) -> Arc<dyn Exchange<T>>;

    /// Drops what is left of a step in this process.
    fn clean_up(&self, step: i64);

    /// Lets another process's failure in the step cancel `token`, while the registration lives.
    fn watch(&self, _step: i64, _token: &CancelToken) -> Registration {
        Registration::default()
    }

    /// Waits until every process has done its part of the step, or any has failed.
    fn await_others(&self, _step: i64, _deadline: Deadline) -> Result<()> {
        Ok(())
    }
}

impl<T: Send + 'static> RendezvousMgr<T> for StepTable<Rendezvous<T>> {
    fn open(&self, step: i64) -> Arc<dyn Exchange<T>> {
        self.find_or_create(step)
    }

    fn clean_up(&self, step: i64) {
        self.remove(step);
    }
}

/// Owns one step of a [`RendezvousMgr`]. However the step ends, dropping this cleans it up.
///
/// ```
/// use std::sync::Arc;
/// use rondel_rendezvous::{CancelToken, Deadline, Key, Message, StepGuard, StepTable};
///
/// let steps = Arc::new(StepTable::new());
/// let guard = StepGuard::begin(steps.clone(), 7, CancelToken::new());
/// let key = Key::new("/device:CPU:0", 1, "/device:CPU:1", "unwanted");
/// let outcome = guard.rendezvous().send(&key, Message::live(0.25));
/// guard.finish(outcome, Deadline::NEVER)?;
/// assert!(steps.is_empty());
/// # Ok::<(), rondel_rendezvous::Status>(())
/// ```
#[must_use = "dropping the guard ends its step"]
pub struct StepGuard<T: 'static> {
    // The fields drop in this order, so the clean-up finds nobody who still holds the rendezvous.
    _caller: Registration,
    _watch: Registration,
    _abort: Registration,
    rendezvous: Arc<dyn Exchange<T>>,
    cancel: CancelToken,
    step: OwnedStep<T>,
}

struct OwnedStep<T: 'static> {
    manager: Arc<dyn RendezvousMgr<T>>,
    id: i64,
}

impl<T: 'static> StepGuard<T> {
    /// Begins a step. Cancelling `cancel` aborts its rendezvous, and a failure of the step in
    /// another process cancels `cancel`.
    pub fn begin(manager: Arc<dyn RendezvousMgr<T>>, id: i64, cancel: CancelToken) -> Self {
        let rendezvous = manager.open(id);
        let aborted = rendezvous.clone();
        Self {
            _caller: Registration::default(),
            _abort: cancel.on_cancel(move |cause| aborted.abort(cause)),
            _watch: manager.watch(id, &cancel),
            rendezvous,
            cancel,
            step: OwnedStep { manager, id },
        }
    }

    /// Keeps the registration by which a caller's token cancels the step, until the step has ended
    /// in every process.
    pub fn holding(self, caller: Registration) -> Self {
        Self { _caller: caller, ..self }
    }

    /// The step's rendezvous.
    pub fn rendezvous(&self) -> &Arc<dyn Exchange<T>> {
        &self.rendezvous
    }

    /// Ends the step, given the outcome of this process's part. If it fails in one process, it
    /// fails in all.
    pub fn finish<R>(self, outcome: Result<R>, deadline: Deadline) -> Result<R> {
        match outcome {
            Ok(value) => self.step.manager.await_others(self.step.id, deadline).map(|()| value),
            Err(error) => {
                self.cancel.cancel(error.clone());
                Err(error)
            }
        }
    }
}

impl<T> Drop for OwnedStep<T> {
    fn drop(&mut self) {
        self.manager.clean_up(self.id);
    }
}

impl<T> fmt::Debug for StepGuard<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StepGuard").field("id", &self.step.id).finish_non_exhaustive()
    }
}
