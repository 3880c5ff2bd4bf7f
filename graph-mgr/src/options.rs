use std::sync::Arc;
use std::time::Duration;

use rondel_executor::{Collector, RunOptions};
use rondel_kernel::{Step, StepBuilder};
use rondel_status::Result;
use rondel_sync::{CancelToken, Deadline};

/// The options of a step. By default it has no deadline, since a step may rightly take hours.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct StepOptions {
    timeout: Option<Duration>,
    cancel: Option<CancelToken>,
    collector: Option<Arc<Collector>>,
    start_here_if_short: bool,
    is_alone: Option<bool>,
}

impl StepOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Fails a step that takes longer, with an error that says which nodes were waiting for what.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Lets `token` end the step.
    pub fn cancelled_by(mut self, token: CancelToken) -> Self {
        self.cancel = Some(token);
        self
    }

    /// Records the timing and memory use of every kernel.
    pub fn collector(mut self, collector: Arc<Collector>) -> Self {
        self.collector = Some(collector);
        self
    }

    /// Lets [`GraphMgr::execute_async`](crate::GraphMgr::execute_async) begin on the calling thread
    /// if the graph's last step was brief, which saves waking another. It never waits there, but a
    /// kernel may take longer than it did before.
    pub fn start_here_if_short(mut self, enable: bool) -> Self {
        self.start_here_if_short = enable;
        self
    }

    /// Says whether only the step's own nodes, in any of its processes, can send to its Recvs and
    /// join its collectives. A step that is alone fails at once if all the nodes that it has left
    /// wait for each other, and the error lists them. Its code is `FailedPrecondition`, or
    /// `DeadlineExceeded` if the step has a time-out, which it could never meet.
    ///
    /// A [`Session`](crate::Session)'s steps are alone by default, unless its runtime shares a
    /// collective executor with another. Those of [`GraphMgr::execute`](crate::GraphMgr::execute)
    /// are not, since other calls may use the same step id.
    pub fn alone(mut self, is_alone: bool) -> Self {
        self.is_alone = Some(is_alone);
        self
    }

    pub(crate) fn without_timeout(self) -> Self {
        Self { timeout: None, ..self }
    }

    pub(crate) fn check_cancelled(&self) -> Result<()> {
        self.cancel.as_ref().map_or(Ok(()), CancelToken::check)
    }

    #[inline]
    pub(crate) fn deadline(&self) -> Deadline {
        self.timeout.map_or(Deadline::NEVER, Deadline::after)
    }

    #[inline]
    pub(crate) fn step(&self, id: i64, is_alone_by_default: bool) -> StepBuilder {
        let mut step = Step::builder(id)
            .deadline(self.deadline())
            .alone(self.is_alone.unwrap_or(is_alone_by_default));
        if let Some(token) = &self.cancel {
            step = step.cancelled_by(token);
        }
        step
    }

    #[inline]
    pub(crate) fn run(&self) -> RunOptions {
        let mut options = RunOptions::default();
        options.collector.clone_from(&self.collector);
        options.start_here_if_short = self.start_here_if_short;
        options
    }
}
