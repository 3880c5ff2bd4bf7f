//! What `cargo xtask bench runtime` measures through the library: eager ops, outfeeds, and the use of two cores.
//! Each line is JSON, with the median time of one item.

use std::hint::black_box;
use std::sync::mpsc;
use std::time::Instant;

use rondel_eager_ctx::Context;
use rondel_graph::{FunctionRef, GraphBuilder};
use rondel_graph_mgr::{Callable, Client, DType, Result, Runtime, Session, Tensor};
use rondel_outfeed::{Receiver, Value};

/// The first run warms up. An unoptimised build only shows that this works.
const RUNS: usize = if cfg!(debug_assertions) { 2 } else { 12 };

fn report(workload: &str, items: usize, mut run: impl FnMut() -> Result<()>) -> Result<()> {
    let mut time = || {
        let start = Instant::now();
        run().map(|()| start.elapsed().as_secs_f64() / items as f64)
    };
    let mut times = (0..RUNS).map(|_| time()).skip(1).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    println!("{}", serde_json::json!({"workload": workload, "median_us": times[times.len() / 2] * 1e6}));
    Ok(())
}

fn eager_add() -> Result<()> {
    let ctx = Context::new()?;
    let x = ctx.constant([1.0f32; 16]);
    report("eager-add-16", 20_000, || {
        (0..20_000).try_for_each(|_| ctx.add(&x, black_box(&x)).map(|sum| drop(black_box(sum))))
    })
}

/// As in the JAX program: a loop that sends `x` in order and adds one to it, timed until the last item is delivered.
fn outfeed(workload: &str, elements: usize, count: usize) -> Result<()> {
    let (runtime, (sender, finished)) = (Runtime::with_cpus(1)?, mpsc::channel());
    let is_last = move |_: &str, _, values: Vec<Tensor>| {
        if values[0].as_slice::<f32>()?[0] == count as f32 {
            _ = sender.send(());
        }
        Ok(())
    };
    let mut receiver = Receiver::new(is_last, [runtime.client()], 8 << 20)?;
    receiver.start()?;

    let (mut cond, mut body, mut graph) = (GraphBuilder::new(), GraphBuilder::new(), GraphBuilder::new());
    let limit = cond.constant(count as i32);
    let going = cond.apply("Less", &["i", &limit]);
    let token = receiver.add_outfeed(&mut body, "i", 1, &[Value::new("x", DType::F32, [elements])])?;
    let (step, one) = (body.constant(1), body.constant(1.0f32));
    let next = [body.apply("AddV2", &[&token, &step]), body.apply("AddV2", &["x", &one])];
    graph.define(cond.into_function("cond(i: int32, x: float32) -> (going: bool)".parse()?, [going]));
    graph.define(body.into_function("body(i: int32, x: float32) -> (j: int32, y: float32)".parse()?, next));
    let start = [graph.constant(0), graph.constant(&vec![1.0f32; elements][..])];
    let end = graph
        .op("While")
        .inputs(start)
        .attr("cond", FunctionRef::from("cond"))
        .attr("body", FunctionRef::from("body"))
        .finish();

    let step = Session::builder().runtime(runtime).build(graph.finish())?.prepare(&[], &[&end.output(1)], &[])?;
    report(workload, count, || step.call(&[]).map(|_| finished.recv().expect("the receiver lives")))
}

/// On each of `devices`, a chain of `length` products of square matrices.
fn products(devices: usize, threads: usize, size: usize, length: usize) -> Result<Callable> {
    let (mut graph, mut ends) = (GraphBuilder::new(), Vec::new());
    let values: Vec<f32> = (0..size * size).map(|i| (i % 7) as f32 / (3 * size) as f32).collect();
    for device in 0..devices {
        let matrix = graph.on(&format!("/cpu:{device}")).constant(Tensor::from_slice([size, size], &values)?);
        ends.push((0..length).fold(matrix.clone(), |product, _| graph.apply("MatMul", &[&product, &matrix])));
    }
    let runtime = Runtime::builder(Client::builder().cpus(devices).threads(threads).build()?).build()?;
    let session = Session::builder().runtime(runtime).optimize(false).build(graph.finish())?;
    session.prepare(&[], &Vec::from_iter(ends.iter().map(|end| &**end)), &[])
}

fn two_cores() -> Result<()> {
    for (workload, threads) in [("matmuls-1-thread", 1), ("matmuls-2-threads", 2)] {
        let step = products(2, threads, 512, 8)?;
        report(workload, 1, || step.call(&[]).map(drop))?;
    }
    // Steps too small to be split, so that only a second caller can use the second core.
    callers("chain", &chain(1_000)?)?;
    callers("layers", &products(1, 2, 32, 16)?)
}

/// `length` additions of scalars, one after another.
fn chain(length: usize) -> Result<Callable> {
    let mut graph = GraphBuilder::new();
    let one = graph.constant(1.0f32);
    let end = (0..length).fold(one.clone(), |sum, _| graph.apply("AddV2", &[&sum, &one]));
    Session::builder().optimize(false).build(graph.finish())?.prepare(&[], &[&end], &[])
}

/// The time of a step while one thread calls the session, and while two do.
fn callers(name: &str, step: &Callable) -> Result<()> {
    let count = 2_000;
    for (setting, callers) in [("1-caller", 1), ("2-callers", 2)] {
        let call = || (0..count).try_for_each(|_| step.call(&[]).map(drop));
        report(&format!("{name}-{setting}"), count * callers, || {
            std::thread::scope(|scope| {
                let others: Vec<_> = (1..callers).map(|_| scope.spawn(call)).collect();
                call().and_then(|()| {
                    others.into_iter().try_for_each(|other| other.join().expect("steps return their failures"))
                })
            })
        })?;
    }
    Ok(())
}

fn main() -> Result<()> {
    eager_add()?;
    outfeed("outfeed-64B", 16, 2_000)?;
    outfeed("outfeed-1MiB", 1 << 18, 200)?;
    two_cores()
}
