//! Graphs whose edges are indices and whose types are checked.

use std::fmt;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use rondel_status::{Result, ResultExt, bail, ensure};
use rondel_tensor::DType;
use smallvec::SmallVec;

use crate::{Arg, Attr, Attrs, Role, Signature};

const REPLICA: &str = "_replica";

/// A node's position in its [`Graph`].
pub type NodeId = usize;

/// One output of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Endpoint {
    /// The node.
    pub node: NodeId,
    /// The position among its outputs.
    pub output: usize,
}

impl Endpoint {
    /// Output number `output` of `node`.
    pub const fn new(node: NodeId, output: usize) -> Self {
        Self { node, output }
    }
}

/// A node of a [`Graph`]. Passes may rewire it, as long as the types of its inputs stay.
#[derive(Clone, Debug)]
pub struct Node {
    /// The name.
    pub name: String,
    /// The device that it asks for or, after placement, that it has.
    pub device: Arc<str>,
    /// Where its data comes from.
    pub inputs: SmallVec<[Endpoint; 2]>,
    /// The nodes that it must run after.
    pub controls: Vec<NodeId>,
    /// The attributes, with the defaults filled in.
    pub attrs: Attrs,
    signature: Arc<Signature>,
    role: Role,
    input_types: SmallVec<[DType; 8]>,
    output_types: SmallVec<[DType; 8]>,
}

impl Node {
    /// A node with no edges yet, whose missing attributes are inferred from `input_types` or take
    /// their defaults.
    pub fn new(
        name: String,
        signature: Arc<Signature>,
        mut attrs: Attrs,
        input_types: &[DType],
    ) -> Result<Self> {
        signature.infer(&mut attrs, input_types);
        signature.fill_defaults(&mut attrs);
        let types = |args: &[Arg]| {
            let mut types = SmallVec::new();
            args.iter().try_for_each(|arg| arg.extend_types(&attrs, &mut types)).map(|()| types)
        };
        let context = || format!("node '{name}' ({})", signature.name);
        let input_types = types(&signature.inputs).context(context)?;
        let output_types = types(&signature.outputs).context(context)?;
        let role = Role::of(&signature.name);
        let device = Arc::default();
        let inputs = SmallVec::new();
        let controls = Vec::new();
        Ok(Self {
            name,
            device,
            inputs,
            controls,
            attrs,
            signature,
            role,
            input_types,
            output_types,
        })
    }

    /// The name of its op.
    pub fn op(&self) -> &str {
        &self.signature.name
    }

    /// The signature of its op.
    pub fn signature(&self) -> &Arc<Signature> {
        &self.signature
    }

    /// What it means for the flow of control.
    pub fn role(&self) -> Role {
        self.role
    }

    /// The type of each input.
    pub fn input_types(&self) -> &[DType] {
        &self.input_types
    }

    /// The type of each output.
    pub fn output_types(&self) -> &[DType] {
        &self.output_types
    }

    /// Whether an input takes a reference to a variable, not a value.
    pub fn is_ref_input(&self, index: usize) -> bool {
        self.is_ref(&self.signature.inputs, index)
    }

    /// Whether an output gives a reference to a variable, not a value.
    pub fn is_ref_output(&self, index: usize) -> bool {
        self.is_ref(&self.signature.outputs, index)
    }

    /// The nodes that it waits for, through data and control edges.
    pub fn predecessors(&self) -> impl Iterator<Item = NodeId> + '_ {
        self.inputs.iter().map(|input| input.node).chain(self.controls.iter().copied())
    }

    /// The replica that it runs in, if it must differ from its copies in the others, as a random
    /// op must.
    pub fn replica(&self) -> Option<usize> {
        self.attrs.optional(REPLICA).ok()?
    }

    /// Sets the [`replica`](Self::replica).
    pub fn set_replica(&mut self, replica: usize) {
        self.attrs.set(REPLICA, replica);
    }

    fn is_ref(&self, args: &[Arg], index: usize) -> bool {
        let mut end = 0;
        let reaches = |arg: &&Arg| {
            end += arg.len(&self.attrs).unwrap_or(0);
            index < end
        };
        args.iter().any(|arg| arg.is_ref) && args.iter().find(reaches).is_some_and(|arg| arg.is_ref)
    }
}

/// Prints `node 'name' (Op)`, as errors name it.
impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node '{}' ({})", self.name, self.op())
    }
}

/// A dataflow graph. Its only cycles are loops, which close through a `NextIteration`.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    nodes: Vec<Node>,
}

impl Graph {
    /// The most nodes in one graph, after functions are inlined.
    pub const MAX_NODES: usize = 1 << 22;

    /// The nodes, by id.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Takes the graph apart.
    pub fn into_nodes(self) -> Vec<Node> {
        self.nodes
    }

    /// The ids of the nodes.
    pub fn ids(&self) -> std::ops::Range<NodeId> {
        0..self.nodes.len()
    }

    /// The type of a tensor.
    pub fn dtype(&self, tensor: Endpoint) -> DType {
        self[tensor.node].output_types[tensor.output]
    }

    /// Appends a node as it is.
    pub fn push(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    /// Appends a node on `device` that takes `inputs`, and checks it.
    pub fn add(
        &mut self,
        name: String,
        op: &Arc<Signature>,
        device: &Arc<str>,
        attrs: Attrs,
        inputs: &[Endpoint],
    ) -> Result<NodeId> {
        let types: SmallVec<[DType; 8]> = inputs.iter().map(|&input| self.dtype(input)).collect();
        let node = Node {
            device: device.clone(),
            inputs: inputs.into(),
            ..Node::new(name, op.clone(), attrs, &types)?
        };
        self.check(&node)?;
        Ok(self.push(node))
    }

    /// Checks that a node's inputs are as many, and of the types, that its signature and attributes
    /// say.
    pub(crate) fn check(&self, node: &Node) -> Result<()> {
        let given = node.inputs.len();
        let wanted = node.input_types.len();
        ensure!(given == wanted, InvalidArgument, "{node} takes {wanted} inputs, but has {given}");
        for (index, (input, wanted)) in node.inputs.iter().zip(&node.input_types).enumerate() {
            let source = &self[input.node];
            let output = input.output;
            let Some(given) = source.output_types.get(output) else {
                let count = source.output_types.len();
                bail!(
                    InvalidArgument,
                    "{node} reads output {output} of {source}, which has {count}"
                );
            };
            ensure!(
                given == wanted,
                InvalidArgument,
                "input {index} of {node} must be {wanted}, but {source} gives {given}"
            );
            let has_ref = !node.is_ref_input(index) || source.is_ref_output(output);
            ensure!(
                has_ref,
                InvalidArgument,
                "input {index} of {node} must be a variable, but {source} gives a value"
            );
        }
        for spec in &node.signature.attrs {
            match node.attrs.raw(&spec.name) {
                None => bail!(InvalidArgument, "{node} lacks the attribute '{}'", spec.name),
                Some(Attr::Invalid(cause)) => return Err(cause.clone().context(node)),
                Some(_) => {}
            }
        }
        Ok(())
    }

    /// The nodes in an order in which each follows its inputs, leaving aside the edges that close
    /// loops.
    pub fn order(&self) -> Result<Vec<NodeId>> {
        let forward =
            |id: NodeId| self[id].predecessors().filter(move |&from| !self.closes_loop(from, id));
        topological(self.nodes.len(), forward, |id| &self[id].name)
    }

    /// Whether an edge between these nodes leads into the next iteration of a loop.
    pub fn closes_loop(&self, from: NodeId, to: NodeId) -> bool {
        self[from].role == Role::NextIteration && self[to].role == Role::Merge
    }

    /// Drops the nodes that no root depends on. The others keep their order.
    pub fn prune(&mut self, is_root: impl Fn(&Node) -> bool) {
        let mut keep: Vec<bool> = self.nodes.iter().map(is_root).collect();
        let mut stack: Vec<NodeId> = self.ids().filter(|&id| keep[id]).collect();
        while let Some(id) = stack.pop() {
            stack.extend(
                self[id].predecessors().filter(|&from| !std::mem::replace(&mut keep[from], true)),
            );
        }
        self.retain(&keep);
    }

    /// Drops the nodes that are not marked. No marked node may depend on one of those.
    pub fn retain(&mut self, keep: &[bool]) {
        let count_before = |count: &mut usize, &kept: &bool| {
            Some(std::mem::replace(count, *count + usize::from(kept)))
        };
        let new_ids: Vec<NodeId> = keep.iter().scan(0, count_before).collect();
        let mut keep = keep.iter().copied();
        self.nodes.retain(|_| keep.next() == Some(true));
        for node in &mut self.nodes {
            for input in &mut node.inputs {
                input.node = new_ids[input.node];
            }
            for control in &mut node.controls {
                *control = new_ids[*control];
            }
        }
    }
}

impl FromIterator<Node> for Graph {
    fn from_iter<I: IntoIterator<Item = Node>>(nodes: I) -> Self {
        Self { nodes: nodes.into_iter().collect() }
    }
}

impl Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id]
    }
}

impl IndexMut<NodeId> for Graph {
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id]
    }
}

/// A depth-first post-order on a stack of its own, so depth costs no recursion. Sorted input stays
/// as it is.
pub(crate) fn topological<'a, P: Iterator<Item = NodeId>>(
    count: usize,
    predecessors: impl Fn(NodeId) -> P,
    name: impl Fn(NodeId) -> &'a str,
) -> Result<Vec<NodeId>> {
    #[derive(Clone, Copy, PartialEq)]
    enum Mark {
        New,
        Open,
        Done,
    }
    let mut marks = vec![Mark::New; count];
    let mut order = Vec::with_capacity(count);
    let mut stack = Vec::new();
    for root in 0..count {
        let mut next = Some(root);
        loop {
            match next.map(|id| (id, marks[id])) {
                Some((id, Mark::New)) => {
                    marks[id] = Mark::Open;
                    stack.push((id, predecessors(id)));
                }
                Some((id, Mark::Open)) => {
                    let cycle = stack.iter().map(|(id, _)| *id).skip_while(|&other| other != id);
                    let names: Vec<_> = cycle.take(8).map(|id| format!("'{}'", name(id))).collect();
                    bail!(
                        InvalidArgument,
                        "the graph has a cycle that is not a loop, through {}",
                        names.join(", ")
                    );
                }
                Some((_, Mark::Done)) => {}
                None => {
                    let (id, _) = stack.pop().expect("a node has run out of predecessors");
                    marks[id] = Mark::Done;
                    order.push(id);
                }
            }
            let Some((_, rest)) = stack.last_mut() else { break };
            next = rest.next();
        }
    }
    Ok(order)
}
