//! `cargo xtask python`: builds the wheel, installs it in a fresh environment beside PyTorch, and
//! tests or measures it.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::bench::{median, number, records};
use crate::conda;
use crate::shell::{Run, cargo, command, empty_folder, target};
use crate::tools::Venv;

const MANIFEST: &str = "bindings/python/Cargo.toml";

/// Each script, what follows the backend among its arguments, and the key that names its
/// measurements.
const BENCHMARKS: [(&str, &[&str], &str); 2] = [
    (
        "tests/peers/torch_allreduce.py",
        &["2", "8", "1024", "65536", "1048576", "16777216", "134217728"],
        "bytes",
    ),
    ("bindings/python/bench/ddp_step.py", &[], "model"),
];

#[derive(clap::Args)]
pub struct Args {
    /// Measure a release build beside Gloo.
    #[arg(long)]
    bench: bool,
    /// How often rondel and Gloo take turns.
    #[arg(long, default_value_t = 3, requires = "bench", value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
}

pub fn main(args: &Args) -> Result<()> {
    let python = install(args.bench)?;
    if !args.bench {
        cargo(["fmt", "--manifest-path", MANIFEST, "--check"]).run()?;
        cargo(["clippy", "--manifest-path", MANIFEST, "--all-targets", "--", "--deny", "warnings"])
            .env("CARGO_TARGET_DIR", target())
            .run()?;
        return command(python)
            .args(["-m", "pytest", "-q", "-p", "no:cacheprovider", "bindings/python/tests"])
            .run();
    }
    for (script, arguments, key) in BENCHMARKS {
        let measure = |backend| {
            command(&python)
                .args([script, backend])
                .args(arguments)
                .read()
                .map(|text| records(&text))
        };
        let round = |_| Ok([measure("rondel")?, measure("gloo")?]);
        let rounds = (0..args.rounds).map(round).collect::<Result<Vec<_>>>()?;
        println!("\n| {key} | rondel, µs | Gloo, µs | Times as fast |\n|---|--:|--:|--:|");
        for (row, record) in rounds[0][0].iter().enumerate() {
            let time = |side: usize| {
                let times = rounds.iter().map(|round| number(&round[side][row], "median_us"));
                median(times.collect::<Result<Vec<_>>>()?).context("no rounds")
            };
            let ours = time(0)?;
            let theirs = time(1)?;
            println!("| {} | {ours:.1} | {theirs:.1} | {:.1} |", record[key], theirs / ours);
        }
    }
    Ok(())
}

/// Returns the environment's interpreter. It sees conda-forge's PyTorch, which brings no CUDA.
fn install(release: bool) -> Result<PathBuf> {
    let base = conda::prefix(conda::TORCH)?.join("bin/python");
    let folder = empty_folder("python")?;
    let wheels = folder.join("wheels");
    let python = folder.join("venv/bin/python");
    let mut build = Venv::new("maturin", &["maturin>=1.16,<2"])?.command("maturin");
    build
        .args(["build", "--manifest-path", MANIFEST, "--target-dir"])
        .arg(target())
        .arg("--out")
        .arg(&wheels);
    build.args(release.then_some("--release")).run()?;

    let wheel = fs::read_dir(&wheels)?.next().context("maturin made no wheel")??.path();
    command(base)
        .args(["-m", "venv", "--system-site-packages", "--without-pip"])
        .arg(folder.join("venv"))
        .run()?;
    command(&python).args(["-m", "pip", "install", "--quiet", "pytest"]).arg(wheel).run()?;
    Ok(python)
}
