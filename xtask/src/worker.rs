//! `cargo xtask worker`: `rondel worker` under a stock TensorFlow master.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Context, Result};

use crate::bench::{median, number, records};
use crate::shell::{Run, debug_binary, isolated, release_binary};
use crate::tools::{TENSORFLOW, Venv, prepared};

/// Each metric of `check.py --bench`, its unit, and whether more is better.
const METRICS: [(&str, &str, bool); 4] = [
    ("startup", "s", false),
    ("idle_rss", "MiB", false),
    ("trivial_step_median", "ms", false),
    ("variable_read_64mib", "MiB/s", true),
];

#[derive(clap::Args)]
pub struct Args {
    /// The scenarios of tests/tf-worker to run [default: all].
    scenarios: Vec<String>,
    /// Measure beside a stock task.
    #[arg(long, conflicts_with = "scenarios")]
    bench: bool,
    /// How often rondel and the stock task take turns.
    #[arg(long, default_value_t = 3, requires = "bench", value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
}

pub fn main(args: &Args) -> Result<()> {
    let tensorflow = Venv::new("tensorflow", TENSORFLOW)?;
    let binary = if args.bench { release_binary()? } else { debug_binary()? };
    let rondel = format!("'{}' worker", binary.display());
    if !args.bench {
        return check(&tensorflow, &rondel).args(&args.scenarios).run();
    }

    let mut figures = BTreeMap::<_, Vec<_>>::new();
    for _ in 0..args.rounds {
        for worker in [&*rondel, "stock"] {
            for record in records(&check(&tensorflow, worker).arg("--bench").read()?) {
                let metric =
                    record["metric"].as_str().context("a measurement without a name")?.to_owned();
                figures.entry((worker, metric)).or_default().push(number(&record, "value")?);
            }
        }
    }
    println!("| Metric | rondel | TensorFlow | Times better |\n|---|--:|--:|--:|");
    for (metric, unit, rises) in METRICS {
        let figure = |worker| {
            figures.get(&(worker, metric.into())).cloned().and_then(median).context(metric)
        };
        let ours = figure(&rondel)?;
        let theirs = figure("stock")?;
        let ratio = if rises { ours / theirs } else { theirs / ours };
        println!("| {metric} | {ours} {unit} | {theirs} {unit} | {ratio:.2} |");
    }
    Ok(())
}

fn check(tensorflow: &Venv, worker: &str) -> Command {
    let mut python = prepared(isolated(tensorflow.bin().join("python")));
    python.args(["tests/tf-worker/check.py", "--worker", worker]);
    python
}
