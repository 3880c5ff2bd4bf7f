//! The ops that the conformance cases leave out, and bad calls.

use rondel_device::Client;
use rondel_graph::{Attrs, Node, Signatures};
use rondel_kernel::{Services, call_kernel};
use rondel_status::Code;

use super::*;

type Member = (&'static str, Attrs, Vec<Tensor>);

/// Runs each member's op on a device and a thread of its own, in one step.
fn run(members: Vec<Member>) -> Vec<Result<Vec<Tensor>>> {
    let client = Client::builder().cpus(members.len()).build().unwrap();
    let step = Step::builder(1).build();
    let mut ops = Registry::new();
    let mut services = Services::default();
    register(&mut ops);
    services.insert(Arc::new(CollectiveExecutor::new()));
    let call = |(op, attrs, inputs): Member, device| {
        let types: Vec<_> = inputs.iter().map(Tensor::dtype).collect();
        let node = Node::new(op.into(), ops.signature(op).unwrap().clone(), attrs, &types)?;
        let kernel = ops.create(&KernelSpec::new(&node, device, &services))?;
        let mut outputs = vec![None; node.output_types().len()];
        call_kernel(
            &*kernel,
            device,
            &step,
            &mut inputs.into_iter().map(Some).collect::<Vec<_>>(),
            &mut outputs,
        )?;
        Ok(outputs.into_iter().flatten().collect())
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = members
            .into_iter()
            .zip(client.devices())
            .map(|(member, device)| scope.spawn(|| call(member, device)))
            .collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn first_version(op: &'static str, input: Option<[i32; 2]>) -> Member {
    let keys = Attrs::new().with("group_size", 2).with("group_key", 1).with("instance_key", 1);
    (
        op,
        keys.with("T", DType::I32).with("shape", Shape::from([2])),
        input.map(Tensor::from).into_iter().collect(),
    )
}

fn second_version(op: &'static str, attrs: Attrs, input: [i32; 2], size: i32) -> Member {
    (op, attrs, vec![input.into(), size.into(), 1.into(), 1.into()])
}

fn reduction(merge: &str) -> Attrs {
    Attrs::new().with("merge_op", merge).with("final_op", "Div")
}

fn each(rows: [&[i32]; 2]) -> [Result<Vec<Tensor>>; 2] {
    rows.map(|row| Ok(vec![row.into()]))
}

#[test]
fn the_first_versions_gather_and_broadcast() {
    let gather = [[1, 2], [3, 4]].map(|input| first_version("CollectiveGather", Some(input)));
    assert_eq!(run(gather.into()), each([&[1, 2, 3, 4]; 2]));
    let broadcast = vec![
        first_version("CollectiveBcastRecv", None),
        first_version("CollectiveBcastSend", Some([5, 6])),
    ];
    assert_eq!(run(broadcast), each([&[5, 6]; 2]));
}

#[test]
fn reduce_scatter_and_all_to_all() {
    let both = |op, attrs: Attrs| {
        run([[1, 2], [3, 8]].map(|input| second_version(op, attrs.clone(), input, 2)).into())
    };
    assert_eq!(both("CollectiveReduceScatterV2", reduction("Add")), each([&[2], &[5]]));
    assert_eq!(both("CollectiveAllToAllV2", Attrs::new()), each([&[1, 3], &[2, 8]]));
}

#[test]
fn a_device_finds_its_group() {
    let groups = Tensor::from_slice([2, 3], &[0, 2, 4, 1, 3, 5]).unwrap();
    let assign = |device: i32| {
        ("CollectiveAssignGroupV2", Attrs::new(), vec![groups.clone(), device.into(), 10.into()])
    };
    let results = run(vec![assign(3), assign(6)]);
    assert_eq!(results[0], Ok(vec![3.into(), 11.into()]));
    assert_eq!(results[1].as_ref().unwrap_err().code(), Code::InvalidArgument);
}

#[test]
fn bad_and_lonely_calls_fail() {
    for (attrs, size, code, part) in [
        (reduction("Xor"), 1, Code::InvalidArgument, "Xor"),
        (reduction("Add"), -1, Code::InvalidArgument, "group_size"),
        (
            reduction("Add").with("timeout_seconds", 0.05f32),
            2,
            Code::DeadlineExceeded,
            "instance 1 of group 1",
        ),
    ] {
        let error = run(vec![second_version("CollectiveReduceV2", attrs, [1, 2], size)])
            .remove(0)
            .unwrap_err();
        assert!(error.code() == code && error.message().contains(part), "{error}");
    }
}
