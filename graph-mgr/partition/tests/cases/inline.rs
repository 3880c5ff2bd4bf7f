use std::sync::Arc;

use rondel_graph::{FunctionDef, Graph, Node, Role};
use rondel_partition::Source;
use rondel_status::Result;

use crate::notation::{check, ops, parse, request, sorted};

/// Each is a signature, a body, and the tensor that it returns as `y`.
const FUNCTIONS: [(&str, &str, &str); 5] = [
    ("negate(x: int32) -> (y: int32)", "n Neg x", "n:y:0"),
    ("double(x: int32) -> (y: int32)", "a Add x x", "a:z:0"),
    ("nested(x: int32) -> (y: int32)", "a negate x; b double a:y:0", "b:y:0"),
    ("is_small(x: int32) -> (y: bool)", "l Less x x", "l:z:0"),
    ("forever(x: int32) -> (y: int32)", "f forever x", "f:y:0"),
];

/// The arithmetic and the control flow that a call `y` on `x` becomes, each op once.
fn inlined(call: &str) -> Result<String> {
    let mut graph = parse(&format!("x Random; p Less x x; y {call}"));
    for (signature, body, result) in FUNCTIONS {
        let mut function = FunctionDef::new(signature.parse()?);
        function.nodes = parse(body).nodes;
        function.returns.insert("y".into(), result.into());
        graph.library.insert(function.signature.name.clone(), Arc::new(function));
    }
    let graph = Graph::resolve(Source::new(graph)?.extract(&request("y"), &ops())?, &ops())?;
    let is_shown = |node: &&Node| match node.role() {
        Role::Compute => matches!(node.op(), "Neg" | "Add"),
        role => role != Role::Retval,
    };
    let ops = graph.nodes().iter().filter(is_shown).map(Node::op);
    Ok(sorted(std::collections::BTreeSet::from_iter(ops)))
}

#[test]
fn calls_become_their_bodies_and_control_flow_its_primitives() {
    let cases = [
        ("negate x", "Neg"),
        ("PartitionedCall x f=double", "Add"),
        ("nested x", "Add Neg"),
        ("If p x then_branch=negate else_branch=double", "Add Merge Neg Switch"),
        ("While x cond=is_small body=double", "Add Enter Exit LoopCond Merge NextIteration Switch"),
        ("forever x", "error: recursive"),
        ("PartitionedCall x f=absent", "error: absent"),
        ("negate x x", "error: InvalidArgument"),
    ];
    for (call, expected) in cases {
        check(call, inlined(call), expected);
    }
}
