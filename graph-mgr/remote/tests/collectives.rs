//! Large collectives in graphs give across processes what they give within one.
#![cfg(not(rondel_loom))]

use std::time::Duration;

use rondel_graph_mgr::graph::Output;
use rondel_graph_mgr::{DType, GraphBuilder, Session, StepOptions, Tensor};
use rondel_remote::{Group, Job};
use rondel_status::Code;

/// Enough that no collective fits in its opening.
const LEN: usize = 96_000;

fn processes(count: usize, process: impl Fn(Job) + Sync) {
    std::thread::scope(|scope| {
        for group in Group::threads(count).unwrap() {
            scope.spawn(|| process(Job::new(group)));
        }
    });
}

fn session(job: &Job, cpus: usize, graph: GraphBuilder) -> Session {
    let runtime = job.runtime(job.cpus(cpus).unwrap().build().unwrap()).unwrap().build().unwrap();
    Session::builder().runtime(runtime).build(graph.finish()).unwrap()
}

/// The group's size, its key and the instance's.
fn keys(graph: &mut GraphBuilder, size: usize, instance: i32) -> [Output; 3] {
    [size as i32, 1, instance].map(|key| graph.constant(key))
}

/// Every collective on every device, all ready at once. The outputs are `f32`.
fn every_collective(devices: usize) -> (GraphBuilder, Vec<Output>) {
    let mut graph = GraphBuilder::new();
    let mut outputs = Vec::new();
    for device in 0..devices {
        graph.on(&format!("/cpu:{device}"));
        // In `bf16`, 256 swallows a 1 that is added to it alone.
        let value = |index: usize| if device == 0 { 256.0 } else { (index % 2 * device) as f32 };
        let input = graph.constant(Tensor::from(Vec::from_iter((0..LEN).map(value))));
        let half = graph.op("Cast").input(&input).attr("DstT", DType::BF16).finish();
        let reductions = [
            ("CollectiveReduceV2", &input, "Add", "Id"),
            ("CollectiveReduceV2", &input, "Add", "Div"),
            ("CollectiveReduceV2", &input, "Max", "Div"),
            ("CollectiveReduceV2", &half, "Add", "Id"),
            ("CollectiveReduceV2", &half, "Add", "Div"),
            ("CollectiveReduceScatterV2", &input, "Add", "Div"),
        ];
        for (instance, (op, input, merge, last)) in (0..).zip(reductions) {
            let keys = keys(&mut graph, devices, instance);
            let node = graph.op(op).input(input).inputs(keys);
            let output = node.attr("merge_op", merge).attr("final_op", last).finish();
            outputs.push(graph.op("Cast").input(output).attr("DstT", DType::F32).finish());
        }
        for (instance, op) in (10..).zip(["CollectiveGatherV2", "CollectiveAllToAllV2"]) {
            let keys = keys(&mut graph, devices, instance);
            outputs.push(graph.op(op).input(&input).inputs(keys).finish());
        }
        let keys = keys(&mut graph, devices, 20);
        outputs.push(if device == devices - 1 {
            graph.op("CollectiveBcastSendV2").input(&input).inputs(keys).finish()
        } else {
            let shape = graph.constant([LEN as i32]);
            graph
                .op("CollectiveBcastRecvV2")
                .inputs(keys)
                .input(shape)
                .attr("T", DType::F32)
                .finish()
        });
    }
    (graph, outputs)
}

#[test]
fn every_collective_matches_that_of_one_process() {
    for (count, devices) in [(2, 2), (3, 3), (2, 5), (3, 2)] {
        let (graph, outputs) = every_collective(devices);
        let fetches = Vec::from_iter(outputs.iter().map(|output| &**output));
        let alone = Session::builder().cpus(devices).build(graph.finish()).unwrap();
        let expected = alone.run(&[], &fetches, &[]).unwrap();
        processes(count, |job| {
            let session = session(&job, devices, every_collective(devices).0);
            for _ in 0..3 {
                let fetched = session.run(&[], &fetches, &[]).unwrap();
                assert!(job.rank() != 0 || fetched == expected, "{devices} on {count} processes");
            }
            job.finish(Ok(()), |_| {}).unwrap();
        });
    }
}

#[test]
fn a_step_that_fails_beside_its_collectives_leaves_the_next_one_whole() {
    processes(3, |job| {
        let (mut graph, outputs) = every_collective(3);
        let divisor = graph.on("/cpu:0").placeholder("divisor", DType::I32, []);
        let one = graph.constant(1);
        let quotient = graph.op("FloorDiv").name("culprit").inputs([one, divisor]);
        quotient.after(&outputs[10]).device("/cpu:1").finish();
        let session = session(&job, 3, graph);
        let fetches = Vec::from_iter(outputs.iter().map(|output| &**output));
        let run = |divisor: i32| {
            let options = StepOptions::default().timeout(Duration::from_secs(60));
            session.run_with(&[("divisor", divisor.into())], &fetches, &["culprit"], &options)
        };
        let expected = run(1).unwrap();
        for _ in 0..10 {
            let error = run(0).unwrap_err();
            assert!(error.code() == Code::InvalidArgument && error.message().contains("culprit"));
            assert!(run(1).unwrap() == expected);
        }
        job.finish(Ok(()), |_| {}).unwrap();
    });
}
