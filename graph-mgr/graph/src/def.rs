//! Graphs as they are written: by name, and unchecked.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::{Attrs, Signature};

/// Functions by name.
pub type Library = BTreeMap<String, Arc<FunctionDef>>;

/// A graph as TensorFlow's `GraphDef` holds it. Nodes may come in any order.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct GraphDef {
    /// The nodes.
    pub nodes: Vec<NodeDef>,
    /// The functions that nodes may call.
    pub library: Library,
}

/// A node of a [`GraphDef`] or a [`FunctionDef`].
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct NodeDef {
    /// The name, unique in its graph.
    pub name: String,
    /// The name of an op, or of a function in the library.
    pub op: String,
    /// `node` or `node:output` for data and `^node` for control. In a function, data is `argument`
    /// or `node:output_name:index`.
    pub inputs: Vec<String>,
    /// A full or partial device name, or nothing.
    pub device: String,
    /// The attributes. Those at their default may be left out, and so may types that the inputs
    /// show.
    pub attrs: Attrs,
}

impl NodeDef {
    /// A node with no inputs, device or attributes.
    pub fn new(name: impl Into<String>, op: impl Into<String>) -> Self {
        Self { name: name.into(), op: op.into(), ..Self::default() }
    }

    /// Whether it declares a variable, of the resource or the reference kind.
    pub fn is_variable(&self) -> bool {
        matches!(&*self.op, "VarHandleOp" | "VariableV2" | "Variable")
    }

    /// The names of the nodes that its data and control inputs come from.
    pub fn input_nodes(&self) -> impl Iterator<Item = &str> {
        self.inputs.iter().map(|input| TensorName::parse(input.trim_start_matches('^')).node)
    }
}

/// A function: a graph with arguments and results.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct FunctionDef {
    /// The name, the arguments, the results and the attributes.
    pub signature: Signature,
    /// The body.
    pub nodes: Vec<NodeDef>,
    /// For each result's name, the tensor that it returns, written like an input of the body.
    pub returns: BTreeMap<String, String>,
    /// The nodes that every call runs, even if no result depends on them.
    pub control_returns: Vec<String>,
}

impl FunctionDef {
    /// A function with an empty body.
    pub fn new(signature: Signature) -> Self {
        Self { signature, nodes: Vec::new(), returns: BTreeMap::new(), control_returns: Vec::new() }
    }
}

/// One output of a node, by name. `x` and `x:0` are the same tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorName<'a> {
    /// The node's name.
    pub node: &'a str,
    /// The position among its outputs.
    pub output: usize,
}

impl<'a> TensorName<'a> {
    /// Splits `node:output`. Text without such an ending names the first output of a node.
    pub fn parse(text: &'a str) -> Self {
        let split = text
            .rsplit_once(':')
            .filter(|(_, digits)| digits.bytes().all(|byte| byte.is_ascii_digit()));
        split
            .and_then(|(node, digits)| Some(Self { node, output: digits.parse().ok()? }))
            .unwrap_or(Self { node: text, output: 0 })
    }
}

impl fmt::Display for TensorName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.node, self.output)
    }
}
