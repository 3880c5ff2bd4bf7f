//! A graph that is loaded, initialised and planned for the steps that the options ask for.

use std::collections::BTreeMap;

use rondel_graph::{GraphBuilder, TensorName, did_you_mean};
use rondel_graph_mgr::{Callable, Model, Session, StepOptions};
use rondel_status::{Result, ensure};
use rondel_tensor::Tensor;

use super::Args;
use super::data::Data;
use crate::failure::{Failure, Outcome};
use crate::processes::Process;

/// The only consumer of the command's outfeeds.
const WATCHER: i32 = 1;

const DEFAULT_SIGNATURE: &str = "serving_default";

pub struct Job {
    pub session: Session,
    pub step: Callable,
    pub data: Data,
    /// The fetches, as the user named them.
    pub fetches: Vec<String>,
    /// What the checkpoint of `--restore` holds beside the variables.
    pub notes: BTreeMap<String, Tensor>,
}

impl Job {
    pub fn open(args: &Args, options: &StepOptions, process: &Process) -> Outcome<Self> {
        let mut model = args.graph.load()?;
        let asks_nothing = args.fetch.is_empty() && args.target.is_empty() && args.watch.is_empty();
        let only_prepares = args.feed.is_empty() && (args.save.is_some() || !args.init.is_empty());
        let implied =
            asks_nothing && !only_prepares && model.signatures.contains_key(DEFAULT_SIGNATURE);
        let signature = args.signature.as_deref().or(implied.then_some(DEFAULT_SIGNATURE));
        if asks_nothing && signature.is_none() && !only_prepares {
            let path = args.graph.path.display();
            return Err(Failure::Usage(format!(
                "nothing to run: give --fetch, --target or --signature (`rondel inspect {path}` lists them)"
            )));
        }
        let mut data = Data::open(args)?;
        let watcher = add_watcher(&mut model, signature, &args.watch)?;
        let session = args.graph.session(args.graph.runtime(&model, process)?).open(model)?;

        let mut fetches = args.fetch.clone();
        if let Some(signature) = signature.filter(|_| fetches.is_empty()) {
            fetches.extend(session.signature(signature)?.outputs.keys().cloned());
        }
        let (feeds, defaults, tensors) = match signature {
            Some(signature) => {
                let call = session.translate(signature, &data.types(), &words(&fetches))?;
                (call.feeds, call.defaults, call.fetches)
            }
            None => (data.types(), Vec::new(), words(&fetches)),
        };
        let targets: Vec<&str> = args.target.iter().chain(&watcher).map(String::as_str).collect();
        let step = session.prepare(&feeds, &tensors, &targets)?;
        data.add_constants(defaults);

        if !args.init.is_empty() {
            session.run_with(&[], &[], &words(&args.init), options)?;
        }
        let notes = args
            .restore
            .as_ref()
            .map(|prefix| session.restore(prefix))
            .transpose()?
            .unwrap_or_default();
        Ok(Self { session, step, data, fetches, notes })
    }

    /// Whether this is a process that was dealt no device, and so has no part in the steps.
    pub fn is_idle(&self) -> bool {
        self.session.runtime().client().devices().is_empty()
    }
}

fn words(names: &[String]) -> Vec<&str> {
    names.iter().map(String::as_str).collect()
}

/// Adds a node that sends the watched tensors as one tuple, and returns its name. Their types are
/// inferred.
fn add_watcher(
    model: &mut Model,
    signature: Option<&str>,
    watched: &[String],
) -> Result<Option<String>> {
    if watched.is_empty() {
        return Ok(None);
    }
    let outputs =
        signature.and_then(|name| model.signatures.get(name)).map(|signature| &signature.outputs);
    let tensors =
        Vec::from_iter(watched.iter().map(|name| {
            outputs.and_then(|outputs| outputs.get(name)).map_or(name, |info| &info.name)
        }));
    for tensor in &tensors {
        let (node, mut names) =
            (TensorName::parse(tensor).node, model.graph.nodes.iter().map(|node| &*node.name));
        let known = names
            .clone()
            .chain(outputs.into_iter().flat_map(|outputs| outputs.keys().map(String::as_str)));
        ensure!(
            names.any(|name| name == node),
            InvalidArgument,
            "cannot watch '{tensor}': the graph has no such node{}",
            did_you_mean(node, known)
        );
    }
    let mut builder = GraphBuilder::from(std::mem::take(&mut model.graph));
    let token = rondel_outfeed::Receiver::create_token(&mut builder);
    let watcher = builder
        .op("Outfeed")
        .name("watch")
        .input(token)
        .inputs(tensors)
        .attr("consumer", WATCHER)
        .finish();
    model.graph = builder.finish();
    Ok(Some(watcher.to_string()))
}
