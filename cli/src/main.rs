//! The `rondel` command.

mod bench;
mod bytes;
mod devices;
mod failure;
mod gpus;
mod inspect;
mod launch;
mod processes;
mod run;
mod signals;
mod worker;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// A distributed runtime for ML: runs TensorFlow graphs across devices, and collectives across
/// processes.
#[derive(Parser)]
#[command(name = "rondel", version)]
enum Command {
    /// Run a graph or a SavedModel.
    Run(Box<run::Args>),
    /// Describe a graph: inputs, outputs, signatures, partitions and unsupported ops.
    Inspect(inspect::Args),
    /// Start a job's ranks on this machine.
    Launch(launch::Args),
    /// Serve as a worker or a parameter server of a TensorFlow cluster.
    Worker(worker::Args),
    /// Measure speed.
    #[command(subcommand)]
    Bench(bench::Command),
    /// Print a script that completes commands in a shell.
    Completions {
        /// The shell.
        shell: clap_complete::Shell,
    },
}

/// A rank holds a few descriptors for each peer, so the usual soft limit of 1024 would end a job
/// near 500 ranks. The ranks that `launch` starts inherit the new one.
fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    // Where the system refuses, a job that is too large says so when it joins.
    _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

fn main() -> ExitCode {
    raise_descriptor_limit();
    let outcome = match Command::parse() {
        Command::Run(args) => run::main(&args),
        Command::Inspect(args) => inspect::main(&args),
        Command::Launch(args) => launch::main(&args),
        Command::Worker(args) => worker::main(&args),
        Command::Bench(command) => bench::main(&command),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "rondel", &mut script);
            failure::print(String::from_utf8_lossy(&script).trim_end())
        }
    };
    let Err(failure) = outcome else { return ExitCode::SUCCESS };
    failure.report();
    failure.exit_code()
}
