//! A partition as flat arrays.
//!
//! Each node becomes an *item*, and the items of a frame are adjacent. Every iteration of a frame
//! has one counter for each item and one *slot* for each input, so running a node is arithmetic on
//! indices.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use rondel_device::Device;
use rondel_graph::{Frames, Graph, Node, NodeId, Role, Signature};
use rondel_kernel::Kernel;
use rondel_rendezvous::FrameName;
use rondel_status::{Result, ResultExt, ensure};
use rondel_tensor::Tensor;

use crate::links::{End, Links};
use crate::straight;

/// What is planned for one partition.
pub struct Plan {
    pub(crate) device: Arc<Device>,
    pub(crate) items: Vec<Item>,
    pub(crate) labels: Vec<Label>,
    pub(crate) edges: Vec<Edge>,
    pub(crate) frames: Vec<FramePlan>,
    /// Each item's counter at the start of an iteration.
    pub(crate) counts: Vec<Count>,
    /// The items with no inputs, the first to run last.
    pub(crate) roots: Vec<u32>,
    /// The index of the feed behind each [`Action::Arg`].
    pub(crate) feeds: Vec<usize>,
    /// The value of each [`Action::Constant`].
    pub(crate) constants: Vec<Tensor>,
    pub(crate) fetches: usize,
    pub(crate) max_outputs: usize,
    pub(crate) links: Links,
}

pub(crate) struct Item {
    pub action: Action,
    pub first_slot: u32,
    pub inputs: u32,
    pub outputs: u32,
    pub edges: Range<u32>,
    /// If it has one output and one edge, which carries that output: the edge's slot. Otherwise
    /// zero.
    pub only_slot: u32,
    /// The kernel's last measured time in nanoseconds. It only steers scheduling, so loom need not
    /// see it.
    pub cost: AtomicU32,
    pub role: Role,
    /// Whether [`Label::references`] is non-empty.
    pub reads_references: bool,
    /// Whether some output has no consumer.
    pub has_unused_outputs: bool,
}

pub(crate) enum Action {
    Kernel(Arc<dyn Kernel>),
    /// Holds its position in [`Plan::constants`].
    Constant(u32),
    Switch,
    Merge,
    Enter {
        frame: u32,
        is_constant: bool,
    },
    /// Holds its position in [`FramePlan::exits`].
    Exit(u32),
    NextIteration,
    /// `LoopCond` and `ControlTrigger`.
    Pass,
    /// Holds its position in [`Plan::feeds`].
    Arg(u32),
    Retval(u32),
}

/// What a step needs of an item only now and then.
pub(crate) struct Label {
    pub name: Arc<str>,
    pub op: Arc<str>,
    /// The inputs that arrive as references but are wanted as values. They are read when the node
    /// runs.
    pub references: Box<[u32]>,
    /// For a Send or a Recv, its other end, if they are [linked](crate::links).
    pub link: Option<End>,
}

impl std::fmt::Display for Label {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "node '{}' ({})", self.name, self.op)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Edge {
    pub item: u32,
    pub slot: u32,
    pub output: u32,
    pub carries: Carries,
    pub to_merge: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Carries {
    /// The output itself: no later edge needs it, so its consumer may become the only owner.
    Last,
    Clone,
    Control,
}

#[derive(Clone, Copy)]
pub(crate) struct Count {
    /// The edges still to arrive. All the data edges of a Merge count as one.
    pub pending: u32,
    /// For a Merge, how many dead inputs would kill it, or zero once it is decided. Otherwise,
    /// [`Count::DEAD`] and [`Count::DEFERRED`].
    pub marks: u32,
}

impl Count {
    pub const DEAD: u32 = 1;
    pub const DEFERRED: u32 = 2;
}

pub(crate) struct FramePlan {
    pub name: FrameName,
    pub items: Range<usize>,
    pub slots: usize,
    pub enters: u32,
    pub exits: Vec<u32>,
    pub parallel_iterations: u32,
    /// The number of its NextIterations, which are its last items.
    pub variables: usize,
    /// Whether its items can run [in order](crate::straight).
    pub is_straight: bool,
}

/// The cost of a kernel that has not run yet.
pub(crate) const UNMEASURED: u32 = u32::MAX;

/// The cost of a Send or a Recv. Timing them would count the wake-ups that they cause as work to be
/// shared.
const TRANSFER_COST: u32 = 30;

/// Items must fit their field in a completion's token.
pub(crate) const ITEM_BITS: u32 = 24;

/// More iterations at once would only cost memory.
const MAX_PARALLEL_ITERATIONS: usize = 256;

impl Plan {
    /// Whether a node runs a kernel. The executor interprets the others.
    pub fn needs_kernel(node: &Node) -> bool {
        matches!(node.role(), Role::Compute | Role::Send | Role::Recv)
    }

    /// Plans `graph` for `device`. `kernel` is asked once for each node that [needs
    /// one](Self::needs_kernel).
    pub fn new(
        graph: &Graph,
        device: Arc<Device>,
        mut kernel: impl FnMut(NodeId) -> Result<Arc<dyn Kernel>>,
    ) -> Result<Self> {
        let edge_count: usize =
            graph.nodes().iter().map(|node| node.inputs.len() + node.controls.len()).sum();
        let fits = graph.nodes().len() < 1 << ITEM_BITS && u32::try_from(edge_count).is_ok();
        ensure!(fits, ResourceExhausted, "the partition for {device} has too many nodes or edges");
        let frames = Frames::of(graph)?;
        let mut order = graph.order()?;
        order.sort_by_key(|&id| (frames.input_frame(id), graph[id].role() == Role::NextIteration));

        let frame_plan = |frame: &rondel_graph::Frame| FramePlan {
            name: FrameName::new(&frame.name),
            items: 0..0,
            slots: 0,
            enters: 0,
            exits: Vec::new(),
            parallel_iterations: frame.parallel_iterations.min(MAX_PARALLEL_ITERATIONS) as u32,
            variables: 0,
            is_straight: false,
        };
        let mut plan = Self {
            device,
            items: Vec::with_capacity(order.len()),
            labels: Vec::with_capacity(order.len()),
            edges: Vec::with_capacity(edge_count),
            frames: frames.all().iter().map(frame_plan).collect(),
            counts: Vec::with_capacity(order.len()),
            roots: Vec::new(),
            feeds: Vec::new(),
            constants: Vec::new(),
            fetches: 0,
            max_outputs: 2,
            links: Links::default(),
        };
        for &id in &order {
            let kernel = Self::needs_kernel(&graph[id]).then(|| kernel(id)).transpose()?;
            plan.add_item(graph, &frames, id, kernel).context(|| &graph[id])?;
        }
        plan.add_edges(graph, &order);
        plan.roots.reverse();
        straight::mark_frames(&mut plan);
        Ok(plan)
    }

    fn add_item(
        &mut self,
        graph: &Graph,
        frames: &Frames,
        id: NodeId,
        kernel: Option<Arc<dyn Kernel>>,
    ) -> Result<()> {
        let node = &graph[id];
        let item = self.items.len();
        let frame = frames.input_frame(id);
        self.links.offer(
            node,
            item as u32,
            frame == Frames::ROOT && self.device.streams().is_none(),
        );
        let action = match (kernel, node.role()) {
            (Some(kernel), _) => match kernel.constant() {
                Some(value) if node.inputs.is_empty() && node.output_types().len() == 1 => {
                    self.constants.push(value.clone());
                    Action::Constant(self.constants.len() as u32 - 1)
                }
                _ => Action::Kernel(kernel),
            },
            (None, Role::Switch) => Action::Switch,
            (None, Role::Merge) => Action::Merge,
            (None, Role::NextIteration) => {
                self.frames[frame].variables += 1;
                Action::NextIteration
            }
            (None, Role::Enter) => {
                self.frames[frames.output_frame(id)].enters += 1;
                Action::Enter {
                    frame: frames.output_frame(id) as u32,
                    is_constant: node.attrs.get("is_constant")?,
                }
            }
            (None, Role::Exit) => {
                self.frames[frame].exits.push(item as u32);
                Action::Exit(self.frames[frame].exits.len() as u32 - 1)
            }
            (None, Role::Arg) => {
                self.feeds.push(node.attrs.get("index")?);
                Action::Arg(self.feeds.len() as u32 - 1)
            }
            (None, Role::Retval) => {
                let index: usize = node.attrs.get("index")?;
                ensure!(
                    index < Signature::MAX_COUNT,
                    InvalidArgument,
                    "the index {index} is too high"
                );
                self.fetches = self.fetches.max(index + 1);
                Action::Retval(index as u32)
            }
            (None, _) => Action::Pass,
        };

        let inputs = node.inputs.len() as u32;
        let controls = node.controls.len() as u32;
        self.counts.push(if node.role() == Role::Merge {
            ensure!(inputs > 0, InvalidArgument, "a Merge needs an input");
            // Dead tensors never come round a loop, so a loop's Merge dies with its Enter.
            let forward =
                node.inputs.iter().filter(|input| !graph.closes_loop(input.node, id)).count();
            Count { pending: controls + 1, marks: forward.max(1) as u32 }
        } else {
            Count { pending: inputs + controls, marks: 0 }
        });
        if inputs + controls == 0 {
            self.roots.push(item as u32);
        }

        let is_read = |&index: &u32| {
            let input = node.inputs[index as usize];
            graph[input.node].is_ref_output(input.output) && !node.is_ref_input(index as usize)
        };
        let references: Box<[u32]> = (0..inputs).filter(is_read).collect();
        let frame = &mut self.frames[frame];
        let is_timed = matches!((&action, node.role()), (Action::Kernel(_), Role::Compute));
        self.items.push(Item {
            action,
            first_slot: frame.slots as u32,
            inputs,
            outputs: node.output_types().len() as u32,
            edges: 0..0,
            only_slot: 0,
            cost: AtomicU32::new(if is_timed { UNMEASURED } else { TRANSFER_COST }),
            role: node.role(),
            reads_references: !references.is_empty(),
            has_unused_outputs: false,
        });
        let op = self.labels.last().map(|label| label.op.clone()).filter(|op| **op == *node.op());
        self.labels.push(Label {
            name: node.name.as_str().into(),
            op: op.unwrap_or_else(|| node.op().into()),
            references,
            link: None,
        });
        frame.slots += node.inputs.len();
        frame.items = if frame.items.is_empty() { item } else { frame.items.start }..item + 1;
        self.max_outputs = self.max_outputs.max(node.output_types().len());
        Ok(())
    }

    fn add_edges(&mut self, graph: &Graph, order: &[NodeId]) {
        let mut item_of = vec![0; order.len()];
        order.iter().enumerate().for_each(|(item, &id)| item_of[id] = item);

        let mut edges = Vec::with_capacity(self.edges.capacity());
        for (item, &id) in order.iter().enumerate() {
            let to_merge = graph[id].role() == Role::Merge;
            let control =
                Edge { item: item as u32, slot: 0, output: 0, carries: Carries::Control, to_merge };
            for (slot, input) in (self.items[item].first_slot..).zip(&graph[id].inputs) {
                edges.push((
                    item_of[input.node],
                    Edge { slot, output: input.output as u32, carries: Carries::Clone, ..control },
                ));
            }
            edges.extend(graph[id].controls.iter().map(|&from| (item_of[from], control)));
        }
        // The ready list is a stack, so the consumer that is woken last runs first. That should be
        // a Send, which another device waits for, and otherwise the earliest.
        edges.sort_by_key(|(from, edge)| {
            (*from, self.items[edge.item as usize].role == Role::Send, !edge.item)
        });

        let mut seen = Vec::new();
        for run in edges.chunk_by_mut(|a, b| a.0 == b.0) {
            let item = &mut self.items[run[0].0];
            seen.clear();
            seen.resize(item.outputs as usize, false);
            for (_, edge) in
                run.iter_mut().rev().filter(|(_, edge)| edge.carries != Carries::Control)
            {
                if !std::mem::replace(&mut seen[edge.output as usize], true) {
                    edge.carries = Carries::Last;
                }
            }
            item.has_unused_outputs = seen.contains(&false);
            if let (1, [(_, Edge { carries: Carries::Last, slot, .. })]) = (item.outputs, &*run) {
                item.only_slot = *slot;
            }
            item.edges = self.edges.len() as u32..(self.edges.len() + run.len()) as u32;
            self.edges.extend(run.iter().map(|(_, edge)| *edge));
        }
        self.items
            .iter_mut()
            .filter(|item| item.edges.is_empty())
            .for_each(|item| item.has_unused_outputs = true);
    }

    #[inline]
    pub(crate) fn edges_of(&self, item: &Item) -> &[Edge] {
        &self.edges[item.edges.start as usize..item.edges.end as usize]
    }
}
