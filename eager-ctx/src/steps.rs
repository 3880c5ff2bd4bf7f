//! Which rendezvous a call gets.

use std::sync::Arc;
use std::time::Duration;

use rondel_kernel::Step;
use rondel_rendezvous::{Exchange, GLOBAL_STEP, Rendezvous, RendezvousMgr, StepTable};
use rondel_status::{Result, status};
use rondel_sync::atomic::{AtomicI64, Ordering::Relaxed};
use rondel_sync::{CancelToken, Deadline};
use rondel_tensor::Tensor;

pub(crate) type Manager = Arc<dyn RendezvousMgr<Tensor>>;

/// A manager that has the user's function make each rendezvous, and keeps none.
pub(crate) struct Creator<F>(pub F);

impl<F> RendezvousMgr<Tensor> for Creator<F>
where
    F: Fn(i64) -> Arc<dyn Exchange<Tensor>> + Send + Sync + 'static,
{
    fn open(&self, step: i64) -> Arc<dyn Exchange<Tensor>> {
        self.0(step)
    }

    fn clean_up(&self, _: i64) {}
}

/// The step in which a call runs. It is chosen when the call is made, so that the processes of a
/// job agree on it even if their queues run at different speeds.
pub(crate) enum Scope {
    /// A stateless kernel never looks at its step.
    Stateless,
    /// The global rendezvous, which outlives the call.
    Global,
    /// A rendezvous that ends with the call.
    Own(Manager, i64),
}

pub(crate) struct Steps {
    pub table: Arc<StepTable<Rendezvous<Tensor>>>,
    pub timeout: Option<Duration>,
    creator: Option<Manager>,
    next_id: AtomicI64,
    /// Cancelled when the context is dropped.
    alive: CancelToken,
    /// The step of every stateless kernel.
    stateless: Arc<Step>,
}

impl Steps {
    pub fn new(creator: Option<Manager>, timeout: Option<Duration>) -> Self {
        Self {
            table: Arc::new(StepTable::new()),
            timeout,
            creator,
            next_id: AtomicI64::new(1),
            alive: CancelToken::new(),
            stateless: Step::builder(GLOBAL_STEP).build(),
        }
    }

    pub fn deadline(&self) -> Deadline {
        self.timeout.map_or(Deadline::NEVER, Deadline::after)
    }

    /// The scope of a function's call in this process alone.
    pub fn local_scope(&self) -> Scope {
        self.scope_in(self.table.clone(), self.next_id.fetch_add(1, Relaxed))
    }

    /// The step `id` of `manager`, unless the user's creator comes first.
    pub fn scope_in(&self, manager: Manager, id: i64) -> Scope {
        Scope::Own(self.creator.clone().unwrap_or(manager), id)
    }

    #[inline(always)]
    pub fn run<R>(&self, scope: Scope, work: impl FnOnce(&Arc<Step>) -> Result<R>) -> Result<R> {
        // Kernels always see the global id, so that the members of a collective match across
        // separate calls.
        let step = || {
            let step = Step::builder(GLOBAL_STEP).deadline(self.deadline());
            self.check_alive().map(|()| step.cancelled_by(&self.alive))
        };
        match scope {
            Scope::Stateless => work(&self.stateless),
            Scope::Global => work(&step()?.rendezvous(self.table.open(GLOBAL_STEP)).build()),
            Scope::Own(manager, id) => step()?.run(manager, id, |step| work(&step)),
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
