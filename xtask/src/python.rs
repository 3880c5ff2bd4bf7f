//! `cargo xtask python`: builds the wheel, and tests or measures it beside the oldest PyTorch that it
//! supports, the newest, and JAX.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::bench::{median, number, records};
use crate::shell::{Run, cargo, empty_folder, target};
use crate::tools::Venv;

const MANIFEST: &str = "bindings/python/Cargo.toml";

/// Beside conda-forge's PyTorch, which is the oldest and brings no CUDA.
const WITH_OLDEST: &[&str] = &["pytest", "jax"];
/// PyPI's PyTorch takes 6 GB with CUDA.
const NEWEST: &[&str] = &["pytest", "jax", "torch", "expecttest", "accelerate", "lightning"];

/// Programs that pass on Gloo: ordinary ones, and PyTorch's own tests. They need the newest PyTorch.
const SUITES: [&str; 2] = ["workloads", "upstream"];

const JAX_COLLECTIVES: &str = "tests/peers/jax_collectives.py";

/// Each script, what follows the backend among its arguments, and the key that names its
/// measurements.
const BENCHMARKS: [(&str, &[&str], &str); 4] = [
    (
        "tests/peers/torch_allreduce.py",
        &["2", "8", "1024", "65536", "1048576", "16777216", "134217728"],
        "bytes",
    ),
    ("bindings/python/bench/calls.py", &[], "call"),
    ("bindings/python/bench/steps.py", &[], "model"),
    (JAX_COLLECTIVES, &["2", "8", "1024", "65536", "1048576", "16777216"], "bytes"),
];

#[derive(clap::Args)]
pub struct Args {
    /// Leave out the newest PyTorch, and so its suites, Accelerate and Lightning.
    #[arg(long, conflicts_with = "bench")]
    quick: bool,
    /// Measure a release build beside Gloo.
    #[arg(long)]
    bench: bool,
    /// How often rondel and Gloo take turns.
    #[arg(long, default_value_t = 3, requires = "bench", value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
}

pub fn main(args: &Args) -> Result<()> {
    let wheel = build(args.bench)?;
    if args.bench {
        return bench(&install(&wheel, Venv::new("newest-torch", NEWEST)?)?, args.rounds);
    }
    cargo(["fmt", "--manifest-path", MANIFEST, "--all", "--check"]).run()?;
    cargo(["clippy", "--manifest-path", MANIFEST, "--workspace", "--all-targets"])
        .args(["--", "--deny", "warnings"])
        .env("CARGO_TARGET_DIR", target())
        .run()?;
    let oldest = install(&wheel, Venv::with_torch("oldest-torch", WITH_OLDEST)?)?;
    pytest(&oldest, "bindings/python/tests")?;
    pytest(&oldest, "bindings/jax/tests")?;
    if args.quick {
        return Ok(());
    }

    let newest = install(&wheel, Venv::new("newest-torch", NEWEST)?)?;
    pytest(&newest, "bindings/python/tests")?;
    for suite in SUITES {
        let script = format!("bindings/python/tests/suites/{suite}.py");
        newest.python().args([&script, "rondel"]).env("GLOO_SOCKET_IFNAME", "lo").run()?;
    }
    for ranks in ["2", "3", "4"] {
        newest.python().args([JAX_COLLECTIVES, "rondel", ranks]).run()?;
    }
    Ok(())
}

fn pytest(venv: &Venv, folder: &str) -> Result<()> {
    venv.python().args(["-m", "pytest", "-q", "-p", "no:cacheprovider", folder]).run()
}

fn bench(venv: &Venv, rounds: u8) -> Result<()> {
    for (script, arguments, key) in BENCHMARKS {
        let measure = |backend| {
            venv.python().args([script, backend]).args(arguments).read().map(|text| records(&text))
        };
        let round = |_| Ok([measure("rondel")?, measure("gloo")?]);
        let rounds = (0..rounds).map(round).collect::<Result<Vec<_>>>()?;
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

/// Returns the wheel.
fn build(release: bool) -> Result<PathBuf> {
    let wheels = empty_folder("python")?;
    let mut build = Venv::new("maturin", &["maturin>=1.16,<2"])?.command("maturin");
    build.args(["build", "--manifest-path", MANIFEST, "--target-dir"]).arg(target());
    build.arg("--out").arg(&wheels).args(release.then_some("--release")).run()?;
    Ok(fs::read_dir(&wheels)?.next().context("maturin made no wheel")??.path())
}

fn install(wheel: &Path, venv: Venv) -> Result<Venv> {
    let options = ["--quiet", "--force-reinstall", "--no-deps"];
    venv.python().args(["-m", "pip", "install"]).args(options).arg(wheel).run()?;
    Ok(venv)
}
