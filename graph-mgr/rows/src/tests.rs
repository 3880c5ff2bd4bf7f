use proptest::prelude::*;
use proptest::sample::select;
use rondel_graph::{GraphBuilder, GraphDef, Output};
use rondel_graph_mgr::{Model, Runtime, Session};
use rondel_partition::{Request, Source};
use rondel_tensor::{DType, PartialShape, Tensor};

use super::Report::{Joined, Last, LastIfScalar, Undecided};
use super::*;

/// Adds nodes to a tensor, and returns the last.
type Layer = fn(&mut GraphBuilder, &str) -> Output;

const BATCH: usize = 4;

fn with(b: &mut GraphBuilder, op: &str, x: &str, constant: impl Into<Tensor>) -> Output {
    let constant = b.constant(constant);
    b.apply(op, &[x, &constant])
}

fn weights() -> Tensor {
    Tensor::zeros(DType::F32, [BATCH, BATCH]).unwrap()
}

fn row_count(b: &mut GraphBuilder, x: &str) -> Output {
    let shape = b.apply("Shape", &[x]);
    let [zero, one] = [[0], [1]].map(|value| b.constant(value));
    b.op("StridedSlice").inputs([&shape, &zero, &one, &one]).attr("shrink_axis_mask", 1).finish()
}

/// Every axis of the feed has the batch's size, so no size tells which is which.
const LAYERS: &[(&str, Layer, Report)] = &[
    ("elementwise", |b, x| b.apply("Neg", &[x]), Joined),
    ("bias", |b, x| with(b, "AddV2", x, [1f32; BATCH]), Joined),
    ("dense", |b, x| with(b, "MatMul", x, weights()), Joined),
    ("row sums", |b, x| with(b, "Sum", x, -1), Joined),
    ("best class", |b, x| with(b, "ArgMax", x, 1), Joined),
    ("flattened", |b, x| with(b, "Reshape", x, [-1, 2, 2]), Joined),
    ("new last axis", |b, x| with(b, "ExpandDims", x, -1), Joined),
    ("reversed rows", |b, x| with(b, "ReverseV2", x, [1]), Joined),
    ("wider", |b, x| with(b, "Tile", x, [1, 2]), Joined),
    (
        "initial state",
        |b, x| {
            let rows = row_count(b, x);
            let shape = with(b, "Pack", &rows, BATCH as i32);
            with(b, "Fill", &shape, 0f32)
        },
        Joined,
    ),
    ("constant", |b, _| b.constant(weights()), Last),
    ("column sums", |b, x| with(b, "Sum", x, 0), Last),
    ("mean", |b, x| with(b, "Mean", x, [0, 1]), Last),
    ("shape", |b, x| b.apply("Shape", &[x]), Last),
    ("gradient", |b, x| b.op("MatMul").inputs([x, x]).attr("transpose_a", true).finish(), Last),
    (
        "centred",
        |b, x| {
            let mean = with(b, "Mean", x, 0);
            b.apply("Sub", &[x, &mean])
        },
        Joined,
    ),
    ("transposed", |b, x| with(b, "Transpose", x, [1, 0]), Undecided),
    ("new first axis", |b, x| with(b, "ExpandDims", x, 0), Undecided),
    ("reversed batch", |b, x| with(b, "ReverseV2", x, [0]), Undecided),
    ("longer", |b, x| with(b, "Tile", x, [2, 1]), Undecided),
    ("picked", |b, x| with(b, "Gather", x, [3, 2, 1, 0]), Undecided),
    ("pairs", |b, x| b.op("MatMul").inputs([x, x]).attr("transpose_b", true).finish(), Undecided),
    ("filtered", |b, x| b.apply("Where", &[x]), LastIfScalar),
    ("without a rule", |b, x| b.apply("MatrixDiag", &[x]), LastIfScalar),
];

fn chain(layers: &[Layer]) -> (GraphDef, Output) {
    let mut builder = GraphBuilder::new();
    let mut last = builder.placeholder("x", DType::F32, PartialShape::UNKNOWN);
    for layer in layers {
        last = layer(&mut builder, &last);
    }
    (builder.finish(), last)
}

fn report_of(
    graph: GraphDef,
    feeds: &[(&str, DType, usize)],
    fetch: &str,
    declared: Option<&Declared<'_>>,
) -> Result<Report> {
    let mut request = Request::new().fetch(fetch);
    let mut inputs = Vec::new();
    for &(name, dtype, rank) in feeds {
        request = request.feed(name, dtype);
        inputs.push(Input { is_batched: true, rank: Some(rank) });
    }
    let runtime = Runtime::with_cpus(1)?;
    let step =
        Graph::resolve(Source::new(graph)?.extract(&request, runtime.ops())?, runtime.ops())?;
    let rows = RowMap::of(&step, &Batch { inputs, size: Some(BATCH) })?;
    Ok(rows.reports(&step, declared)?[0])
}

const X: &[(&str, DType, usize)] = &[("x", DType::F32, 2)];

#[test]
fn rows_follow_from_the_ops_where_all_sizes_are_equal() {
    for &(name, layer, expected) in LAYERS {
        let (graph, fetch) = chain(&[layer]);
        assert_eq!(report_of(graph, X, &fetch, None).unwrap(), expected, "{name}");
    }
}

#[test]
fn a_signature_decides_only_where_the_graph_says_nothing_against_it() {
    for (layer, input, output, expected) in [
        ("without a rule", &[-1, 4][..], &[-1, 4, 4][..], Joined),
        ("without a rule", &[-1, 4], &[4, 4, 4], Last),
        ("without a rule", &[-1, -1], &[-1, 4, 4], LastIfScalar),
        ("without a rule", &[4, 4], &[4, 4, 4], LastIfScalar),
        ("filtered", &[-1, 4], &[-1, 2], LastIfScalar),
        ("reversed batch", &[-1, 4], &[-1, 4], Undecided),
    ] {
        let (graph, fetch) = chain(&[LAYERS.iter().find(|row| row.0 == layer).unwrap().1]);
        let [input, output] = [input, output].map(PartialShape::from_signed);
        let declared = Declared { inputs: vec![&input], outputs: vec![&output] };
        let report = report_of(graph, X, &fetch, Some(&declared)).unwrap();
        assert_eq!(report, expected, "{layer}: {input} to {output}");
    }
}

#[test]
fn rows_are_followed_through_convolutions_attention_and_recurrent_loops() {
    let models = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/conformance/cases/models");
    for name in ["mlp", "cnn", "attention", "lstm"] {
        let model = Model::load(format!("{models}/saved-keras-{name}/model")).unwrap();
        let signature = &model.signatures["serving_default"];
        let inputs = signature.inputs.values();
        let feeds = inputs.map(|info| (&*info.name, info.dtype, info.shape.dims().unwrap().len()));
        let fetch = &signature.outputs.values().next().unwrap().name;
        let report = report_of(model.graph.clone(), &Vec::from_iter(feeds), fetch, None);
        assert_eq!(report.unwrap(), Joined, "{name}");
    }
}

proptest! {
    #[test]
    fn what_is_joined_grows_with_the_batch_and_what_is_not_stays_as_it_is(
        picked in prop::collection::vec(select(LAYERS), 1..5),
    ) {
        let (graph, fetch) = chain(&Vec::from_iter(picked.iter().map(|row| row.1)));
        let Ok(report) = report_of(graph.clone(), X, &fetch, None) else { return Ok(()) };
        let session = Session::builder().build(graph)?;
        let run = |rows| session.run(&[("x", Tensor::zeros(DType::F32, [rows, BATCH])?)], &[&fetch], &[]);
        let (Ok(small), Ok(large)) = (run(BATCH), run(3 * BATCH)) else { return Ok(()) };
        match report {
            Joined => prop_assert_eq!(3 * small[0].dims()[0], large[0].dims()[0]),
            Last => prop_assert_eq!(small[0].shape(), large[0].shape()),
            LastIfScalar | Undecided => {}
        }
    }
}
