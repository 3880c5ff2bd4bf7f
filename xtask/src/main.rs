//! Every development task: `cargo xtask --help`.
#![forbid(unsafe_code)]

mod bench;
mod candle;
mod conda;
mod exports;
mod fuzz;
mod gpu;
mod hosts;
mod jobs;
mod layers;
mod lint;
mod loom;
mod manual;
mod mutants;
mod python;
mod replicas;
mod shell;
mod ship;
mod soak;
mod suite;
mod tools;
mod valgrind;
mod worker;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use shell::{Run, cargo};

/// rondel's development tasks.
#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    /// Run the unit, property, doc, conformance and loom tests. It needs nothing but cargo.
    Test,
    /// Run only the loom models.
    Loom,
    /// Run the conformance cases of another folder.
    Conformance {
        /// A folder with `case.json` files anywhere below it.
        folder: PathBuf,
    },
    /// Run every command and Rust example of the manual. It installs TensorFlow, PyTorch and Open MPI.
    Manual(manual::Args),
    /// Check formatting, clippy, rustdoc, the layering, the exports and the Python scripts.
    Lint,
    /// Check only that each core crate exports the types of its signatures.
    Exports,
    /// Compile every CUDA kernel with NVRTC and resolve NCCL's symbols. It installs both, and needs
    /// no GPU.
    Cuda,
    /// Build one program that checks and measures rondel on a machine with a GPU and no Rust.
    Gpu,
    /// Show that the loom models and the simulation catch each seeded bug.
    Mutants,
    /// Check collectives under real launchers, across network namespaces and at large sizes.
    Jobs {
        /// What to check [default: everything].
        checks: Vec<jobs::Check>,
    },
    /// Run the conformance cases in several processes, under mpirun and across network namespaces.
    Hosts(hosts::Args),
    /// Train models on replicas, and compare them with TensorFlow, which this installs.
    Replicas {
        /// The cases of tests/replicas [default: all].
        cases: Vec<String>,
    },
    /// Check `rondel worker` under a TensorFlow master, which this installs.
    Worker(worker::Args),
    /// Build the Python wheel, and test it beside PyTorch and JAX, which this installs.
    Python(python::Args),
    /// Lint and test the candle binding, and train its example under `rondel launch` and mpirun.
    Candle,
    /// Run every property with fresh seeds, under a cap on memory.
    Fuzz(fuzz::Args),
    /// Run jobs for a long time while ranks are killed, paused, cut off and restarted. It needs Linux.
    Soak(soak::Args),
    /// Run the tests of the crates that hold `unsafe` under Valgrind.
    Valgrind,
    /// Check that rondel can be released.
    Ship {
        /// What to check [default: everything].
        checks: Vec<ship::Check>,
    },
    /// Measure rondel beside its peers, which this installs.
    Bench(bench::Args),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Test => {
            cargo(["test", "--workspace"]).run()?;
            loom::all()
        }
        Task::Loom => loom::all(),
        Task::Conformance { folder } => {
            cargo(["test", "--workspace", "--test", "all", "conformance::"])
                .env("RONDEL_CASES", folder.canonicalize()?)
                .run()
        }
        Task::Manual(args) => manual::main(&args),
        Task::Lint => lint::all(),
        Task::Exports => exports::check(),
        Task::Cuda => gpu::check_libraries(),
        Task::Gpu => gpu::pack(),
        Task::Mutants => mutants::all(),
        Task::Jobs { checks } => jobs::main(&checks),
        Task::Hosts(args) => hosts::main(&args),
        Task::Replicas { cases } => replicas::check(&cases),
        Task::Worker(args) => worker::main(&args),
        Task::Python(args) => python::main(&args),
        Task::Candle => candle::all(),
        Task::Fuzz(args) => fuzz::main(&args),
        Task::Soak(args) => soak::main(&args),
        Task::Valgrind => valgrind::all(),
        Task::Ship { checks } => ship::main(&checks),
        Task::Bench(args) => bench::main(&args),
    }
}
