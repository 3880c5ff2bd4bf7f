//! The CPU's rewrites of a partition, which trade several nodes for one kernel. Each does the
//! arithmetic of those nodes in their order, so no result changes.

mod epilogues;
mod formulas;
mod hoist;
mod margins;
mod reads;

use std::sync::Arc;

use rondel_device::Device;
use rondel_graph::{Endpoint, Graph, Node, NodeId, Signature, Signatures};
use rondel_kernel::Rewrite;
use smallvec::SmallVec;

use crate::support::prelude::*;

/// The signatures of the nodes that the passes make.
struct Passes(Vec<Arc<Signature>>);

pub(crate) fn define(ops: &mut Registry) {
    let made = [
        "_FusedMatMul",
        "_FusedConv2D",
        "_FusedDepthwiseConv2dNative",
        "_Formula",
        "_ListProducts",
        "_HoistedMatMul",
        "_ReadNamedVariable",
    ];
    let signature = |op| ops.signature(op).expect("the ops are defined first").clone();
    let passes = Passes(made.map(signature).into());
    ops.add_rewrite("CPU", passes);
}

impl Passes {
    fn signature(&self, op: &str) -> Option<&Arc<Signature>> {
        self.0.iter().find(|signature| *signature.name == *op)
    }

    /// A node with the name and the device of `like`, and no edges yet.
    fn node(&self, op: &str, like: &Node, attrs: rondel_graph::Attrs) -> Result<Node> {
        let signature = self.signature(op).expect("an op that is listed above").clone();
        let mut node = Node::new(like.name.clone(), signature, attrs, &[])?;
        node.device = like.device.clone();
        Ok(node)
    }
}

impl Rewrite for Passes {
    fn rewrite(&self, _: &Device, graph: &mut Graph) -> Result<()> {
        hoist::rewrite(self, graph)?;
        reads::rewrite(self, graph)?;
        margins::rewrite(graph);
        epilogues::rewrite(self, graph)?;
        formulas::rewrite(self, graph)
    }
}

/// For each node, where its edges lead, once for each edge.
fn users(graph: &Graph) -> Vec<SmallVec<[NodeId; 2]>> {
    let mut users = vec![SmallVec::new(); graph.nodes().len()];
    for id in graph.ids() {
        for from in graph[id].predecessors() {
            users[from].push(id);
        }
    }
    users
}

/// Whether a node takes and gives `f32` with its channels last, and does not care when it reads its
/// inputs.
fn is_plain(graph: &Graph, node: &Node) -> bool {
    let reads_variable =
        node.inputs.iter().any(|input| graph[input.node].is_ref_output(input.output));
    node.output_types().iter().all(|&dtype| dtype == DType::F32)
        && node.input_types().first() == Some(&DType::F32)
        && node.attrs.get("data_format").unwrap_or("NHWC") == "NHWC"
        && !reads_variable
}

/// The value of a tensor, if it is a constant.
fn constant(graph: &Graph, tensor: Endpoint) -> Option<Tensor> {
    Some(&graph[tensor.node]).filter(|source| source.op() == "Const")?.attrs.get("value").ok()
}

/// The shape and the integers of a tensor, if it is a constant.
fn constant_ints(graph: &Graph, tensor: Endpoint) -> Option<(Shape, Vec<i64>)> {
    let value = constant(graph, tensor)?;
    Some((value.shape().clone(), args::Ints::of(&value).ok()?.iter().collect()))
}

/// Adds control inputs to a node, each once.
fn wait_for(node: &mut Node, controls: impl IntoIterator<Item = NodeId>) {
    node.controls.extend(controls);
    node.controls.sort_unstable();
    node.controls.dedup();
}
