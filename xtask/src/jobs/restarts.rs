//! The example that trains while ranks are killed and restarted.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::{Process, case};
use crate::shell::{Run, cargo, command, debug_binary, target};

pub fn check() -> Result<()> {
    cargo(["build", "--workspace", "--example", "elastic_digits"]).run()?;
    let launch = |transport: &str, options: &str, kills: &str| {
        let mut launcher = command(debug_binary()?);
        launcher.args(["launch", "-n", "4", "--no-labels"]).args(options.split(' ')).arg("--");
        launcher.arg(target().join("debug/examples/elastic_digits")).args(kills.split(' '));
        Process::start(launcher.env("RONDEL_TRANSPORT", transport))
    };
    for transport in ["shm", "tcp"] {
        case(
            &format!("killed ranks come back, and all end with the same weights, on {transport}"),
            || {
                let job = launch(transport, "--restarts 1", "0@100 2@400 3@400")?;
                same_weights(&job.finish(true, 4, &["one of 4: "])?)
            },
        )?;
    }
    case("survivors go on without a restart", || {
        let job = launch("shm", "--keep-going", "0@100 2@400")?;
        same_weights(&job.finish(false, 2, &["one of 2: "])?)
    })?;
    case("a rank that comes too late fails no job", || {
        let job = launch("shm", "--restarts 1", "1@1499")?;
        same_weights(&job.finish(true, 3, &["one of "])?)
    })
}

fn same_weights(said: &str) -> Result<()> {
    let endings = BTreeSet::from_iter(said.lines().filter(|line| line.starts_with("one of ")));
    let has_learnt =
        |line: &&str| line.rsplit(' ').next().is_some_and(|accuracy| accuracy > "0.88");
    ensure!(
        endings.len() == 1 && endings.iter().all(has_learnt),
        "the ranks ended with {endings:?}"
    );
    Ok(())
}
