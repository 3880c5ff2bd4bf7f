//! `rondel run`.
//!
//! All that can be refused is refused before the first step. [`workload`] plans the step,
//! [`reports`] and [`output`] settle what becomes of its fetches, [`resume`] and [`schedule`] which
//! steps are to be made, and [`steps`] makes them.

mod args;
mod batches;
mod compare;
mod data;
mod digest;
mod effects;
mod inputs;
mod interrupt;
mod monitor;
mod naming;
mod output;
mod preview;
mod reports;
mod results;
mod resume;
mod schedule;
mod steps;
mod stop;
mod trace;
mod workload;

use std::process::ExitCode;
use std::sync::Arc;

use rondel_graph_mgr::{Collector, StepOptions};
use rondel_npy::Destination;
use rondel_rows::Report;
use rondel_status::{Result, bail};

pub use self::args::Args;
use self::batches::LastEpoch;
use self::effects::Effect;
use self::interrupt::Interrupt;
use self::output::Output;
use self::results::Results;
use self::resume::Identity;
use self::schedule::{Plan, Progress, Schedule};
pub use self::steps::WATCH_QUEUE_BYTES;
use self::steps::{Ending, Saving, Steps};
pub use self::workload::Workload;
use crate::failure::{Failure, Outcome, note};
use crate::processes::{self, Process};

pub fn main(args: &Args) -> Outcome {
    let interrupt = Interrupt::watch()?;
    let work = |process: &Process| match traced(args, process, &interrupt) {
        Err(Failure::Status(error)) if interrupt.token().is_cancelled() => {
            Err(Failure::Interrupted(error.to_string(), interrupt.status().unwrap_or(1)))
        }
        outcome => outcome,
    };
    match processes::together(interrupt.token(), work)? {
        Ending::Finished => Ok(()),
        Ending::Stopped(status) => Err(Failure::Reported(ExitCode::from(status))),
    }
}

pub fn step_options(args: &Args) -> StepOptions {
    let options = StepOptions::new().alone(true);
    match args.timeout {
        Some(timeout) => options.timeout(timeout),
        None => options,
    }
}

fn traced(args: &Args, process: &Process, interrupt: &Interrupt) -> Outcome<Ending> {
    let options = step_options(args).cancelled_by(interrupt.token().clone());
    let Some(path) = &args.trace else { return run(args, process, interrupt, &options) };
    let destination = Destination::open(process.own_file(path))?;
    let collector = Arc::new(Collector::new());
    let outcome = run(args, process, interrupt, &options.collector(collector.clone()));
    // A trace is most wanted when the run has failed.
    let written = trace::write(&destination, &collector);
    let ending = outcome?;
    written?;
    Ok(ending)
}

fn run(
    args: &Args,
    process: &Process,
    interrupt: &Interrupt,
    options: &StepOptions,
) -> Outcome<Ending> {
    let out = args.out.as_deref().filter(|_| process.reports());
    let output = out.map(|path| Output::open(path, args)).transpose()?;
    let workload = Workload::plan(args, process, interrupt.token())?;
    let fetches = workload.fetches.clone();
    let reports = reports::decide(args, &workload)?;
    if let Some(output) = &output {
        output.check_fetches(&workload.fetch_types()?)?;
    }

    let identify = || Identity::new(args, &workload, interrupt.token());
    let mut identity = None;
    let mut checkpoint = args.restore.as_deref();
    if let Some(prefix) = &args.save {
        workload.session.check_save(prefix, options)?;
        if identity.insert(identify()?).was_cut_short_at(prefix, process)? {
            checkpoint = Some(prefix);
        }
    }
    let notes = workload.initialise(args, checkpoint, options)?;
    let mut saved = Progress::default();
    if resume::has_same_work(args, &workload, &notes) {
        let identity = if let Some(known) = &identity { known } else { &identify()? };
        saved = identity.progress(&notes, process.reports());
    }

    let per_epoch = workload.data.batches().map_or(1, |batches| batches.per_epoch);
    let plan = Plan { epochs: args.epochs, steps: args.steps, per_epoch };
    let mut schedule = Schedule::new(plan, saved);
    let joined = fetches.iter().zip(&reports).find(|&(_, &report)| report == Report::Joined);
    let epoch =
        joined.map(|(name, _)| cover_rows(args, &workload, name, &mut schedule)).transpose()?;
    if process.reports() {
        announce(&workload, &schedule, epoch.as_ref());
    }

    let results =
        Results::new(&fetches, &reports, epoch, output.as_ref(), workload.data.is_by_row());
    let saving = args.save.as_deref().zip(identity.as_ref());
    let saving = saving.map(|(prefix, identity)| Saving { prefix, identity });
    Steps { args, process, interrupt, options, workload, schedule, results, saving }.run()
}

/// A joined fetch needs every step of the last epoch, and a resumed run may begin inside it. Steps
/// that change nothing are then simply made again.
fn cover_rows(
    args: &Args,
    workload: &Workload,
    fetch: &str,
    schedule: &mut Schedule,
) -> Result<LastEpoch> {
    let batches = workload.data.batches().expect("only batches are joined");
    let epoch = batches.last_epoch(schedule.steps.end);
    if epoch.start < schedule.steps.start && !schedule.steps.is_empty() {
        if args.steps.is_some() || Effect::of_step(workload.graph()?) != Effect::None {
            bail!(
                FailedPrecondition,
                "'{fetch}' would lack the rows of steps {} to {}, which ran before the checkpoint \
                 was saved; leave it out or add `--last {fetch}`, and fetch it in a run of its own",
                epoch.start + 1,
                schedule.steps.start
            );
        }
        schedule.steps.start = epoch.start;
    }
    Ok(epoch)
}

fn announce(workload: &Workload, Schedule { steps, .. }: &Schedule, epoch: Option<&LastEpoch>) {
    if steps.is_empty() {
        return;
    }
    if steps.start > 0 {
        note(format_args!(
            "note: resuming with step {}, up to step {}",
            steps.start + 1,
            steps.end
        ));
    }
    if let Some(LastEpoch { row_count, .. }) = epoch
        && let Some(batches) = workload.data.batches()
        && *row_count < batches.rows
    {
        note(format_args!(
            "note: the last epoch gets {row_count} of the {} rows, so joined fetches have only those",
            batches.rows
        ));
    }
}
