//! The steps of a task. Each lasts from its `RunGraph`, or from a call for one of its tensors that
//! comes earlier, until its `CleanupGraph`.

use std::sync::{Arc, OnceLock};

use rondel_rendezvous::{Key, Message, Rendezvous, StepState, StepTable};
use rondel_status::{Result, Status, ensure};
use rondel_sync::{CancelToken, Mutex, Pending};
use rondel_tensor::Tensor;

use crate::tasks::OnDrop;

#[derive(Default)]
pub struct WorkerStep {
    pub tensors: Rendezvous<Tensor>,
    /// The handle of the session whose `RunGraph` has started it.
    session: OnceLock<String>,
    /// Stops its graph.
    pub cancel: CancelToken,
    /// Ends the waits of its collectives.
    pub collectives: CancelToken,
    /// The end of a partial run, for its last call to await.
    pub partial: Mutex<Option<Pending<Result<Vec<Tensor>>>>>,
}

impl StepState for WorkerStep {
    fn fail(&self, cause: Status) {
        self.cancel.cancel(cause.clone());
        self.collectives.cancel(cause.clone());
        self.tensors.fail(cause);
    }

    fn is_unused(&self) -> bool {
        self.session.get().is_none() && self.tensors.is_unused()
    }
}

#[derive(Default)]
pub struct Steps {
    pub table: StepTable<WorkerStep>,
}

impl Steps {
    /// The state of a step for a `RunGraph`, and whether that is its first.
    pub fn start(&self, id: i64, session: &str) -> Result<(Arc<WorkerStep>, bool)> {
        let step = self.table.find_or_create(id);
        let is_first = step.session.set(session.into()).is_ok();
        let is_ours = step.session.get().is_some_and(|owner| owner == session);
        ensure!(is_ours, Aborted, "another session is running step {id}");
        Ok((step, is_first))
    }

    /// Ends the steps of the sessions that `select` picks.
    pub fn end_all(&self, select: impl Fn(&str) -> bool, cause: &Status) {
        for id in self.table.ids() {
            let step = self.table.find(id);
            if step.is_some_and(|step| step.session.get().is_some_and(|owner| select(owner))) {
                self.table.remove_because(id, || cause.clone());
            }
        }
    }

    /// Waits for a message. A step that only this wait has opened goes with it.
    pub async fn recv(&self, id: i64, key: &Key) -> Result<Message<Tensor>> {
        let _tidy = OnDrop::new(|| _ = self.table.remove_if_unused(id));
        let step = self.table.find_unless_ended(id);
        step.tensors.recv_async(key).await
    }
}
