//! The steps in which stateful ops and functions run, and where their rendezvous come from.

use std::sync::Arc;
use std::time::Duration;

use rondel_functions::RemoteRendezvous;
use rondel_kernel::Step;
use rondel_rendezvous::{Exchange, GLOBAL_STEP, StepTable};
use rondel_status::{Result, status};
use rondel_sync::atomic::{AtomicI64, Ordering::Relaxed};
use rondel_sync::{CancelToken, Deadline};
use rondel_tensor::Tensor;

pub(crate) type Creator = Box<dyn Fn(i64) -> Arc<dyn Exchange<Tensor>> + Send + Sync>;

pub(crate) struct Steps {
    pub table: StepTable<Tensor>,
    pub timeout: Option<Duration>,
    creator: Option<Creator>,
    remote: Option<Arc<dyn RemoteRendezvous>>,
    ids: AtomicI64,
    /// Cancelled when the context is dropped.
    alive: CancelToken,
}

impl Steps {
    pub fn new(creator: Option<Creator>, remote: Option<Arc<dyn RemoteRendezvous>>, timeout: Option<Duration>) -> Self {
        Self { table: StepTable::new(), timeout, creator, remote, ids: AtomicI64::new(1), alive: CancelToken::new() }
    }

    pub fn deadline(&self) -> Deadline {
        self.timeout.map_or(Deadline::NEVER, Deadline::after)
    }

    /// An id for a call's rendezvous. It is drawn when the call is made, so that processes agree on it in async mode too.
    pub fn next_id(&self) -> i64 {
        self.ids.fetch_add(1, Relaxed)
    }

    /// Runs `work` with the rendezvous of `id`, and then cleans that up unless it is the global one.
    pub fn run<R>(&self, id: i64, work: impl FnOnce(Arc<Step>) -> Result<R>) -> Result<R> {
        self.alive.check()?;
        let rendezvous = match (&self.creator, &self.remote) {
            _ if id == GLOBAL_STEP => self.table.find_or_create(id),
            (Some(create), _) => create(id),
            (None, Some(remote)) => remote.find(id),
            (None, None) => self.table.find_or_create(id),
        };
        // Kernels always see the global id, so that the members of a collective match across separate calls.
        let outcome = work(
            Step::builder(GLOBAL_STEP)
                .deadline(self.deadline())
                .cancelled_by(&self.alive)
                .rendezvous(rendezvous)
                .build(),
        );
        match (&self.creator, &self.remote) {
            _ if id == GLOBAL_STEP => {}
            (Some(_), _) => {}
            (None, Some(remote)) => remote.clean_up(id),
            (None, None) => self.table.remove(id),
        }
        outcome
    }

    pub fn reset_global(&self) {
        self.table.remove(GLOBAL_STEP);
    }

    pub fn shut_down(&self) {
        self.alive.cancel(status!(Cancelled, "the eager context was dropped"));
        self.table.clear();
        self.reset_global();
    }

    pub fn check_alive(&self) -> Result<()> {
        self.alive.check()
    }
}
