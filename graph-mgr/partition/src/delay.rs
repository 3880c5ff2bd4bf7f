//! Starting Recvs late, so that received tensors wait in the receiver's memory for less time.

use rondel_graph::{Attrs, Graph, NodeId, Role, primitive};
use rondel_status::Result;

/// Makes each Recv of a partition wait for the last node that all its consumers wait for anyway.
///
/// No consumer gains a dependency that it did not have, so this cannot cause a deadlock.
pub fn delay_recvs(graph: &mut Graph) -> Result<()> {
    let mut rank = vec![0; graph.nodes().len()];
    for (position, id) in graph.order()?.into_iter().enumerate() {
        rank[id] = position;
    }

    // For each Recv, the candidates that all its consumers so far have in common.
    let mut gates: Vec<Option<Vec<NodeId>>> = vec![None; rank.len()];
    for node in graph.nodes() {
        // Only a node that fires once in every iteration, after some work, is a useful gate. A
        // Merge waits for none.
        let is_gate = |&from: &NodeId| {
            let does_work =
                graph[from].role() == Role::Compute && graph[from].predecessors().next().is_some();
            does_work && node.role() != Role::Merge
        };
        let candidates: Vec<NodeId> =
            node.predecessors().filter(is_gate).take(MAX_CANDIDATES).collect();
        for recv in node.predecessors().filter(|&from| graph[from].role() == Role::Recv) {
            gates[recv]
                .get_or_insert_with(|| candidates.clone())
                .retain(|gate| candidates.contains(gate));
        }
    }
    for (recv, candidates) in gates.into_iter().enumerate() {
        if let Some(gate) = candidates.into_iter().flatten().max_by_key(|&gate| rank[gate]) {
            // The gate may be dead, and the Recv must not die of that.
            let name = format!("{}/_delay", graph[recv].name);
            let device = graph[recv].device.clone();
            let trigger = graph.add(
                name,
                primitive("ControlTrigger").expect("a primitive"),
                &device,
                Attrs::new(),
                &[],
            )?;
            graph[trigger].controls.push(gate);
            graph[recv].controls.push(trigger);
        }
    }
    Ok(())
}

/// Keeps the pass linear on nodes with many inputs.
const MAX_CANDIDATES: usize = 16;
