//! Replicas beside a single copy of the same step. `tests/replicas` compares them with TensorFlow.

use proptest::prelude::*;
use rondel_collectives::Group;
use rondel_graph::{GraphDef, Output};
use rondel_graph_mgr::{Algorithm, Client, DType, GraphBuilder, Runtime, Session, Tensor};
use rondel_remote::Job;
use rondel_tensor::PartialShape;

use crate::processes::each;

/// A linear model of two features, with a bias for each of three classes that is updated sparsely.
/// It also counts its rows, and keeps the largest target and a moving mean of the features.
#[derive(Clone, Copy, Debug, Default)]
pub struct Regression {
    is_marked: bool,
}

fn variable(builder: &mut GraphBuilder, name: &str, value: impl Into<Tensor>) -> [Output; 2] {
    let value = value.into();
    let handle = builder.op("VarHandleOp").name(name).attr("shared_name", name);
    let shape = PartialShape::new(value.dims().iter().map(|&size| Some(size)));
    let handle = handle.attr("dtype", DType::F32).attr("shape", shape).finish();
    let value = builder.constant(value);
    builder.op("AssignVariableOp").name(&format!("{name}/init")).inputs([&handle, &value]).finish();
    let read = builder.op("ReadVariableOp").name(&format!("{name}/read")).input(&handle);
    [read.attr("dtype", DType::F32).finish(), handle]
}

impl Regression {
    const VARIABLES: [&str; 5] = ["weights", "biases", "seen", "largest", "moving"];

    pub fn graph(self) -> GraphDef {
        let builder = &mut GraphBuilder::new();
        let x = builder.placeholder("x", DType::F32, PartialShape::new([None, Some(2)]));
        let class = builder.placeholder("class", DType::I32, PartialShape::new([None]));
        let y = builder.placeholder("y", DType::F32, PartialShape::new([None]));
        let rate = builder.placeholder("rate", DType::F32, PartialShape::UNKNOWN);
        let [weights, weights_handle] = variable(builder, "weights", [0.5f32, -0.5]);
        let [biases, biases_handle] = variable(builder, "biases", [0.0f32; 3]);
        let [_, seen_handle] = variable(builder, "seen", 0.0f32);
        let [largest, largest_handle] = variable(builder, "largest", -9.0f32);
        let [moving, moving_handle] = variable(builder, "moving", [0.0f32; 2]);
        let [rows, columns] = [0, 1].map(|axis| builder.constant(axis));

        let products = builder.apply("Mul", &[&x, &weights]);
        let sums = builder.apply("Sum", &[&products, &columns]);
        let bias = builder.apply("GatherV2", &[&biases, &class, &rows]);
        let prediction = builder.op("AddV2").name("prediction").inputs([&sums, &bias]).finish();
        let errors = builder.apply("Sub", &[&prediction, &y]);
        let squares = builder.apply("Square", &[&errors]);
        let mut loss = builder.apply("Mean", &[&squares, &rows]);
        let size = builder.apply("Size", &[&y]);
        let count = builder.op("Cast").input(&size).attr("DstT", DType::F32).finish();

        let slopes =
            builder.op("RealDiv").name("gradients/slopes").inputs([&errors, &count]).finish();
        let column = builder.apply("ExpandDims", &[&slopes, &columns]);
        let terms = builder.apply("Mul", &[&x, &column]);
        let mut gradient = builder.op("Sum").name("gradients/sum").inputs([&terms, &rows]).finish();
        if self.is_marked {
            loss = builder.op("IdentityN").name("replica_mean").inputs([&loss, &gradient]).finish();
            gradient = loss.output(1);
        }
        builder.op("Identity").name("loss").input(&loss).finish();

        let descent = builder.apply("Mul", &[&gradient, &rate]);
        let bias_descent = builder.apply("Mul", &[&slopes, &rate]);
        let batch_largest = builder.apply("Max", &[&y, &rows]);
        let next_largest = builder.apply("Maximum", &[&largest, &batch_largest]);
        let batch_mean = builder.apply("Mean", &[&x, &rows]);
        let drift = builder.apply("Sub", &[&moving, &batch_mean]);
        let drift = builder.apply("Mul", &[&drift, &rate]);
        let writes = [
            match self.is_marked {
                true => builder.apply("AssignSubVariableOp", &[&weights_handle, &descent]),
                false => builder
                    .apply("ResourceApplyGradientDescent", &[&weights_handle, &rate, &gradient]),
            },
            builder.apply("ResourceScatterSub", &[&biases_handle, &class, &bias_descent]),
            builder.apply("AssignAddVariableOp", &[&seen_handle, &count]),
            builder.apply("AssignVariableOp", &[&largest_handle, &next_largest]),
            builder.apply("AssignSubVariableOp", &[&moving_handle, &drift]),
        ];
        writes.iter().fold(builder.op("NoOp").name("train"), |it, write| it.after(write)).finish();
        std::mem::take(builder).finish()
    }

    /// The fetches of a step on a batch of each size, and then the variables.
    pub fn train(self, session: &Session, batch_sizes: &[usize]) -> Vec<Tensor> {
        let names = |job: &str| Self::VARIABLES.map(|name| format!("{name}/{job}"));
        session.run(&[], &[], &names("init").each_ref().map(String::as_str)).unwrap();
        let mut numbers = (1..).map(|index| (index as f32).sin());
        let mut results = Vec::new();
        for &rows in batch_sizes {
            let x = Vec::from_iter(numbers.by_ref().take(2 * rows));
            let y = Vec::from_iter(numbers.by_ref().take(rows));
            let feeds = [
                ("x", Tensor::from_slice([rows, 2], &x).unwrap()),
                ("class", Vec::from_iter(y.iter().map(|y| (y + 1.5) as i32)).into()),
                ("y", y.into()),
                ("rate", 0.25f32.into()),
            ];
            results.extend(session.run(&feeds, &["loss", "prediction"], &["train"]).unwrap());
        }
        let reads = names("read");
        results.extend(session.run(&[], &reads.each_ref().map(String::as_str), &[]).unwrap());
        results
    }
}

#[track_caller]
pub fn assert_close(actual: &[Tensor], expected: &[Tensor]) {
    assert_eq!(actual.len(), expected.len());
    for (ours, theirs) in actual.iter().zip(expected) {
        let [left, right] = [ours, theirs].map(|tensor| tensor.as_slice::<f32>().unwrap());
        let is_close = left.iter().zip(right).all(|(a, b)| (a - b).abs() < 1e-5);
        assert!(is_close && ours.shape() == theirs.shape(), "{ours} is not {theirs}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(32))]

    #[test]
    fn replicas_give_what_one_does(
        is_marked: bool,
        optimize: bool,
        algorithm in prop::sample::select(&[Algorithm::Auto, Algorithm::Ring, Algorithm::Reproducible][..]),
        replicas in 2..6usize,
        batch_sizes in prop::collection::vec(1..12usize, 1..4),
    ) {
        let model = Regression { is_marked };
        let expected = model.train(&Session::builder().build(model.graph())?, &batch_sizes);
        let client = Client::builder().cpus(replicas).build()?;
        let runtime = Runtime::builder(client).algorithm(algorithm).build()?;
        let builder = Session::builder().runtime(runtime).replicas(replicas).optimize(optimize);
        assert_close(&model.train(&builder.build(model.graph())?, &batch_sizes), &expected);
    }
}

#[test]
fn replicas_are_dealt_over_processes() {
    let model = Regression { is_marked: true };
    let expected = model.train(&Session::builder().build(model.graph()).unwrap(), &[9, 1, 4]);
    for (processes, replicas) in [(2, 2), (2, 5), (3, 2)] {
        let results = each(Group::threads(processes).unwrap(), |group| {
            let job = Job::new(group);
            let client = job.cpus(replicas).unwrap().build().unwrap();
            let runtime = job.runtime(client).unwrap().build().unwrap();
            let session = Session::builder().runtime(runtime).replicas(replicas);
            let results = model.train(&session.build(model.graph()).unwrap(), &[9, 1, 4]);
            job.finish(Ok(()), |_| {}).map(|()| results).unwrap()
        });
        assert_close(&results[0], &expected);
    }
}

#[test]
fn replicas_start_alike_and_draw_their_own_noise() {
    let mut builder = GraphBuilder::new();
    let x = builder.placeholder("x", DType::F32, PartialShape::new([None]));
    let [start, handle] = variable(&mut builder, "start", [0.0f32]);
    let one = builder.constant([1]);
    let drawn = builder.op("RandomUniform").input(&one).attr("dtype", DType::F32).finish();
    let init = builder.apply("AssignVariableOp", &[&handle, &drawn]);
    let shape = builder.apply("Shape", &[&x]);
    let noise = builder.op("RandomUniform").input(&shape).attr("dtype", DType::F32);
    let noise = noise.attr("seed", 1).finish();
    let shifted = builder.apply("AddV2", &[&x, &start]);

    let session = Session::builder().replicas(2).build(builder.finish()).unwrap();
    session.run(&[], &[], &[&init]).unwrap();
    let fetched = session.run(&[("x", [0.0f32; 2].into())], &[&shifted, &noise], &[]).unwrap();
    let [shifted, noise] = [0, 1].map(|index| fetched[index].to_vec::<f32>().unwrap());
    assert_eq!(shifted[0], shifted[1]);
    assert_ne!(noise[0], noise[1]);
}

#[test]
fn a_step_that_would_leave_replicas_apart_is_refused() {
    let mut builder = GraphBuilder::new();
    let x = builder.placeholder("x", DType::F32, PartialShape::new([None]));
    let [_, handle] = variable(&mut builder, "weight", 0.0f32);
    let rows = builder.constant(0);
    let gradient = builder.op("Mean").name("gradients/mean").inputs([&x, &rows]).finish();
    let update = builder.apply("AssignSubVariableOp", &[&handle, &gradient]);
    let marked_rows = builder.op("IdentityN").name("replica_mean").input(&x).finish();
    let session = Session::builder().replicas(2).build(builder.finish()).unwrap();

    let advice = r#"loss, *gradients = tf.identity_n([loss, *gradients], name="replica_mean")"#;
    for (target, complaint) in [(update, advice), (marked_rows, "a value for each row")] {
        let error = session.run(&[("x", [1.0f32; 4].into())], &[], &[&target]).unwrap_err();
        assert!(error.message().contains(complaint), "{error}");
    }
}
