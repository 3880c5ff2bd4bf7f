//! The CPU's rewrites change no bit of a result, and no error's cause.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use rondel_graph::{FunctionRef, GraphBuilder, GraphDef, Output};
use rondel_graph_mgr::{Client, CompileOptions, DType, Runtime, Session, Tensor};
use rondel_partition::{Request, Source};
use rondel_tensor::PartialShape;

const UNARY: [&str; 16] = [
    "Abs",
    "Neg",
    "Square",
    "Relu",
    "Relu6",
    "Reciprocal",
    "Sqrt",
    "Rsqrt",
    "Exp",
    "Log",
    "Tanh",
    "Sigmoid",
    "Erf",
    "Erfc",
    "Identity",
    "StopGradient",
];
const BINARY: [&str; 9] = [
    "AddV2",
    "BiasAdd",
    "Sub",
    "Mul",
    "RealDiv",
    "SquaredDifference",
    "Maximum",
    "Minimum",
    "IdentityN",
];
const REDUCTIONS: [&str; 3] = ["Sum", "Mean", "Max"];

fn noise(dims: &[usize], seed: usize) -> Tensor {
    let value = |at: usize| ((at + seed) * (at + 7 * seed) % 2003) as f32 / 1001.0 - 0.9;
    Tensor::from_slice(dims, &Vec::from_iter((0..dims.iter().product()).map(value))).unwrap()
}

fn session(graph: &GraphDef, optimize: bool) -> Session {
    let client = Client::builder().threads(if optimize { 3 } else { 1 }).build().unwrap();
    let runtime = Runtime::builder(client).build().unwrap();
    Session::builder().runtime(runtime).optimize(optimize).build(graph.clone()).unwrap()
}

/// Checks three steps, since weights are packed in the second. All NaNs count as one.
fn assert_unchanged(graph: &GraphDef, feeds: &[(&str, Tensor)], fetch: &str) {
    let outcome = |session: &Session| {
        let result = session.run(feeds, &[fetch], &[]).map_err(|error| error.code())?.remove(0);
        let values = result.as_slice::<f32>().unwrap().iter();
        let bits = Vec::from_iter(values.map(|x| (!x.is_nan()).then(|| x.to_bits())));
        Ok::<_, rondel_status::Code>((result.shape().clone(), bits))
    };
    let expected = outcome(&session(graph, false));
    let optimised = session(graph, true);
    for _ in 0..3 {
        assert!(outcome(&optimised) == expected);
    }
}

/// The ops that compute a tensor after the rewrites.
fn ops_after(graph: &GraphDef, feeds: &[(&str, Tensor)], fetch: &str) -> Vec<String> {
    let runtime = Runtime::with_cpus(1).unwrap();
    let request = feeds.iter().fold(Request::new(), |it, (name, _)| it.feed(name, DType::F32));
    let nodes = Source::new(graph.clone()).unwrap().extract(&request.fetch(fetch), runtime.ops());
    let partitions = runtime.partition(nodes.unwrap(), &CompileOptions::default()).unwrap();
    let ops = partitions[0].graph.nodes().iter().map(|node| node.op().to_owned());
    ops.filter(|op| !["Const", "_Arg", "_Retval"].contains(&&**op)).collect()
}

fn placeholders(builder: &mut GraphBuilder, feeds: &[(&str, Tensor)]) -> Vec<Output> {
    let add =
        |(name, _): &(&str, Tensor)| builder.placeholder(name, DType::F32, PartialShape::UNKNOWN);
    feeds.iter().map(add).collect()
}

fn reduce(builder: &mut GraphBuilder, op: &str, x: &str, axis: i32) -> Output {
    let axis = builder.constant(axis);
    builder.op(op).inputs([x, &axis]).attr("keep_dims", true).finish()
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(300))]
    #[test]
    fn formulas_equal_their_nodes(
        [a, b, c] in [1..3usize, 1..40usize, 1..90usize],
        is_regular in prop::bool::weighted(0.8),
        program in vec((0..7usize, any::<[Index; 2]>(), select(&[-1, -1, 2, 1][..])), 1..30),
    ) {
        let other: &[usize] = if is_regular { &[] } else { &[b, c] };
        let shapes: [&[usize]; 5] = [other, &[c], &[a, b, 1], &[1, 1, c], &[a, b, c]];
        let feeds = Vec::from_iter(["p", "q", "r", "s", "t"].into_iter().zip(1..).zip(shapes)
            .map(|((name, seed), dims)| (name, noise(dims, seed))));
        let mut builder = GraphBuilder::new();
        let mut values = placeholders(&mut builder, &feeds);
        // A tensor that only the formula holds.
        values.push(builder.apply("Sin", &["t"]));
        for (kind, [op, operand], axis) in program {
            let last = &*values[values.len() - 1];
            let operand = &**operand.get(&values);
            values.push(match (kind, *op.get(&BINARY)) {
                (0..2, _) => builder.apply(UNARY[op.index(UNARY.len())], &[last]),
                (2, _) => reduce(&mut builder, REDUCTIONS[op.index(REDUCTIONS.len())], last, axis),
                (3, "BiasAdd") => builder.apply("BiasAdd", &[last, "q"]),
                (3..5, op) => builder.apply(op, &[last, operand]),
                (_, op) => builder.apply(op, &[operand, last]),
            });
        }
        assert_unchanged(&builder.finish(), &feeds, &values[values.len() - 1]);
    }
}

#[test]
fn a_normalisation_and_its_activation_are_one_node() {
    let feeds = [("x", noise(&[300, 200], 1)), ("scale", noise(&[200], 2))];
    let mut builder = GraphBuilder::new();
    _ = placeholders(&mut builder, &feeds);
    let mean = reduce(&mut builder, "Mean", "x", 1);
    let squares = builder.apply("SquaredDifference", &["x", &mean]);
    let variance = reduce(&mut builder, "Mean", &squares, -1);
    let mut y = builder.apply("Rsqrt", &[&variance]);
    for factor in ["scale", "x"] {
        y = builder.apply("Mul", &[&y, factor]);
    }
    let gate = builder.apply("Sigmoid", &[&y]);
    let swish = builder.apply("Mul", &[&y, &gate]);
    let marked = builder.apply("IdentityN", &[&swish, &y]);
    let graph = builder.finish();
    assert_eq!(ops_after(&graph, &feeds, &marked), ["_Formula"]);
    assert_unchanged(&graph, &feeds, &marked);
}

#[test]
fn margins_and_epilogues_join_their_convolution() {
    for (op, filters, stride) in
        [("Conv2D", 40, 1), ("Conv2D", 40, 2), ("DepthwiseConv2dNative", 1, 2)]
    {
        let side = if stride == 1 { 12 } else { 6 };
        let feeds = [
            ("x", noise(&[2, 11, 12, 40], 1)),
            ("filter", noise(&[3, 3, 40, filters], 2)),
            ("channels", noise(&[40], 3)),
            ("residual", noise(&[2, side, side, 40], 4)),
        ];
        let mut builder = GraphBuilder::new();
        _ = placeholders(&mut builder, &feeds);
        let margins =
            builder.constant(Tensor::from_slice([4, 2], &[0, 0, 1, 2, 1, 1, 0, 0]).unwrap());
        let padded = builder.apply("Pad", &["x", &margins]);
        let convolution = builder.op(op).inputs([&padded, "filter"]).attr("padding", "VALID");
        let mut y = convolution.attr("strides", vec![1, stride, stride, 1]).finish();
        for (op, operand) in [("BiasAdd", "channels"), ("Mul", "channels"), ("AddV2", "residual")] {
            y = builder.apply(op, &[&y, operand]);
        }
        let y = builder.apply("Relu6", &[&y]);
        let graph = builder.finish();
        assert_eq!(ops_after(&graph, &feeds, &y), [format!("_Fused{op}")]);
        assert_unchanged(&graph, &feeds, &y);
    }
}

/// Sums the products of a list's first `steps` items with a variable, which each iteration doubles
/// if it `trains`.
fn recurrence(steps: i32, trains: bool) -> (GraphDef, Output) {
    let arguments = "i: int32, sum: float32, list: variant, weights: resource";
    let mut builder = GraphBuilder::new();

    let mut cond = GraphBuilder::new();
    let limit = cond.constant(steps);
    let going = cond.apply("Less", &["i", &limit]);
    let signature = format!("cond({arguments}) -> (going: bool)");
    builder.define(cond.into_function(signature.parse().unwrap(), [going]));

    let mut body = GraphBuilder::new();
    let [one, unknown] = [1, -1].map(|value| body.constant(value));
    let item = body.op("TensorListGetItem").inputs(["list", "i", &unknown]);
    let item = item.attr("element_dtype", DType::F32).finish();
    let weights = body.op("ReadVariableOp").input("weights").attr("dtype", DType::F32).finish();
    let product = body.apply("MatMul", &[&item, &weights]);
    if trains {
        _ = body.op("AssignAddVariableOp").inputs(["weights", &weights]).after(&product).finish();
    }
    let results = [body.apply("AddV2", &["i", &one]), body.apply("AddV2", &["sum", &product])];
    let signature = format!("body({arguments}) -> (a: int32, b: float32, c: variant, d: resource)");
    let results = [&results[0], &results[1], "list", "weights"];
    builder.define(body.into_function(signature.parse().unwrap(), results));

    _ = placeholders(&mut builder, &[("x", 0f32.into()), ("w", 0f32.into())]);
    let variable = builder.op("VarHandleOp").attr("dtype", DType::F32);
    let variable = variable.attr("shape", PartialShape::UNKNOWN).finish();
    let assigned = builder.apply("AssignVariableOp", &[&variable, "w"]);
    let unknown = builder.constant(-1);
    let list = builder.op("TensorListFromTensor").inputs(["x", &unknown]).after(&assigned).finish();
    let starts = [builder.constant(0), builder.constant(0f32)];
    let repeat = builder.op("While").inputs(starts).inputs([list, variable]).after(assigned);
    let repeat =
        repeat.attr("cond", FunctionRef::from("cond")).attr("body", FunctionRef::from("body"));
    let sum = repeat.finish().output(1);
    (builder.finish(), sum)
}

#[test]
fn a_hoisted_product_holds_when_the_loop_ends_early_fails_or_trains() {
    for (steps, trains, inner) in [
        (5, false, 40),
        (2, false, 40),
        (5, true, 40),
        (6, false, 40),
        (0, false, 7),
        (1, false, 7),
    ] {
        let feeds = [("x", noise(&[5, 2, 40], 1)), ("w", noise(&[inner, 70], 2))];
        let (graph, sum) = recurrence(steps, trains);
        assert!(ops_after(&graph, &feeds, &sum).contains(&"_HoistedMatMul".into()));
        assert_unchanged(&graph, &feeds, &sum);
    }
}

#[test]
fn callers_see_each_assignment_of_packed_weights_and_of_their_factors() {
    let mut builder = GraphBuilder::new();
    _ = placeholders(&mut builder, &[("x", 0f32.into()), ("value", 0f32.into())]);
    let variable = builder.op("VarHandleOp").attr("dtype", DType::F32);
    let variable = variable.attr("shape", PartialShape::UNKNOWN).finish();
    let add = builder.apply("AssignAddVariableOp", &[&variable, "value"]);
    let set = builder.apply("AssignVariableOp", &[&variable, "value"]);
    let weights = builder.op("ReadVariableOp").input(&variable).attr("dtype", DType::F32).finish();
    let squares = builder.apply("Square", &[&weights]);
    let factors = builder.apply("Sqrt", &[&squares]);
    let products = [weights, factors].map(|weights| builder.apply("MatMul", &["x", &weights]));
    let session = session(&builder.finish(), true);

    let filled = |rows, value| Tensor::from_slice([rows, 64], &vec![value; rows * 64]).unwrap();
    let infer = || {
        let found =
            session.run(&[("x", filled(1, 1f32))], &[&products[0], &products[1]], &[]).unwrap();
        let value = found[0].as_slice::<f32>().unwrap()[0];
        assert_eq!(found, [filled(1, value), filled(1, value)]);
        value / 64.0
    };
    session.run(&[("value", filled(64, 0.0))], &[], &[&set]).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| assert!(Vec::from_iter((0..200).map(|_| infer())).is_sorted()));
        for round in 1..=30u8 {
            session.run(&[("value", filled(64, 1.0))], &[], &[&add]).unwrap();
            for _ in 0..3 {
                assert_eq!(infer(), f32::from(round));
            }
        }
    });
}
