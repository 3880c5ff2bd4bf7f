//! `rondel run`.

mod args;
mod data;
mod job;
mod progress;
mod results;
mod schedule;
mod trace;

use std::path::Path;
use std::sync::Arc;

pub use args::Args;
pub use job::Job;
use progress::Progress;
use results::Results;
use rondel_graph_mgr::{CancelToken, Collector, StepOptions};
use rondel_outfeed::Receiver;
use rondel_status::{Result, ensure, status};
use rondel_tensor::Tensor;
use schedule::Schedule;

use crate::failure::{Failure, Outcome, note, print};
use crate::processes::{self, Process};

/// How far the watched values may lag behind the steps.
pub const WATCH_QUEUE_BYTES: usize = 8 << 20;

pub fn main(args: &Args) -> Outcome {
    let interrupt = cancel_on_interrupt()?;
    processes::together(args, &interrupt, |process| run(args, process, &interrupt))
}

fn run(args: &Args, process: &Process, interrupt: &CancelToken) -> Outcome {
    let out = args.out.clone().filter(|_| process.reports());
    let trace = args.trace.as_ref().map(|path| process.own_file(path));
    [&out, &trace].into_iter().flatten().try_for_each(|path| check_writable(path))?;
    let collector = Arc::new(Collector::new());
    let mut options = step_options(args).cancelled_by(interrupt.clone());
    if args.trace.is_some() {
        options = options.collector(collector.clone());
    }

    let outcome = Job::open(args, &options, process).and_then(|mut job| {
        if job.is_idle() {
            return Ok(());
        }
        let fetched = run_steps(args, &mut job, &options, interrupt, process.reports())?;
        if process.reports() { report(args, &job.fetches, &fetched) } else { Ok(()) }
    });
    // A trace is most wanted when the run has failed.
    let traced = trace.as_ref().map_or(Ok(()), |path| trace::write(path, &collector));
    match outcome {
        Err(Failure::Status(error)) if interrupt.is_cancelled() => {
            Err(Failure::Interrupted(error.to_string()))
        }
        outcome => outcome.and(Ok(traced?)),
    }
}

pub fn step_options(args: &Args) -> StepOptions {
    args.timeout.into_iter().fold(StepOptions::new(), StepOptions::timeout)
}

/// A run may take hours, so a mistyped path should not wait for its end.
fn check_writable(path: &Path) -> Result<()> {
    let folder =
        path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    ensure!(
        folder.is_dir(),
        NotFound,
        "cannot write {}: there is no folder {}",
        path.display(),
        folder.display()
    );
    ensure!(!path.is_dir(), InvalidArgument, "cannot write {}: it is a folder", path.display());
    Ok(())
}

/// The first Ctrl-C cancels the step. A second does not wait for its kernels.
fn cancel_on_interrupt() -> Result<CancelToken> {
    let token = CancelToken::new();
    let interrupt = token.clone();
    let handler = move || {
        if !interrupt.cancel(status!(Cancelled, "interrupted")) {
            std::process::exit(130);
        }
    };
    ctrlc::set_handler(handler)
        .map_err(|error| status!(Internal, "cannot watch for Ctrl-C: {error}"))?;
    Ok(token)
}

fn run_steps(
    args: &Args,
    job: &mut Job,
    options: &StepOptions,
    interrupt: &CancelToken,
    reports: bool,
) -> Result<Vec<Tensor>> {
    let schedule = Schedule::new(args, &job.data, &job.notes);
    let steps = schedule.steps.clone();
    if reports && steps.start > 0 && !steps.is_empty() {
        note(format_args!(
            "note: resuming with step {}, up to step {}",
            steps.start + 1,
            steps.end
        ));
    }
    let progress = Arc::new(Progress::new(if reports { &steps } else { &(0..0) }, &args.watch));
    let display = progress.clone();
    let clients = (!args.watch.is_empty()).then(|| job.session.runtime().client());
    let mut receiver =
        Receiver::new(move |_, _, values| display.show(&values), clients, WATCH_QUEUE_BYTES)?;
    receiver.start()?;

    let save = |position| {
        args.save
            .iter()
            .try_for_each(|prefix| job.session.save_with(prefix, &schedule.notes(position)))
    };
    let mut results = Results::default();
    let outcome = steps.clone().try_for_each(|position| {
        let mut step = || {
            interrupt.check()?;
            results.release();
            if position.is_multiple_of(job.data.steps_per_epoch()) {
                results.start_epoch();
            }
            let (feeds, rows) = job.data.at(position)?;
            results.record(job.step.call_with(feeds, options)?, rows);
            Result::<()>::Ok(())
        };
        step().map_err(|error| {
            if steps.end > 1 { error.context(format_args!("step {}", position + 1)) } else { error }
        })?;
        progress.step_done();
        let is_due = args.save_every.is_some_and(|every| (position + 1).is_multiple_of(every))
            && position + 1 < steps.end;
        if is_due { save(position + 1) } else { Ok(()) }
    });
    let watched = receiver.finish();
    progress.finish();
    outcome.and_then(|()| save(steps.end)).and(watched)?;
    results.finish()
}

fn report(args: &Args, names: &[String], values: &[Tensor]) -> Outcome {
    match &args.out {
        Some(path) => Ok(rondel_npy::write_npz(path, names.iter().zip(values))?),
        None => names.iter().zip(values).try_for_each(|(name, value)| match value.rank() {
            0 => print(format_args!("{name} = {value:#}")),
            _ => print(format_args!("{name} = {value}")),
        }),
    }
}
