//! Cutting a placed graph along its devices.
//!
//! A tensor crosses to a device once, through a `_Send` and a `_Recv`. A control edge crosses as an
//! empty tensor. Constants, Enters and NextIterations are copied to the consumer's device instead:
//! a constant needs no transfer, and the other two do not fire in every iteration, as a transfer in
//! a loop must.
//!
//! A device that takes part in a transfer within a loop gets a *control loop*: a small loop in the
//! same frame, steered by the real predicate. It makes the device go through every iteration, and
//! its Merge starts the Recvs of each.

use std::sync::Arc;

use foldhash::HashMap;
use rondel_graph::{Attrs, Endpoint, Frames, Graph, Node, NodeId, Role, primitive};
use rondel_status::{Result, status};
use rondel_tensor::{DType, Tensor};

use crate::{Target, is_root};

/// TensorFlow starts the names of its control loops like this.
const CONTROL_LOOP: &str = "_cloop";

/// The nodes of one device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Partition {
    /// The device, as a position in the targets.
    pub target: usize,
    /// Its nodes.
    pub graph: Graph,
}

/// Cuts `graph` into a partition for each device that has nodes. Each node's device must be a
/// target's full name.
///
/// The result depends on nothing else, so processes that cut the same graph agree on every key.
pub fn split(graph: Graph, targets: &[Target]) -> Result<Vec<Partition>> {
    let by_name: HashMap<&str, usize> =
        targets.iter().enumerate().map(|(index, target)| (&**target.full_name(), index)).collect();
    let home = |node: &Node| {
        by_name.get(&*node.device).copied().ok_or_else(|| {
            status!(InvalidArgument, "{node} is on the unknown device '{}'", node.device)
        })
    };
    let homes = graph.nodes().iter().map(home).collect::<Result<Vec<_>>>()?;

    let mut cutter = Cutter::new(graph, homes, targets)?;
    let mut id = 0;
    while id < cutter.homes.len() {
        cutter.cut_inputs(id)?; // It may add nodes, whose inputs need cutting in turn.
        id += 1;
    }
    let mut graph = cutter.graph;
    graph.prune(|node| is_root(node) || !is_copied(node));

    let mut parts = vec![Graph::default(); targets.len()];
    let mut sizes = vec![0; targets.len()];
    let position = |node: &Node| {
        let size = &mut sizes[by_name[&*node.device]];
        *size += 1;
        *size - 1
    };
    let positions: Vec<NodeId> = graph.nodes().iter().map(position).collect();
    for mut node in graph.into_nodes() {
        for input in &mut node.inputs {
            input.node = positions[input.node];
        }
        for control in &mut node.controls {
            *control = positions[*control];
        }
        parts[by_name[&*node.device]].push(node);
    }
    Ok(parts
        .into_iter()
        .enumerate()
        .filter(|(_, graph)| !graph.nodes().is_empty())
        .map(|(target, graph)| Partition { target, graph })
        .collect())
}

fn is_copied(node: &Node) -> bool {
    matches!(node.op(), "Const" | "Enter" | "NextIteration") // Not their `Ref` forms: references stay on their device.
}

struct Cutter<'a> {
    graph: Graph,
    targets: &'a [Target],
    /// Of the original nodes. Only edges from those cross devices.
    frames: Frames,
    homes: Vec<usize>,
    /// The nodes that may be copied, with their edges as they were before any was cut.
    uncut: HashMap<NodeId, Node>,
    /// By source and destination: what stands in for a tensor, or for a node's control edges
    /// (`None`).
    arrivals: HashMap<(NodeId, Option<usize>, usize), NodeId>,
    /// By frame and device: the Merge of the control loop.
    pivots: HashMap<(usize, usize), NodeId>,
    predicates: HashMap<usize, Endpoint>,
}

impl<'a> Cutter<'a> {
    fn new(graph: Graph, homes: Vec<usize>, targets: &'a [Target]) -> Result<Self> {
        let frames = Frames::of(&graph)?;
        let mut pivots = HashMap::default();
        let mut predicates = HashMap::default();
        let is_loop_merge =
            |id: NodeId| graph[id].inputs.iter().any(|input| graph.closes_loop(input.node, id));
        for (id, node) in graph.nodes().iter().enumerate() {
            let frame = frames.input_frame(id);
            match node.role() {
                Role::Merge if node.name.starts_with(CONTROL_LOOP) => {
                    _ = pivots.insert((frame, homes[id]), id);
                }
                Role::LoopCond => _ = predicates.insert(frame, Endpoint::new(id, 0)),
                // A partition that TensorFlow cut may have only the Recv of the predicate.
                Role::Switch if is_loop_merge(node.inputs[0].node) => {
                    _ = predicates.entry(frame).or_insert(node.inputs[1]);
                }
                _ => {}
            }
        }
        let is_spread = homes.iter().any(|&home| home != homes[0]);
        let uncut = graph
            .ids()
            .filter(|&id| is_spread && is_copied(&graph[id]))
            .map(|id| (id, graph[id].clone()))
            .collect();
        Ok(Self {
            graph,
            targets,
            frames,
            homes,
            uncut,
            arrivals: HashMap::default(),
            pivots,
            predicates,
        })
    }

    fn cut_inputs(&mut self, id: NodeId) -> Result<()> {
        let home = self.homes[id];
        for index in 0..self.graph[id].inputs.len() {
            let input = self.graph[id].inputs[index];
            if self.homes[input.node] != home {
                self.graph[id].inputs[index] =
                    Endpoint::new(self.arrival(input.node, Some(input.output), home)?, 0);
            }
        }
        for index in 0..self.graph[id].controls.len() {
            let control = self.graph[id].controls[index];
            if self.homes[control] != home {
                self.graph[id].controls[index] = self.arrival(control, None, home)?;
            }
        }
        Ok(())
    }

    fn arrival(&mut self, source: NodeId, output: Option<usize>, to: usize) -> Result<NodeId> {
        let copies = is_copied(&self.graph[source]);
        let key = (source, output.filter(|_| !copies), to);
        if let Some(&known) = self.arrivals.get(&key) {
            return Ok(known);
        }
        let name = self.graph[source].name.clone();
        let arrival = match output {
            _ if copies => {
                let mut copy = self.uncut[&source].clone();
                copy.name = format!("{name}/_copy_{to}");
                copy.device = self.targets[to].full_name().clone();
                self.homes.push(to);
                self.graph.push(copy)
            }
            Some(output) => self.transfer(
                Endpoint::new(source, output),
                source,
                &format!("{name}/_{output}"),
                to,
            )?,
            None => {
                let token =
                    self.token(format!("{name}/_token_{to}"), self.homes[source], Some(source))?;
                let received = self.transfer(
                    Endpoint::new(token, 0),
                    source,
                    &format!("{name}/_control"),
                    to,
                )?;
                // A Recv's own control edges are live even when it receives a dead tensor.
                self.add(
                    format!("{name}/_control_{to}"),
                    "Identity",
                    to,
                    Attrs::new(),
                    &[Endpoint::new(received, 0)],
                )?
            }
        };
        self.arrivals.insert(key, arrival);
        Ok(arrival)
    }

    /// Sends `tensor`, which is on the device and in the frame of the outputs of `origin`. Returns
    /// the Recv.
    fn transfer(
        &mut self,
        tensor: Endpoint,
        origin: NodeId,
        edge: &str,
        to: usize,
    ) -> Result<NodeId> {
        let from = self.homes[origin];
        let frame = self.frames.output_frame(origin);
        let key = Attrs::new()
            .with("tensor_name", edge)
            .with("send_device", &**self.targets[from].full_name())
            .with("send_device_incarnation", self.targets[from].incarnation().cast_signed())
            .with("recv_device", &**self.targets[to].full_name());
        self.add(format!("{edge}/_send_{to}"), "_Send", from, key.clone(), &[tensor])?;
        let recv = self.add(
            format!("{edge}/_recv_{to}"),
            "_Recv",
            to,
            key.with("tensor_type", self.graph.dtype(tensor)),
            &[],
        )?;
        self.pivot(frame, from)?;
        self.graph[recv].controls = Vec::from_iter(self.pivot(frame, to)?);
        Ok(recv)
    }

    /// The node that fires in every iteration of `frame` on a device. The root needs none.
    fn pivot(&mut self, frame: usize, device: usize) -> Result<Option<NodeId>> {
        if let known @ Some(_) = self.pivots.get(&(frame, device)).copied() {
            return Ok(known);
        }
        if frame == Frames::ROOT {
            return Ok(None);
        }
        let info = self.frames.all()[frame].clone();
        let predicate = self.predicates.get(&frame).copied();
        let predicate = predicate.ok_or_else(|| {
            status!(
                InvalidArgument,
                "the loop '{}' crosses devices, but has no LoopCond",
                info.name
            )
        })?;
        let name = |part: &str| format!("{CONTROL_LOOP}/{}/_{part}_{frame}_{device}", info.name);

        let outer = self.pivot(info.parent, device)?;
        let start = self.token(name("start"), device, outer)?;
        let attrs = Attrs::new()
            .with("frame_name", &*info.name)
            .with("parallel_iterations", info.parallel_iterations);
        let enter = Endpoint::new(
            self.add(name("enter"), "Enter", device, attrs, &[Endpoint::new(start, 0)])?,
            0,
        );
        let merge = self.add(name("merge"), "Merge", device, Attrs::new(), &[enter, enter])?;
        let switch = self.add(
            name("switch"),
            "Switch",
            device,
            Attrs::new(),
            &[Endpoint::new(merge, 0), predicate],
        )?;
        let next = self.add(
            name("next"),
            "NextIteration",
            device,
            Attrs::new(),
            &[Endpoint::new(switch, 1)],
        )?;
        self.graph[merge].inputs[1] = Endpoint::new(next, 0);
        self.pivots.insert((frame, device), merge);
        Ok(Some(merge))
    }

    /// An empty constant that waits for `control`.
    fn token(&mut self, name: String, device: usize, control: Option<NodeId>) -> Result<NodeId> {
        let attrs =
            Attrs::new().with("dtype", DType::F32).with("value", Tensor::vector::<f32>(&[]));
        let token = self.add(name, "Const", device, attrs, &[])?;
        self.graph[token].controls.extend(control);
        Ok(token)
    }

    fn add(
        &mut self,
        name: String,
        op: &str,
        device: usize,
        attrs: Attrs,
        inputs: &[Endpoint],
    ) -> Result<NodeId> {
        let home: &Arc<str> = self.targets[device].full_name();
        self.homes.push(device);
        self.graph.add(name, primitive(op).expect("a primitive"), home, attrs, inputs)
    }
}
