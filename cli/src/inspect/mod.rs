//! `rondel inspect`.

mod dot;
mod survey;

use std::collections::BTreeMap;

use rondel_graph::{Node, Role, Signatures};
use rondel_graph_mgr::{Session, SignatureDef};
use rondel_partition::Partition;
use rondel_status::Result;
use rondel_tensor::{DType, PartialShape};
use survey::Survey;

use crate::devices::GraphArgs;
use crate::failure::{Outcome, counted, print};

/// The most lines in one list, unless `--all` is given. Unsupported ops are always listed in full.
const MAX_LISTED: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    graph: GraphArgs,
    /// Show the partitions of this signature [default: `serving_default`, or else the first].
    #[arg(long, value_name = "NAME")]
    signature: Option<String>,
    /// Show the partitions that compute this tensor [default: every output that can run].
    #[arg(long, value_name = "TENSOR")]
    fetch: Vec<String>,
    /// Show the partitions that run this node.
    #[arg(long, value_name = "NODE")]
    target: Vec<String>,
    /// Cut no list short.
    #[arg(long)]
    all: bool,
    /// Print only a drawing of the partitions, in Graphviz's DOT.
    #[arg(long)]
    dot: bool,
}

pub fn main(args: &Args) -> Outcome {
    let model = args.graph.load()?;
    // From the graph alone, so that no variable is restored and no node runs.
    let session =
        args.graph.session(args.graph.runtime(&model, &Default::default())?).build(model.graph)?;
    let graph = session.graph();
    let ops = session.runtime().ops();
    let signatures = &model.signatures;
    let survey = Survey::new(graph, ops);
    let partitions = partitions(args, &session, signatures, &survey);
    if args.dot {
        return print(dot::draw(&partitions?));
    }

    let tags = if model.tags.is_empty() {
        String::new()
    } else {
        format!(", tags {}", model.tags.join(","))
    };
    let nodes = counted(graph.nodes.len(), "node");
    let functions = counted(graph.library.len(), "function");
    print(format_args!("{}: {nodes}, {functions}{tags}", args.graph.path.display()))?;
    let limit = if args.all { usize::MAX } else { MAX_LISTED };
    let declared = |ops: &[&str]| {
        let describe = |node: &rondel_graph::NodeDef| {
            let dtype = node.attrs.get::<DType>("dtype");
            let shape = node.attrs.get::<PartialShape>("shape");
            format!(
                "{}: {}{}",
                node.name,
                dtype.map_or("?".into(), |dtype| dtype.to_string()),
                shape.unwrap_or_default()
            )
        };
        graph.nodes.iter().filter(|node| ops.contains(&&*node.op)).map(describe).collect()
    };
    list("Inputs", declared(&["Placeholder", "PlaceholderV2", "PlaceholderWithDefault"]), limit)?;
    list(
        "Outputs",
        survey.outputs.iter().map(|node| format!("{} ({})", node.name, node.op)).collect(),
        limit,
    )?;
    list("Variables", declared(&["VarHandleOp", "VariableV2", "Variable"]), limit)?;
    list(
        "Signatures",
        signatures
            .iter()
            .map(|(name, signature)| describe_signature(name, signature, &survey))
            .collect(),
        usize::MAX,
    )?;
    list(
        "Devices asked for",
        survey
            .devices
            .iter()
            .map(|(device, &count)| format!("{device}: {}", counted(count, "node")))
            .collect(),
        limit,
    )?;
    let unsupported = survey.unsupported.iter().map(|(op, nodes)| {
        format!("{op}: {}, such as '{}'{}", counted(nodes.len(), "node"), nodes[0], ops.advice(op))
    });
    list(
        "Unsupported ops (they matter only to steps that need them)",
        unsupported.collect(),
        usize::MAX,
    )?;
    if survey.unsupported.is_empty() {
        print("\nEvery op is supported.")?;
    }

    match partitions {
        Ok(partitions) => {
            let size = |part: &Partition| {
                format!("{}: {}", part.graph[0].device, counted(part.graph.nodes().len(), "node"))
            };
            list("Partitions", partitions.iter().map(size).collect(), limit)?;
            let fallbacks = crate::gpus::fallbacks(session.runtime(), &partitions);
            list("Ops on GPUs that fall back to the CPU, with copies", fallbacks, usize::MAX)?;
            let nodes = partitions.iter().flat_map(|part| part.graph.nodes());
            list(
                "Edges between them",
                nodes
                    .filter(|node| node.role() == Role::Recv)
                    .map(describe_edge)
                    .collect::<Result<_>>()?,
                limit,
            )
        }
        Err(error) => print(format_args!("\nNo partitions: {error}")),
    }
}

fn partitions(
    args: &Args,
    session: &Session,
    signatures: &BTreeMap<String, SignatureDef>,
    survey: &Survey<'_>,
) -> Result<Vec<Partition>> {
    let [mut fetches, mut targets] =
        [&args.fetch, &args.target].map(|names| Vec::from_iter(names.iter().map(String::as_str)));
    let default = || {
        signatures
            .get("serving_default")
            .or(signatures.values().next())
            .filter(|_| fetches.is_empty() && targets.is_empty())
    };
    let signature = match &args.signature {
        Some(name) => Some(signatures.get(name).ok_or_else(|| {
            rondel_status::status!(NotFound, "the model has no signature '{name}'")
        })?),
        None => default(),
    };
    let mut feeds = Vec::new();
    if let Some(signature) = signature {
        feeds.extend(signature.inputs.values().map(|info| (&*info.name, info.dtype)));
        fetches.extend(signature.outputs.values().map(|info| &*info.name));
    } else if fetches.is_empty() && targets.is_empty() {
        targets.extend(
            survey
                .outputs
                .iter()
                .map(|node| &*node.name)
                .filter(|name| survey.missing_for([*name]).is_empty()),
        );
    }
    session.partitions(&feeds, &fetches, &targets)
}

fn describe_signature(name: &str, signature: &SignatureDef, survey: &Survey<'_>) -> String {
    let mut lines = vec![name.to_owned()];
    for (role, infos) in [("input ", &signature.inputs), ("output", &signature.outputs)] {
        lines.extend(infos.iter().map(|(key, info)| {
            format!("{role} {key}: {}{} ({})", info.dtype, info.shape, info.name)
        }));
    }
    let missing = survey.missing_for(signature.outputs.values().map(|info| &*info.name));
    if !missing.is_empty() {
        lines.push(format!("needs the unsupported ops {}", Vec::from_iter(missing).join(", ")));
    }
    lines.join("\n    ")
}

fn describe_edge(recv: &Node) -> Result<String> {
    let text = |name| recv.attrs.get::<&str>(name);
    Ok(format!(
        "{} -> {}: {} ({})",
        short(text("send_device")?),
        short(&recv.device),
        text("tensor_name")?,
        recv.output_types()[0]
    ))
}

fn short(device: &str) -> &str {
    device.trim_start_matches("/job:localhost/replica:0/task:0/device:")
}

fn list(title: &str, lines: Vec<String>, limit: usize) -> Outcome {
    if !lines.is_empty() {
        print(format_args!("\n{title}"))?;
    }
    lines.iter().take(limit).try_for_each(|line| print(format_args!("  {line}")))?;
    if lines.len() > limit {
        print(format_args!("  ... and {} more (--all lists them)", lines.len() - limit))
    } else {
        Ok(())
    }
}
