//! A call in flight.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use rondel_status::{Result, status};
use rondel_sync::{Deadline, Pending, Promise, WaitError, oneshot};
use rondel_transport::Mailbox;

/// How long a wait moves a message itself, before it leaves that to the progress thread.
const POLLING: Duration = Duration::from_millis(1);

/// A call in flight, which owns its buffer and gives it back. Block on it or await it, under any
/// executor.
///
/// It ends by the group's time limit at the latest, counted from when its turn comes. Dropping it
/// does not stop the call.
#[must_use = "the result holds the buffer, or the error"]
pub struct Request<B> {
    outcome: Pending<Result<B>>,
    /// For a message, which a thread that waits for it helps to move.
    mailbox: Option<Mailbox>,
}

impl<B> Request<B> {
    pub(crate) fn new() -> (Promise<Result<B>>, Self) {
        let (promise, pending) = oneshot();
        (promise, Self { outcome: pending, mailbox: None })
    }

    pub(crate) fn polling(self, mailbox: Mailbox) -> Self {
        Self { mailbox: Some(mailbox), ..self }
    }

    fn wait_until(&mut self, deadline: Deadline) -> Result<Result<B>, WaitError> {
        if let Some(mailbox) = &self.mailbox {
            let budget = deadline.remaining().map_or(POLLING, |left| left.min(POLLING));
            mailbox.spin_until(budget, &mut || self.outcome.is_ready());
        }
        self.outcome.wait(deadline)
    }

    /// Blocks until the call has ended.
    pub fn wait(mut self) -> Result<B> {
        settle(self.wait_until(Deadline::NEVER))
    }

    /// Blocks for at most `timeout`. `None` means that the call goes on.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<Result<B>> {
        match self.wait_until(timeout.into()) {
            Err(WaitError::TimedOut) => None,
            result => Some(settle(result)),
        }
    }

    /// Whether a wait would return at once.
    pub fn is_finished(&self) -> bool {
        self.outcome.is_ready()
    }
}

fn settle<B>(result: Result<Result<B>, WaitError>) -> Result<B> {
    result.unwrap_or_else(|_| {
        Err(status!(FailedPrecondition, "the request's result has already been taken"))
    })
}

impl<B> Future for Request<B> {
    type Output = Result<B>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<B>> {
        Pin::new(&mut self.outcome).poll(context).map(settle)
    }
}

impl<B> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("finished", &self.is_finished()).finish()
    }
}
