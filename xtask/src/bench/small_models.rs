//! The conformance cases that are GraphDefs of whole models, beside TensorFlow.

use std::fs;

use anyhow::Result;

use super::case::{arguments, cell, geometric_mean, step_micros};
use super::{Args, median};
use crate::shell::{Run, command, release_binary, root};
use crate::tools::{TENSORFLOW, Venv};

pub fn main(args: &Args) -> Result<()> {
    let rondel = release_binary()?;
    let tensorflow = (!args.no_peers).then(|| Venv::new("tensorflow", TENSORFLOW)).transpose()?;
    let mut cases = Vec::new();
    for entry in fs::read_dir(root().join("tests/conformance/cases/models"))? {
        cases.extend(Some(entry?.path()).filter(|case| case.join("graph.pb").exists()));
    }
    cases.sort();

    println!("| Model | rondel, µs | TensorFlow, µs | Times as fast |\n|---|--:|--:|--:|");
    let mut ratios = Vec::new();
    for case in &cases {
        let mut ours = Vec::new();
        let mut theirs = Vec::new();
        for _ in 0..args.rounds {
            let mut bench = command(&rondel);
            bench.args(["bench", "step", "--json"]).args(arguments(case)?);
            ours.push(step_micros(&bench.read()?)?);
            if let Some(venv) = &tensorflow {
                let output = venv.python().arg("tests/peers/tf_case.py").arg(case).read()?;
                theirs.push(step_micros(&output)?);
            }
        }
        let ratio = median(theirs.iter().zip(&ours).map(|(theirs, ours)| theirs / ours));
        let cells = [cell(median(ours), 0), cell(median(theirs), 0), cell(ratio, 2)];
        println!("| `{}` |{}", case.file_name().unwrap_or_default().display(), cells.concat());
        ratios.extend(ratio);
    }
    if !ratios.is_empty() {
        println!("| Geometric mean | | | {:.2} |", geometric_mean(&ratios));
    }
    Ok(())
}
