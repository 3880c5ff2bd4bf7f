//! A step that has been planned.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use rondel_status::{Result, status};
use rondel_sync::{CancelToken, Pending, oneshot};
use rondel_tensor::Tensor;

use crate::manager::GraphHandle;
use crate::options::StepOptions;

/// One combination of feeds, fetches and targets, planned. It is cheap to clone, and may outlive
/// its session.
#[derive(Clone)]
pub struct Callable(pub(super) Arc<GraphHandle>);

impl Callable {
    /// Runs one step, with the feeds' values in the order in which they were named.
    ///
    /// In a job of several processes, the one with the first device gets the fetches, and the
    /// others get none.
    #[inline]
    pub fn call(&self, feeds: &[Tensor]) -> Result<Vec<Tensor>> {
        self.call_with(feeds, &StepOptions::default())
    }

    /// Like [`call`](Self::call), with a time-out, a cancellation token or a collector.
    pub fn call_with(&self, feeds: &[Tensor], options: &StepOptions) -> Result<Vec<Tensor>> {
        self.0.run(feeds, options)
    }

    /// Starts a step on the runtime's own threads, to be awaited under any executor.
    pub fn call_async(&self, feeds: &[Tensor], options: &StepOptions) -> RunningStep {
        let (promise, outcome) = oneshot();
        let cancel = self.0.clone().start(feeds, options, Box::new(|fetched| promise.set(fetched)));
        RunningStep { outcome, unfinished: Some(cancel) }
    }
}

impl fmt::Debug for Callable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Callable")
            .field("feeds", &self.0.feeds)
            .field("fetches", &self.0.fetches)
            .finish_non_exhaustive()
    }
}

/// The future of [`Callable::call_async`]. Dropping it cancels the step.
#[derive(Debug)]
#[must_use = "dropping it cancels the step"]
pub struct RunningStep {
    outcome: Pending<Result<Vec<Tensor>>>,
    /// The step's token, until the outcome has been taken.
    unfinished: Option<CancelToken>,
}

impl Future for RunningStep {
    type Output = Result<Vec<Tensor>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let outcome = std::task::ready!(Pin::new(&mut self.outcome).poll(context));
        self.unfinished = None;
        Poll::Ready(outcome.unwrap_or_else(|_| Err(status!(Internal, "the step was dropped"))))
    }
}

impl Drop for RunningStep {
    fn drop(&mut self) {
        if let Some(cancel) = &self.unfinished {
            cancel.cancel(status!(Cancelled, "the step's future was dropped"));
        }
    }
}
