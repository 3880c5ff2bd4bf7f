//! Benchmarks. Only ratios count, so rondel and its peer take turns, and each figure is the median
//! round's.

mod case;
mod collectives;
mod idle;
mod models;
mod network;
mod replicas;
mod runtime;
mod small_models;
mod text;

use anyhow::{Context, Result};
use serde_json::Value;

#[derive(clap::Args)]
pub struct Args {
    /// What to measure [default: everything].
    suites: Vec<Suite>,
    /// How often rondel and the peer take turns.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Measure rondel alone, and install nothing.
    #[arg(long)]
    no_peers: bool,
    /// Run the runtime or text suite on the tests' unoptimised build. That shows only that it
    /// works.
    #[arg(long, requires = "no_peers")]
    debug: bool,
    /// Leave Gloo out of the all-reduce suite, which saves installing PyTorch.
    #[arg(long)]
    no_gloo: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Suite {
    /// The cost of steps, nodes, transfers, eager ops and outfeeds, beside TensorFlow, PyTorch and
    /// JAX.
    Runtime,
    /// All-reduce, beside Open MPI, MPICH, Intel MPI and Gloo.
    AllReduce,
    /// The other collectives, and a ping-pong, beside the three MPIs.
    Collectives,
    /// Large calls across two network namespaces, beside the time of their link. Needs root.
    Network,
    /// Full-size models, beside TensorFlow, OpenVINO and ONNX Runtime.
    Models,
    /// The steps of small graphs, for inference and for training, beside TensorFlow.
    SmallModels,
    /// Matrix products, beside the `gemm` crate, faer and the core's peak.
    Products,
    /// Training on two processes, beside TensorFlow's MultiWorkerMirroredStrategy and PyTorch's DDP.
    Replicas,
    /// Parsing Examples and vectorising sentences, beside TensorFlow.
    Text,
}

pub fn main(args: &Args) -> Result<()> {
    let suites = if args.suites.is_empty() {
        <Suite as clap::ValueEnum>::value_variants()
    } else {
        &args.suites
    };
    suites.iter().try_for_each(|suite| match suite {
        Suite::Runtime => runtime::main(args),
        Suite::AllReduce => collectives::main(args, collectives::ALL_REDUCE),
        Suite::Collectives => collectives::main(args, collectives::OTHER_CALLS),
        Suite::Network => network::main(),
        Suite::Models => models::main(args),
        Suite::SmallModels => small_models::main(args),
        Suite::Products => models::products(),
        Suite::Replicas => replicas::main(args),
        Suite::Text => text::main(args),
    })
}

/// The lines of JSON in a program's output.
pub fn records(output: &str) -> Vec<Value> {
    output
        .lines()
        .filter_map(|line| serde_json::from_str(line).ok())
        .filter(Value::is_object)
        .collect()
}

pub fn number(record: &Value, key: &str) -> Result<f64> {
    record[key].as_f64().with_context(|| format!("{record} lacks {key}"))
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}
