//! Ending a step that is deadlocked or late, with an error that says what it awaited.

use rondel_status::{Code, Status};
use rondel_sync::{Deadline, MutexGuard};

use super::Scheduler;
use super::state::State;
use crate::plan::Action;

/// The most nodes that an error lists.
const MAX_LISTED: usize = 12;

impl Scheduler {
    /// Whether a deadlock can be found only together with other processes.
    pub(super) fn reports_blocking(&self) -> bool {
        self.step.is_alone() && self.step.spans_processes()
    }

    pub(super) fn fail_if_deadlocked<'a>(
        &'a self,
        state: MutexGuard<'a, State>,
    ) -> MutexGuard<'a, State> {
        if !self.step.is_alone() || self.step.spans_processes() || !self.is_blocked(&state) {
            return state;
        }
        if let Some(error) = self.deadlock(state) {
            self.step.cancel_token().cancel(error);
        }
        self.state.lock()
    }

    /// The error for a deadlock, if the step's part in this process is blocked.
    pub(super) fn deadlock(&self, state: MutexGuard<'_, State>) -> Option<Status> {
        let has_deadline = self.step.deadline() != Deadline::NEVER;
        let code = if has_deadline { Code::DeadlineExceeded } else { Code::FailedPrecondition };
        let what = "the step can never finish, since nothing is left that could wake its nodes";
        self.is_blocked(&state).then(|| self.explain(state, code, what))
    }

    #[cold]
    pub(super) fn time_out(&self) {
        let what = "the step passed its deadline";
        let error = self.explain(self.state.lock(), Code::DeadlineExceeded, what);
        self.step.cancel_token().cancel(error);
    }

    /// Whether nothing runs, and every kernel that is left waits for another node.
    fn is_blocked(&self, state: &State) -> bool {
        let partitions = state.entries.iter().filter_map(|entry| entry.partition.as_ref());
        let deferred: usize = partitions.map(|partition| partition.awaited_completions).sum();
        state.unfinished > 0
            && state.workers + state.waiting_jobs() == 0
            && deferred == self.step.blocked_kernels()
    }

    #[cold]
    fn explain(&self, state: MutexGuard<'_, State>, code: Code, what: &str) -> Status {
        let mut lines = vec![what.to_owned()];
        let mut waiting = Vec::new();
        for (entry, plan) in state.entries.iter().zip(self.plans()) {
            let Some(partition) = &entry.partition else {
                lines.push(format!("{} was still computing", plan.device));
                continue;
            };
            for (node, position) in partition.flow.deferred(plan) {
                waiting.push((plan, node, position));
            }
        }
        // A kernel's own account may take other locks.
        drop(state);

        for &(plan, node, position) in waiting.iter().take(MAX_LISTED) {
            let Action::Kernel(kernel) = &plan.nodes[node].action else {
                unreachable!("only kernels defer")
            };
            let awaited = kernel.waits_for(&self.step, position);
            let awaited = awaited.as_deref().unwrap_or("its kernel");
            let node = &plan.details[node];
            lines.push(format!("{node} on {} was waiting for {awaited}", plan.device));
        }
        if waiting.len() > MAX_LISTED {
            lines.push(format!("{} more nodes were waiting", waiting.len() - MAX_LISTED));
        }
        Status::new(code, lines.join("\n  "))
    }
}
