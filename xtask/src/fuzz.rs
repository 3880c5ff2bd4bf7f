//! Runs every property again and again, each time with a fresh seed, under a cap on memory and on
//! time.
//!
//! The properties include the mutation of valid files, frames and requests, and every op on
//! arbitrary inputs. They are built as the tests are, so arithmetic that overflows is a finding
//! too.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use crate::shell::{Run, command, root, target};
use crate::suite::{self, Program};

const MEMORY_KIB: u64 = 4 << 20;

/// A run that takes longer counts as a hang.
const PATIENCE: Duration = Duration::from_secs(300);

/// The simulation of the failure protocol, which afterwards runs this many schedules.
const SIMULATION: &str = "simulation::every_schedule_keeps_the_promises";
const SCHEDULES: u32 = 1_000_000;
const SCHEDULES_IN_A_RUN: u32 = 20_000;

/// The number of cases is adjusted to make a run about this long.
const RUN: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// How long to go on.
    #[arg(long, default_value_t = 30.0)]
    minutes: f64,
    /// Only the properties whose package or name contains this.
    filter: Option<String>,
}

struct Property<'a> {
    program: &'a Program,
    name: String,
    cases: u32,
    spent: Duration,
}

/// The tests in `source` that take arguments or start proptest themselves.
fn properties_in(source: &str) -> impl Iterator<Item = String> {
    source.split("#[test]").skip(1).filter_map(|test| {
        let (name, rest) = test.split_once("fn ")?.1.split_once('(')?;
        let body = rest.split("\n}\n").next()?;
        (!rest.starts_with(')') || body.contains("proptest!") || body.contains("TestRunner"))
            .then(|| name.to_owned())
    })
}

pub fn main(args: &Args) -> Result<()> {
    let sources = command("git").args(["ls-files", "*.rs", ":!xtask"]).read()?;
    let sources = sources
        .lines()
        .map(|file| fs::read_to_string(root().join(file)))
        .collect::<Result<Vec<_>, _>>()?;
    let names = Vec::from_iter(sources.iter().flat_map(|source| properties_in(source)));

    let programs = suite::programs(&["--workspace"])?;
    let mut properties = Vec::new();
    for program in &programs {
        for name in program.tests()? {
            let is_wanted = args
                .filter
                .as_ref()
                .is_none_or(|part| name.contains(part) || program.package.contains(part));
            if is_wanted && names.iter().any(|short| name.rsplit("::").next() == Some(short)) {
                properties.push(Property { program, name, cases: 32, spent: Duration::ZERO });
            }
        }
    }
    ensure!(!properties.is_empty(), "no property matches");

    let end = Instant::now() + Duration::try_from_secs_f64(args.minutes * 60.0)?;
    let total = properties.len();
    let mut runs = 0;
    let mut findings = 0;
    while let Some(next) = (0..properties.len())
        .min_by_key(|&at| properties[at].spent)
        .filter(|_| Instant::now() < end)
    {
        runs += 1;
        if let Err(finding) = properties[next].run() {
            eprintln!("{finding}");
            findings += 1;
            properties.swap_remove(next);
        }
    }
    ensure!(findings == 0, "{findings} of {total} properties failed");
    eprintln!("{total} properties passed {runs} runs.");
    properties.iter().filter(|property| property.name == SIMULATION).try_for_each(simulate)
}

fn simulate(simulation: &Property<'_>) -> Result<()> {
    let runs = AtomicU32::new(0);
    let work = || {
        while runs.fetch_add(1, Relaxed) < SCHEDULES / SCHEDULES_IN_A_RUN {
            let name = simulation.name.clone();
            Property { name, cases: SCHEDULES_IN_A_RUN, ..*simulation }.run()?;
        }
        anyhow::Ok(())
    };
    let cores = thread::available_parallelism()?.get();
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..cores).map(|_| scope.spawn(work)));
        threads.into_iter().try_for_each(|thread| thread.join().expect("it does not panic"))
    })?;
    eprintln!("The failure protocol passed {SCHEDULES} schedules.");
    Ok(())
}

impl Property<'_> {
    fn run(&mut self) -> Result<()> {
        let seed = RandomState::new().hash_one(0);
        let start = Instant::now();
        let log = target().join(format!("fuzz-{seed}.log"));
        let output = File::create(&log)?;
        let mut test = command("sh");
        test.args(["-c", &format!("ulimit -d {MEMORY_KIB} && exec \"$@\""), "sh"])
            .arg(&self.program.path);
        test.args(["--exact", &self.name]).current_dir(&self.program.folder);
        test.env("PROPTEST_RNG_SEED", seed.to_string())
            .env("PROPTEST_CASES", self.cases.to_string());
        let mut child = test.stdout(output.try_clone()?).stderr(output).spawn()?;
        let verdict = loop {
            match child.try_wait()? {
                Some(status) if status.success() => break None,
                Some(status) => break Some(status.to_string()),
                None if start.elapsed() > PATIENCE => {
                    break child.kill().and(child.wait()).map(|_| Some("a hang".into()))?;
                }
                None => thread::sleep(Duration::from_millis(20)),
            }
        };
        let output = tail(&log)?;
        if let Some(verdict) = verdict {
            let Self { program: Program { package, .. }, name, cases, .. } = &*self;
            bail!(
                "{output}\n{verdict}: PROPTEST_RNG_SEED={seed} PROPTEST_CASES={cases} cargo test -p {package} {name}\n"
            );
        }
        self.spent += start.elapsed();
        self.cases = if start.elapsed() < RUN {
            (self.cases * 2).min(1 << 14)
        } else {
            self.cases.div_ceil(2)
        };
        Ok(())
    }
}

/// Removes a log, and returns its end.
fn tail(log: &Path) -> Result<String> {
    let bytes = fs::read(log)?;
    fs::remove_file(log)?;
    Ok(String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(4000)..]).into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn properties_are_told_from_plain_tests() {
        let source = "#[test]\nfn plain() {\n}\n\nproptest! {\n    #[test]\n    fn drawn(x: u8) {}\n}\n\n\
                      #[test]\nfn inner() {\n    proptest!(|(x: u8)| {});\n}\n";
        assert_eq!(Vec::from_iter(super::properties_in(source)), ["drawn", "inner"]);
    }
}
