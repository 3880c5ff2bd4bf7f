//! The rendezvous manager of a job: each step's rendezvous, and the barrier at its end.
//!
//! A sender pushes its tensor to the receiver's process. At the end, each process tells rank 0 that
//! it is done, and rank 0 answers once all are. So no process runs ahead, and what is queued for a
//! receiver is at most one step's.

use std::sync::{Arc, Weak};
use std::time::Duration;

use rondel_collectives::Fault;
use rondel_rendezvous::{Callback, Exchange, Key, Message, RendezvousMgr, Slots, Subscriber};
use rondel_status::{Result, Status, status};
use rondel_sync::{CancelToken, Deadline, Registration};
use rondel_tensor::Tensor;

use crate::deadlock::Report;
use crate::directory::Directory;
use crate::hub::{Hub, SPIN};
use crate::state::JobStep;
use crate::wire::Frame;

/// A process that has done its part gives the others this much longer, since their time-outs say
/// more than its own.
const GRACE: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct JobRendezvousMgr {
    pub hub: Arc<Hub>,
    pub directory: Arc<Directory>,
}

impl JobRendezvousMgr {
    fn is_active(&self) -> bool {
        self.directory.active.binary_search(&self.hub.rank()).is_ok()
    }

    /// Tells rank 0 that this process is passive. There, it fails the step if all are deadlocked.
    fn report(&self, step: i64, state: &JobStep, received: Vec<u64>, waits: Option<Status>) {
        let hub = &self.hub;
        let report = Report { received, sent: hub.sent.read(), waits };
        let is_news = state.reports.note(hub.rank(), &report);
        if hub.is_first() {
            if let Some(error) = state.reports.deadlock(&self.directory.active) {
                hub.abort_step(step, &error, true);
            }
        } else if is_news {
            hub.tell(0, &Frame::Passive(step, report));
        }
    }

    /// The processes of a job never use an id twice, so a step that has ended stays so.
    fn state(&self, step: i64) -> Arc<JobStep> {
        self.hub.table.find_unless_ended(step)
    }
}

impl RendezvousMgr<Tensor> for JobRendezvousMgr {
    fn open(&self, step: i64) -> Arc<dyn Exchange<Tensor>> {
        Arc::new(JobRendezvous { step, state: self.state(step), steps: self.clone() })
    }

    fn clean_up(&self, step: i64) {
        self.hub.table.remove(step);
    }

    fn watch(&self, step: i64, token: &CancelToken) -> Registration {
        self.state(step).failure.forward_to(token)
    }

    fn await_others(&self, step: i64, deadline: Deadline) -> Result<()> {
        let hub = &self.hub;
        let state = self.state(step);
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
        let idle = || self.report(step, &state, hub.received.read(), None);
        if self.is_active() {
            hub.barrier((step, &state), others, deadline, late, &idle)
        } else {
            Ok(())
        }
    }
}

struct JobRendezvous {
    step: i64,
    state: Arc<JobStep>,
    steps: JobRendezvousMgr,
}

impl Exchange<Tensor> for JobRendezvous {
    fn send(&self, key: &Key, message: Message<Tensor>) -> Result<()> {
        let JobRendezvousMgr { hub, directory } = &self.steps;
        match directory.peer(key.destination())?.process {
            rank if rank == hub.rank() => self.state.tensors.send(key, message),
            rank => self
                .state
                .failure
                .check()
                .and_then(|()| hub.send(rank, &Frame::Tensor(self.step, key.clone(), message))),
        }
    }

    fn try_recv(&self, key: &Key) -> Result<Option<Message<Tensor>>> {
        self.state.tensors.try_recv(key)
    }

    fn recv_then(&self, key: &Key, done: Callback<Tensor>) {
        self.state.tensors.recv_then(key, done);
    }

    fn subscribe(&self, slots: &Arc<Slots>, subscriber: Weak<dyn Subscriber<Tensor>>) -> bool {
        self.state.tensors.subscribe(slots, subscriber)
    }

    fn abort(&self, cause: Status) {
        // Nobody waits for an idle process, so the others may be past this step.
        self.steps.hub.abort_step(self.step, &cause, self.steps.is_active());
    }

    fn report_blocked(&self, probe: &dyn Fn() -> Option<Status>) {
        let received = self.steps.hub.received.read();
        if let Some(waits) = probe() {
            self.steps.report(self.step, &self.state, received, Some(waits));
        }
    }

    fn spin_until(&self, budget: Duration, ready: &mut dyn FnMut() -> bool) -> bool {
        self.steps.hub.mailbox.spin_until(budget.max(SPIN), ready)
    }
}
