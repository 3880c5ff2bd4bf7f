//! A graph that is loaded and planned for the steps that the options ask for.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::path::Path;

use rondel_graph::{Graph, GraphBuilder, Role, TensorName, did_you_mean};
use rondel_graph_mgr::{Callable, Model, Session, SignatureDef, StepOptions};
use rondel_partition::{Request, Source};
use rondel_status::{Result, ensure};
use rondel_sync::CancelToken;
use rondel_tensor::{DType, Tensor};

use super::args::Args;
use super::data::Data;
use super::inputs::Inputs;
use super::{compare, naming};
use crate::failure::Outcome;
use crate::processes::Process;

/// The only consumer of the command's outfeeds.
const WATCHER: i32 = 1;

/// What a checkpoint holds beside the variables.
pub type Notes = BTreeMap<String, Tensor>;

pub struct Workload {
    pub session: Session,
    pub step: Callable,
    pub data: Data,
    /// The fetches, as the user named them, each once.
    pub fetches: Vec<String>,
    /// The signature whose keys those names are.
    pub signature: Option<SignatureDef>,
    /// A digest of the model's files, if the run saves.
    pub model_digest: Option<String>,
    /// The step, with the watched tensors as further fetches.
    request: Request,
    graph: OnceCell<Graph>,
}

impl Workload {
    /// Runs no step. A SavedModel has its own variables then, and other graphs have none.
    pub fn plan(args: &Args, process: &Process, interrupt: &CancelToken) -> Outcome<Self> {
        if let Some(job) = process.job() {
            compare::options(args, job)?;
        }
        let mut model = args.graph.load()?;
        let signature = naming::signature(args, &model)?;
        let mut data = Data::open(args, Inputs::of(&model, signature))?;
        if let Some(job) = process.job() {
            compare::files(args, &model, &data, job, interrupt)?;
        }
        let model_digest = args
            .save
            .as_ref()
            .map(|_| compare::model_digest(&args.graph.path, &model))
            .transpose()?;
        let watched = watched_tensors(&model, signature, &args.watch)?;
        let watcher = add_watcher(&mut model, &watched);
        let mut session = args.graph.session(args.graph.runtime(&model, process)?).open(model)?;
        declare_rows(&mut session, args, &data)?;

        let definition = signature.map(|name| session.signature(name).cloned()).transpose()?;
        let mut fetches = Vec::new();
        for name in &args.fetch {
            if !fetches.contains(name) {
                fetches.push(name.clone());
            }
        }
        if let Some(definition) = definition.as_ref().filter(|_| fetches.is_empty()) {
            fetches.extend(definition.outputs.keys().cloned());
        }
        let (feeds, defaults, tensors) = match signature {
            Some(signature) => {
                let call = session.translate(signature, &data.types(), &words(&fetches))?;
                (call.feeds, call.defaults, call.fetches)
            }
            None => (data.types(), Vec::new(), words(&fetches)),
        };
        let targets = Vec::from_iter(args.target.iter().chain(&watcher).map(String::as_str));
        let examples = [data.values(), &defaults].concat();
        let step = session.prepare_for(&feeds, &examples, &tensors, &targets)?;
        process.note_idle_ranks(step.has_local_work(), session.replicas())?;

        let mut request = Request::new();
        for (tensor, dtype) in feeds {
            request = request.feed(tensor, dtype);
        }
        for tensor in tensors.into_iter().chain(words(&watched)) {
            request = request.fetch(tensor);
        }
        for node in &args.target {
            request = request.target(node);
        }
        data.add_constants(defaults);
        let graph = OnceCell::new();
        Ok(Self {
            session,
            step,
            data,
            fetches,
            signature: definition,
            model_digest,
            request,
            graph,
        })
    }

    /// Runs the `--init` nodes, and then reads `checkpoint`.
    pub fn initialise(
        &self,
        args: &Args,
        checkpoint: Option<&Path>,
        options: &StepOptions,
    ) -> Result<Notes> {
        if !args.init.is_empty() {
            self.session.initialise(&words(&args.init), options)?;
        }
        match checkpoint {
            Some(prefix) => self.session.restore_with(prefix, options),
            None => Ok(Notes::new()),
        }
    }

    /// The nodes of the step, with its functions inlined. The watched tensors follow its fetches.
    pub fn graph(&self) -> Result<&Graph> {
        if let Some(graph) = self.graph.get() {
            return Ok(graph);
        }
        let ops = self.session.runtime().ops();
        let nodes = Source::new(self.session.graph().clone())?.extract(&self.request, ops)?;
        let graph = Graph::resolve(nodes, ops)?;
        Ok(self.graph.get_or_init(|| graph))
    }

    /// Each fetch with its type.
    pub fn fetch_types(&self) -> Result<Vec<(&str, DType)>> {
        let mut types = Vec::new();
        for node in self.graph()?.nodes().iter().filter(|node| node.role() == Role::Retval) {
            if let Some(name) = self.fetches.get(node.attrs.get::<usize>("index")?) {
                types.push((&**name, node.input_types()[0]));
            }
        }
        Ok(types)
    }

    /// Whether this is a process that was dealt no device, and so has no part in the steps.
    pub fn is_idle(&self) -> bool {
        self.session.runtime().client().devices().is_empty()
    }
}

/// Tells the replicas what the options say of rows. A wrong name gets a better error later.
fn declare_rows(session: &mut Session, args: &Args, data: &Data) -> Result<()> {
    if data.is_by_row() {
        let why = "replicas cannot share steps that take one row as a scalar";
        ensure!(session.replicas() == 1, InvalidArgument, "{why}");
        return Ok(());
    }
    let batched = data.feeds().iter().filter(|feed| feed.batched.is_some());
    for name in batched.map(|feed| &feed.name).chain(&args.join) {
        _ = session.declare_rows(name, true);
    }
    for name in &args.last {
        _ = session.declare_rows(name, false);
    }
    Ok(())
}

fn words(names: &[String]) -> Vec<&str> {
    names.iter().map(String::as_str).collect()
}

/// The graph's names for what `--watch` gives, which may also be keys of the signature.
fn watched_tensors(
    model: &Model,
    signature: Option<&str>,
    names: &[String],
) -> Result<Vec<String>> {
    let none = BTreeMap::new();
    let signature = signature.and_then(|name| model.signatures.get(name));
    let outputs = signature.map_or(&none, |signature| &signature.outputs);
    let nodes = || model.graph.nodes.iter().map(|node| &*node.name);
    let mut tensors = Vec::new();
    for name in names {
        let tensor = outputs.get(name).map_or(name, |info| &info.name);
        let node = TensorName::parse(tensor).node;
        ensure!(
            nodes().any(|other| other == node),
            InvalidArgument,
            "cannot watch '{name}': the graph has no such node{}",
            did_you_mean(node, nodes().chain(outputs.keys().map(String::as_str)))
        );
        tensors.push(tensor.clone());
    }
    Ok(tensors)
}

/// Adds a node that sends the watched tensors as one tuple, and returns its name. Their types are
/// inferred.
fn add_watcher(model: &mut Model, tensors: &[String]) -> Option<String> {
    if tensors.is_empty() {
        return None;
    }
    let mut builder = GraphBuilder::from(std::mem::take(&mut model.graph));
    let token = rondel_outfeed::Receiver::create_token(&mut builder);
    let watcher = builder.op("Outfeed").name("watch").input(token).inputs(tensors);
    let watcher = watcher.attr("consumer", WATCHER).finish();
    model.graph = builder.finish();
    Some(watcher.to_string())
}
