//! Hoists the products of a recurrent layer's inputs out of its loop, where they become one product
//! that reads the weights once. [Their kernels](crate::state::products) check that this was right.

use rondel_graph::{Attrs, Endpoint, Graph, NodeId, Role};

use super::{Passes, is_plain};
use crate::support::prelude::*;

/// The `Enter` from which a tensor comes, if it is the same in all iterations of its loop.
fn invariant(graph: &Graph, mut tensor: Endpoint) -> Option<NodeId> {
    while graph[tensor.node].op() == "Identity" {
        tensor = graph[tensor.node].inputs[0];
    }
    let source = &graph[tensor.node];
    let is_constant = source.role() == Role::Enter && source.attrs.get("is_constant").ok()?;
    (is_constant && !source.is_ref_output(0)).then_some(tensor.node)
}

/// A product in a loop of an item of a list with weights.
struct Candidate {
    /// The `Enter` of the list.
    list: NodeId,
    /// The `Enter` of the weights, or of their variable.
    weights: NodeId,
    index: Endpoint,
}

impl Candidate {
    fn at(graph: &Graph, id: NodeId) -> Option<Self> {
        let node =
            Some(&graph[id]).filter(|node| node.op() == "MatMul" && is_plain(graph, node))?;
        let is_transposed = |name| node.attrs.get(name).unwrap_or(true);
        let item = &graph[node.inputs[0].node];
        if is_transposed("transpose_a") || is_transposed("transpose_b") {
            return None;
        }
        let list =
            invariant(graph, *item.inputs.first().filter(|_| item.op() == "TensorListGetItem")?)?;
        let weights = match &graph[node.inputs[1].node] {
            read if read.op() == "ReadVariableOp" => invariant(graph, read.inputs[0])?,
            _ => invariant(graph, node.inputs[1])?,
        };
        Some(Self { list, weights, index: item.inputs[1] })
    }
}

pub(super) fn rewrite(passes: &Passes, graph: &mut Graph) -> Result<()> {
    for id in graph.ids() {
        let Some(Candidate { list, weights, index }) = Candidate::at(graph, id) else { continue };
        let name = graph[id].name.clone();
        let outside = [list, weights].map(|enter| graph[enter].inputs[0]);
        let attrs = Attrs::new().with("T", graph.dtype(outside[1]));
        let mut products = passes.node("_ListProducts", &graph[id], attrs)?;
        products.name = format!("{name}/_hoisted");
        products.inputs.extend(outside);

        let mut enter = graph[list].clone();
        enter.name = format!("{name}/_enter");
        enter.inputs[0] = Endpoint::new(graph.push(products), 0);
        let entered = Endpoint::new(graph.push(enter), 0);

        let mut product = passes.node("_HoistedMatMul", &graph[id], Attrs::new())?;
        product.inputs.extend(graph[id].inputs.iter().copied().chain([entered, index]));
        product.controls.clone_from(&graph[id].controls);
        graph[id] = product;
    }
    Ok(())
}
