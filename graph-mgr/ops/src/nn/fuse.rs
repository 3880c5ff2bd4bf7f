//! The CPU's rewrite, which folds elementwise nodes into the product or convolution before them.
//!
//! A chain is followed while each node has just one user, so nothing else can see what disappears
//! and no cycle can form. The fused node does the same arithmetic in the same order.

use std::sync::Arc;

use rondel_device::Device;
use rondel_graph::{Endpoint, Graph, Node, NodeId, Signature, Signatures};
use rondel_kernel::Rewrite;

use crate::support::prelude::*;

/// Each op that can start a chain, with its fused form.
struct Fuse(Vec<(&'static str, Arc<Signature>)>);

pub(crate) fn define(ops: &mut Registry) {
    let fused = |op| Some((op, ops.signature(&format!("_Fused{op}"))?.clone()));
    let fuse =
        Fuse(["MatMul", "Conv2D", "DepthwiseConv2dNative"].into_iter().filter_map(fused).collect());
    ops.add_rewrite("CPU", fuse);
}

/// The name of a node among `fused_ops`.
fn step(node: &Node) -> Option<&'static str> {
    let known = ["BiasAdd", "Add", "Mul", "Relu", "Relu6"];
    known.into_iter().find(|&name| name == node.op().trim_end_matches("V2"))
}

/// Whether a node computes in `f32` with its channels last, and does not care when it reads its
/// inputs.
fn is_plain(graph: &Graph, node: &Node) -> bool {
    let reads_variable =
        node.inputs.iter().any(|input| graph[input.node].is_ref_output(input.output));
    node.output_types() == [DType::F32]
        && node.attrs.get("data_format").unwrap_or("NHWC") == "NHWC"
        && !reads_variable
}

impl Rewrite for Fuse {
    fn rewrite(&self, _: &Device, graph: &mut Graph) -> Result<()> {
        let starts =
            |node: &Node| self.0.iter().find(|(op, _)| *op == node.op()).map(|(_, fused)| fused);
        if !graph.nodes().iter().any(|node| starts(node).is_some()) {
            return Ok(());
        }
        // For each node, how many edges leave it and where the last one leads.
        let mut users: Vec<(usize, NodeId)> = vec![(0, 0); graph.nodes().len()];
        for id in graph.ids() {
            for from in graph[id].predecessors() {
                users[from] = (users[from].0 + 1, id);
            }
        }
        let mut taken = vec![false; users.len()];
        let mut kept = vec![true; users.len()];
        // Of two chains that meet in a sum, the later takes it, since the other's result is ready
        // by then.
        for head in graph.order()?.into_iter().rev() {
            let Some(signature) =
                starts(&graph[head]).filter(|_| !taken[head] && is_plain(graph, &graph[head]))
            else {
                continue;
            };
            let mut chain = vec![head];
            while let Some(&last) = chain.last()
                && let (1, next) = users[last]
                && !taken[next]
                && step(&graph[next]).is_some()
                && is_plain(graph, &graph[next])
                && graph[next].inputs
                    [..if graph[next].op() == "BiasAdd" { 1 } else { graph[next].inputs.len() }]
                    .contains(&Endpoint::new(last, 0))
            {
                chain.push(next);
            }
            if let [_, .., last] = chain[..] {
                chain.iter().for_each(|&id| (taken[id], kept[id]) = (true, id == last));
                graph[last] = fused(graph, signature, &chain)?;
            }
        }
        graph.retain(&kept);
        Ok(())
    }
}

/// One node that does what the chain does. It bears the name of the first, and knows those of the
/// others for errors.
fn fused(graph: &Graph, signature: &Arc<Signature>, chain: &[NodeId]) -> Result<Node> {
    let head = &graph[chain[0]];
    let rest = chain[1..].iter().map(|&id| &graph[id]);
    let mut inputs = head.inputs.clone();
    for pair in chain.windows(2) {
        inputs.extend(graph[pair[1]].inputs.iter().copied().filter(|input| input.node != pair[0]));
    }
    let attrs = (head.attrs.clone())
        .with("fused_ops", Vec::from_iter(rest.clone().filter_map(step)))
        .with("_fused_nodes", Vec::from_iter(rest.map(Node::to_string)))
        .with("num_args", inputs.len() - 2)
        .with("num_host_args", 0)
        .with("TArgs", vec![DType::F32; inputs.len() - 2]);
    let mut node = Node::new(head.name.clone(), signature.clone(), attrs, &[])?;
    node.controls = chain.iter().flat_map(|&id| graph[id].controls.iter().copied()).collect();
    node.controls.sort_unstable();
    node.controls.dedup();
    node.device = head.device.clone();
    node.inputs = inputs;
    Ok(node)
}
