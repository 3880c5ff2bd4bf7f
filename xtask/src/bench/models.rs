//! Whole models beside TensorFlow: the conformance cases that are GraphDefs, and Keras's image
//! models at full size.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{Args, median, number, records};
use crate::shell::{Run, command, release_binary, root, target};
use crate::tools::{TENSORFLOW, Venv};

/// Classes of `keras.applications`. They are exported with random weights into the build folder.
const IMAGE_MODELS: [&str; 2] = ["MobileNetV2", "ResNet50"];

/// One program's median step in microseconds, and its peak resident memory in megabytes where that
/// is measured.
#[derive(Clone, Copy)]
struct Cost {
    micros: f64,
    megabytes: Option<f64>,
}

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
        let ours = || measure(command(&rondel).args(step_arguments(case)?));
        let theirs = |venv: &Venv| measure(venv.python().arg("tests/peers/tf_case.py").arg(case));
        ratios.extend(compare(args, case, &ours, &|| tensorflow.as_ref().map(theirs).transpose())?);
    }
    let Some(tensorflow) = &tensorflow else { return Ok(()) };
    let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
    println!("| Geometric mean | | | {mean:.2} |");

    let cases = IMAGE_MODELS
        .into_iter()
        .map(|name| exported(tensorflow, &rondel, name))
        .collect::<Result<Vec<_>>>()?;
    println!(
        "\n| Model | rondel, µs | TensorFlow, µs | Times as fast | rondel, MB | TensorFlow, MB |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    for case in &cases {
        let watched = |measured: &mut Command| {
            let mut watcher = tensorflow.python();
            measure(
                watcher
                    .arg("tests/peers/peak_memory.py")
                    .arg(measured.get_program())
                    .args(measured.get_args()),
            )
        };
        let ours = || watched(command(&rondel).args(step_arguments(case)?).args(["--steps", "30"]));
        let theirs = || {
            watched(tensorflow.python().arg("tests/peers/tf_keras_model.py").arg(case)).map(Some)
        };
        compare(args, case, &ours, &theirs)?;
    }
    Ok(())
}

/// The case of an image model, after a check that rondel gives TensorFlow's answer to it.
fn exported(tensorflow: &Venv, rondel: &Path, name: &str) -> Result<PathBuf> {
    let case = target().join("bench/models").join(name);
    if !case.join("case.json").exists() {
        tensorflow
            .python()
            .arg("tests/peers/tf_keras_model.py")
            .arg(&case)
            .args(["--export", name])
            .read()?;
    }
    let mut check = tensorflow.python();
    check
        .arg("tests/conformance/check.py")
        .arg("--bin")
        .arg(rondel)
        .arg("--cases")
        .arg(&case)
        .run()?;
    Ok(case)
}

/// The arguments that make `rondel` time a conformance case.
fn step_arguments(folder: &Path) -> Result<Vec<String>> {
    let case: Value = serde_json::from_slice(&fs::read(folder.join("case.json"))?)?;
    let file = |name: &Value| folder.join(name.as_str().unwrap_or_default()).display().to_string();
    let mut words = vec!["bench".into(), "step".into(), file(&case["graph"]), "--json".into()];
    words.push(format!("--cpus={}", case["cpus"]));
    words.extend(case["signature"].as_str().map(|name| format!("--signature={name}")));
    for (key, option) in [("init", "init"), ("targets", "target"), ("fetches", "fetch")] {
        let names = case[key].as_array().into_iter().flatten().filter_map(Value::as_str);
        words.extend(names.map(|name| format!("--{option}={name}")));
    }
    words.extend(
        case["feeds"]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(name, it)| format!("--feed={name}={}", file(it))),
    );
    Ok(words)
}

fn measure(command: &mut Command) -> Result<Cost> {
    let records = records(&command.read()?);
    let megabytes =
        records.iter().find_map(|record| record["peak_bytes"].as_f64()).map(|bytes| bytes / 1e6);
    Ok(Cost {
        micros: number(records.first().context("nothing was measured")?, "median_us")?,
        megabytes,
    })
}

/// Prints a row, and returns how many times as fast as TensorFlow rondel is.
fn compare(
    args: &Args,
    case: &Path,
    ours: &dyn Fn() -> Result<Cost>,
    theirs: &dyn Fn() -> Result<Option<Cost>>,
) -> Result<Option<f64>> {
    let rounds = (0..args.rounds).map(|_| Ok((ours()?, theirs()?))).collect::<Result<Vec<_>>>()?;
    let typical = |of: &dyn Fn(Cost, Option<Cost>) -> Option<f64>| {
        median(rounds.iter().filter_map(|&(a, b)| of(a, b)))
    };
    let cell = |value: Option<f64>, digits: usize| {
        value.map_or(" - |".into(), |value| format!(" {value:.digits$} |"))
    };

    let ratio = typical(&|ours, theirs| Some(theirs?.micros / ours.micros));
    let mut row = format!("| {} |", case.file_name().unwrap_or_default().display());
    row += &cell(typical(&|ours, _| Some(ours.micros)), 0);
    row += &cell(typical(&|_, theirs| Some(theirs?.micros)), 0);
    row += &cell(ratio, 2);
    if let Some(megabytes) = typical(&|ours, _| ours.megabytes) {
        row += &cell(Some(megabytes), 0);
        row += &cell(typical(&|_, theirs| theirs?.megabytes), 0);
    }
    println!("{row}");
    Ok(ratio)
}
