//! Updates of some rows of a variable, as the gradient of an embedding makes.
//!
//! Each replica has its own indices, so nothing can be added element by element. Instead all get
//! the indices and the values of all, joined, and apply them alike. A gradient's values are first
//! weighted, since each replica has differentiated the mean over its own rows.

use foldhash::HashMap;
use rondel_graph::{Endpoint, Graph, NodeId};
use rondel_status::{Result, ensure};

use crate::editor::{Editor, Exchange};
use crate::spread::{Analysis, Spread, is_in_backward_pass};
use crate::template::ADVICE;
use crate::writes::Write;

/// Joins each sparse gradient where an optimiser adds up the values of its repeated indices, which
/// must see those of the whole batch. Returns whether there was any.
pub fn join_before_merging_repeats(editor: &mut Editor<'_>, analysis: &Analysis) -> Result<bool> {
    let graph = &editor.graph;
    let mut users = HashMap::<NodeId, Vec<NodeId>>::default();
    for id in graph.ids() {
        for input in &graph[id].inputs {
            if graph[input.node].op() == "Unique" && input.output == 1 {
                users.entry(input.node).or_default().push(id);
            }
        }
    }
    let sums_gradient = |&id: &NodeId| {
        let node = &graph[id];
        node.op() == "UnsortedSegmentSum"
            && !is_in_backward_pass(node)
            && analysis.origin(node.inputs[0]).has_own_gradient
            && !analysis.origin(node.inputs[0]).follows_mark
    };
    let mut merges = Vec::from_iter(users);
    merges.retain(|(_, sums)| sums.iter().all(sums_gradient));
    merges.sort_unstable();

    for (unique, sums) in &merges {
        let indices = editor.graph[*unique].inputs[0];
        editor.graph[*unique].inputs[0] = editor.exchange(indices, Exchange::JoinInAll)?;
        for &sum in sums {
            let values = editor.weigh(editor.graph[sum].inputs[0])?;
            editor.graph[sum].inputs[0] = editor.exchange(values, Exchange::JoinInAll)?;
        }
    }
    Ok(!merges.is_empty())
}

/// The indices and the values of all replicas, for a write that has them at these inputs.
pub fn join_update(
    editor: &mut Editor<'_>,
    analysis: &Analysis,
    id: NodeId,
    indices: usize,
    values: usize,
) -> Result<[Endpoint; 2]> {
    let node = &editor.graph[id];
    let indices = node.inputs[indices];
    let mut values = node.inputs[values];
    let origin = analysis.origin(values);
    ensure!(
        !origin.follows_mark,
        InvalidArgument,
        "{node} gets averaged values, but each replica's own indices; pass a sparse gradient \
         through the mark as it is, not its `values`"
    );
    let is_gradient = matches!(Write::of(node), Some(Write::Apply { .. }))
        || is_scaled_gradient(&editor.graph, analysis, values);
    ensure!(
        is_gradient || !origin.has_own_gradient,
        InvalidArgument,
        "{node} writes a value that comes from a replica's own gradient; {ADVICE}"
    );
    let is_one_value_for_all =
        origin.spread == Spread::Same && analysis.rows.rank(values) == Some(0);
    if is_gradient {
        values = editor.weigh(values)?;
    }
    if !is_one_value_for_all {
        values = editor.exchange(values, Exchange::JoinInAll)?;
    }
    Ok([editor.exchange(indices, Exchange::JoinInAll)?, values])
}

/// Whether `tensor` is a gradient times something that all replicas share, as in plain descent.
pub fn is_scaled_gradient(graph: &Graph, analysis: &Analysis, mut tensor: Endpoint) -> bool {
    loop {
        let node = &graph[tensor.node];
        if is_in_backward_pass(node) {
            return true;
        }
        let differs = |input: &&Endpoint| analysis.spread(**input) != Spread::Same;
        let differing = Vec::from_iter(node.inputs.iter().filter(differs));
        tensor = match (node.op(), &differing[..]) {
            ("Mul" | "Neg" | "Cast" | "Identity", [only]) => **only,
            // The lookups of one table, whose gradients are joined outside the backward pass.
            ("ConcatV2", [first, ..]) => **first,
            _ => return false,
        };
    }
}
