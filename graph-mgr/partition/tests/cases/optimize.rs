use rondel_graph::Node;
use rondel_partition::{Placement, optimize};
use rondel_status::Result;
use rondel_tensor::Tensor;

use crate::notation::{check, placed, sorted};

/// The ops that are left to compute `y`. Only `Add` can be folded.
fn optimized(graph: &str) -> Result<String> {
    let mut graph = placed(graph, "y", &Placement::default())?;
    optimize(&mut graph, &mut |node, inputs| {
        let sum: i32 = inputs.iter().map(|input| input.item::<i32>().unwrap()).sum();
        (node.op() == "Add").then(|| vec![Tensor::scalar(sum)])
    })?;
    Ok(sorted(graph.nodes().iter().map(Node::op).filter(|&op| op != "_Retval")))
}

#[test]
fn only_what_cannot_change_a_result_is_rewritten() {
    let cases = [
        ("a Const; b Add a a; y Add b a", "Const"),
        ("a Const; y Neg a", "Const Neg"),
        ("a Const; r Random; y Add a r", "Add Const Random"),
        ("r Random; i Identity r; y Neg i", "Neg Random"),
        ("r Random; a Neg r; b Neg r; y Add a b", "Add Neg Random"),
        ("r Random; a Neg r; b Neg r @/cpu:1; y Add a b", "Add Neg Neg Random"),
        ("a Random; b Random; y Add a b", "Add Random Random"),
        ("r Random; s Random; a Neg r; b Neg r ^s; y Add a b", "Add Neg Neg Random Random"),
        ("v VarHandleOp; a Read v; b Read v; y Add a b", "Add Read Read VarHandleOp"),
    ];
    for (graph, expected) in cases {
        check(graph, optimized(graph), expected);
    }
}
