//! Adding nodes to a placed step: beside their inputs, and in the same loop.

use std::sync::{Arc, LazyLock};

use foldhash::HashMap;
use rondel_graph::{Attrs, Endpoint, Frames, Graph, Node, NodeId, Signature, Signatures};
use rondel_status::{Result, status};
use rondel_tensor::{DType, Tensor};

use crate::scopes::{Scope, Scopes};
use crate::shares::ShareFeed;

const SHARE_FEEDS: &str = "_share/";

/// How the replicas' values of a tensor become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Combine {
    /// Weighted by rows.
    Mean,
    Sum,
    Max,
    Min,
}

/// An identity whose input is still to be [reduced](crate::buckets).
#[derive(Clone, Copy)]
pub struct Reduction {
    pub node: NodeId,
    pub combine: Combine,
    /// The node that needs the result.
    pub user: NodeId,
}

/// Tensors that pass between replicas as they are. A template has a node for each, which
/// [instantiating](crate::instantiate) replaces by Sends and Recvs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exchange {
    /// Every replica gets the first one's tensor.
    FromFirst,
    /// The first replica gets the tensors of all, joined along their first axis.
    JoinInFirst,
    /// Every replica gets that.
    JoinInAll,
}

impl Exchange {
    const ALL: [Self; 3] = [Self::FromFirst, Self::JoinInFirst, Self::JoinInAll];

    pub fn of(node: &Node) -> Option<Self> {
        Self::ALL.into_iter().find(|exchange| exchange.signature().name == node.op())
    }

    fn signature(self) -> &'static Arc<Signature> {
        static SIGNATURES: LazyLock<[Arc<Signature>; 3]> = LazyLock::new(|| {
            Exchange::ALL.map(|exchange| {
                let line = format!("stateful _{exchange:?}(input: T) -> (output: T) {{ T: type }}");
                Arc::new(line.parse().expect("a valid signature"))
            })
        });
        &SIGNATURES[self as usize]
    }
}

pub struct Editor<'a> {
    pub graph: Graph,
    pub scopes: Scopes,
    pub reductions: Vec<Reduction>,
    ops: &'a dyn Signatures,
    /// The number of the step's own feeds.
    feeds: usize,
    /// By frame.
    share_feeds: HashMap<(ShareFeed, usize), Endpoint>,
    /// Whether an op of the step may drop the axis of a lone row.
    squeezes_any_axis: bool,
}

impl<'a> Editor<'a> {
    pub fn new(graph: Graph, feeds: usize, ops: &'a dyn Signatures) -> Result<Self> {
        let squeezes_any_axis = graph.nodes().iter().any(|node| {
            let axes = || node.attrs.get::<Vec<i64>>("squeeze_dims");
            node.op() == "Squeeze" && axes().is_ok_and(|axes| axes.is_empty())
        });
        Ok(Self {
            scopes: Scopes::of(&graph)?,
            graph,
            reductions: Vec::new(),
            ops,
            feeds,
            share_feeds: HashMap::default(),
            squeezes_any_axis,
        })
    }

    pub fn scope(&self, tensor: Endpoint) -> Scope {
        self.scopes.of_tensor(&self.graph, tensor)
    }

    /// Adds a node beside its first input, and returns its first output.
    pub fn add(&mut self, op: &str, attrs: Attrs, inputs: &[Endpoint]) -> Result<Endpoint> {
        let signature = find(self.ops, op)?;
        self.add_beside(inputs[0], signature, attrs, inputs)
    }

    pub fn apply(&mut self, op: &str, inputs: &[Endpoint]) -> Result<Endpoint> {
        self.add(op, Attrs::new(), inputs)
    }

    /// Adds a copy of a node that takes other inputs.
    pub fn add_copy(&mut self, id: NodeId, inputs: &[Endpoint]) -> NodeId {
        let mut copy = self.graph[id].clone();
        copy.name = self.name_after(id, "whole");
        copy.inputs = inputs.into();
        let frame = self.scopes.of_node(id).frame;
        let copy = self.graph.push(copy);
        self.scopes.extend(&self.graph, frame);
        copy
    }

    pub fn constant(&mut self, value: impl Into<Tensor>, beside: Endpoint) -> Result<Endpoint> {
        let value = value.into();
        let attrs = Attrs::new().with("dtype", value.dtype()).with("value", value);
        let constant = self.add_beside(beside, find(self.ops, "Const")?, attrs, &[])?;
        if self.scopes.of_node(beside.node).frame != Frames::ROOT {
            self.graph[constant.node].controls.push(beside.node);
        }
        Ok(constant)
    }

    /// The replicas' values of `tensor`, combined for `user`.
    pub fn reduce(&mut self, tensor: Endpoint, combine: Combine, user: NodeId) -> Result<Endpoint> {
        let result = self.apply("Identity", &[tensor])?;
        self.reductions.push(Reduction { node: result.node, combine, user });
        Ok(result)
    }

    pub fn exchange(&mut self, mut tensor: Endpoint, exchange: Exchange) -> Result<Endpoint> {
        if exchange != Exchange::FromFirst {
            let is_active = self.share_feed(ShareFeed::IsActive, tensor)?;
            let count = self.share_feed(ShareFeed::RowCount, tensor)?;
            let attrs = Attrs::new().with("may_be_squeezed", self.squeezes_any_axis);
            tensor = self.add("_OwnRows", attrs, &[tensor, is_active, count])?;
        }
        self.add_beside(tensor, exchange.signature(), Attrs::new(), &[tensor])
    }

    /// `tensor`, times the replica's fraction of the batch.
    pub fn weigh(&mut self, tensor: Endpoint) -> Result<Endpoint> {
        let mut weight = self.share_feed(ShareFeed::Weight, tensor)?;
        let dtype = self.graph.dtype(tensor);
        if dtype != DType::F64 {
            let attrs = Attrs::new().with("DstT", dtype);
            weight = self.add_beside(tensor, find(self.ops, "Cast")?, attrs, &[weight])?;
        }
        self.apply("Mul", &[tensor, weight])
    }

    /// A feed that describes the replica's share, in the frame of `beside`.
    pub fn share_feed(&mut self, feed: ShareFeed, beside: Endpoint) -> Result<Endpoint> {
        self.share_feed_in(self.scopes.of_node(beside.node).frame, feed, beside)
    }

    fn share_feed_in(
        &mut self,
        frame: usize,
        feed: ShareFeed,
        beside: Endpoint,
    ) -> Result<Endpoint> {
        if let Some(&known) = self.share_feeds.get(&(feed, frame)) {
            return Ok(known);
        }
        let device = self.graph[beside.node].device.clone();
        let name = format!("{SHARE_FEEDS}{feed:?}_{frame}");
        let id = if frame == Frames::ROOT {
            let index = self.feeds + feed as usize;
            let attrs = Attrs::new().with("T", feed.dtype()).with("index", index);
            self.graph.add(name, find(self.ops, "_Arg")?, &device, attrs, &[])?
        } else {
            let inner = self.scopes.frames.all()[frame].clone();
            let outside = self.share_feed_in(inner.parent, feed, beside)?;
            let attrs = Attrs::new()
                .with("frame_name", inner.name)
                .with("is_constant", true)
                .with("parallel_iterations", inner.parallel_iterations);
            self.graph.add(name, find(self.ops, "Enter")?, &device, attrs, &[outside])?
        };
        self.scopes.extend(&self.graph, frame);
        self.share_feeds.insert((feed, frame), Endpoint::new(id, 0));
        Ok(Endpoint::new(id, 0))
    }

    fn add_beside(
        &mut self,
        beside: Endpoint,
        op: &Arc<Signature>,
        attrs: Attrs,
        inputs: &[Endpoint],
    ) -> Result<Endpoint> {
        let name = self.name_after(beside.node, op.name.trim_start_matches('_'));
        let device = self.graph[beside.node].device.clone();
        let id = self.graph.add(name, op, &device, attrs, inputs)?;
        self.scopes.extend(&self.graph, self.scopes.of_node(beside.node).frame);
        Ok(Endpoint::new(id, 0))
    }

    /// A name for the next node, under that of the author's node that it serves.
    fn name_after(&self, id: NodeId, job: &str) -> String {
        format!("{}{ADDED}{job}_{}", authors_name(&self.graph[id]), self.graph.nodes().len())
    }
}

const ADDED: &str = "/_replicas/";

/// The name of the author's node that a node is, or serves.
pub fn authors_name(node: &Node) -> &str {
    node.name.split_once(ADDED).map_or(&node.name, |(name, _)| name)
}

pub fn is_share_feed(node: &Node) -> bool {
    node.name.starts_with(SHARE_FEEDS)
}

pub fn find<'a>(ops: &'a dyn Signatures, op: &str) -> Result<&'a Arc<Signature>> {
    ops.find(op).ok_or_else(|| status!(NotFound, "replicas need the op {op}, which is missing"))
}
