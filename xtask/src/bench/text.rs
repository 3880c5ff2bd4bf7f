//! Parsing Examples and vectorising sentences, beside TensorFlow.

use anyhow::Result;

use super::case::{cell, step_micros};
use super::{Args, median};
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
            ours.push(step_micros(&step.args(["--signature", "serving_default"]).read()?)?);
            if !args.no_peers {
                theirs.push(step_micros(&tensorflow.python().arg(PEER).arg(&case).read()?)?);
            }
        }
        let ratio = median(ours.iter().zip(&theirs).map(|(ours, theirs)| theirs / ours));
        let cells = [cell(median(ours), 0), cell(median(theirs), 0), cell(ratio, 2)];
        println!("| {workload} |{}", cells.concat());
    }
    Ok(())
}
