//! Reductions travel in buckets: flat tensors that each take one all-reduce.
//!
//! A bucket holds tensors that the step computes at about the same time. It leaves as soon as it
//! has them, while the backward pass goes on to the earlier layers.

use foldhash::HashMap;
use rondel_graph::{Attr, Attrs, Endpoint, Graph, NodeId};
use rondel_rows::is_mark;
use rondel_status::Result;
use rondel_tensor::{DType, PartialShape};

use crate::assignment::Assignment;
use crate::editor::{Combine, Editor, Reduction};
use crate::scopes::Scope;
use crate::shares::ShareFeed;
use crate::writes::Write;

/// A bucket is closed before it would exceed this. Tuned on `cargo xtask bench replicas`.
const BUCKET_BYTES: usize = 2 << 20;

/// From this size, copying a tensor into a bucket costs more than an all-reduce of its own.
const ALONE_BYTES: usize = 512 << 10;

/// A graph's own group keys fit in 32 bits, and those of its replicas are positive above them.
const FIRST_GROUP: i64 = i64::MIN;

/// What the tensors of a bucket have in common.
#[derive(PartialEq, Eq, Hash)]
struct Kind {
    combine: Combine,
    dtype: DType,
    partition: usize,
    scope: Scope,
    /// A bucket must not wait for its own result. So a tensor that is computed from a reduction
    /// travels alone, or with the other inputs of its mark. This is that node.
    apart_with: Option<NodeId>,
}

struct Bucket {
    combine: Combine,
    partition: usize,
    /// The identities that wait for it.
    members: Vec<NodeId>,
    bytes: usize,
}

/// Adds the collectives of all the editor's reductions.
pub fn add_all(editor: &mut Editor<'_>, assignment: &Assignment) -> Result<()> {
    for (instance, bucket) in fill(editor, assignment)?.iter().enumerate() {
        let inputs = Vec::from_iter(bucket.members.iter().map(|&id| editor.graph[id].inputs[0]));
        let outputs = if let [only] = inputs[..] {
            vec![all_reduce(editor, only, bucket, instance, assignment)?]
        } else {
            let (flat, mut shapes) = flatten(editor, &inputs)?;
            shapes.insert(0, all_reduce(editor, flat, bucket, instance, assignment)?);
            let split = editor.apply("_SplitBucket", &shapes)?.node;
            (0..inputs.len()).map(|output| Endpoint::new(split, output)).collect()
        };
        for (&id, output) in bucket.members.iter().zip(outputs) {
            editor.graph[id].inputs[0] = output;
        }
    }
    Ok(())
}

fn fill(editor: &Editor<'_>, assignment: &Assignment) -> Result<Vec<Bucket>> {
    let graph = &editor.graph;
    let order = graph.order()?;
    let depths = depths(graph, &order);
    let sizes = sizes(graph, &order);
    let is_downstream = downstream(graph, editor.reductions.iter().map(|it| it.node));
    let mut reductions = editor.reductions.clone();
    reductions.sort_by_key(|reduction| depths[reduction.node]);

    let mut buckets = Vec::<Bucket>::new();
    let mut open = HashMap::<Kind, usize>::default();
    for Reduction { node, combine, user } in reductions {
        let input = graph[node].inputs[0];
        let dtype = graph.dtype(input);
        let partition = assignment.partition_of(&graph[node].device);
        let company = if is_mark(&graph[user]) { user } else { node };
        let apart_with = is_downstream[input.node].then_some(company);
        let elements = sizes.get(&Endpoint::new(node, 0)).map_or(1, |size| size.elements);
        let bytes = elements.saturating_mul(dtype.size().unwrap_or(1));
        if bytes >= ALONE_BYTES {
            buckets.push(Bucket { combine, partition, members: vec![node], bytes });
            continue;
        }
        let kind = Kind { combine, dtype, partition, scope: editor.scope(input), apart_with };
        match open.get(&kind).map(|&index| &mut buckets[index]) {
            Some(bucket) if bucket.bytes.saturating_add(bytes) <= BUCKET_BYTES => {
                bucket.members.push(node);
                bucket.bytes += bytes;
            }
            _ => {
                open.insert(kind, buckets.len());
                buckets.push(Bucket { combine, partition, members: vec![node], bytes });
            }
        }
    }
    Ok(buckets)
}

/// Returns the bucket, and the shapes of its tensors.
fn flatten(editor: &mut Editor<'_>, tensors: &[Endpoint]) -> Result<(Endpoint, Vec<Endpoint>)> {
    let any_length = editor.constant([-1], tensors[0])?;
    let mut parts = Vec::new();
    let mut shapes = Vec::new();
    for &tensor in tensors {
        shapes.push(editor.add("Shape", Attrs::new().with("out_type", DType::I64), &[tensor])?);
        parts.push(editor.apply("Reshape", &[tensor, any_length])?);
    }
    parts.push(editor.constant(0, tensors[0])?);
    Ok((editor.apply("ConcatV2", &parts)?, shapes))
}

fn all_reduce(
    editor: &mut Editor<'_>,
    tensor: Endpoint,
    bucket: &Bucket,
    instance: usize,
    assignment: &Assignment,
) -> Result<Endpoint> {
    let (merge_op, part) = match bucket.combine {
        Combine::Mean | Combine::Sum => ("Add", summand(editor, tensor, bucket.combine)?),
        // An idle replica repeats a row, which changes no extreme.
        Combine::Max => ("Max", tensor),
        Combine::Min => ("Min", tensor),
    };
    let replicas = assignment.replicas();
    let group = FIRST_GROUP + ((replicas as i64) << 16) + bucket.partition as i64;
    let attrs = Attrs::new()
        .with("group_size", replicas)
        .with("group_key", group)
        .with("instance_key", instance)
        .with("merge_op", merge_op)
        .with("final_op", "Id")
        .with("subdiv_offsets", Attr::List(Vec::new()));
    let result = editor.add("CollectiveReduce", attrs, &[part])?;
    // A session's steps share a stateful kernel by its name, so that says all that it does.
    let dtype = editor.graph.dtype(part);
    editor.graph[result.node].name = format!("_bucket_{instance}/{merge_op}_{dtype}");
    Ok(result)
}

/// A replica's part of a sum or a mean. An idle one gives zeros, even if it has computed NaN.
fn summand(editor: &mut Editor<'_>, tensor: Endpoint, combine: Combine) -> Result<Endpoint> {
    let is_active = editor.share_feed(ShareFeed::IsActive, tensor)?;
    let if_idle = editor.apply("Switch", &[tensor, is_active])?;
    let zeros = editor.apply("ZerosLike", &[if_idle])?;
    let mut part = Endpoint::new(if_idle.node, 1);
    if combine == Combine::Mean {
        part = editor.weigh(part)?;
    }
    editor.apply("Merge", &[zeros, part])
}

/// By node, the length of the longest path to it.
fn depths(graph: &Graph, order: &[NodeId]) -> Vec<usize> {
    let mut depths = vec![0; order.len()];
    for &id in order {
        depths[id] = graph[id].predecessors().map(|from| depths[from] + 1).max().unwrap_or(0);
    }
    depths
}

/// By node, whether it is one of `sources` or waits for one, in any iteration.
fn downstream(graph: &Graph, sources: impl Iterator<Item = NodeId>) -> Vec<bool> {
    let mut users = vec![Vec::new(); graph.nodes().len()];
    for id in graph.ids() {
        for from in graph[id].predecessors() {
            users[from].push(id);
        }
    }
    let mut is_reached = vec![false; users.len()];
    let mut stack = Vec::from_iter(sources);
    while let Some(id) = stack.pop() {
        is_reached[id] = true;
        stack.append(&mut users[id]);
    }
    is_reached
}

/// The variable that a tensor goes to by the shortest way.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Destination {
    distance: usize,
    elements: usize,
}

/// Graphs do not show the shapes of their tensors, but a gradient is as large as its variable.
fn sizes(graph: &Graph, order: &[NodeId]) -> HashMap<Endpoint, Destination> {
    let mut destinations = HashMap::<Endpoint, Destination>::default();
    for &id in order.iter().rev() {
        let node = &graph[id];
        let of_output = |output: usize| destinations.get(&Endpoint::new(id, output)).copied();
        let nearest = match Write::of(node) {
            Some(_) => {
                variable_len(graph, id).map(|elements| Destination { distance: 0, elements })
            }
            None => (0..node.output_types().len()).filter_map(of_output).min(),
        };
        let by_input = |index| if node.op() == "IdentityN" { of_output(index) } else { nearest };
        let onward = Vec::from_iter((0..node.inputs.len()).map(by_input));
        for (&input, destination) in node.inputs.iter().zip(onward) {
            if let Some(mut destination) = destination {
                destination.distance += 1;
                let known = destinations.entry(input).or_insert(destination);
                *known = destination.min(*known);
            }
        }
    }
    destinations
}

/// The number of elements of the variable that a node writes, whose handle may have been passed on.
fn variable_len(graph: &Graph, write: NodeId) -> Option<usize> {
    let source = |&id: &NodeId| graph[id].inputs.first().map(|input| input.node);
    let variable = std::iter::successors(Some(write), source).take(graph.nodes().len()).last()?;
    Some(graph[variable].attrs.get::<PartialShape>("shape").ok()?.to_shape()?.elements())
}
