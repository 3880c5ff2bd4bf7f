//! A step that has been planned.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use rondel_executor::Fetched;
use rondel_status::{Result, status};
use rondel_sync::{CancelToken, Pending, oneshot};
use rondel_tensor::Tensor;

use super::dealer::Dealer;
use crate::manager::GraphHandle;
use crate::options::StepOptions;

/// One combination of feeds, fetches and targets, planned. It is cheap to clone, and may outlive
/// its session.
#[derive(Clone)]
pub struct Callable {
    pub(super) graph: Arc<GraphHandle>,
    /// Present if there are several replicas.
    pub(super) dealer: Option<Arc<Dealer>>,
}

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
        match &self.dealer {
            Some(dealer) => self.call_replicas(dealer, feeds, None, options),
            None => self.graph.run(feeds, options),
        }
    }

    /// The rows of a batch that the [replicas](crate::SessionBuilder::replicas) of this process get.
    pub fn own_rows(&self, batch_size: usize) -> Range<usize> {
        self.dealer.as_ref().map_or(0..batch_size, |dealer| dealer.own_rows(batch_size))
    }

    /// Like [`call_with`](Self::call_with), for feeds that hold only this process's
    /// [own rows](Self::own_rows) of the batch, so that it need not read the others.
    pub fn call_with_own_rows(
        &self,
        feeds: &[Tensor],
        batch_size: usize,
        options: &StepOptions,
    ) -> Result<Vec<Tensor>> {
        match &self.dealer {
            Some(dealer) => self.call_replicas(dealer, feeds, Some(batch_size), options),
            None => self.graph.run(feeds, options),
        }
    }

    /// Whether any node of the step runs in this process.
    pub fn has_local_work(&self) -> bool {
        self.graph.has_local_work()
    }

    /// Starts a step on the runtime's own threads, to be awaited under any executor.
    pub fn call_async(&self, feeds: &[Tensor], options: &StepOptions) -> RunningStep {
        let (promise, outcome) = oneshot();
        let feeds = match self.deal(feeds) {
            Ok(feeds) => feeds,
            Err(error) => {
                promise.set(Err(self.graph.refuse(error, options)));
                return RunningStep { outcome, unfinished: None };
            }
        };
        let dealer = self.dealer.clone();
        let check = move |fetched: Vec<Tensor>| {
            dealer.map_or(Ok(()), |dealer| dealer.check_fetches(&fetched)).map(|()| fetched)
        };
        let done = Box::new(|fetched: Result<_>| promise.set(fetched.and_then(check)));
        RunningStep { outcome, unfinished: Some(self.graph.clone().start(&feeds, options, done)) }
    }

    /// Runs a step without feeds. A dead fetch is `None`.
    pub(super) fn call_allowing_dead(&self, options: &StepOptions) -> Result<Fetched> {
        self.graph.run_allowing_dead(&self.deal(&[])?, options)
    }

    fn deal<'a>(&self, feeds: &'a [Tensor]) -> Result<Cow<'a, [Tensor]>> {
        match &self.dealer {
            Some(dealer) => dealer.deal(feeds, None).map(Cow::Owned),
            None => Ok(Cow::Borrowed(feeds)),
        }
    }

    fn call_replicas(
        &self,
        dealer: &Dealer,
        feeds: &[Tensor],
        batch_size: Option<usize>,
        options: &StepOptions,
    ) -> Result<Vec<Tensor>> {
        let dealt = dealer.deal(feeds, batch_size).map_err(|it| self.graph.refuse(it, options))?;
        let fetched = self.graph.run(&dealt, options)?;
        dealer.check_fetches(&fetched)?;
        Ok(fetched)
    }
}

impl fmt::Debug for Callable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Callable")
            .field("feeds", &self.graph.feeds)
            .field("fetches", &self.graph.fetches)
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
