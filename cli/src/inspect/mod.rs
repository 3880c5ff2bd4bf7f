//! `rondel inspect`.

mod dot;
mod survey;

use rondel_graph::{Node, NodeDef, Role, Signatures};
use rondel_graph_mgr::{Session, SignatureDef};
use rondel_partition::Partition;
use rondel_status::{Result, ResultExt, Status};
use rondel_tensor::{DType, PartialShape};
use survey::Survey;

use crate::devices::GraphArgs;
use crate::failure::{Outcome, counted, print};
use crate::processes::Process;

/// The most lines in one list, unless `--all` is given. Unsupported ops are always listed in full.
const MAX_LISTED: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    graph: GraphArgs,
    /// Check this signature, and show its partitions [default: `serving_default`, or else the first].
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

/// What `run` would be asked for.
#[derive(Default)]
struct Step<'a> {
    /// The name of the signature, if it is one's.
    signature: Option<&'a str>,
    feeds: Vec<(&'a str, DType)>,
    fetches: Vec<&'a str>,
    targets: Vec<&'a str>,
}

/// Describes the graph, and then fails if `run` would refuse the chosen step.
pub fn main(args: &Args) -> Outcome {
    let model = args.graph.load()?;
    let tags = model.tags.join(",");
    let runtime = args.graph.runtime(&model, &Process::default())?;
    let (session, would_open) = args.graph.session(runtime).inspect(model)?;
    let survey = Survey::new(session.graph(), session.runtime().ops());
    let step = choose_step(args, &session, &survey);
    let partitions = step
        .as_ref()
        .map_err(Status::clone)
        .and_then(|step| session.partitions(&step.feeds, &step.fetches, &step.targets));
    if args.dot {
        return print(dot::draw(&partitions?));
    }

    let graph = session.graph();
    let nodes = counted(graph.nodes.len(), "node");
    let functions = counted(graph.library.len(), "function");
    let tags = if tags.is_empty() { tags } else { format!(", tags {tags}") };
    print(format_args!("{}: {nodes}, {functions}{tags}", args.graph.path.display()))?;
    let limit = if args.all { usize::MAX } else { MAX_LISTED };
    list_contents(&session, &survey, limit)?;
    if let Ok(partitions) = &partitions {
        list_partitions(&session, partitions, limit)?;
    }

    would_open?;
    let step = step?;
    let planned = partitions.and_then(|_| step.make_kernels(args, &session));
    match step.signature {
        Some(name) => Ok(planned.context(|| format!("the signature '{name}' cannot run"))?),
        None => Ok(planned?),
    }
}

impl Step<'_> {
    /// An op may be known, and still lack a kernel for a node's types or attributes. That matters
    /// only in a step that somebody has chosen.
    fn make_kernels(&self, args: &Args, session: &Session) -> Result<()> {
        if self.signature.is_some() || !args.fetch.is_empty() || !args.target.is_empty() {
            session.prepare(&self.feeds, &self.fetches, &self.targets)?;
        }
        Ok(())
    }
}

fn choose_step<'a>(args: &'a Args, session: &'a Session, survey: &Survey<'a>) -> Result<Step<'a>> {
    let fetches = Vec::from_iter(args.fetch.iter().map(String::as_str));
    let mut targets = Vec::from_iter(args.target.iter().map(String::as_str));
    let Some(name) = chosen_signature(args, session) else {
        if fetches.is_empty() && targets.is_empty() {
            let outputs = survey.outputs.iter().map(|node| &*node.name);
            targets.extend(outputs.filter(|name| survey.missing_for([*name]).is_empty()));
        }
        return Ok(Step { fetches, targets, ..Step::default() });
    };
    let signature = session.signature(name)?;
    let inputs = Vec::from_iter(signature.inputs.iter().map(|(key, info)| (&**key, info.dtype)));
    let mut outputs = fetches;
    if outputs.is_empty() {
        outputs.extend(signature.outputs.keys().map(String::as_str));
    }
    let call = session.translate(name, &inputs, &outputs)?;
    Ok(Step { signature: Some(name), feeds: call.feeds, fetches: call.fetches, targets })
}

/// The signature that is named, or else the default one, unless the options name nodes.
fn chosen_signature<'a>(args: &'a Args, session: &'a Session) -> Option<&'a str> {
    if let Some(name) = &args.signature {
        return Some(name);
    }
    let signatures = session.signatures();
    let (name, signature) =
        signatures.get_key_value("serving_default").or(signatures.first_key_value())?;
    let names_keys = args.fetch.iter().all(|fetch| signature.outputs.contains_key(fetch));
    (names_keys && args.target.is_empty()).then_some(name)
}

fn list_contents(session: &Session, survey: &Survey<'_>, limit: usize) -> Outcome {
    let signatures = session.signatures().iter();
    let signatures =
        signatures.map(|(name, signature)| describe_signature(name, signature, survey));
    list("Signatures", signatures, usize::MAX)?;

    let nodes = &session.graph().nodes;
    let inputs = nodes.iter().filter(|node| node.op.starts_with("Placeholder"));
    list("Inputs", inputs.map(describe_declaration), limit)?;
    let outputs = survey.outputs.iter().map(|node| format!("{} ({})", node.name, node.op));
    list("Outputs", outputs, limit)?;
    let variables = nodes.iter().filter(|node| node.is_variable());
    list("Variables", variables.map(describe_declaration), limit)?;
    let devices = survey.devices.iter();
    let devices = devices.map(|(device, &count)| format!("{device}: {}", counted(count, "node")));
    list("Devices asked for", devices, limit)?;

    if survey.unsupported.is_empty() {
        return print("\nEvery op is supported.");
    }
    let ops = session.runtime().ops();
    let unsupported = survey.unsupported.iter().map(|(op, nodes)| {
        format!("{op}: {}, such as '{}'{}", counted(nodes.len(), "node"), nodes[0], ops.advice(op))
    });
    list("Unsupported ops (they matter only to steps that need them)", unsupported, usize::MAX)
}

fn list_partitions(session: &Session, partitions: &[Partition], limit: usize) -> Outcome {
    let sizes = partitions.iter().map(|Partition { graph, .. }| {
        format!("{}: {}", graph[0].device, counted(graph.nodes().len(), "node"))
    });
    list("Partitions", sizes, limit)?;
    let fallbacks = crate::gpus::fallbacks(session.runtime(), partitions);
    list("Ops on GPUs that fall back to the CPU, with copies", fallbacks, usize::MAX)?;
    let nodes = partitions.iter().flat_map(|partition| partition.graph.nodes());
    let edges = nodes.filter(|node| node.role() == Role::Recv).map(describe_edge);
    list("Edges between them", edges.collect::<Result<Vec<_>>>()?, limit)
}

fn describe_declaration(node: &NodeDef) -> String {
    let dtype = node.attrs.get::<DType>("dtype").map_or("?".into(), |dtype| dtype.to_string());
    let shape: PartialShape = node.attrs.get("shape").unwrap_or_default();
    format!("{}: {dtype}{shape}", node.name)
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

fn list(title: &str, lines: impl IntoIterator<Item = String>, limit: usize) -> Outcome {
    let lines = Vec::from_iter(lines);
    if !lines.is_empty() {
        print(format_args!("\n{title}"))?;
    }
    for line in lines.iter().take(limit) {
        print(format_args!("  {line}"))?;
    }
    if lines.len() > limit {
        print(format_args!("  ... and {} more (--all lists them)", lines.len() - limit))?;
    }
    Ok(())
}
