//! Parsing Examples and vectorising sentences, beside TensorFlow.

use std::process::Command;

use anyhow::{Context, Result};

use super::{Args, median, number, records};
use crate::shell::{Run, command, debug_binary, release_binary, target};
use crate::tools::{TENSORFLOW, Venv};

const PEER: &str = "tests/peers/tf_text.py";
/// Those of the peer. Each has 1,000 rows.
const WORKLOADS: [&str; 2] = ["parse-examples", "vectorise-sentences"];

pub fn main(args: &Args) -> Result<()> {
    let rondel = if args.debug { debug_binary()? } else { release_binary()? };
    let tensorflow = Venv::new("tensorflow", TENSORFLOW)?;
    let cases = target().join("bench/text");
    for workload in WORKLOADS {
        tensorflow
            .python()
            .arg(PEER)
            .arg(cases.join(workload))
            .args(["--export", workload])
            .read()?;
    }
    let mut check = tensorflow.python();
    check.args(["tests/conformance/check.py", "--bin"]).arg(&rondel).arg("--cases").arg(&cases);
    check.run()?;

    println!("| Workload | rondel, µs | TensorFlow, µs | Times as fast |\n|---|--:|--:|--:|");
    for workload in WORKLOADS {
        let case = cases.join(workload);
        let mut ours = Vec::new();
        let mut theirs = Vec::new();
        for _ in 0..args.rounds {
            let mut step = command(&rondel);
            step.current_dir(&case).args(["bench", "step", "model", "--feed", "x=x.npy", "--json"]);
            ours.push(micros(step.args(["--signature", "serving_default"]))?);
            if !args.no_peers {
                theirs.push(micros(tensorflow.python().arg(PEER).arg(&case))?);
            }
        }
        let ratio = median(ours.iter().zip(&theirs).map(|(ours, theirs)| theirs / ours));
        let cell = |value: Option<f64>, digits: usize| {
            value.map_or("-".into(), |value| format!("{value:.digits$}"))
        };
        let [ours, theirs] = [ours, theirs].map(|times| cell(median(times), 0));
        println!("| {workload} | {ours} | {theirs} | {} |", cell(ratio, 2));
    }
    Ok(())
}

fn micros(program: &mut Command) -> Result<f64> {
    number(records(&program.read()?).first().context("nothing was measured")?, "median_us")
}
