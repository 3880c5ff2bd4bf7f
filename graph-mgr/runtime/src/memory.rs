//! Reconciles host and device memory in the partition of a device that has its own.
//!
//! Each kernel says where it wants its inputs and leaves its outputs. Where the two may differ, a
//! copy goes on the edge, one for each tensor and direction. A copy has one data input and nothing
//! else, so it lies in the frame of its consumers and is dead when they are. It passes on a tensor
//! that is already in place, since `Memory::Any` is known only at run time.
//!
//! A reference edge gets none. Its value is read when the consumer runs, not before, and is in host
//! memory.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use rondel_graph::{Attrs, Endpoint, Graph, Node, Role, Signature};
use rondel_kernel::{Context, Kernel, Memory, Step};
use rondel_rendezvous::FrameIter;
use rondel_status::Result;
use rondel_tensor::Tensor;

/// By node, for those that need one.
type Kernels = Vec<Option<Arc<dyn Kernel>>>;

/// Adds the copies to `graph`, and returns the kernels of all its nodes.
pub(crate) fn reconcile(
    graph: &mut Graph,
    create: &mut dyn FnMut(&Node) -> Result<Arc<dyn Kernel>>,
) -> Result<Kernels> {
    let kernels =
        graph.nodes().iter().map(|node| node.role().has_kernel().then(|| create(node)).transpose());
    let mut kernels = kernels.collect::<Result<Kernels>>()?;
    let on_host = known_on_host(graph, &kernels);
    let signature = |op: &str| {
        format!("{op}(input: T) -> (output: T) {{ T: type }}").parse::<Signature>().map(Arc::new)
    };
    let to_host = signature("_DeviceToHost")?;
    let to_device = signature("_HostToDevice")?;

    let mut copies = HashMap::new();
    for id in graph.ids() {
        for index in 0..graph[id].inputs.len() {
            let source = graph[id].inputs[index];
            let downloads = match wanted(&graph[id], kernels[id].as_deref(), index) {
                _ if !can_move(graph, source) => continue,
                Memory::Host if !on_host[source.node][source.output] => true,
                Memory::Device if given(&kernels, source) != Memory::Device => false,
                _ => continue,
            };
            if let Some(&copy) = copies.get(&(source, downloads)) {
                graph[id].inputs[index] = copy;
                continue;
            }
            let (op, kernel): (_, Arc<dyn Kernel>) = if downloads {
                (&to_host, Arc::new(ToHost))
            } else {
                (
                    &to_device,
                    Arc::new(ToDevice { constant: is_constant(graph, source).then(OnceLock::new) }),
                )
            };
            let name = format!("{}/_{}{}", graph[source.node].name, source.output, op.name);
            let copy = Endpoint::new(
                graph.add(name, op, &graph[id].device.clone(), Attrs::new(), &[source])?,
                0,
            );
            kernels.push(Some(kernel));
            copies.insert((source, downloads), copy);
            graph[id].inputs[index] = copy;
        }
    }
    Ok(kernels)
}

fn can_move(graph: &Graph, tensor: Endpoint) -> bool {
    graph.dtype(tensor).size().is_some() && !graph[tensor.node].is_ref_output(tensor.output)
}

fn wanted(node: &Node, kernel: Option<&dyn Kernel>, index: usize) -> Memory {
    match (kernel, node.role(), index) {
        (Some(kernel), ..) => kernel.input_memory(index),
        // The executor reads predicates. Whoever takes a fetch copies it if they need to.
        (None, Role::Switch, 1) | (None, Role::LoopCond, _) => Memory::Host,
        (None, ..) => Memory::Any,
    }
}

fn given(kernels: &Kernels, tensor: Endpoint) -> Memory {
    kernels[tensor.node].as_ref().map_or(Memory::Any, |kernel| kernel.output_memory(tensor.output))
}

/// The inputs that an output may be, for the nodes that only pass tensors on.
fn passes(node: &Node, output: usize) -> Option<&[Endpoint]> {
    match node.role() {
        Role::Merge => Some(if output == 0 { &node.inputs } else { &[] }),
        Role::Switch | Role::Enter | Role::Exit | Role::NextIteration => Some(&node.inputs[..1]),
        Role::LoopCond => Some(&[]),
        Role::Compute if node.op() == "Identity" => Some(&node.inputs),
        _ => None,
    }
}

/// By node and output, whether a tensor is always in host memory. So a loop's counter needs no
/// copies.
fn known_on_host(graph: &Graph, kernels: &Kernels) -> Vec<Vec<bool>> {
    let mut followers = HashMap::<Endpoint, Vec<Endpoint>>::new();
    let mut moved = Vec::new();
    let mut on_host: Vec<_> =
        graph.nodes().iter().map(|node| vec![true; node.output_types().len()]).collect();
    for tensor in graph
        .ids()
        .flat_map(|id| (0..on_host[id].len()).map(move |output| Endpoint::new(id, output)))
    {
        match passes(&graph[tensor.node], tensor.output) {
            Some(inputs) => {
                for &input in inputs {
                    followers.entry(input).or_default().push(tensor);
                }
            }
            None => moved.extend((given(kernels, tensor) != Memory::Host).then_some(tensor)),
        }
    }
    while let Some(tensor) = moved.pop() {
        on_host[tensor.node][tensor.output] = false;
        moved.extend(followers.remove(&tensor).unwrap_or_default());
    }
    on_host
}

fn is_constant(graph: &Graph, mut tensor: Endpoint) -> bool {
    // Only a Merge closes a cycle, so this ends.
    while graph[tensor.node].role() != Role::Merge
        && let Some(&[input]) = passes(&graph[tensor.node], tensor.output)
    {
        tensor = input;
    }
    graph[tensor.node].op() == "Const"
}

struct ToHost;

impl Kernel for ToHost {
    fn compute(&self, context: &mut Context<'_>) -> Result<()> {
        let input = context.take_input(0);
        if input.device_buffer().is_none() {
            context.set_output(0, input);
        } else {
            let done = context.defer();
            context.device().to_host(input, Box::new(|copy| done.finish_with(copy)));
        }
        Ok(())
    }

    fn waits_for(&self, _: &Step, _: FrameIter) -> Option<String> {
        Some("the device to finish the work before this copy".into())
    }
}

struct ToDevice {
    /// The copy of a constant, which is made once.
    constant: Option<OnceLock<Tensor>>,
}

impl Kernel for ToDevice {
    fn compute(&self, context: &mut Context<'_>) -> Result<()> {
        let input = context.take_input(0);
        let output = match (context.device().streams(), &self.constant) {
            // A single element travels with the launch that uses it.
            (Some(_), _) if input.device_buffer().is_some() || input.len() == 1 => input,
            (Some(_), Some(kept)) if let Some(copy) = kept.get() => copy.clone(),
            (Some(streams), Some(kept)) => {
                streams.upload(&input).map(|copy| kept.get_or_init(|| copy).clone())?
            }
            (Some(streams), None) => streams.upload(&input)?,
            (None, _) => input,
        };
        context.set_output(0, output);
        Ok(())
    }
}
