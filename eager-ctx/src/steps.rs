//! The steps in which stateful ops and functions run, and where their rendezvous come from.

use std::sync::Arc;
use std::time::Duration;

use rondel_kernel::Step;
use rondel_rendezvous::{Exchange, GLOBAL_STEP, StepTable};
use rondel_runtime::Runtime;
use rondel_status::{Result, status};
use rondel_sync::atomic::{AtomicI64, Ordering::Relaxed};
use rondel_sync::{CancelToken, Deadline};
use rondel_tensor::Tensor;

pub(crate) type Creator = Box<dyn Fn(i64) -> Arc<dyn Exchange<Tensor>> + Send + Sync>;

pub(crate) struct Steps {
    pub table: StepTable<Tensor>,
    pub timeout: Option<Duration>,
    creator: Option<Creator>,
    ids: AtomicI64,
    /// Cancelled when the context is dropped.
    alive: CancelToken,
}

impl Steps {
    pub fn new(creator: Option<Creator>, timeout: Option<Duration>) -> Self {
        Self {
            table: StepTable::new(),
            timeout,
            creator,
            ids: AtomicI64::new(1),
            alive: CancelToken::new(),
        }
    }

    pub fn deadline(&self) -> Deadline {
        self.timeout.map_or(Deadline::NEVER, Deadline::after)
    }

    /// An id for a call's rendezvous. The ids of joint calls come from the runtime.
    pub fn next_id(&self) -> i64 {
        self.ids.fetch_add(1, Relaxed)
    }

    /// Runs `work` with the rendezvous of `id`, and then cleans that up unless it is the global
    /// one. `job` is given for a call that all its processes make.
    pub fn run<R>(
        &self,
        id: i64,
        job: Option<&Runtime>,
        work: impl FnOnce(Arc<Step>) -> Result<R>,
    ) -> Result<R> {
        self.alive.check()?;
        // Kernels always see the global id, so that the members of a collective match across
        // separate calls.
        let step = Step::builder(GLOBAL_STEP).deadline(self.deadline()).cancelled_by(&self.alive);
        match (&self.creator, job) {
            _ if id == GLOBAL_STEP => work(step.rendezvous(self.table.find_or_create(id)).build()),
            (Some(create), _) => work(step.rendezvous(create(id)).build()),
            (None, Some(job)) => job.run_step(id, step, work),
            (None, None) => {
                let outcome = work(step.rendezvous(self.table.find_or_create(id)).build());
                self.table.remove(id);
                outcome
            }
        }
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
