//! The runtime's own cost.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{Args, median, number, records};
use crate::shell::{Run, cargo, command, target};
use crate::tools::{TENSORFLOW, Venv};

const DIGITS: &str = "tests/conformance/cases/models/train-digits";

/// The graphs that `tf_runtime.py` writes.
const GRAPHS: [&str; 7] = [
    "trivial",
    "chain-10k",
    "fan-out-1k",
    "ping-pong-1k",
    "loop-10k",
    "all-reduce-1KiB",
    "all-reduce-16MiB",
];

/// Our workload, and the peer's.
const OTHERS: [(&str, &str); 4] = [
    ("train-digits", "train-digits"),
    ("eager-add-16", "torch-eager-add-16"),
    ("outfeed-64B", "jax-callback-64B"),
    ("outfeed-1MiB", "jax-callback-1MiB"),
];

/// Workloads that rondel is compared with itself on: the faster setting, and the slower.
const SCALING: [(&str, &str); 3] = [
    ("matmuls-2-threads", "matmuls-1-thread"),
    ("chain-2-callers", "chain-1-caller"),
    ("layers-2-callers", "layers-1-caller"),
];

/// One round's times in microseconds, by workload.
type Times = BTreeMap<String, f64>;

/// Returns the records that are no times.
fn add(times: &mut Times, command: &mut Command, name: Option<&str>) -> Result<Vec<Value>> {
    let (footprints, timed): (Vec<_>, _) =
        records(&command.read()?).into_iter().partition(|record| record["footprint"].is_string());
    for record in timed {
        let name = name.or(record["workload"].as_str()).context("a measurement without a name")?;
        times.insert(name.into(), number(&record, "median_us")?);
    }
    Ok(footprints)
}

pub fn main(args: &Args) -> Result<()> {
    // One build makes both programs, since a second would choose other features and start again.
    let (build, profile) = if args.debug {
        ("test --workspace --no-run", "debug")
    } else {
        ("build --release --package rondel --bins --example runtime-bench", "release")
    };
    cargo(build.split(' ')).read()?;
    let rondel = target().join(profile).join("rondel");
    let graphs = target().join("bench/graphs");
    let peers = if args.no_peers {
        None
    } else {
        Some((Venv::new("tensorflow", TENSORFLOW)?, Venv::with_torch("jax", &["jax"])?))
    };

    let mut rounds = Vec::new();
    let mut footprints = Vec::new();
    for _ in 0..args.rounds {
        let mut ours = Times::new();
        let mut theirs = Times::new();
        if let Some((tensorflow, torch)) = &peers {
            add(
                &mut theirs,
                tensorflow.python().arg("tests/peers/tf_runtime.py").arg(&graphs),
                None,
            )?;
            for name in GRAPHS {
                let options =
                    ["--cpus", "2", "--init", "init", "--target", "out", "--no-optimize", "--json"];
                add(
                    &mut ours,
                    command(&rondel)
                        .args(["bench", "step"])
                        .arg(graphs.join(format!("{name}.pb")))
                        .args(options),
                    Some(name),
                )?;
            }
            add(&mut theirs, tensorflow.python().args(["tests/peers/tf_case.py", DIGITS]), None)?;
            add(&mut theirs, torch.python().arg("tests/peers/eager_and_callbacks.py"), None)?;
        }
        let options = [
            "--cpus", "2", "--init", "init", "--target", "train", "--fetch", "loss", "--fetch",
            "accuracy", "--json",
        ];
        add(
            &mut ours,
            command(&rondel).args(["bench", "step", &format!("{DIGITS}/graph.pb")]).args(options),
            Some("train-digits"),
        )?;
        footprints = add(
            &mut ours,
            &mut command(target().join(profile).join("examples/runtime-bench")),
            None,
        )?;
        theirs.extend(
            SCALING.iter().filter_map(|(_, base)| Some((base.to_string(), *ours.get(*base)?))),
        );
        rounds.push((ours, theirs));
    }

    println!("| Workload | rondel, µs | Compared with | µs | Ratio |\n|---|--:|---|--:|--:|");
    for (name, peer) in GRAPHS.map(|name| (name, name)).into_iter().chain(OTHERS).chain(SCALING) {
        let Some(ours) = median(rounds.iter().filter_map(|round| round.0.get(name).copied()))
        else {
            continue;
        };
        let theirs = median(rounds.iter().filter_map(|round| round.1.get(peer).copied()));
        let ratio =
            median(rounds.iter().filter_map(|round| Some(round.1.get(peer)? / round.0.get(name)?)));
        let [theirs, ratio] =
            [theirs, ratio].map(|value| value.map_or("-".into(), |value| format!("{value:.2}")));
        println!(
            "| {name} | {ours:.3} | {} | {theirs} | {ratio} |",
            if peer == name { "TensorFlow" } else { peer }
        );
    }
    println!("\n| In the last round | |\n|---|--:|");
    for record in footprints {
        let [what, unit] =
            ["footprint", "unit"].map(|key| record[key].as_str().unwrap_or_default());
        println!("| {what} | {} {unit} |", record["value"]);
    }
    Ok(())
}
