//! Graphs in one line: nodes are `name Op input... @device`, with semicolons between them.
//!
//! All tensors are `int32`. A `Const` is 1, a word with `=` is an attribute, and the devices are
//! `/job:w/cpu:0` to `/job:w/cpu:2` and `/job:w/gpu:0`.

use std::sync::Arc;

use rondel_device::DeviceName;
use rondel_graph::{FunctionRef, Graph, GraphDef, NodeDef, Signature};
use rondel_partition::{Placement, Request, Source, Target, place};
use rondel_status::Result;
use rondel_tensor::{DType, Tensor};

pub fn ops() -> Vec<Arc<Signature>> {
    let signatures = [
        "Add(x: int32, y: int32) -> (z: int32)",
        "Neg(x: int32) -> (y: int32)",
        "Less(x: int32, y: int32) -> (z: bool)",
        "ToBool(input: bool) -> (output: bool)",
        "Placeholder() -> (output: int32)",
        "stateful Random() -> (output: int32)",
        "stateful VarHandleOp() -> (handle: resource)",
        "stateful Read(handle: resource) -> (value: int32)",
        "stateful Assign(handle: resource, value: int32)",
    ];
    signatures.map(|text| Arc::new(text.parse().unwrap())).into()
}

pub fn targets() -> Vec<Target> {
    let devices = [("CPU", 0), ("CPU", 1), ("CPU", 2), ("GPU", 0)];
    let task = DeviceName::task("w", 0);
    devices.map(|(kind, index)| Target::new(task.with_device(kind, index), 1)).into()
}

pub fn parse(text: &str) -> GraphDef {
    let mut graph = GraphDef::default();
    for line in text.split(';') {
        let mut words = line.split_whitespace();
        let mut node = NodeDef::new(words.next().unwrap(), words.next().unwrap());
        if node.op == "Const" {
            node.attrs.set("dtype", DType::I32);
            node.attrs.set("value", Tensor::scalar(1));
        }
        for word in words {
            match (word.strip_prefix('@'), word.split_once('=')) {
                (Some(device), _) => node.device = device.into(),
                (_, Some(("with", anchor))) => {
                    node.attrs.set("_class", vec![format!("loc:@{anchor}").as_str()]);
                }
                (_, Some(("frame", name))) => node.attrs.set("frame_name", name),
                (_, Some((name, function))) => node.attrs.set(name, FunctionRef::from(function)),
                _ => node.inputs.push(word.into()),
            }
        }
        graph.nodes.push(node);
    }
    graph
}

/// Words such as `+x` for a feed, `y` for a fetch and `^z` for a target.
pub fn request(text: &str) -> Request {
    let mut request = Request::new();
    for word in text.split_whitespace() {
        request = match word.split_at(1) {
            ("+", tensor) => request.feed(tensor, DType::I32),
            ("^", node) => request.target(node),
            _ => request.fetch(word),
        };
    }
    request
}

pub fn placed(graph: &str, wanted: &str, options: &Placement) -> Result<Graph> {
    let nodes = Source::new(parse(graph))?.extract(&request(wanted), &ops())?;
    let mut graph = Graph::resolve(nodes, &ops())?;
    place(&mut graph, &targets(), options)?;
    Ok(graph)
}

/// The words in alphabetical order, as one text.
pub fn sorted<T: ToString>(words: impl IntoIterator<Item = T>) -> String {
    let mut words = Vec::from_iter(words.into_iter().map(|word| word.to_string()));
    words.sort();
    words.join(" ")
}

/// Checks an outcome against a text that is expected whole, or after `error: `, in part.
#[track_caller]
pub fn check(case: &str, outcome: Result<String>, expected: &str) {
    match (outcome, expected.strip_prefix("error: ")) {
        (Err(error), Some(part)) => assert!(error.to_string().contains(part), "{case}: {error}"),
        (outcome, _) => assert_eq!(outcome.as_deref(), Ok(expected), "{case}"),
    }
}
