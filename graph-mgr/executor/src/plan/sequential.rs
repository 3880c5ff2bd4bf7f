//! Which frames can run in [sequential mode](crate::sequential): the root if it has no control flow
//! and no transfers, and a *plain* loop, which has no branches, inner loops or transfers.

use rondel_graph::Frames;

use super::{Action, Edge, EdgeKind, Plan, PlanNode};

impl Plan {
    /// Clears [`is_sequential`](super::FramePlan::is_sequential) where a node stands against it.
    pub(super) fn mark_sequential_frames(&mut self) {
        for frame in 0..self.frames.len() {
            for index in self.frames[frame].nodes.clone() {
                let node = &self.nodes[index];
                let has_plain_edges =
                    self.edges_of(node).iter().all(|edge| self.is_plain_edge(node, edge));
                if let Action::Enter { frame: inner, .. } = node.action {
                    self.frames[inner as usize].is_sequential &= has_plain_edges;
                }
                let can_run = match node.action {
                    Action::Kernel(_) => !node.is_transfer && has_plain_edges,
                    Action::Constant(_) => has_plain_edges,
                    Action::Arg(_) | Action::Retval(_) => frame == Frames::ROOT,
                    _ if frame == Frames::ROOT => false,
                    // One input is its Enter, and the other its NextIteration.
                    Action::Merge => {
                        node.inputs == 2 && self.counters[index].marks == 1 && has_plain_edges
                    }
                    Action::Switch => node.outputs == 2 && has_plain_edges,
                    Action::NextIteration | Action::Pass => has_plain_edges,
                    Action::Exit(_) => true,
                    Action::Enter { .. } => false,
                };
                self.frames[frame].is_sequential &= can_run && !node.reads_references;
            }
        }
    }

    /// In a plain loop, the loop's variables go to Merges, which get nothing else, and the first
    /// output of each Switch goes to Exits, which get nothing else.
    fn is_plain_edge(&self, producer: &PlanNode, edge: &Edge) -> bool {
        let is_data = edge.kind != EdgeKind::Control;
        let is_variable = matches!(
            producer.action,
            Action::NextIteration | Action::Enter { is_constant: false, .. }
        );
        let leaves_loop = is_data && matches!(producer.action, Action::Switch) && edge.output == 0;
        match self.nodes[edge.consumer as usize].action {
            Action::Merge => is_variable && is_data,
            Action::Exit(_) => leaves_loop,
            _ => !is_variable && !leaves_loop,
        }
    }
}
