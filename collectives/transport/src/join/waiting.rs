//! The waits of a join: when they end, and what they say about whom they await.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::time::Duration;

use rondel_status::{Result, Status, status};
use rondel_sync::Deadline;

use crate::handshake::{CHECK_INTERVAL, Failure, Verdict, WaitLimit};
use crate::sys;

/// A join that has taken this long says whom it awaits, and then again at the longer interval.
const FIRST_REPORT: Duration = Duration::from_secs(if cfg!(test) { 0 } else { 3 });
const REPORT_INTERVAL: Duration = Duration::from_secs(if cfg!(test) { 0 } else { 60 });

/// The first pause between attempts to connect. Each is half as long again as the last.
const FIRST_PAUSE: Duration = Duration::from_micros(100);

/// Whom a join awaits, and when to tell the caller.
pub struct Progress {
    awaited: RefCell<String>,
    next_report: Cell<Deadline>,
}

impl Progress {
    pub fn new() -> Self {
        Self { awaited: RefCell::default(), next_report: Cell::new(FIRST_REPORT.into()) }
    }

    /// Whom the join awaits, if it is time to say so.
    pub fn due_report(&self) -> Option<String> {
        if !self.next_report.get().has_passed() {
            return None;
        }
        self.next_report.set(REPORT_INTERVAL.into());
        Some(self.awaited.borrow().clone())
    }
}

/// What every wait of one join shares.
#[derive(Clone, Copy)]
pub struct Waiter<'a> {
    pub limit: WaitLimit<'a>,
    pub progress: &'a Progress,
}

impl Waiter<'_> {
    /// The same, with no more time than this.
    pub fn within(self, time: Duration) -> Self {
        let deadline = self.limit.deadline.min(time.into());
        Self { limit: WaitLimit { deadline, ..self.limit }, ..self }
    }

    /// Notes whom the next waits are for.
    pub fn expect(&self, awaited: impl Display) {
        self.progress.awaited.replace(awaited.to_string());
    }

    /// The error for a wait that has failed.
    pub fn explain(&self, failure: Failure) -> Status {
        let awaited = self.progress.awaited.borrow();
        match failure {
            Failure::Io(error) => {
                status!(Unavailable, "waiting for {awaited}: {error}").with_cause(error)
            }
            Failure::TimedOut => status!(DeadlineExceeded, "timed out waiting for {awaited}"),
            Failure::Fatal(status) => status.context(format!("waiting for {awaited}")),
            Failure::Refused(Verdict::WrongToken) => {
                status!(Unauthenticated, "{awaited} has another RONDEL_TOKEN")
            }
            Failure::Refused(Verdict::DuplicateRank) => {
                status!(AlreadyExists, "{awaited} already has a process of this rank")
            }
            Failure::Refused(Verdict::OtherSize) => {
                status!(InvalidArgument, "{awaited} expects another number of ranks")
            }
            Failure::Refused(_) => status!(FailedPrecondition, "{awaited} belongs to another job"),
        }
    }

    /// Repeats `attempt` while it fails on I/O: rank 0 may start later, and so may its name.
    pub fn retry<T>(
        &self,
        awaited: impl Display,
        mut attempt: impl FnMut() -> Result<T, Failure>,
    ) -> Result<T> {
        let mut pause = FIRST_PAUSE;
        loop {
            self.expect(&awaited);
            let error = match attempt() {
                Err(Failure::Io(error)) => error,
                outcome => return outcome.map_err(|failure| self.explain(failure)),
            };
            self.expect(format_args!("{awaited} (last error: {error})"));
            sys::poll(&mut [], self.limit.deadline.min(pause.into()));
            pause = (pause * 3 / 2).min(CHECK_INTERVAL * 2);
            self.limit.check().map_err(|failure| self.explain(failure))?;
        }
    }
}
