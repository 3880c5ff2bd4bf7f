//! `rondel bench step`.

use std::time::{Duration, Instant};

use rondel_outfeed::Receiver;
use rondel_status::Result;
use rondel_sync::{CancelToken, Deadline};
use serde_json::json;

use crate::failure::{Outcome, print};
use crate::processes::{self, Process};
use crate::run::{self, Workload};

/// Without `--steps`, it measures for this long, and at least [`MIN_STEPS`] steps.
const DURATION: Duration = Duration::from_millis(500);
const MIN_STEPS: u64 = 10;

/// Untimed steps, in which kernels are measured and caches fill.
const WARM_UP_STEPS: usize = 3;

#[derive(clap::Args)]
#[group(id = "bench")]
pub struct Args {
    #[command(flatten)]
    run: run::Args,
    /// The number of threads that run steps at once.
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    callers: u16,
    /// Print a line of JSON.
    #[arg(long)]
    json: bool,
}

pub fn main(args: &Args) -> Outcome {
    let never = CancelToken::new();
    processes::together(&never, |process| bench(args, process, &never))
}

fn bench(args: &Args, process: &Process, interrupt: &CancelToken) -> Outcome {
    let options = run::step_options(&args.run);
    let mut workload = Workload::plan(&args.run, process, interrupt)?;
    workload.initialise(&args.run, args.run.restore.as_deref(), &options)?;
    let is_idle = workload.is_idle();
    let client = (!args.run.watch.is_empty()).then(|| workload.session.runtime().client());
    let mut receiver = Receiver::new(|_, _, _| Ok(()), client, run::WATCH_QUEUE_BYTES)?;
    receiver.start()?;
    let Workload { data, step: callable, .. } = &mut workload;
    let rows = data.advance_to(0, callable)?;
    let (data, callable) = (&*data, &*callable);
    let step = || data.call(callable, &rows, &options).map(drop);
    (0..WARM_UP_STEPS).try_for_each(|_| step())?;

    // Processes must run equally many steps, so they cannot each go by the clock.
    let mut count = args.run.steps;
    if count.is_none() && process.job().is_some() {
        let start = Instant::now();
        (0..MIN_STEPS).try_for_each(|_| step())?;
        let fitting = DURATION.div_duration_f64(start.elapsed() / MIN_STEPS as u32) as u64;
        let [by_rank_0] = process.gather([fitting], Deadline::NEVER)?[0];
        count = Some(by_rank_0.max(MIN_STEPS));
    }
    if is_idle {
        return Ok(());
    }

    let start = Instant::now();
    let measure = || {
        let mut times = Vec::new();
        let mut before = Instant::now();
        while (times.len() as u64) < count.unwrap_or(MIN_STEPS).max(1)
            || count.is_none() && before < start + DURATION
        {
            step()?;
            let after = Instant::now();
            times.push(after - std::mem::replace(&mut before, after));
        }
        Ok(times)
    };
    let times = std::thread::scope(|scope| {
        let others: Vec<_> = (1..args.callers).map(|_| scope.spawn(measure)).collect();
        let ours = measure();
        others
            .into_iter()
            .map(|other| other.join().expect("steps return their failures"))
            .chain([ours])
            .collect::<Result<Vec<_>>>()
    });
    let elapsed = start.elapsed();
    let mut times = times?.concat();
    if !process.reports() {
        return Ok(());
    }
    times.sort_unstable();

    let micros =
        |fraction: f64| times[(times.len() as f64 * fraction) as usize].as_nanos() as f64 / 1e3;
    let median = micros(0.5);
    let low = micros(0.1);
    let high = micros(0.9);
    let steps = times.len();
    let rate = (steps as f64 / elapsed.as_secs_f64() * 10.0).round() / 10.0;
    let workload = args.run.graph.path.display().to_string();
    if args.json {
        print(
            json!({"workload": workload, "median_us": median, "p10_us": low, "p90_us": high, "steps": steps, "steps_per_second": rate}),
        )
    } else {
        print(format_args!(
            "{workload}: {median} µs a step (median of {steps}; 80% within {low} to {high}), {rate} steps a second"
        ))
    }
}
