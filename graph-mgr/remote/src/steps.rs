//! The rendezvous of each step, and the barrier at its end.
//!
//! A sender pushes its tensor to the receiver's process. At the end, each process tells rank 0 that
//! it is done, and rank 0 answers once all are. So no process runs ahead, and what is queued for a
//! receiver is at most one step's.

use std::sync::Arc;
use std::time::Duration;

use rondel_collectives::Fault;
use rondel_rendezvous::{Callback, Exchange, Key, Message};
use rondel_runtime::RemoteRendezvous;
use rondel_status::{Result, Status, status};
use rondel_sync::{CancelToken, Deadline, Registration};
use rondel_tensor::Tensor;

use crate::deadlock::Report;
use crate::directory::Directory;
use crate::hub::{Hub, SPIN, ended};
use crate::table::Entry;
use crate::wire::Frame;

/// A process that has done its part gives the others this much longer, since their time-outs say
/// more than its own.
const GRACE: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Steps {
    pub hub: Arc<Hub>,
    pub directory: Arc<Directory>,
}

impl Steps {
    fn is_active(&self) -> bool {
        self.directory.active.binary_search(&self.hub.rank()).is_ok()
    }

    /// Tells rank 0 that this process is passive. There, it fails the step if all are deadlocked.
    fn report(&self, step: i64, entry: &Entry, received: Vec<u64>, waits: Option<Status>) {
        let hub = &self.hub;
        let report = Report { received, sent: hub.sent.read(), waits };
        let is_news = entry.reports.note(hub.rank(), &report);
        if hub.is_first() {
            if let Some(error) = entry.reports.deadlock(&self.directory.active) {
                hub.abort_step(step, &error, true);
            }
        } else if is_news {
            hub.tell(0, &Frame::Passive(step, report));
        }
    }

    fn entry(&self, step: i64) -> Arc<Entry> {
        self.hub.table.find(step).unwrap_or_else(|| {
            let entry = Arc::<Entry>::default();
            entry.fail(&ended(step));
            entry
        })
    }
}

impl RemoteRendezvous for Steps {
    fn find(&self, step: i64) -> Arc<dyn Exchange<Tensor>> {
        Arc::new(Rendezvous { step, entry: self.entry(step), steps: self.clone() })
    }

    fn clean_up(&self, step: i64) {
        if let Some(entry) = self.hub.table.remove(step).filter(|entry| !entry.tensors.is_empty()) {
            entry.fail(&ended(step));
        }
    }

    fn watch(&self, step: i64, token: &CancelToken) -> Registration {
        self.entry(step).failure.forward_to(token)
    }

    fn conclude(&self, step: i64, deadline: Deadline) -> Result<()> {
        let hub = &self.hub;
        let entry = self.entry(step);
        let others = &self.directory.active[1..];
        let deadline = deadline
            .instant()
            .and_then(|end| end.checked_add(GRACE))
            .map_or(Deadline::NEVER, Deadline::at);
        let late = |rank: usize| {
            let late = status!(
                DeadlineExceeded,
                "the step passed its deadline waiting for rank {rank} to finish it"
            )
            .with_cause(Fault::PeerLate(rank));
            hub.abort_step(step, &late, true);
            late
        };
        let idle = || self.report(step, &entry, hub.received.read(), None);
        if self.is_active() {
            hub.barrier((step, &entry), others, deadline, late, &idle)
        } else {
            Ok(())
        }
    }
}

struct Rendezvous {
    step: i64,
    entry: Arc<Entry>,
    steps: Steps,
}

impl Exchange<Tensor> for Rendezvous {
    fn send(&self, key: &Key, message: Message<Tensor>) -> Result<()> {
        let Steps { hub, directory } = &self.steps;
        match directory.peer(key.destination())?.process {
            rank if rank == hub.rank() => self.entry.tensors.send(key, message),
            rank => self
                .entry
                .failure
                .check()
                .and_then(|()| hub.send(rank, &Frame::Tensor(self.step, key.clone(), message))),
        }
    }

    fn try_recv(&self, key: &Key) -> Result<Option<Message<Tensor>>> {
        self.entry.tensors.try_recv(key)
    }

    fn recv_then(&self, key: &Key, done: Callback<Tensor>) {
        self.entry.tensors.recv_then(key, done);
    }

    fn abort(&self, cause: Status) {
        // Nobody waits for an idle process, so the others may be past this step.
        self.steps.hub.abort_step(self.step, &cause, self.steps.is_active());
    }

    fn report_blocked(&self, probe: &dyn Fn() -> Option<Status>) {
        let received = self.steps.hub.received.read();
        if let Some(waits) = probe() {
            self.steps.report(self.step, &self.entry, received, Some(waits));
        }
    }

    fn spin_until(&self, budget: Duration, ready: &mut dyn FnMut() -> bool) -> bool {
        self.steps.hub.mailbox.spin_until(budget.max(SPIN), ready)
    }
}
