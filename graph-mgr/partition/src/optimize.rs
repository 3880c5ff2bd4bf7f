//! Rewrites that keep every result, bit for bit: forwarding identities, folding constants and
//! merging twins.
//!
//! One walk in topological order applies all three, so each sees what the others have done
//! upstream. A rewrite only records what replaces a node; pruning then removes what nothing uses.

use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::HashMap;
use foldhash::fast::FixedState;
use rondel_graph::{Attr, Attrs, Endpoint, Graph, Node, NodeId, Role, primitive};
use rondel_status::Result;
use rondel_tensor::{DType, Tensor};

use crate::is_root;

/// Runs a stateless node on constant inputs. `None` leaves the node for run time, where it will
/// report any error.
pub type Evaluate<'a> = dyn FnMut(&Node, Vec<Tensor>) -> Option<Vec<Tensor>> + 'a;

/// A fold may make a constant this much larger than its inputs.
const MAX_GROWTH_BYTES: usize = 1 << 20;

/// Folding stops once its results add up to this, since they all live until the walk ends.
const MAX_FOLDED_BYTES: usize = 1 << 30;

/// What stands in for a node.
#[derive(Clone, Copy)]
enum Replacement {
    /// Another node with the same outputs.
    Twin(NodeId),
    /// The input of an `Identity`.
    Tensor(Endpoint),
    /// Adjacent constants, one for each output.
    Constants(NodeId),
}

/// Optimises a placed graph.
pub fn optimize(graph: &mut Graph, evaluate: &mut Evaluate<'_>) -> Result<()> {
    let mut replacements = vec![None; graph.nodes().len()];
    let mut twins = Twins::default();
    let mut budget = MAX_FOLDED_BYTES;
    for id in graph.order()? {
        rewire(graph, id, &replacements);
        if is_pure(graph, id) {
            replacements[id] = match forward(graph, id) {
                Some(input) => Some(Replacement::Tensor(input)),
                None => match fold(graph, id, evaluate, &mut budget)? {
                    Some(first) => Some(Replacement::Constants(first)),
                    None => twins.find_or_add(graph, id).map(Replacement::Twin),
                },
            };
        }
    }
    graph.prune(is_root);
    Ok(())
}

fn rewire(graph: &mut Graph, id: NodeId, replacements: &[Option<Replacement>]) {
    let replacement = |node: NodeId| replacements.get(node).copied().flatten();
    let mut controls = std::mem::take(&mut graph[id].controls);
    for control in &mut controls {
        *control = match replacement(*control) {
            Some(Replacement::Twin(node) | Replacement::Constants(node)) => node,
            // These stay live when an output is dead, so only an `Identity` turns that into a dead
            // control edge.
            Some(Replacement::Tensor(input))
                if !matches!(graph[input.node].role(), Role::Switch | Role::Recv) =>
            {
                input.node
            }
            _ => *control,
        };
    }
    let node = &mut graph[id];
    for input in &mut node.inputs {
        *input = match replacement(input.node) {
            Some(Replacement::Twin(twin)) => Endpoint::new(twin, input.output),
            Some(Replacement::Tensor(tensor)) => tensor,
            Some(Replacement::Constants(first)) => Endpoint::new(first + input.output, 0),
            None => *input,
        };
    }
    controls.sort_unstable();
    controls.dedup();
    node.controls = controls;
}

/// Whether a node's outputs depend on nothing but its inputs' values and its attributes.
fn is_pure(graph: &Graph, id: NodeId) -> bool {
    let node = &graph[id];
    let reads_state = node.inputs.iter().any(|input| graph[input.node].is_ref_output(input.output))
        || node.op() != "Identity" && node.input_types().contains(&DType::Resource);
    let must_be_fed = node.op().starts_with("Placeholder") && node.inputs.is_empty();
    node.role() == Role::Compute
        && !node.signature().stateful
        && !reads_state
        && !must_be_fed
        && !is_root(node)
}

fn forward(graph: &Graph, id: NodeId) -> Option<Endpoint> {
    let node = &graph[id];
    let &input = node.inputs.first().filter(|_| node.op() == "Identity")?;
    let source = &graph[input.node];
    // A Merge tells the edges of a loop by their source.
    let is_movable = source.device == node.device && source.role() != Role::NextIteration;
    (node.controls.is_empty() && is_movable).then_some(input)
}

/// Adds constants for a node's outputs, if its inputs are constants. They inherit the control
/// inputs of all of these.
fn fold(
    graph: &mut Graph,
    id: NodeId,
    evaluate: &mut Evaluate<'_>,
    budget: &mut usize,
) -> Result<Option<NodeId>> {
    let node = &graph[id];
    let is_storable = |dtype: &DType| dtype.size().is_some() || *dtype == DType::String;
    if node.inputs.is_empty()
        || node.output_types().is_empty()
        || !node.output_types().iter().all(is_storable)
    {
        return Ok(None);
    }
    let value = |input: &Endpoint| {
        Some(&graph[input.node])
            .filter(|source| source.op() == "Const")?
            .attrs
            .get::<Tensor>("value")
            .ok()
    };
    let Some(inputs) = node.inputs.iter().map(value).collect::<Option<Vec<_>>>() else {
        return Ok(None);
    };
    let bytes = |tensors: &[Tensor]| tensors.iter().map(Tensor::byte_len).sum::<usize>();
    let limit = (bytes(&inputs) + MAX_GROWTH_BYTES).min(*budget);
    let Some(outputs) = evaluate(node, inputs).filter(|outputs| bytes(outputs) <= limit) else {
        return Ok(None);
    };
    if !outputs.iter().map(Tensor::dtype).eq(node.output_types().iter().copied()) {
        return Ok(None);
    }
    *budget -= bytes(&outputs);

    let mut controls = node.controls.clone();
    controls.extend(node.inputs.iter().flat_map(|input| &graph[input.node].controls));
    controls.sort_unstable();
    controls.dedup();
    let first = graph.nodes().len();
    let name = node.name.clone();
    let device = node.device.clone();
    for (index, value) in outputs.into_iter().enumerate() {
        let attrs = Attrs::new().with("dtype", value.dtype()).with("value", value);
        let constant = graph.add(
            format!("{name}/_folded_{index}"),
            primitive("Const").expect("a primitive"),
            &device,
            attrs,
            &[],
        )?;
        graph[constant].controls.clone_from(&controls);
    }
    Ok(Some(first))
}

/// The pure nodes so far, by a hash of all that decides their outputs.
#[derive(Default)]
struct Twins(HashMap<u64, NodeId>);

impl Twins {
    fn find_or_add(&mut self, graph: &Graph, id: NodeId) -> Option<NodeId> {
        let node = &graph[id];
        let mut hasher = FixedState::default().build_hasher();
        identity(node).hash(&mut hasher);
        for (_, attr) in declared(node) {
            hash_attr(attr, &mut hasher);
        }
        let first = *self.0.entry(hasher.finish()).or_insert(id);
        (first != id
            && identity(&graph[first]) == identity(node)
            && declared(&graph[first]).eq(declared(node)))
        .then_some(first)
    }
}

fn identity(node: &Node) -> (&str, &str, &[Endpoint], &[NodeId]) {
    (node.op(), &node.device, &node.inputs, &node.controls)
}

fn declared(node: &Node) -> impl Iterator<Item = (&str, &Attr)> {
    node.attrs.iter().filter(|(name, _)| !name.starts_with('_'))
}

/// Kinds that are left out only make unequal nodes collide.
fn hash_attr(attr: &Attr, hasher: &mut impl Hasher) {
    match attr {
        Attr::String(bytes) => bytes.hash(hasher),
        Attr::Int(value) => value.hash(hasher),
        Attr::Float(value) => value.to_bits().hash(hasher),
        Attr::Bool(value) => value.hash(hasher),
        Attr::Type(dtype) => dtype.hash(hasher),
        Attr::Shape(shape) => shape.hash(hasher),
        Attr::Tensor(tensor) => {
            (tensor.dims(), tensor.dtype().size().and_then(|_| tensor.as_bytes().ok()))
                .hash(hasher);
        }
        Attr::List(items) => items.iter().for_each(|item| hash_attr(item, hasher)),
        _ => {}
    }
}
