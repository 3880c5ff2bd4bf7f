//! Whether the names in the options are a signature's keys or the graph's own.

use rondel_graph::TensorName;
use rondel_graph_mgr::Model;

use super::args::Args;
use crate::failure::{Failure, Outcome};

const DEFAULT_SIGNATURE: &str = "serving_default";

/// The signature whose keys the options use. Without `--signature` that is the default one, unless
/// they name the graph's own nodes.
pub fn signature<'a>(args: &'a Args, model: &Model) -> Outcome<Option<&'a str>> {
    if let Some(name) = &args.signature {
        return Ok(Some(name));
    }
    let inputs = Vec::from_iter(args.feed.iter().filter_map(|feed| feed.tensor.as_ref()));
    let outputs = Vec::from_iter(args.fetch.iter().chain(&args.watch));
    let asks_nothing = outputs.is_empty() && args.target.is_empty();
    if asks_nothing && args.feed.is_empty() && (args.save.is_some() || !args.init.is_empty()) {
        return Ok(None);
    }
    let Some(default) = model.signatures.get(DEFAULT_SIGNATURE) else {
        if asks_nothing {
            return Err(Failure::Usage(format!(
                "nothing to run: give --fetch, --target or --signature (`rondel inspect {}` lists them)",
                args.graph.path.display()
            )));
        }
        return Ok(None);
    };

    let is_node = |name: &&&String| {
        model.graph.nodes.iter().any(|node| node.name == TensorName::parse(name).node)
    };
    let names = inputs.len() + outputs.len();
    let nodes = inputs.iter().chain(&outputs).filter(is_node).count();
    let keys = inputs.iter().filter(|&&name| default.inputs.contains_key(name)).count()
        + outputs.iter().filter(|&&name| default.outputs.contains_key(name)).count();
    let uses_keys = if nodes == names {
        // In TensorFlow 1, keys often repeat the names of nodes.
        asks_nothing || (keys == names && !outputs.is_empty())
    } else {
        // Some name may be misspelt. Its error should offer the kind of names that the others are.
        keys >= nodes
    };
    Ok(uses_keys.then_some(DEFAULT_SIGNATURE))
}
