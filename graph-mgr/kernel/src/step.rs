use std::sync::{Arc, OnceLock};

use rondel_device::Resources;
use rondel_rendezvous::{Exchange, Rendezvous};
use rondel_sync::atomic::{AtomicUsize, Ordering::Relaxed};
use rondel_sync::{CancelToken, Deadline, Registration};
use rondel_tensor::Tensor;

/// What all the kernels of one step share, on every device of the process.
pub struct Step {
    id: i64,
    deadline: Deadline,
    cancel: CancelToken,
    rendezvous: OnceLock<(Arc<dyn Exchange<Tensor>>, Registration)>,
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
        let (cancel, rendezvous, resources) = Default::default();
        StepBuilder(Self {
            id,
            deadline: Deadline::NEVER,
            cancel,
            rendezvous,
            resources,
            is_alone: false,
            blocked: AtomicUsize::new(0),
            _caller: Registration::default(),
        })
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
    pub fn rendezvous(&self) -> &Arc<dyn Exchange<Tensor>> {
        &self.rendezvous.get_or_init(|| self.tie(Arc::new(Rendezvous::new()))).0
    }

    /// Whether it was given a rendezvous, or has made one. Until then, nobody else can see its
    /// transfers.
    #[inline]
    pub fn has_rendezvous(&self) -> bool {
        self.rendezvous.get().is_some()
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

    fn tie(
        &self,
        rendezvous: Arc<dyn Exchange<Tensor>>,
    ) -> (Arc<dyn Exchange<Tensor>>, Registration) {
        (rendezvous.clone(), self.cancel.on_cancel(move |cause| rendezvous.abort(cause)))
    }
}

/// The guard of [`Step::block`].
#[must_use = "the kernel counts as blocked only while this lives"]
pub struct Blocked(Arc<Step>);

impl Drop for Blocked {
    fn drop(&mut self) {
        self.0.blocked.fetch_sub(1, Relaxed);
    }
}

/// The options of a [`Step`].
#[must_use]
pub struct StepBuilder(Step);

impl StepBuilder {
    /// Sets the deadline.
    #[inline]
    pub fn deadline(mut self, deadline: Deadline) -> Self {
        self.0.deadline = deadline;
        self
    }

    /// Lets `token` cancel the step. The step's own failure leaves `token` alone.
    pub fn cancelled_by(mut self, token: &CancelToken) -> Self {
        self.0._caller = token.forward_to(&self.0.cancel);
        self
    }

    /// Says whether the step [is alone](Step::is_alone). By default it is not.
    #[inline]
    pub fn alone(mut self, is_alone: bool) -> Self {
        self.0.is_alone = is_alone;
        self
    }

    /// Sets the rendezvous.
    pub fn rendezvous(mut self, rendezvous: Arc<dyn Exchange<Tensor>>) -> Self {
        self.0.rendezvous = self.0.tie(rendezvous).into();
        self
    }

    /// The step.
    #[inline]
    pub fn build(self) -> Arc<Step> {
        Arc::new(self.0)
    }
}
