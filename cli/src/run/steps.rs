//! The loop of a run: its steps, its saves and its report.

use std::path::Path;
use std::sync::Arc;

use rondel_graph_mgr::StepOptions;
use rondel_outfeed::Receiver;
use rondel_status::{Result, Status};

use super::args::Args;
use super::interrupt::Interrupt;
use super::monitor::Monitor;
use super::results::Results;
use super::resume::Identity;
use super::schedule::Schedule;
use super::stop::StopVote;
use super::workload::Workload;
use crate::failure::{Outcome, note};
use crate::processes::Process;

/// How far the watched values may lag behind the steps.
pub const WATCH_QUEUE_BYTES: usize = 8 << 20;

/// What `--save` needs.
pub struct Saving<'a> {
    pub prefix: &'a Path,
    pub identity: &'a Identity,
}

/// A run that is ready for its first step.
pub struct Steps<'a> {
    pub args: &'a Args,
    pub process: &'a Process,
    pub interrupt: &'a Interrupt,
    pub options: &'a StepOptions,
    pub workload: Workload,
    pub schedule: Schedule,
    pub results: Results<'a>,
    pub saving: Option<Saving<'a>>,
}

/// How a run ended, if no process failed.
pub enum Ending {
    Finished,
    /// It has saved and said so, and should exit with this status.
    Stopped(u8),
}

/// The steps ended early, between two of them, so what they did can be saved.
struct Stop {
    position: u64,
    status: u8,
    /// In the process that could not record its results: why.
    cause: Option<Status>,
}

impl Steps<'_> {
    pub fn run(mut self) -> Outcome<Ending> {
        if self.saving.is_some() {
            self.interrupt.wait_for_save();
        } else if self.workload.is_idle() {
            return Ok(Ending::Finished);
        }
        let reports = self.process.reports();
        let monitor = Arc::new(Monitor::new(&self.schedule.steps, &self.args.watch, reports));
        let shown = monitor.clone();
        let client =
            (!self.args.watch.is_empty()).then(|| self.workload.session.runtime().client());
        let mut receiver =
            Receiver::new(move |_, _, values| shown.show(&values), client, WATCH_QUEUE_BYTES)?;
        receiver.start()?;

        let stepped = self.step_all(&monitor);
        // The save comes first, since the reader of the watched values may be stuck.
        let saved = match &stepped {
            Ok(stop) => {
                self.save(stop.as_ref().map_or(self.schedule.steps.end, |stop| stop.position))
            }
            Err(_) => Ok(()),
        };
        let watched = receiver.finish();
        monitor.finish();

        if let Some(stop) = stepped? {
            saved?;
            if reports && let Some(Saving { prefix, .. }) = self.saving {
                let advice = if stop.cause.is_none() { "; the same command resumes" } else { "" };
                note(format_args!(
                    "note: stopped after step {} of {}, and saved {}{advice}",
                    stop.position,
                    self.schedule.steps.end,
                    prefix.display()
                ));
            }
            return stop.cause.map_or(Ok(Ending::Stopped(stop.status)), |cause| Err(cause.into()));
        }
        // The results are reported even if the save has failed.
        let reported = if reports { self.results.report() } else { Ok(()) };
        saved?;
        watched?;
        reported.map(|()| Ending::Finished)
    }

    fn step_all(&mut self, monitor: &Monitor) -> Result<Option<Stop>> {
        let steps = self.schedule.steps.clone();
        // An idle process waits for the steps and saves of the others, however long those take.
        let timeout = self.args.timeout.filter(|_| !self.workload.is_idle());
        let mut vote = StopVote::new(self.process, timeout);
        let mut unrecorded: Option<Status> = None;
        for position in steps.clone() {
            let done = position + 1;
            let in_step = |error: Status| {
                if steps.end > 1 { error.context(format_args!("step {done}")) } else { error }
            };
            if !self.workload.is_idle() {
                self.interrupt.token().check().map_err(in_step)?;
                let Workload { data, step, .. } = &mut self.workload;
                let rows = data.advance_to(position, step).map_err(in_step)?;
                let fetched = data.call(step, &rows, self.options).map_err(in_step)?;
                monitor.step_done();
                if unrecorded.is_none() {
                    let recorded = self.results.record(position, done == steps.end, &rows, fetched);
                    unrecorded = recorded.map_err(in_step).err();
                }
            }

            // A run that fails in its first step has no work worth an earlier checkpoint.
            let is_worth_saving = self.saving.is_some() && position > steps.start;
            if let Some(cause) = unrecorded.take_if(|_| !is_worth_saving) {
                return Err(cause);
            }
            if self.saving.is_some() && done < steps.end {
                let wish = if unrecorded.is_some() { Some(1) } else { self.interrupt.status() };
                if let Some(status) = vote.after_step(wish)? {
                    return Ok(Some(Stop { position: done, status, cause: unrecorded }));
                }
                if self.args.save_every.is_some_and(|every| done.is_multiple_of(every)) {
                    self.save(done)?;
                }
            }
        }
        Ok(unrecorded.map(|cause| Stop { position: steps.end, status: 1, cause: Some(cause) }))
    }

    fn save(&self, position: u64) -> Result<()> {
        let Some(Saving { prefix, identity }) = self.saving else { return Ok(()) };
        if self.workload.is_idle() {
            return Ok(());
        }
        let is_cut_short = position < self.schedule.steps.end;
        let notes = identity.notes(self.schedule.progress(position), is_cut_short);
        self.workload.session.save_with(prefix, &notes, self.options)
    }
}
