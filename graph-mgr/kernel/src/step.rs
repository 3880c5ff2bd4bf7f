use std::fmt;
use std::sync::{Arc, OnceLock};

use rondel_device::Resources;
use rondel_rendezvous::{Exchange, Rendezvous, RendezvousMgr, StepGuard};
use rondel_status::Result;
use rondel_sync::atomic::{AtomicUsize, Ordering::Relaxed};
use rondel_sync::{CancelToken, Deadline, Registration};
use rondel_tensor::Tensor;

/// A rendezvous, with the registration by which the step's token aborts it, unless a [`StepGuard`]
/// holds that.
type TiedRendezvous = (Arc<dyn Exchange<Tensor>>, Registration);

/// What all the kernels of one step share, on every device of the process.
pub struct Step {
    id: i64,
    deadline: Deadline,
    cancel: CancelToken,
    rendezvous: OnceLock<TiedRendezvous>,
    resources: Resources,
    is_alone: bool,
    /// The number of live [`Blocked`] guards.
    blocked: AtomicUsize,
    _caller: Registration,
}

impl Step {
    /// Starts a step with no deadline and a rendezvous of its own.
    #[inline]
    pub fn builder(id: i64) -> StepBuilder {
        StepBuilder {
            id,
            deadline: Deadline::NEVER,
            is_alone: false,
            caller: None,
            rendezvous: None,
        }
    }

    /// The id, which all processes that run the step agree on.
    pub fn id(&self) -> i64 {
        self.id
    }

    /// When the step fails if it has not finished.
    #[inline]
    pub fn deadline(&self) -> Deadline {
        self.deadline
    }

    /// Holds the step's first error. Cancelling it aborts the rendezvous and ends every kernel that
    /// waits.
    #[inline]
    pub fn cancel_token(&self) -> &CancelToken {
        &self.cancel
    }

    /// Where the step's Sends and Recvs meet. A step that was given none makes one when first
    /// asked.
    #[inline]
    pub fn rendezvous(&self) -> &Arc<dyn Exchange<Tensor>> {
        &self.rendezvous.get_or_init(|| tie(&self.cancel, Arc::new(Rendezvous::new()))).0
    }

    /// Whether its rendezvous reaches other processes.
    pub fn spans_processes(&self) -> bool {
        self.rendezvous.get().is_some_and(|(rendezvous, _)| !rendezvous.is_local())
    }

    /// [`Exchange::spin_until`], without making a rendezvous for it.
    pub fn spin_until(&self, budget: std::time::Duration, mut ready: impl FnMut() -> bool) -> bool {
        match self.rendezvous.get() {
            Some((rendezvous, _)) => rendezvous.spin_until(budget, &mut ready),
            None => rondel_sync::spin_until(budget, ready),
        }
    }

    /// Resources that end with the step.
    pub fn resources(&self) -> &Resources {
        &self.resources
    }

    /// Whether only the step's own nodes can send to its Recvs and join its collectives.
    #[inline]
    pub fn is_alone(&self) -> bool {
        self.is_alone
    }

    /// Declares that a deferred kernel can go on only once another node has run, as a Recv needs
    /// its Send. If every kernel that is left of a step that [is alone](Self::is_alone) says so,
    /// the step is deadlocked, and fails.
    ///
    /// The kernel takes one guard while it computes, and drops it before it finishes its
    /// completion. One that waits for a device, a timer or the host takes none.
    pub fn block(self: &Arc<Self>) -> Blocked {
        self.blocked.fetch_add(1, Relaxed);
        Blocked(self.clone())
    }

    /// How many kernels hold a guard from [`block`](Self::block).
    pub fn blocked_kernels(&self) -> usize {
        self.blocked.load(Relaxed)
    }
}

/// The guard of [`Step::block`].
#[derive(Debug)]
#[must_use = "the kernel counts as blocked only while this lives"]
pub struct Blocked(Arc<Step>);

impl Drop for Blocked {
    fn drop(&mut self) {
        self.0.blocked.fetch_sub(1, Relaxed);
    }
}

/// The options of a [`Step`].
#[must_use]
pub struct StepBuilder {
    id: i64,
    deadline: Deadline,
    is_alone: bool,
    caller: Option<CancelToken>,
    rendezvous: Option<Arc<dyn Exchange<Tensor>>>,
}

impl StepBuilder {
    /// Sets the deadline.
    #[inline]
    pub fn deadline(self, deadline: Deadline) -> Self {
        Self { deadline, ..self }
    }

    /// Lets `token` cancel the step. The step's own failure leaves `token` alone.
    #[inline]
    pub fn cancelled_by(self, token: &CancelToken) -> Self {
        Self { caller: Some(token.clone()), ..self }
    }

    /// Says whether the step [is alone](Step::is_alone). By default it is not.
    #[inline]
    pub fn alone(self, is_alone: bool) -> Self {
        Self { is_alone, ..self }
    }

    /// Sets the rendezvous.
    pub fn rendezvous(self, rendezvous: Arc<dyn Exchange<Tensor>>) -> Self {
        Self { rendezvous: Some(rendezvous), ..self }
    }

    /// The step, with the rendezvous that `manager` keeps under `id`, and the guard that ends it.
    #[inline]
    pub fn begin(
        self,
        manager: Arc<dyn RendezvousMgr<Tensor>>,
        id: i64,
    ) -> (Arc<Step>, StepGuard<Tensor>) {
        let (cancel, caller) = self.cancel_token();
        let guard = StepGuard::begin(manager, id, cancel.clone()).holding(caller);
        let rendezvous = (guard.rendezvous().clone(), Registration::default());
        (self.assemble(cancel, Registration::default(), rendezvous.into()), guard)
    }

    /// Does this process's `work` in the step, from [`begin`](Self::begin) to its clean-up.
    pub fn run<R>(
        self,
        manager: Arc<dyn RendezvousMgr<Tensor>>,
        id: i64,
        work: impl FnOnce(Arc<Step>) -> Result<R>,
    ) -> Result<R> {
        let deadline = self.deadline;
        let (step, guard) = self.begin(manager, id);
        guard.finish(work(step), deadline)
    }

    /// The step.
    #[inline]
    pub fn build(mut self) -> Arc<Step> {
        let (cancel, caller) = self.cancel_token();
        let rendezvous = match self.rendezvous.take() {
            Some(rendezvous) => tie(&cancel, rendezvous).into(),
            None => OnceLock::new(),
        };
        self.assemble(cancel, caller, rendezvous)
    }

    /// A new token, and the registration by which the caller's cancels it.
    #[inline]
    fn cancel_token(&self) -> (CancelToken, Registration) {
        let cancel = CancelToken::new();
        let caller = self.caller.as_ref().map(|caller| caller.forward_to(&cancel));
        (cancel, caller.unwrap_or_default())
    }

    #[inline(always)]
    fn assemble(
        &self,
        cancel: CancelToken,
        caller: Registration,
        rendezvous: OnceLock<TiedRendezvous>,
    ) -> Arc<Step> {
        Arc::new(Step {
            id: self.id,
            deadline: self.deadline,
            cancel,
            rendezvous,
            resources: Resources::default(),
            is_alone: self.is_alone,
            blocked: AtomicUsize::new(0),
            _caller: caller,
        })
    }
}

fn tie(cancel: &CancelToken, rendezvous: Arc<dyn Exchange<Tensor>>) -> TiedRendezvous {
    (rendezvous.clone(), cancel.on_cancel(move |cause| rendezvous.abort(cause)))
}

impl fmt::Debug for StepBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StepBuilder").field("id", &self.id).finish_non_exhaustive()
    }
}

impl fmt::Debug for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Step")
            .field("id", &self.id)
            .field("deadline", &self.deadline)
            .field("cancel", &self.cancel)
            .finish_non_exhaustive()
    }
}
