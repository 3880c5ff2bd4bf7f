//! Replaces calls by their bodies, and If, Case and While by Switch, Merge and frames.
//!
//! After this pass there are no functions, so one placer, one partitioner and one executor serve
//! them all, across devices too. A call `n` leaves a `NoOp` called `n` for control edges, and
//! `n/_out_<k>` for each output. Every name that is made here has a part that starts with an
//! underscore, which TensorFlow's names never do.

mod body;
mod limits;
mod lower;

use foldhash::HashSet;
pub use limits::{MAX_CALL_DEPTH, MAX_INLINED_NODES};
use rondel_graph::{Attr, FunctionRef, Library, NodeDef, Role, Signatures, TensorName};
use rondel_status::{Result, ResultExt};

use crate::roots::prune;

/// The ways in which a node can use the library.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    /// The node's op is the function.
    Direct,
    Call,
    If,
    Case,
    While,
}

impl Use {
    fn of(op: &str, library: &Library) -> Option<Self> {
        match op {
            "PartitionedCall" | "StatefulPartitionedCall" => Some(Self::Call),
            "If" | "StatelessIf" => Some(Self::If),
            "Case" | "StatelessCase" => Some(Self::Case),
            "While" | "StatelessWhile" => Some(Self::While),
            _ => library.contains_key(op).then_some(Self::Direct),
        }
    }
}

/// Whether a node with this op is a call, a conditional or a loop, which inlining replaces. It then
/// needs no kernel.
pub fn is_inlined(op: &str, library: &Library) -> bool {
    Use::of(op, library).is_some()
}

struct Inliner<'a> {
    library: &'a Library,
    ops: &'a dyn Signatures,
    nodes: Vec<NodeDef>,
    /// The most that `nodes` may grow to.
    limit: usize,
}

/// What surrounds a list of nodes.
#[derive(Clone, Default)]
struct Scope {
    /// A node that is live, in the right frame, exactly when the list should run. Nodes without
    /// inputs hang on it.
    pivot: Option<String>,
    depth: usize,
}

/// Expands every use of the library in `nodes`, and drops what turns out to be unused.
pub(crate) fn inline(
    mut nodes: Vec<NodeDef>,
    library: &Library,
    ops: &dyn Signatures,
) -> Result<Vec<NodeDef>> {
    let mut inliner =
        Inliner { library, ops, nodes: Vec::new(), limit: nodes.len() + MAX_INLINED_NODES };
    let callers: HashSet<String> = nodes
        .iter()
        .filter(|node| inliner.use_of(node).is_some())
        .map(|node| node.name.clone())
        .collect();
    if callers.is_empty() {
        return Ok(nodes);
    }
    limits::check(&inliner, &nodes)?;
    for input in nodes.iter_mut().flat_map(|node| &mut node.inputs) {
        let tensor = TensorName::parse(input);
        if callers.contains(tensor.node) {
            *input = output_name(tensor.node, tensor.output);
        }
    }
    inliner.expand(nodes, &Scope::default())?;
    Ok(prune(inliner.nodes))
}

fn output_name(caller: &str, index: usize) -> String {
    format!("{caller}/_out_{index}")
}

impl Inliner<'_> {
    fn use_of(&self, node: &NodeDef) -> Option<Use> {
        Use::of(&node.op, self.library)
    }

    /// The functions that a node uses: the callee, the branches by index, or the condition and the
    /// body.
    fn functions(&self, node: &NodeDef, how: Use) -> Result<Vec<FunctionRef>> {
        let named = |names: &[&str]| {
            names.iter().map(|name| node.attrs.get::<&FunctionRef>(name).cloned()).collect()
        };
        match how {
            Use::Direct => {
                Ok(vec![FunctionRef { name: node.op.clone(), attrs: node.attrs.clone() }])
            }
            Use::Call => named(&["f"]),
            Use::If => named(&["else_branch", "then_branch"]),
            Use::Case => {
                Ok(node.attrs.get::<Vec<&FunctionRef>>("branches")?.into_iter().cloned().collect())
            }
            Use::While => named(&["cond", "body"]),
        }
    }

    /// Adds `nodes`, whose names are final, expanding those that use the library.
    fn expand(&mut self, nodes: Vec<NodeDef>, scope: &Scope) -> Result<()> {
        // Only these make some tensors dead while others of the same scope are live.
        let is_mixed =
            nodes.iter().any(|node| matches!(Role::of(&node.op), Role::Switch | Role::Recv));
        for node in nodes {
            match self.use_of(&node) {
                None => self.nodes.push(node),
                Some(how) if scope.depth > 0 => self.lower(&node, how, scope, is_mixed)?,
                Some(how) => self
                    .lower(&node, how, scope, is_mixed)
                    .context(|| format!("node '{}' ({})", node.name, node.op))?,
            }
        }
        Ok(())
    }

    /// Adds a node that serves `caller`, and returns its name. It asks for no device, so it follows
    /// its inputs.
    fn glue(
        &mut self,
        caller: &NodeDef,
        suffix: impl std::fmt::Display,
        op: &str,
        inputs: impl IntoIterator<Item = String>,
    ) -> String {
        let mut node = NodeDef::new(format!("{}/_{suffix}", caller.name), op);
        node.inputs.extend(inputs);
        self.nodes.push(node);
        self.nodes[self.nodes.len() - 1].name.clone()
    }

    /// Sets an attribute of the node that was added last.
    fn set(&mut self, name: &str, value: impl Into<Attr>) {
        self.nodes.last_mut().expect("a node was just added").attrs.set(name, value);
    }
}

/// A control input on the node behind a tensor.
fn after(tensor: &str) -> String {
    format!("^{}", TensorName::parse(tensor).node)
}
