//! The loop and the branches in which each tensor is computed.
//!
//! A collective needs every replica to arrive, so it may only lie in branches that all take alike.
//! And two tensors can share a bucket only if they are live together.

use rondel_graph::{Endpoint, Frames, Graph, NodeId, Role};
use rondel_status::Result;

/// A condition for a tensor to be live: that a Switch on `predicate` picks the output `branch`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Guard {
    pub predicate: Endpoint,
    pub branch: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Scope {
    pub frame: usize,
    /// In ascending order.
    pub guards: Vec<Guard>,
}

pub struct Scopes {
    pub frames: Frames,
    /// By node: the frame of its outputs, and the guards under which it runs.
    nodes: Vec<Scope>,
}

impl Scopes {
    pub fn of(graph: &Graph) -> Result<Self> {
        let frames = Frames::of(graph)?;
        let mut scopes = Self { frames, nodes: vec![Scope::default(); graph.nodes().len()] };
        for id in graph.order()? {
            let frame = scopes.frames.output_frame(id);
            scopes.nodes[id] = Scope { frame, guards: scopes.guards_from_inputs(graph, id) };
        }
        Ok(scopes)
    }

    pub fn of_node(&self, id: NodeId) -> &Scope {
        &self.nodes[id]
    }

    pub fn of_tensor(&self, graph: &Graph, tensor: Endpoint) -> Scope {
        let mut scope = self.nodes[tensor.node].clone();
        let node = &graph[tensor.node];
        if node.role() == Role::Switch {
            let guard = Guard { predicate: node.inputs[1], branch: tensor.output };
            // A loop's results are live whenever the loop has run.
            let leaves_loop =
                guard.branch == 0 && graph[guard.predicate.node].role() == Role::LoopCond;
            if !leaves_loop && let Err(position) = scope.guards.binary_search(&guard) {
                scope.guards.insert(position, guard);
            }
        }
        scope
    }

    /// Takes note of the node that was added last, whose outputs are in `frame`.
    pub fn extend(&mut self, graph: &Graph, frame: usize) {
        let guards = self.guards_from_inputs(graph, self.nodes.len());
        self.nodes.push(Scope { frame, guards });
    }

    fn guards_from_inputs(&self, graph: &Graph, id: NodeId) -> Vec<Guard> {
        let node = &graph[id];
        let forward = node.inputs.iter().filter(|input| !graph.closes_loop(input.node, id));
        let mut inputs = forward.map(|&input| self.of_tensor(graph, input).guards);
        let mut guards = inputs.next().unwrap_or_default();
        if node.role() == Role::Merge {
            for other in inputs {
                guards.retain(|guard| other.contains(guard));
            }
            return guards;
        }
        guards.extend(inputs.flatten());
        if node.role() != Role::ControlTrigger {
            guards.extend(node.controls.iter().flat_map(|&control| &self.nodes[control].guards));
        }
        guards.sort_unstable();
        guards.dedup();
        guards
    }
}
