//! Every way to run a random program gives the same bits.

use proptest::prelude::*;
use rondel_eager_ctx::{Context, ContextBuilder, Handle, Mode};
use rondel_graph::{GraphBuilder, Output};
use rondel_graph_mgr::{Client, DType, Runtime, Session, Tensor};

const DEVICES: usize = 3;

/// Ops on 3×3 matrices, with their number of inputs.
const OPS: [(&str, usize); 9] = [
    ("AddV2", 2),
    ("Sub", 2),
    ("Mul", 2),
    ("MatMul", 2),
    ("Maximum", 2),
    ("Tanh", 1),
    ("Neg", 1),
    ("Identity", 1),
    ("AddN", 3),
];

#[derive(Clone, Debug)]
struct Instruction {
    op: &'static str,
    /// Earlier values, of which the first two are a feed and a constant.
    inputs: Vec<usize>,
    device: usize,
    /// An earlier value to wait for, without using it.
    after: Option<usize>,
    /// Whether it runs in a branch, and if so whether that is taken. An untaken one passes its
    /// first input on.
    branch: Option<bool>,
}

fn programs() -> impl Strategy<Value = Vec<Instruction>> {
    let raw = (
        0..OPS.len(),
        any::<[usize; 3]>(),
        0..DEVICES,
        prop::option::weighted(0.2, any::<usize>()),
        prop::option::weighted(0.2, any::<bool>()),
    );
    prop::collection::vec(raw, 1..20).prop_map(|raw| {
        let decode = |(known, (op, picks, device, after, branch)): (
            usize,
            (usize, [usize; 3], _, Option<usize>, _),
        )| {
            let (op, arity) = OPS[op];
            let inputs = picks[..arity].iter().map(|pick| pick % known).collect();
            Instruction { op, inputs, device, after: after.map(|pick| pick % known), branch }
        };
        (2..).zip(raw).map(decode).collect()
    })
}

fn matrix(offset: f32) -> Tensor {
    Tensor::from_slice([3, 3], &std::array::from_fn::<_, 9, _>(|i| i as f32 / 8.0 - offset))
        .unwrap()
}

/// Adds the program, with the feed `x` and the flags `yes` and `no`, and returns all its values.
fn add(builder: &mut GraphBuilder, program: &[Instruction], devices: usize) -> Vec<Output> {
    let mut values = vec![builder.apply("Identity", &["x"]), builder.constant(matrix(0.75))];
    for (index, Instruction { op, inputs, device, after, branch }) in program.iter().enumerate() {
        let [here, there] =
            [*device, device + index].map(|device| format!("/cpu:{}", device % devices));
        let mut inputs: Vec<Output> = inputs.iter().map(|&input| values[input].clone()).collect();
        let switch = branch.map(|taken| {
            builder.on(&there).apply("Switch", &[&inputs[0], if taken { "yes" } else { "no" }])
        });
        if let Some(switch) = &switch {
            inputs[0] = switch.output(1);
        }
        let node = after
            .iter()
            .fold(builder.on(&here).op(op).inputs(inputs), |node, &earlier| {
                node.after(&values[earlier])
            })
            .finish();
        values.push(
            switch.map_or(node.clone(), |switch| {
                builder.on(&there).apply("Merge", &[&switch, &node])
            }),
        );
    }
    values
}

fn as_graph(
    program: &[Instruction],
    devices: usize,
    threads: usize,
    optimize: bool,
    delay: bool,
) -> Vec<Tensor> {
    let mut builder = GraphBuilder::new();
    let feeds = [("x", matrix(0.25)), ("yes", true.into()), ("no", false.into())];
    for (name, value) in &feeds {
        _ = builder.placeholder(name, value.dtype(), value.shape());
    }
    let values = add(&mut builder, program, devices);
    let runtime =
        Runtime::builder(Client::builder().cpus(devices).threads(threads).build().unwrap())
            .build()
            .unwrap();
    let session = Session::builder()
        .runtime(runtime)
        .optimize(optimize)
        .delay_recvs(delay)
        .build(builder.finish())
        .unwrap();
    let run =
        || session.run(&feeds, &Vec::from_iter(values.iter().map(|value| &**value)), &[]).unwrap();
    let cold = run();
    let warm = run();
    assert_eq!(cold, warm);
    warm
}

fn op_by_op(program: &[Instruction], builder: ContextBuilder) -> Vec<Tensor> {
    let ctx = builder.cpus(DEVICES).build().unwrap();
    let mut values = vec![ctx.constant(matrix(0.25)), ctx.constant(matrix(0.75))];
    for Instruction { op, inputs, device, branch, .. } in program {
        let (op, inputs) =
            if *branch == Some(false) { ("Identity", &inputs[..1]) } else { (*op, &inputs[..]) };
        let value = ctx
            .op(op)
            .inputs(inputs.iter().map(|&input| &values[input]))
            .device(&format!("/cpu:{device}"))
            .output();
        values.push(value.unwrap());
    }
    values.iter().map(|value| value.tensor().unwrap()).collect()
}

fn as_function(program: &[Instruction], mode: Mode) -> Vec<Tensor> {
    let ctx = Context::builder().cpus(DEVICES).mode(mode).build().unwrap();
    let mut body = GraphBuilder::new();
    let values = add(&mut body, program, DEVICES);
    let outputs =
        Vec::from_iter((0..values.len()).map(|index| format!("y{index}: {}", DType::F32)))
            .join(", ");
    ctx.register(body.into_function(
        format!("f(x: float32, yes: bool, no: bool) -> ({outputs})").parse().unwrap(),
        values,
    ))
    .unwrap();
    let results = ctx
        .call("f", &[&ctx.constant(matrix(0.25)), &ctx.constant(true), &ctx.constant(false)])
        .unwrap();
    results.iter().map(Handle::tensor).map(Result::unwrap).collect()
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn any_placement_equals_one_device(program in programs(), threads in 1..4usize, delay: bool) {
        prop_assert_eq!(as_graph(&program, DEVICES, threads, false, delay), as_graph(&program, 1, 1, false, false));
    }

    #[test]
    fn optimising_never_changes_a_result(program in programs(), devices in 1..=DEVICES) {
        prop_assert_eq!(as_graph(&program, devices, 2, true, false), as_graph(&program, devices, 2, false, false));
    }

    #[test]
    fn eager_execution_equals_the_graph_in_every_mode(program in programs()) {
        let expected = as_graph(&program, 1, 1, false, false);
        prop_assert_eq!(&op_by_op(&program, Context::builder()), &expected);
        prop_assert_eq!(&op_by_op(&program, Context::builder().mode(Mode::Async)), &expected);
        prop_assert_eq!(&op_by_op(&program, Context::builder().ops_as_functions(true)), &expected);
        prop_assert_eq!(&as_function(&program, Mode::Sync), &expected);
        prop_assert_eq!(&as_function(&program, Mode::Async), &expected);
    }
}
