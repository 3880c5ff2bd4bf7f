//! What the passes do to a graph's structure. The `tests` crate checks that they keep its results.

use proptest::prelude::*;
use rondel_device::DeviceName;
use rondel_graph::{FunctionDef, FunctionRef, Graph, GraphBuilder, NodeDef, Role, Signature};
use rondel_status::{Code, Result};
use rondel_tensor::{DType, Tensor};

use crate::*;

fn targets(count: u32) -> Vec<Target> {
    (0..count)
        .map(|index| {
            Target::new(DeviceName::task("w", 0).with_device("CPU", index), 7 + u64::from(index))
        })
        .collect()
}

fn placed(builder: GraphBuilder, request: &Request, options: &Placement) -> Result<Graph> {
    let signatures = [
        "Add(x: T, y: T) -> (z: T) { T: type }",
        "Placeholder() -> (output: dtype) { dtype: type }",
        "stateful Handle() -> (handle: resource)",
        "stateful Read(handle: resource) -> (value: int32)",
    ];
    let ops = Vec::from(signatures.map(|text| text.parse::<Signature>().unwrap().into()));
    let mut graph = Graph::resolve(Source::new(builder.finish())?.extract(request, &ops)?, &ops)?;
    place(&mut graph, &targets(3), options).map(|()| graph)
}

fn count(graph: &Graph, op: &str) -> usize {
    graph.nodes().iter().filter(|node| node.op() == op).count()
}

fn device_of<'a>(graph: &'a Graph, name: &str) -> &'a str {
    let device = &graph.nodes().iter().find(|node| node.name == name).unwrap().device;
    &device[device.len() - 5..]
}

#[test]
fn resources_colocation_and_soft_placement_decide_devices() {
    let build = || {
        let mut builder = GraphBuilder::new();
        let handle = builder.on("/cpu:1").apply("Handle", &[]);
        let read = builder.on("/cpu:0").apply("Read", &[&handle]);
        builder.op("NoOp").name("pruned").device("/cpu:2").finish();
        let tied = builder
            .on("")
            .op("Add")
            .name("tied")
            .inputs([&read, &read])
            .attr("_class", vec!["loc:@pruned"])
            .finish();
        builder.op("Add").name("lost").device("/job:other/gpu:1").inputs([&tied, &tied]).finish();
        builder
    };
    let request = Request::new().fetch("lost");
    let error = placed(build(), &request, &Placement::default()).unwrap_err();
    assert!(error.code() == Code::InvalidArgument && error.message().contains("'lost'"), "{error}");
    let graph =
        placed(build(), &request, &Placement { soft: true, ..Placement::default() }).unwrap();
    assert_eq!(
        ["Read", "tied", "lost"].map(|name| device_of(&graph, name)),
        ["CPU:1", "CPU:2", "CPU:1"]
    );
}

#[test]
fn the_optimiser_removes_identities_constants_and_twins_but_not_state() {
    let mut builder = GraphBuilder::new();
    let one = builder.constant(1);
    let handle = builder.apply("Handle", &[]);
    let two = builder.apply("Add", &[&one, &one]);
    let [first, second] = [(); 2].map(|()| builder.apply("Read", &[&handle]));
    let copy = builder.apply("Identity", &[&first]);
    let twins = [&first, &copy].map(|x| builder.apply("Add", &[x, &two]));
    let sum = builder.apply("Add", &[&twins[0], &twins[1]]);
    let mut graph =
        placed(builder, &Request::new().fetch(&sum).fetch(&second), &Placement::default()).unwrap();

    let add = |inputs: Vec<Tensor>| {
        Some(vec![inputs.iter().map(|x| x.item::<i32>().unwrap()).sum::<i32>().into()])
    };
    optimize(&mut graph, &mut |_, inputs| add(inputs)).unwrap();
    assert_eq!(["Identity", "Const", "Add", "Read"].map(|op| count(&graph, op)), [0, 1, 2, 2]);
    assert_eq!(
        graph.nodes().iter().find(|node| node.op() == "Const").unwrap().attrs.get("value"),
        Ok(Tensor::scalar(2))
    );
}

/// A graph that calls `f0`, where `f<i>` calls `callee(i)` `calls` times.
fn calling(functions: usize, calls: usize, callee: fn(usize) -> usize) -> Result<Graph> {
    let mut builder = GraphBuilder::new();
    for index in 0..=functions {
        let mut function = FunctionDef::new(Signature::new(format!("f{index}")));
        let call = |call: usize| NodeDef::new(format!("call{call}"), format!("f{}", callee(index)));
        function.nodes.extend((0..calls).filter(|_| index < functions).map(call));
        builder.define(function);
    }
    let call = builder.op("PartitionedCall").attr("f", FunctionRef::from("f0")).finish();
    placed(builder, &Request::new().target(&call), &Placement::default())
}

#[test]
fn recursion_deep_nesting_and_explosive_inlining_are_refused() {
    assert!(calling(MAX_CALL_DEPTH - 1, 1, |index| index + 1).is_ok());
    assert!(
        calling(2, 1, |index| 1 - index)
            .unwrap_err()
            .message()
            .contains("recursive (f0 calls f1 calls f0)")
    );
    assert!(
        calling(MAX_CALL_DEPTH, 1, |index| index + 1)
            .unwrap_err()
            .message()
            .contains("limit of 64")
    );
    assert_eq!(calling(40, 2, |index| index + 1).unwrap_err().code(), Code::ResourceExhausted);
}

proptest! {
    #[test]
    fn each_tensor_crosses_to_each_device_once(nodes in prop::collection::vec((0..3usize, any::<[usize; 2]>()), 1..25), delay: bool) {
        let mut builder = GraphBuilder::new();
        let mut made = vec![(builder.on("/cpu:0").placeholder("x", DType::I32, []), 0)];
        let mut request = Request::new().feed("x", DType::I32);
        let mut crossings = std::collections::BTreeSet::new();
        for (device, picks) in nodes {
            let inputs = picks.map(|pick| made[pick % made.len()].clone());
            crossings.extend(inputs.iter().filter(|input| input.1 != device).map(|input| (input.0.to_string(), device)));
            let sum = builder.on(&format!("/cpu:{device}")).apply("Add", &[&inputs[0].0, &inputs[1].0]);
            request = request.target(&sum);
            made.push((sum, device));
        }

        let mut keys = [Vec::new(), Vec::new()];
        for mut part in split(placed(builder, &request, &Placement::default()).unwrap(), &targets(3)).unwrap() {
            if delay {
                delay_recvs(&mut part.graph).unwrap();
            }
            prop_assert!(part.graph.order().is_ok());
            for node in part.graph.nodes().iter().filter(|node| matches!(node.role(), Role::Send | Role::Recv)) {
                let is_send = node.role() == Role::Send;
                prop_assert!(!is_send || node.attrs.get("send_device_incarnation") == Ok(7 + part.target));
                keys[usize::from(is_send)].push(["tensor_name", "recv_device"].map(|name| node.attrs.get::<String>(name).unwrap()));
            }
        }
        for keys in &mut keys {
            keys.sort();
        }
        prop_assert_eq!(&keys[0], &keys[1]);
        prop_assert_eq!(keys[0].len(), crossings.len());
    }
}
