//! Folds biases, scales, sums and ReLUs into the product or convolution before them.
//!
//! A chain is followed while each node has just one user, so nothing else can see what disappears
//! and no cycle can form.

use rondel_graph::{Endpoint, Graph, Node, NodeId};

use super::{Passes, is_plain, users, wait_for};
use crate::support::prelude::*;

/// The op that a node becomes if it starts a chain.
fn fused_op(node: &Node) -> Option<&'static str> {
    match node.op() {
        "MatMul" => Some("_FusedMatMul"),
        "Conv2D" => Some("_FusedConv2D"),
        "DepthwiseConv2dNative" => Some("_FusedDepthwiseConv2dNative"),
        _ => None,
    }
}

/// The name of a node among `fused_ops`.
fn step(node: &Node) -> Option<&'static str> {
    let known = ["BiasAdd", "Add", "Mul", "Relu", "Relu6"];
    known.into_iter().find(|&name| name == node.op().trim_end_matches("V2"))
}

/// Whether a node can be a step that takes the result of `last`.
fn continues(graph: &Graph, node: &Node, last: NodeId) -> bool {
    let places = if node.op() == "BiasAdd" { &node.inputs[..1] } else { &node.inputs };
    step(node).is_some() && is_plain(graph, node) && places.contains(&Endpoint::new(last, 0))
}

pub(super) fn rewrite(passes: &Passes, graph: &mut Graph) -> Result<()> {
    if !graph.nodes().iter().any(|node| fused_op(node).is_some()) {
        return Ok(());
    }
    let users = users(graph);
    let mut taken = vec![false; users.len()];
    let mut kept = vec![true; users.len()];
    // Of two chains that meet in a sum, the later takes it, since the other's result is ready by
    // then.
    for head in graph.order()?.into_iter().rev() {
        let Some(op) = fused_op(&graph[head]).filter(|_| is_plain(graph, &graph[head])) else {
            continue;
        };
        let mut chain = vec![head];
        while let Some(&last) = chain.last()
            && let [next] = users[last][..]
            && !taken[next]
            && continues(graph, &graph[next], last)
        {
            chain.push(next);
        }
        if let [_, .., last] = chain[..] {
            for &id in &chain {
                taken[id] = true;
                kept[id] = id == last;
            }
            graph[last] = fused(passes, graph, op, &chain)?;
        }
    }
    graph.retain(&kept);
    Ok(())
}

/// One node that does what the chain does. It bears the name of the first, and knows those of the
/// others for errors.
fn fused(passes: &Passes, graph: &Graph, op: &str, chain: &[NodeId]) -> Result<Node> {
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
    let mut node = passes.node(op, head, attrs)?;
    wait_for(&mut node, chain.iter().flat_map(|&id| graph[id].controls.iter().copied()));
    node.inputs = inputs;
    Ok(node)
}
