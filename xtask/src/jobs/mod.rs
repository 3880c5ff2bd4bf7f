//! `cargo xtask jobs`: the checks of collectives that need launchers, root, gigabytes of memory or
//! a clock.

mod launchers;
mod namespaces;
mod restarts;
mod traffic;

use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, anyhow};

pub use self::namespaces::Network;
use crate::shell::{Run, cargo, debug_binary, target};

/// Ends a check that would otherwise wait for minutes. Every rank has ended by then.
const TIMEOUT_SECONDS: &str = "60";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Check {
    /// How soon faults show, how long deadlines last, and what a wait costs.
    Timed,
    /// Over 2^31 elements, and eight ranks with 256 MiB each. Needs 4 GiB.
    Large,
    /// The example that trains while `rondel launch` restarts its ranks.
    Restarts,
    /// Open MPI and MPICH, from conda-forge.
    Mpi,
    /// torchrun, from conda-forge. Installs about 2 GB.
    Torchrun,
    /// Several hosts as network namespaces. Needs root, iproute2 and nftables.
    Namespaces,
}

/// Runs the given checks, or all.
pub fn main(checks: &[Check]) -> Result<()> {
    cargo(["build", "--workspace", "--example", "all_reduce"]).run()?;
    let program = target().join("debug/examples/all_reduce");
    let all = <Check as clap::ValueEnum>::value_variants();
    (if checks.is_empty() { all } else { checks }).iter().try_for_each(|check| match check {
        Check::Timed => ignored_tests("::timed_"),
        Check::Large => ignored_tests("::large_"),
        Check::Restarts => restarts::check(),
        Check::Mpi => launchers::mpi(&program),
        Check::Torchrun => launchers::torchrun(&program),
        Check::Namespaces => {
            namespaces::check(&program).and_then(|()| traffic::check(&debug_binary()?))
        }
    })
}

/// `--workspace` gives the features that `cargo xtask test` built with, so nothing is built again.
fn ignored_tests(filter: &str) -> Result<()> {
    cargo([
        "test",
        "--workspace",
        "--test",
        "groups",
        "--",
        "--ignored",
        "--test-threads=1",
        filter,
    ])
    .run()
}

/// A rank, or a launcher of ranks. Dropping it ends it.
struct Process {
    child: Child,
    stdout: BufReader<ChildStdout>,
    said: String,
}

impl Process {
    fn start(command: &mut Command) -> Result<Self> {
        if !command.get_envs().any(|(name, _)| name == "RONDEL_TIMEOUT") {
            command.env("RONDEL_TIMEOUT", TIMEOUT_SECONDS);
        }
        let started =
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = started
            .map_err(|error| anyhow!("{}: {error}", Path::new(command.get_program()).display()))?;
        let stdout = BufReader::new(child.stdout.take().context("no standard output")?);
        Ok(Self { child, stdout, said: String::new() })
    }

    /// The example's first line says that it has joined.
    fn await_join(&mut self) -> Result<()> {
        Ok(self.stdout.read_line(&mut self.said).map(drop)?)
    }

    /// Waits for the end, and checks the status and that each part was said at least `times` times.
    fn expect(self, success: bool, times: usize, parts: &[&str]) -> Result<()> {
        self.finish(success, times, parts).map(drop)
    }

    /// Likewise, and returns what it said.
    fn finish(mut self, success: bool, times: usize, parts: &[&str]) -> Result<String> {
        let mut stderr = self.child.stderr.take().context("no standard error")?;
        let errors =
            std::thread::spawn(move || std::io::read_to_string(&mut stderr).unwrap_or_default());
        self.stdout.read_to_string(&mut self.said)?;
        let said = self.said.clone() + &errors.join().unwrap_or_default();
        let status = self.child.wait()?;
        if status.success() == success
            && parts.iter().all(|part| said.matches(part).count() >= times)
        {
            return Ok(said);
        }
        Err(anyhow!(
            "expected {parts:?} {times} time(s), but it ended with {status} and said:\n{said}"
        ))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

const RIGHT: &str = "has the right sum";

fn case(name: &str, check: impl FnOnce() -> Result<()>) -> Result<()> {
    check().map_err(|error| anyhow!("{name}: {error}"))?;
    println!("ok: {name}");
    Ok(())
}
