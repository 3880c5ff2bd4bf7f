use std::sync::Arc;

use proptest::prelude::*;
use rondel_status::Code;
use rondel_tensor::DType;

use crate::*;

const CONCAT: &str =
    "Concat(values: N*T, axis: Tidx) -> (output: T) { N: int, T: type, Tidx: type = int32 }";
const ASSIGN: &str = "stateful Assign(ref: ref T, value: T) { T: type, pad: list(string) = ['a,b', 'c'], shape: shape = [2,-1] }";

fn resolve(nodes: &[(&str, &str, &[&str])]) -> rondel_status::Result<Graph> {
    let mut builder = GraphBuilder::new();
    builder.constant(1.0f32);
    builder.constant(1i64);
    let mut defs = builder.finish().nodes;
    for (name, op, inputs) in nodes {
        let mut def = NodeDef::new(*name, *op);
        def.inputs = inputs.iter().map(|input| input.to_string()).collect();
        def.attrs.set("frame_name", "loop");
        defs.push(def);
    }
    Graph::resolve(defs, &Vec::from([CONCAT, ASSIGN].map(|text| Arc::new(text.parse().unwrap()))))
}

#[test]
fn signatures_print_as_they_parse() {
    for text in [CONCAT, ASSIGN] {
        assert_eq!(text.parse::<Signature>().unwrap().to_string(), text);
    }
    for text in ["Op", "Op(x)", "Op(x: T)", "Op(x: N*int32)", "Op() { a: int = x }"] {
        assert!(text.parse::<Signature>().is_err(), "{text}");
    }
}

#[test]
fn counts_and_types_are_inferred() {
    let graph = resolve(&[("c", "Concat", &["Const", "Const:0", "Const_1"])]).unwrap();
    assert_eq!((graph[2].attrs.get("N"), graph[2].attrs.get("Tidx")), (Ok(2), Ok(DType::I64)));
}

#[test]
fn each_fault_names_its_node() {
    let cases: [(_, &[&str], _, _); 7] = [
        ("Frob", &[], Code::NotFound, "needs the op Frob"),
        ("Identity", &["Cnost"], Code::InvalidArgument, "did you mean 'Const'?"),
        ("Identity", &["Const:1"], Code::InvalidArgument, "reads output 1"),
        ("Identity", &["Const", "Const"], Code::InvalidArgument, "takes 1 inputs, but has 2"),
        ("Identity", &["bad"], Code::InvalidArgument, "cycle"),
        ("Concat", &["Const", "Const_1", "Const_1"], Code::InvalidArgument, "must be float32"),
        ("Assign", &["Const", "Const"], Code::InvalidArgument, "must be a variable"),
    ];
    for (op, inputs, code, words) in cases {
        let error = resolve(&[("bad", op, inputs)]).unwrap_err();
        assert!(
            error.code() == code
                && error.message().contains(words)
                && error.message().contains("'bad'"),
            "{error}"
        );
    }
}

#[test]
fn frames_follow_enter_and_exit() {
    let looping: [(_, _, &[&str]); 4] = [
        ("in", "Enter", &["Const"]),
        ("m", "Merge", &["next", "in"]),
        ("next", "NextIteration", &["m"]),
        ("out", "Exit", &["m"]),
    ];
    let frames = Frames::of(&resolve(&looping).unwrap()).unwrap();
    assert_eq!(
        Vec::from_iter((2..6).map(|id| (frames.input_frame(id), frames.output_frame(id)))),
        [(0, 1), (1, 1), (1, 1), (1, 0)]
    );

    let leaking = resolve(&[looping[0], ("bad", "Identity", &["in", "^Const"])]).unwrap();
    assert!(Frames::of(&leaking).unwrap_err().message().contains("different loop frames"));
}

proptest! {
    #[test]
    fn a_shuffled_graph_is_ordered_and_prunes_to_a_nodes_ancestors(
        parents in prop::collection::vec(any::<usize>(), 20), positions in Just(Vec::from_iter(0..20usize)).prop_shuffle(),
    ) {
        let parent = |i: usize| (i > 0).then(|| parents[i] % i);
        let def = |&i: &usize| {
            let mut def = NodeDef::new(i.to_string(), "NoOp");
            def.inputs.extend(parent(i).map(|parent| format!("^{parent}")));
            def
        };
        let mut graph = Graph::resolve(positions.iter().map(def).collect(), &Vec::new()).unwrap();
        let order = graph.order().unwrap();
        prop_assert!((0..20).all(|at| graph[order[at]].predecessors().all(|from| order[..at].contains(&from))));

        graph.prune(|node| node.name == "19");
        let kept: Vec<usize> = graph.order().unwrap().iter().rev().map(|&id| graph[id].name.parse().unwrap()).collect();
        prop_assert_eq!(kept, Vec::from_iter(std::iter::successors(Some(19), |&i| parent(i))));
    }
}
