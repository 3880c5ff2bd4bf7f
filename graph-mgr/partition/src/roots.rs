//! The nodes that run for their own sake, and pruning to what they need.

use foldhash::HashMap;
use rondel_graph::{Node, NodeDef, Role, TensorName};

/// Marks a node that must run although nothing uses its outputs.
pub(crate) const TARGET: &str = "_target";

/// Whether a node runs for its own sake: a target, a fetch or a Send. A pass may drop any other
/// that these do not need.
pub fn is_root(node: &Node) -> bool {
    matches!(node.role(), Role::Retval | Role::Send) || node.attrs.raw(TARGET).is_some()
}

/// Makes a node run even if nothing uses its outputs.
pub fn make_root(node: &mut Node) {
    node.attrs.set(TARGET, true);
}

/// Drops the nodes that no root depends on.
pub(crate) fn prune(nodes: Vec<NodeDef>) -> Vec<NodeDef> {
    let ids: HashMap<&str, usize> =
        nodes.iter().enumerate().map(|(id, node)| (&*node.name, id)).collect();
    let is_root = |node: &NodeDef| {
        matches!(Role::of(&node.op), Role::Retval | Role::Send) || node.attrs.raw(TARGET).is_some()
    };
    let mut keep: Vec<bool> = nodes.iter().map(is_root).collect();
    let mut stack: Vec<usize> = (0..nodes.len()).filter(|&id| keep[id]).collect();
    while let Some(id) = stack.pop() {
        let sources = nodes[id]
            .inputs
            .iter()
            .filter_map(|input| ids.get(TensorName::parse(input.trim_start_matches('^')).node));
        stack.extend(sources.filter(|&&source| !std::mem::replace(&mut keep[source], true)));
    }
    nodes.into_iter().zip(keep).filter_map(|(node, keep)| keep.then_some(node)).collect()
}
