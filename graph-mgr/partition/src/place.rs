//! A device for every node.

use std::sync::Arc;

use foldhash::HashMap;
use rondel_device::{Device, DeviceName};
use rondel_graph::{Graph, Node, NodeId, Role};
use rondel_status::{Result, ResultExt, ensure, status};
use rondel_tensor::DType;

/// A device that nodes can be placed on, in this process or another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    name: DeviceName,
    full_name: Arc<str>,
    incarnation: u64,
}

impl Target {
    /// A device by its full name and its incarnation.
    pub fn new(name: DeviceName, incarnation: u64) -> Self {
        Self { full_name: name.to_string().into(), name, incarnation }
    }

    /// The name.
    pub fn name(&self) -> &DeviceName {
        &self.name
    }

    /// The name as text, as placed nodes hold it.
    pub fn full_name(&self) -> &Arc<str> {
        &self.full_name
    }

    /// The incarnation.
    pub fn incarnation(&self) -> u64 {
        self.incarnation
    }
}

impl From<&Device> for Target {
    fn from(device: &Device) -> Self {
        Self::new(device.name().clone(), device.incarnation())
    }
}

/// The options of [`place`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Placement {
    /// Whether a request that no device matches goes to the nearest device, not to an error.
    pub soft: bool,
    /// Fills in what requests leave open, where a device matches the result.
    pub default: DeviceName,
    /// A kind of device that takes the place of CPUs: a request for CPU 1, or for no kind, goes to
    /// that kind's.
    pub instead_of_cpus: Option<String>,
}

/// Sets each node's device to the full name of one of `targets`.
///
/// A node that takes a resource or a reference runs where that lives, whatever it asks for. Any
/// other goes to the first target that matches its request. Of those that ask for nothing, one that
/// only passes a tensor on stays with its input, and a feed or a constant goes to its first
/// consumer.
pub fn place(graph: &mut Graph, targets: &[Target], options: &Placement) -> Result<()> {
    ensure!(!targets.is_empty(), InvalidArgument, "there are no devices");
    let mut chosen = HashMap::<Arc<str>, usize>::default();
    let mut choose = |node: &Node| match chosen.get(&node.device) {
        Some(&target) => Ok(target),
        None => {
            let target = choose(&node.device, targets, options).context(|| node)?;
            chosen.insert(node.device.clone(), target);
            Result::<usize>::Ok(target)
        }
    };

    // `None` is still free to go where it is needed.
    let mut placed: Vec<Option<usize>> = vec![None; graph.nodes().len()];
    let order = graph.order()?;
    for &id in &order {
        let node = &graph[id];
        let is_handle = |&index: &usize| {
            node.input_types()[index] == DType::Resource || node.is_ref_input(index)
        };
        let owner = (0..node.inputs.len())
            .filter(is_handle)
            .find_map(|index| placed[node.inputs[index].node]);
        placed[id] = match owner {
            Some(owner) if node.role() != Role::Retval || node.device.is_empty() => Some(owner),
            _ if node.device.is_empty() && only_passes_on(node) => leader(graph, id, &placed),
            _ => Some(choose(node)?),
        };
    }
    for &id in order.iter().rev() {
        let target = placed[id].map_or_else(|| choose(&graph[id]), Ok)?;
        graph[id].device = targets[target].full_name.clone();
        for from in graph[id].predecessors() {
            _ = placed[from].get_or_insert(target);
        }
    }
    Ok(())
}

fn only_passes_on(node: &Node) -> bool {
    match node.role() {
        Role::Compute => matches!(node.op(), "Identity" | "NoOp" | "Const"),
        Role::Arg => node.output_types() != [DType::Resource],
        role => !matches!(role, Role::Send | Role::Recv),
    }
}

/// The device of the first input, or for a node without outputs, of the first control input that
/// has one.
fn leader(graph: &Graph, id: NodeId, placed: &[Option<usize>]) -> Option<usize> {
    let node = &graph[id];
    match node.role() {
        Role::Merge => node.inputs.iter().find_map(|input| placed[input.node]),
        _ if node.output_types().is_empty() => node.predecessors().find_map(|from| placed[from]),
        _ => node.inputs.first().and_then(|input| placed[input.node]),
    }
}

fn choose(request: &str, targets: &[Target], options: &Placement) -> Result<usize> {
    let mut wanted: DeviceName = request.parse()?;
    if options.instead_of_cpus.is_some() && wanted.kind.as_deref().is_none_or(|kind| kind == "CPU")
    {
        wanted.kind.clone_from(&options.instead_of_cpus);
    }
    let find = |pattern: &DeviceName| {
        let first =
            |pattern: &DeviceName| targets.iter().position(|target| pattern.matches(&target.name));
        first(&pattern.or(&options.default)).or_else(|| first(pattern))
    };
    // Soft placement gives up the job, the kind and the index, in the order that keeps most devices
    // apart.
    let relax = |keep_task: bool, keep_kind: bool, keep_index: bool| {
        let mut pattern = if keep_task { wanted.clone() } else { DeviceName::default() };
        pattern.kind = wanted.kind.clone().filter(|_| keep_kind);
        pattern.index = wanted.index.filter(|_| keep_index);
        find(&pattern)
    };
    let mut soft = (0..8)
        .filter(|_| options.soft)
        .filter_map(|bits| relax(bits & 4 == 0, bits & 1 == 0, bits & 2 == 0));
    find(&wanted).or_else(|| soft.next()).ok_or_else(|| {
        const SHOWN: usize = 8;
        let known: Vec<&str> = targets.iter().take(SHOWN).map(|target| &*target.full_name).collect();
        let more = if targets.len() > SHOWN { ", ..." } else { "" };
        status!(
            InvalidArgument,
            "it asks for {request}, but the devices are {}{more}; add devices or allow soft placement",
            known.join(", ")
        )
    })
}
