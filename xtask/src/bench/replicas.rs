//! A training step on one process and on two, each with one thread.

use std::process::Command;

use anyhow::{Context, Result};

use super::{Args, median, number, records};
use crate::shell::{Run, command, isolated, release_binary, target};
use crate::tools::{TENSORFLOW, Venv, prepared};

/// Those of `tests/peers/tf_replicas.py`.
const MODELS: [&str; 2] = ["dense", "convolutional"];

/// What times a model's step on some number of processes.
type Program<'a> = &'a dyn Fn(&str, &str) -> Command;

pub fn main(args: &Args) -> Result<()> {
    let rondel = release_binary()?;
    let tensorflow = Venv::new("tensorflow", TENSORFLOW)?;
    let torch = (!args.no_peers).then(Venv::with_torchrun).transpose()?;
    let folder = |model: &str| target().join("bench/replicas").join(model);
    for model in MODELS {
        script(&tensorflow, "tf", model, "--export").arg(folder(model)).read()?;
    }

    let ours = |model: &str, processes: &str| {
        let mut launch = command(&rondel);
        launch.current_dir(folder(model)).args(["launch", "--no-labels", "-n", processes, "--"]);
        launch.arg(&rondel).args(["bench", "step", "model", "--signature", "train", "--json"]);
        launch.args(["--feed", "x=x.npy", "--feed", "y=y.npy", "--steps", "60", "--threads", "1"]);
        launch.args(["--replicas", processes]);
        launch
    };
    let mirrored = |model: &str, processes: &str| script(&tensorflow, "tf", model, processes);
    let ddp =
        torch.map(|torch| move |model: &str, count: &str| script(&torch, "torch", model, count));
    let mut programs: Vec<(&str, Program)> = vec![("rondel", &ours)];
    if let Some(ddp) = &ddp {
        programs.extend([("TensorFlow", &mirrored as Program), ("PyTorch", ddp)]);
    }

    println!("| Model | Runtime | 1 process, ms | 2 processes, ms | Speed-up | Over rondel's 2 |");
    println!("|---|---|--:|--:|--:|--:|");
    for model in MODELS {
        let mut rounds = Vec::new();
        for _ in 0..args.rounds {
            let turn = |(_, program): &(_, Program)| {
                Ok([millis(program(model, "1"))?, millis(program(model, "2"))?])
            };
            rounds.push(programs.iter().map(turn).collect::<Result<Vec<_>>>()?);
        }
        for (index, (name, _)) in programs.iter().enumerate() {
            let typical = |of: fn([f64; 2], [f64; 2]) -> f64| {
                median(rounds.iter().map(|round| of(round[index], round[0]))).unwrap_or_default()
            };
            println!(
                "| {model} | {name} | {:.1} | {:.1} | {:.2} | {:.2} |",
                typical(|[one, _], _| one),
                typical(|[_, two], _| two),
                typical(|[one, two], _| one / two),
                typical(|[_, two], [_, ours]| two / ours),
            );
        }
    }
    Ok(())
}

/// TensorFlow's workers listen on every interface, so the script gets a network of its own.
fn script(venv: &Venv, peer: &str, model: &str, argument: &str) -> Command {
    let mut python = prepared(isolated(venv.bin().join("python")));
    python.arg(format!("tests/peers/{peer}_replicas.py")).args([model, argument]);
    python
}

fn millis(mut program: Command) -> Result<f64> {
    let records = records(&program.read()?);
    Ok(number(records.first().context("nothing was measured")?, "median_us")? / 1e3)
}
