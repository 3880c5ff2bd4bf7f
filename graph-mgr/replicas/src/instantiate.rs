//! From the template to the graph of one replica.

use std::sync::Arc;

use rondel_graph::{Attrs, Endpoint, Frames, Graph, Node, NodeId, Role, Signatures};
use rondel_partition::{Target, is_root, make_root};
use rondel_status::Result;
use rondel_tensor::{DType, Tensor};

use crate::assignment::Assignment;
use crate::editor::{Exchange, find};
use crate::template::{FIRST_ONLY, Template};

impl Template<'_> {
    /// The step of one replica, on that replica's devices.
    pub fn instantiate(&self, replica: usize, ops: &dyn Signatures) -> Result<Graph> {
        let assignment = &self.replication.assignment;
        let frames = Frames::of(&self.graph)?;
        let mut copy = Instance { graph: self.graph.clone(), assignment, replica, ops };
        for id in self.graph.ids() {
            let partition = assignment.partition_of(&self.graph[id].device);
            let node = &mut copy.graph[id];
            node.device = assignment.devices(replica)[partition].full_name().clone();
            if node.replica().is_some() {
                node.set_replica(replica);
            }
            if node.role() == Role::Arg {
                let index: usize = node.attrs.get("index")?;
                node.attrs.set("index", replica * self.replication.feeds_per_replica() + index);
            } else if let Some(exchange) = Exchange::of(node) {
                let is_in_loop = frames.input_frame(id) != Frames::ROOT;
                copy.expand(id, exchange, partition, is_in_loop)?;
            } else if replica > 0 && node.attrs.raw(FIRST_ONLY).is_some() {
                copy.silence(id)?;
            }
        }
        Ok(copy.graph)
    }
}

struct Instance<'a> {
    graph: Graph,
    assignment: &'a Assignment,
    replica: usize,
    ops: &'a dyn Signatures,
}

impl Instance<'_> {
    /// Replaces an exchange by the Sends and Recvs that this replica has in it.
    fn expand(
        &mut self,
        id: NodeId,
        exchange: Exchange,
        partition: usize,
        is_in_loop: bool,
    ) -> Result<()> {
        let all = 0..self.assignment.replicas();
        let (senders, receivers) = match exchange {
            Exchange::FromFirst => (0..1, all),
            Exchange::JoinInFirst => (all, 0..1),
            Exchange::JoinInAll => (all.clone(), all),
        };
        let (assignment, replica) = (self.assignment, self.replica);
        let device = |replica: usize| &assignment.devices(replica)[partition];
        let own = self.graph[id].inputs[0];
        // In a loop, a node without inputs needs one that starts it in each iteration.
        let pivot = is_in_loop.then_some(own.node);

        if senders.contains(&replica) {
            for other in receivers.clone().filter(|&other| other != replica) {
                let key = key(&self.graph[id], device(replica), device(other));
                self.add(id, &format!("send_{other}"), "_Send", key, &[own], None)?;
            }
        }
        if !receivers.contains(&replica) {
            return self.replace(id, "Identity", &[own]);
        }
        let mut parts = Vec::new();
        for other in senders {
            parts.push(if other == replica {
                own
            } else {
                let key = key(&self.graph[id], device(other), device(replica));
                let attrs = key.with("tensor_type", self.graph.dtype(own));
                self.add(id, &format!("recv_{other}"), "_Recv", attrs, &[], pivot)?
            });
        }
        if exchange == Exchange::FromFirst {
            return self.replace(id, "Identity", &parts);
        }
        let first_axis = Attrs::new().with("dtype", DType::I32).with("value", Tensor::scalar(0));
        parts.push(self.add(id, "axis", "Const", first_axis, &[], pivot)?);
        self.replace(id, "ConcatV2", &parts)
    }

    /// Leaves a node that does nothing, but still waits for its inputs. Those may hold collectives
    /// in which the first replica needs this one.
    fn silence(&mut self, id: NodeId) -> Result<()> {
        let node = &self.graph[id];
        let awaited = Vec::from_iter(node.predecessors());
        match node.inputs[..] {
            [token, ..] if !node.output_types().is_empty() => {
                self.replace(id, "Identity", &[token])?;
            }
            _ => self.replace(id, "NoOp", &[])?,
        }
        let controls = &mut self.graph[id].controls;
        *controls = awaited;
        controls.sort_unstable();
        controls.dedup();
        Ok(())
    }

    /// Gives a node another op and other inputs.
    fn replace(&mut self, id: NodeId, op: &str, inputs: &[Endpoint]) -> Result<()> {
        let old = &self.graph[id];
        let types = Vec::from_iter(inputs.iter().map(|&input| self.graph.dtype(input)));
        let mut new =
            Node::new(old.name.clone(), find(self.ops, op)?.clone(), Attrs::new(), &types)?;
        new.device = old.device.clone();
        new.inputs = inputs.into();
        new.controls = old.controls.clone();
        if is_root(old) {
            make_root(&mut new);
        }
        self.graph[id] = new;
        Ok(())
    }

    /// Adds a node that serves `owner`.
    fn add(
        &mut self,
        owner: NodeId,
        job: &str,
        op: &str,
        attrs: Attrs,
        inputs: &[Endpoint],
        control: Option<NodeId>,
    ) -> Result<Endpoint> {
        let name = format!("{}/_{job}", self.graph[owner].name);
        let device = Arc::clone(&self.graph[owner].device);
        let id = self.graph.add(name, find(self.ops, op)?, &device, attrs, inputs)?;
        self.graph[id].controls.extend(control);
        Ok(Endpoint::new(id, 0))
    }
}

fn key(exchange: &Node, from: &Target, to: &Target) -> Attrs {
    Attrs::new()
        .with("tensor_name", &*exchange.name)
        .with("send_device", &**from.full_name())
        .with("send_device_incarnation", from.incarnation().cast_signed())
        .with("recv_device", &**to.full_name())
}
