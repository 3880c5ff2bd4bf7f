//! `cargo xtask hosts`: one graph over several processes. The conformance check calls a script that
//! starts them.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::bench::{median, number, records};
use crate::conda;
use crate::jobs::Network;
use crate::shell::{Run, command, debug_binary, release_binary, target};
use crate::tools::Venv;

const DIGITS: &str = "tests/conformance/cases/models/train-digits/graph.pb";

#[derive(clap::Args)]
pub struct Args {
    /// What to check [default: everything].
    checks: Vec<Check>,
    /// Measure a training step on two processes beside one on two threads.
    #[arg(long, conflicts_with = "checks")]
    bench: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Check {
    /// Every case on two processes that share memory.
    Shm,
    /// Every case on two processes over TCP.
    Tcp,
    /// The errors and a training run under Open MPI, from conda-forge.
    Mpi,
    /// train-digits-4 on four hosts, each a network namespace. Needs root and iproute2.
    Namespaces,
}

pub fn main(args: &Args) -> Result<()> {
    if args.bench {
        return bench();
    }
    let binary = debug_binary()?;
    let all = <Check as clap::ValueEnum>::value_variants();
    let rondel = format!("'{}'", binary.display());
    let launch = |transport| {
        format!(r#"RONDEL_TRANSPORT={transport} exec {rondel} launch -n 2 -- {rondel} "$@""#)
    };
    (if args.checks.is_empty() { all } else { &args.checks }).iter().try_for_each(|check| {
        match check {
            Check::Shm => conformance(&launch("shm"), &[]),
            Check::Tcp => conformance(&launch("tcp"), &[]),
            Check::Mpi => {
                let script = format!(
                    r#"exec {} --oversubscribe -n 2 {rondel} "$@""#,
                    quoted(&conda::open_mpi()?)
                );
                conformance(&script, &["errors", "train-digits"])
            }
            Check::Namespaces => across_namespaces(&binary),
        }
    })
}

fn across_namespaces(binary: &Path) -> Result<()> {
    const HOSTS: usize = 4;
    let network = Network::new(binary, HOSTS)?;
    let mut script = format!(
        "export WORLD_SIZE={HOSTS} MASTER_ADDR=10.0.0.1 RONDEL_TOKEN=secret RONDEL_TIMEOUT=60\n"
    );
    for host in 0..HOSTS {
        script +=
            &format!("RANK={host} {} \"$@\" & ranks=\"$ranks $!\"\n", quoted(&network.on(host)));
    }
    conformance(
        &(script + "for rank in $ranks; do wait $rank || status=$?; done; exit $status"),
        &["train-digits-4"],
    )
}

fn quoted(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    Vec::from_iter(words.map(|word| format!("'{}'", word.display()))).join(" ")
}

/// Runs the named cases, or all, with a shell script in place of `rondel`.
fn conformance(script: &str, names: &[&str]) -> Result<()> {
    let file = target().join("rondel-in-processes");
    fs::write(&file, format!("#!/bin/sh\n{script}\n"))?;
    fs::set_permissions(&file, fs::Permissions::from_mode(0o755))?;
    Venv::new("numpy", &["numpy"])?
        .python()
        .args(["tests/conformance/check.py", "--bin"])
        .arg(file)
        .args(names)
        .run()
}

fn bench() -> Result<()> {
    const ROUNDS: usize = 3;
    let rondel = release_binary()?;
    let step = |transport: Option<&str>| {
        let mut command = command(&rondel);
        if let Some(transport) = transport {
            command
                .env("RONDEL_TRANSPORT", transport)
                .args(["launch", "-n", "2", "--"])
                .arg(&rondel);
        }
        let output = command
            .args(["bench", "step", DIGITS, "--init", "init", "--target", "train", "--json"])
            .read()?;
        // The launcher puts the rank before each line.
        let json = output.find('{').map_or("", |start| &output[start..]);
        number(records(json).first().context("no measurement")?, "median_us")
    };
    let settings = [
        ("2 threads", None),
        ("2 processes, shared memory", Some("shm")),
        ("2 processes, TCP", Some("tcp")),
    ];
    let round = |_| settings.iter().map(|setting| step(setting.1)).collect::<Result<Vec<_>>>();
    let rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
    let time = |index: usize| median(rounds.iter().map(|round| round[index])).unwrap_or(f64::NAN);
    println!("| A step of train-digits on | µs | Against threads |\n|---|--:|--:|");
    for (index, (name, _)) in settings.iter().enumerate() {
        println!("| {name} | {:.0} | {:.2} |", time(index), time(index) / time(0));
    }
    Ok(())
}
