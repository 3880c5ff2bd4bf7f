//! Writing graphs in Rust.

use std::fmt;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use rondel_tensor::{DType, PartialShape, Tensor};

use crate::{Attr, FunctionDef, GraphDef, NodeDef, Signature, TensorName};

/// The name of a tensor in a graph that is being built. It dereferences to text, for feeds and
/// fetches.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Output(String);

impl Output {
    /// The name of the node.
    pub fn node(&self) -> &str {
        TensorName::parse(&self.0).node
    }

    /// Another output of the same node.
    #[must_use]
    pub fn output(&self, index: usize) -> Self {
        Self(format!("{}:{index}", self.node()))
    }
}

impl std::ops::Deref for Output {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl AsRef<str> for Output {
    fn as_ref(&self) -> &str {
        self
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self)
    }
}

/// Builds a [`GraphDef`]. Type attributes that the inputs imply need not be given.
#[derive(Clone, Debug, Default)]
pub struct GraphBuilder {
    graph: GraphDef,
    /// The names in use, each with the last suffix that was put on it.
    names: HashMap<String, usize>,
    device: String,
}

impl GraphBuilder {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// Puts the nodes that follow on `device`, unless they name their own.
    pub fn on(&mut self, device: &str) -> &mut Self {
        self.device = device.into();
        self
    }

    /// Starts a node that runs an op, or calls a function, of this name.
    pub fn op(&mut self, op: &str) -> NodeBuilder<'_> {
        NodeBuilder {
            node: NodeDef { device: self.device.clone(), ..NodeDef::new(op, op) },
            builder: self,
        }
    }

    /// Adds a node with nothing but inputs.
    pub fn apply(&mut self, op: &str, inputs: &[&str]) -> Output {
        self.op(op).inputs(inputs).finish()
    }

    /// Adds a constant.
    pub fn constant(&mut self, value: impl Into<Tensor>) -> Output {
        let value = value.into();
        self.op("Const").attr("dtype", value.dtype()).attr("value", value).finish()
    }

    /// Adds a tensor that must be fed.
    pub fn placeholder(
        &mut self,
        name: &str,
        dtype: DType,
        shape: impl Into<PartialShape>,
    ) -> Output {
        self.op("Placeholder").name(name).attr("dtype", dtype).attr("shape", shape.into()).finish()
    }

    /// Adds a function to the library.
    pub fn define(&mut self, function: FunctionDef) {
        self.graph.library.insert(function.signature.name.clone(), Arc::new(function));
    }

    /// The graph.
    pub fn finish(self) -> GraphDef {
        self.graph
    }

    /// The nodes as the body of a function. They name its arguments as inputs, `results` are its
    /// outputs in order, and every node that nothing else uses runs in each call.
    pub fn into_function(
        self,
        signature: Signature,
        results: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> FunctionDef {
        let mut function = FunctionDef::new(signature);
        let names = function.signature.outputs.iter().map(|output| output.name.clone());
        function.returns =
            names.zip(results.into_iter().map(|result| result.as_ref().into())).collect();
        let inputs =
            self.graph.nodes.iter().flat_map(|node| &node.inputs).chain(function.returns.values());
        let used: HashSet<&str> =
            inputs.map(|input| TensorName::parse(input.trim_start_matches('^')).node).collect();
        let unused = self.graph.nodes.iter().filter(|node| !used.contains(&*node.name));
        function.control_returns = unused.map(|node| node.name.clone()).collect();
        function.nodes = self.graph.nodes;
        function
    }

    fn unique(&mut self, base: String) -> String {
        let mut name = base.clone();
        while self.names.contains_key(&name) {
            let suffix = self.names.entry(base.clone()).or_default();
            *suffix += 1;
            name = format!("{base}_{suffix}");
        }
        self.names.insert(name.clone(), 0);
        name
    }
}

/// Extends an existing graph.
impl From<GraphDef> for GraphBuilder {
    fn from(graph: GraphDef) -> Self {
        Self {
            names: graph.nodes.iter().map(|node| (node.name.clone(), 0)).collect(),
            graph,
            device: String::new(),
        }
    }
}

/// A node that [`GraphBuilder::op`] started.
#[must_use = "`finish` adds the node to the graph"]
pub struct NodeBuilder<'a> {
    builder: &'a mut GraphBuilder,
    node: NodeDef,
}

impl NodeBuilder<'_> {
    /// Names it; the default is the op's name. A name that is taken gets a suffix.
    pub fn name(mut self, name: &str) -> Self {
        self.node.name = name.into();
        self
    }

    /// Adds a data input.
    pub fn input(self, tensor: impl AsRef<str>) -> Self {
        self.inputs([tensor])
    }

    /// Adds data inputs.
    pub fn inputs(mut self, tensors: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.node.inputs.extend(tensors.into_iter().map(|tensor| tensor.as_ref().into()));
        self
    }

    /// Makes it wait for another node.
    pub fn after(mut self, node: impl AsRef<str>) -> Self {
        self.node.inputs.push(format!("^{}", TensorName::parse(node.as_ref()).node));
        self
    }

    /// Sets an attribute.
    pub fn attr(mut self, name: &str, value: impl Into<Attr>) -> Self {
        self.node.attrs.set(name, value);
        self
    }

    /// Asks for a device.
    pub fn device(mut self, device: &str) -> Self {
        self.node.device = device.into();
        self
    }

    /// Adds the node, and returns its first output.
    pub fn finish(self) -> Output {
        let Self { builder, mut node } = self;
        node.name = builder.unique(node.name);
        node.inputs.sort_by_key(|input| input.starts_with('^')); // TensorFlow wants control inputs last.
        let output = Output(node.name.clone());
        builder.graph.nodes.push(node);
        output
    }
}

impl fmt::Debug for NodeBuilder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NodeBuilder").field("node", &self.node).finish_non_exhaustive()
    }
}
