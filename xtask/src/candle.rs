//! `cargo xtask candle`: the candle binding's lints and tests, and its example under real
//! launchers.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::conda;
use crate::shell::{Run, cargo, command, debug_binary, root};

/// Ranks add in another order than one process does.
const LOSS_TOLERANCE: f64 = 1e-4;
const LEAST_ACCURACY: f64 = 0.85;

pub fn all() -> Result<()> {
    let folder = root().join("bindings/candle");
    // The manual's commands build there too.
    let outputs = folder.join("target");
    cargo(["fmt", "--check"]).current_dir(&folder).run()?;
    // With clippy as the compiler of the binding, candle is built once, not checked as well.
    cargo(["test", "--locked"])
        .current_dir(&folder)
        .env("CARGO_TARGET_DIR", &outputs)
        .envs([("RUSTC_WORKSPACE_WRAPPER", "clippy-driver"), ("CLIPPY_ARGS", "--deny=warnings")])
        .run()?;

    let digits = outputs.join("debug/examples/digits");
    let alone = train(&mut command(&digits), 1)?;
    let mut launch = command(debug_binary()?);
    let mut mpirun = conda::open_mpi()?;
    launch.args(["launch", "-n", "2", "--"]);
    mpirun.args(["--oversubscribe", "-n", "2"]);
    for (name, mut launcher) in [("rondel launch", launch), ("mpirun", mpirun)] {
        let losses = train(launcher.arg(&digits), 2)?;
        let close = losses.iter().zip(&alone).all(|(a, b)| (a - b).abs() < LOSS_TOLERANCE);
        ensure!(
            close && losses.len() == alone.len(),
            "under {name} the losses are {losses:?}, but alone {alone:?}"
        );
        println!("ok: the digits under {name} match one process");
    }
    Ok(())
}

/// Checks that each rank has learnt the digits, and returns the losses on the way.
fn train(command: &mut Command, ranks: usize) -> Result<Vec<f64>> {
    let said = command.envs([("RONDEL_TIMEOUT", "60"), ("RAYON_NUM_THREADS", "1")]).read()?;
    let after = |label: &str| -> Vec<f64> {
        said.lines().filter_map(|line| line.split_once(label)?.1.parse().ok()).collect()
    };
    let losses = after(": loss ");
    let accuracies = after(&format!(" of {ranks}: accuracy "));
    let learnt =
        accuracies.len() == ranks && accuracies.iter().all(|&accuracy| accuracy >= LEAST_ACCURACY);
    ensure!(learnt && !losses.is_empty(), "{ranks} rank(s) did not learn the digits:\n{said}");
    Ok(losses)
}
