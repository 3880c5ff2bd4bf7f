//! A partition as flat arrays.
//!
//! The nodes of a frame are adjacent, and in an order in which they can run. Every iteration of a
//! frame has one [`Counter`] for each node and one *register* for each input, so running a node is
//! arithmetic on indices.

mod build;
mod sequential;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use rondel_device::Device;
use rondel_kernel::Kernel;
use rondel_rendezvous::FrameName;
use rondel_tensor::Tensor;

use crate::cost::{Cost, LONG};

/// A node's index must fit its field in a completion's token.
pub(crate) const NODE_BITS: u32 = 24;

/// What is planned for one partition.
pub struct Plan {
    pub(crate) device: Arc<Device>,
    pub(crate) nodes: Vec<PlanNode>,
    /// By node.
    pub(crate) details: Vec<NodeDetails>,
    pub(crate) edges: Vec<Edge>,
    pub(crate) frames: Vec<FramePlan>,
    /// Each node's counter at the start of an iteration.
    pub(crate) counters: Vec<Counter>,
    /// The nodes that have neither inputs nor a slot, the first to run last.
    pub(crate) roots: Vec<u32>,
    /// The nodes whose kernels [have a slot](Kernel::slot).
    pub(crate) slot_nodes: Vec<SlotNode>,
    /// The index of the feed behind each [`Action::Arg`].
    pub(crate) feeds: Vec<usize>,
    /// The value of each [`Action::Constant`].
    pub(crate) constants: Vec<Tensor>,
    /// One more than the highest index of a fetch.
    pub(crate) fetches: usize,
    pub(crate) max_outputs: usize,
}

/// What a step needs of a node whenever it runs.
pub(crate) struct PlanNode {
    pub action: Action,
    pub first_register: u32,
    pub inputs: u32,
    pub outputs: u32,
    /// Its part of [`Plan::edges`]: those that leave it.
    pub edges: Range<u32>,
    /// If it has one output and one edge, which carries that output: the register at the end of
    /// that edge. Otherwise zero.
    pub only_register: u32,
    pub cost: Cost,
    /// Whether its kernel [is a transfer](Kernel::is_transfer).
    pub is_transfer: bool,
    /// Whether [`NodeDetails::references`] is non-empty.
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
    /// Holds the index of its fetch.
    Retval(u32),
}

/// What a step needs of a node only now and then. It prints as errors name the node.
pub(crate) struct NodeDetails {
    pub name: Arc<str>,
    pub op: Arc<str>,
    /// The inputs that arrive as references but are wanted as values. They are read when the node
    /// runs.
    pub references: Box<[u32]>,
}

#[derive(Clone, Copy)]
pub(crate) struct SlotNode {
    pub node: u32,
    pub slot: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Edge {
    pub consumer: u32,
    /// The consumer's register that it fills.
    pub register: u32,
    /// The producer's output that it carries.
    pub output: u32,
    pub kind: EdgeKind,
    pub to_merge: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum EdgeKind {
    /// No later edge needs the output, so its consumer may become the only owner.
    Move,
    Clone,
    Control,
}

#[derive(Clone, Copy)]
pub(crate) struct Counter {
    /// The edges still to arrive. All the data edges of a Merge count as one.
    pub pending: u32,
    /// For a Merge, how many dead inputs would kill it, or zero once it is decided. For any other
    /// node, the flags [`DEAD`](Self::DEAD) and [`DEFERRED`](Self::DEFERRED).
    pub marks: u32,
}

impl Counter {
    /// An input is dead.
    pub const DEAD: u32 = 1;
    /// Its outputs will come from elsewhere: from a completion, another thread or a slot.
    pub const DEFERRED: u32 = 2;
}

pub(crate) struct FramePlan {
    pub name: FrameName,
    pub nodes: Range<usize>,
    /// The number of registers in an iteration.
    pub registers: usize,
    /// The number of Enters into it.
    pub enters: u32,
    pub exits: Vec<u32>,
    pub parallel_iterations: u32,
    /// The number of its NextIterations, which are its last nodes.
    pub variables: usize,
    /// Whether its nodes can run in [sequential mode](crate::sequential).
    pub is_sequential: bool,
}

impl Plan {
    #[inline]
    pub(crate) fn edges_of(&self, node: &PlanNode) -> &[Edge] {
        &self.edges[node.edges.start as usize..node.edges.end as usize]
    }

    /// Whether no kernel of `frame` is worth sharing with another thread.
    pub(crate) fn is_short(&self, frame: &FramePlan) -> bool {
        self.nodes[frame.nodes.clone()].iter().all(|node| node.cost.get() < LONG)
    }

    pub(crate) fn has_loops(&self) -> bool {
        self.frames.len() > 1
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan")
            .field("device", &self.device.full_name())
            .field("nodes", &self.nodes.len())
            .finish_non_exhaustive()
    }
}

impl fmt::Display for NodeDetails {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node '{}' ({})", self.name, self.op)
    }
}
