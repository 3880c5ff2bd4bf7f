//! From a graph to its plan.

use std::cmp::Reverse;
use std::sync::Arc;

use rondel_device::Device;
use rondel_graph::{Frame, Frames, Graph, NodeId, Role, Signature};
use rondel_kernel::Kernel;
use rondel_rendezvous::FrameName;
use rondel_status::{Result, ResultExt, ensure};

use super::{
    Action, Counter, Edge, EdgeKind, FramePlan, NODE_BITS, NodeDetails, Plan, PlanNode, SlotNode,
};
use crate::cost::Cost;

/// More iterations at once would only cost memory.
const MAX_PARALLEL_ITERATIONS: usize = 256;

impl Plan {
    /// Plans `graph` for `device`. `kernel` is asked once for each node whose role [has
    /// one](Role::has_kernel).
    pub fn new(
        graph: &Graph,
        device: Arc<Device>,
        mut kernel: impl FnMut(NodeId) -> Result<Arc<dyn Kernel>>,
    ) -> Result<Self> {
        let edge_count: usize =
            graph.nodes().iter().map(|node| node.inputs.len() + node.controls.len()).sum();
        ensure!(
            graph.nodes().len() < 1 << NODE_BITS && u32::try_from(edge_count).is_ok(),
            ResourceExhausted,
            "the partition for {device} has too many nodes or edges"
        );
        let frames = Frames::of(graph)?;
        let mut order = graph.order()?;
        order.sort_by_key(|&id| (frames.input_frame(id), graph[id].role() == Role::NextIteration));

        let mut plan = Self {
            device,
            nodes: Vec::with_capacity(order.len()),
            details: Vec::with_capacity(order.len()),
            edges: Vec::with_capacity(edge_count),
            frames: frames.all().iter().map(empty_frame).collect(),
            counters: Vec::with_capacity(order.len()),
            roots: Vec::new(),
            slot_nodes: Vec::new(),
            feeds: Vec::new(),
            constants: Vec::new(),
            fetches: 0,
            max_outputs: 2,
        };
        for &id in &order {
            let kernel = graph[id].role().has_kernel().then(|| kernel(id)).transpose()?;
            let action = plan.add_action(graph, &frames, id, kernel).context(|| &graph[id])?;
            plan.add_node(graph, id, frames.input_frame(id), action).context(|| &graph[id])?;
        }
        plan.add_edges(graph, &order);
        plan.roots.reverse();
        plan.mark_sequential_frames();
        Ok(plan)
    }

    /// Decides what the next node does, and adds what that refers to.
    fn add_action(
        &mut self,
        graph: &Graph,
        frames: &Frames,
        id: NodeId,
        kernel: Option<Arc<dyn Kernel>>,
    ) -> Result<Action> {
        let node = &graph[id];
        if let Some(kernel) = kernel {
            let is_source = node.inputs.is_empty() && node.output_types().len() == 1;
            let Some(value) = kernel.constant().filter(|_| is_source) else {
                return Ok(Action::Kernel(kernel));
            };
            return Ok(Action::Constant(push(&mut self.constants, value.clone())));
        }
        let frame = &mut self.frames[frames.input_frame(id)];
        Ok(match node.role() {
            Role::Switch => Action::Switch,
            Role::Merge => Action::Merge,
            Role::NextIteration => {
                frame.variables += 1;
                Action::NextIteration
            }
            Role::Enter => {
                let inner = frames.output_frame(id);
                self.frames[inner].enters += 1;
                Action::Enter { frame: inner as u32, is_constant: node.attrs.get("is_constant")? }
            }
            Role::Exit => Action::Exit(push(&mut frame.exits, self.nodes.len() as u32)),
            Role::Arg => Action::Arg(push(&mut self.feeds, node.attrs.get("index")?)),
            Role::Retval => {
                let index: usize = node.attrs.get("index")?;
                let fits = index < Signature::MAX_COUNT;
                ensure!(fits, InvalidArgument, "the index {index} is too high");
                self.fetches = self.fetches.max(index + 1);
                Action::Retval(index as u32)
            }
            _ => Action::Pass,
        })
    }

    fn add_node(&mut self, graph: &Graph, id: NodeId, frame: usize, action: Action) -> Result<()> {
        let node = &graph[id];
        let index = self.nodes.len();
        let kernel = if let Action::Kernel(kernel) = &action { Some(kernel) } else { None };
        let counter = first_counter(graph, id)?;
        self.counters.push(counter);
        if counter.pending == 0 {
            let slot = kernel.and_then(|kernel| kernel.slot());
            match slot.filter(|_| node.output_types().len() == 1) {
                Some(slot) => self.slot_nodes.push(SlotNode { node: index as u32, slot }),
                None => self.roots.push(index as u32),
            }
        }

        let references = references_to_read(graph, id);
        let is_transfer = kernel.is_some_and(|kernel| kernel.is_transfer());
        let is_timed = kernel.is_some() && !is_transfer;
        let frame = &mut self.frames[frame];
        self.nodes.push(PlanNode {
            action,
            first_register: frame.registers as u32,
            inputs: node.inputs.len() as u32,
            outputs: node.output_types().len() as u32,
            edges: 0..0,
            only_register: 0,
            cost: if is_timed { Cost::unmeasured() } else { Cost::untimed() },
            is_transfer,
            reads_references: !references.is_empty(),
            has_unused_outputs: true,
        });
        // Neighbours often have the same op, and then share its name.
        let op = match self.details.last() {
            Some(last) if *last.op == *node.op() => last.op.clone(),
            _ => node.op().into(),
        };
        self.details.push(NodeDetails { name: node.name.as_str().into(), op, references });

        frame.registers += node.inputs.len();
        if frame.nodes.is_empty() {
            frame.nodes.start = index;
        }
        frame.nodes.end = index + 1;
        self.max_outputs = self.max_outputs.max(node.output_types().len());
        Ok(())
    }

    fn add_edges(&mut self, graph: &Graph, order: &[NodeId]) {
        let mut index_of = vec![0; order.len()];
        for (index, &id) in order.iter().enumerate() {
            index_of[id] = index;
        }

        let mut edges = Vec::with_capacity(self.edges.capacity());
        for (index, &id) in order.iter().enumerate() {
            let control = Edge {
                consumer: index as u32,
                register: 0,
                output: 0,
                kind: EdgeKind::Control,
                to_merge: graph[id].role() == Role::Merge,
            };
            for (register, input) in (self.nodes[index].first_register..).zip(&graph[id].inputs) {
                let output = input.output as u32;
                let data = Edge { register, output, kind: EdgeKind::Clone, ..control };
                edges.push((index_of[input.node], data));
            }
            for &producer in &graph[id].controls {
                edges.push((index_of[producer], control));
            }
        }
        // The ready list is a stack, so the consumer that is woken last runs first. That should be
        // a transfer, which another device waits for, and otherwise the earliest.
        edges.sort_by_key(|(producer, edge)| {
            (*producer, self.nodes[edge.consumer as usize].is_transfer, Reverse(edge.consumer))
        });

        for leaving in edges.chunk_by(|a, b| a.0 == b.0) {
            let start = self.edges.len();
            self.edges.extend(leaving.iter().map(|(_, edge)| *edge));
            let producer = &mut self.nodes[leaving[0].0];
            producer.edges = start as u32..self.edges.len() as u32;
            mark_moves(producer, &mut self.edges[start..]);
        }
    }
}

/// Lets the last edge of each of a node's outputs move it.
fn mark_moves(producer: &mut PlanNode, edges: &mut [Edge]) {
    let mut is_used = vec![false; producer.outputs as usize];
    for edge in edges.iter_mut().rev() {
        if edge.kind != EdgeKind::Control && !is_used[edge.output as usize] {
            is_used[edge.output as usize] = true;
            edge.kind = EdgeKind::Move;
        }
    }
    producer.has_unused_outputs = is_used.contains(&false);
    if let (1, [Edge { kind: EdgeKind::Move, register, .. }]) = (producer.outputs, edges) {
        producer.only_register = *register;
    }
}

fn first_counter(graph: &Graph, id: NodeId) -> Result<Counter> {
    let node = &graph[id];
    let controls = node.controls.len() as u32;
    if node.role() != Role::Merge {
        return Ok(Counter { pending: node.inputs.len() as u32 + controls, marks: 0 });
    }
    ensure!(!node.inputs.is_empty(), InvalidArgument, "a Merge needs an input");
    // Dead tensors never come round a loop, so a loop's Merge dies with its Enter.
    let forward = node.inputs.iter().filter(|input| !graph.closes_loop(input.node, id)).count();
    Ok(Counter { pending: controls + 1, marks: forward.max(1) as u32 })
}

fn references_to_read(graph: &Graph, id: NodeId) -> Box<[u32]> {
    let node = &graph[id];
    let mut references = Vec::new();
    for (index, input) in node.inputs.iter().enumerate() {
        if graph[input.node].is_ref_output(input.output) && !node.is_ref_input(index) {
            references.push(index as u32);
        }
    }
    references.into()
}

fn empty_frame(frame: &Frame) -> FramePlan {
    FramePlan {
        name: FrameName::new(&frame.name),
        nodes: 0..0,
        registers: 0,
        enters: 0,
        exits: Vec::new(),
        parallel_iterations: frame.parallel_iterations.min(MAX_PARALLEL_ITERATIONS) as u32,
        variables: 0,
        is_sequential: true,
    }
}

/// Appends `element`, and returns its position.
fn push<T>(elements: &mut Vec<T>, element: T) -> u32 {
    elements.push(element);
    elements.len() as u32 - 1
}
