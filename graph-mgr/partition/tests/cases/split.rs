use rondel_graph::{Graph, Node, Role};
use rondel_partition::{Placement, delay_recvs, split};
use rondel_status::Result;

use crate::notation::{check, placed, sorted, targets};

fn partitions(graph: &str) -> Result<Vec<Graph>> {
    let partitions = split(placed(graph, "^y", &Placement::default())?, &targets())?;
    Ok(partitions.into_iter().map(|partition| partition.graph).collect())
}

/// The ops of each partition, with bars between the partitions.
fn ops_by_device(graph: &str) -> Result<String> {
    let ops = |graph: &Graph| sorted(graph.nodes().iter().map(Node::op));
    Ok(Vec::from_iter(partitions(graph)?.iter().map(ops)).join(" | "))
}

#[test]
fn edges_between_devices_become_transfers_or_copies() {
    let cases = [
        ("x Random; y Neg x", "Neg Random"),
        ("x Random; y Neg x @/cpu:1", "Random _Send | Neg _Recv"),
        ("x Random; y Add x x @/cpu:1", "Random _Send | Add _Recv"),
        (
            "x Random; a Neg x @/cpu:1; y Add a x @/cpu:2",
            "Random _Send _Send | Neg _Recv _Send | Add _Recv _Recv",
        ),
        ("x Const @/cpu:0; y Neg x @/cpu:1", "Const Neg"),
        ("x Random; y Random ^x @/cpu:1", "Const Random _Send | Identity Random _Recv"),
    ];
    for (graph, expected) in cases {
        check(graph, ops_by_device(graph), expected);
    }
}

#[test]
fn a_device_inside_a_loop_gets_a_control_loop() {
    let graph = |condition: &str, body_device: &str| {
        format!(
            "x Random; e Enter x frame=f; m Merge e n; l Less m m; c {condition} l; s Switch m c; \
             b Neg s:1 @{body_device}; n NextIteration b @/cpu:0; y Exit s"
        )
    };
    let merges = |graph: &str| {
        let count =
            |graph: &Graph| graph.nodes().iter().filter(|node| node.op() == "Merge").count();
        partitions(graph).map(|partitions| sorted(partitions.iter().map(count)))
    };
    let cases = [
        (graph("LoopCond", "/cpu:0"), "1"),
        (graph("LoopCond", "/cpu:1"), "1 2"),
        (graph("Identity", "/cpu:1"), "1 2"),
    ];
    for (graph, expected) in cases {
        check(&graph, merges(&graph), expected);
    }
}

#[test]
fn a_recv_is_delayed_only_behind_work_that_all_its_consumers_await() {
    let start = "x Random; r Random @/cpu:1; w Neg r @/cpu:1";
    let cases = [
        ("y Add x w @/cpu:1", "w"),
        ("y Add x r @/cpu:1", ""),
        ("a Neg x @/cpu:1; b Add x w @/cpu:1; y Add a b @/cpu:1", ""),
        ("y Merge x w @/cpu:1", ""),
    ];
    for (rest, expected) in cases {
        let mut graph = partitions(&format!("{start}; {rest}")).unwrap().remove(1);
        delay_recvs(&mut graph).unwrap();
        let triggers = graph.nodes().iter().filter(|node| node.role() == Role::ControlTrigger);
        let gates = triggers.map(|trigger| &graph[trigger.controls[0]].name);
        check(rest, Ok(sorted(gates)), expected);
    }
}
