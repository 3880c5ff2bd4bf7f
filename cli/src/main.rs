//! The `rondel` command.

mod bench;
mod devices;
mod failure;
mod gpus;
mod inspect;
mod launch;
mod processes;
mod run;
mod worker;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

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

fn main() -> ExitCode {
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
    outcome.map_or_else(failure::Failure::report, |()| ExitCode::SUCCESS)
}
