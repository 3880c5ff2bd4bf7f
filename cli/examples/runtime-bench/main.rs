//! What `cargo xtask bench runtime` measures through the library: eager ops, outfeeds, and the use
//! of two cores. Each line is JSON, with the median time of one item, or with a [footprint].

mod footprint;

use std::hint::black_box;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rondel_eager_ctx::Context;
use rondel_graph::{FunctionRef, GraphBuilder};
use rondel_graph_mgr::{Callable, Client, DType, Result, Runtime, Session, Tensor};
use rondel_outfeed::{Receiver, Value};

/// How long each workload is repeated, which outlasts a slow spell. An unoptimised build only shows
/// that this works.
const DURATION: Duration =
    if cfg!(debug_assertions) { Duration::ZERO } else { Duration::from_millis(1500) };

/// The results of `run`, which is called once to warm up, and then for [`DURATION`].
fn repeat<T>(mut run: impl FnMut() -> Result<T>) -> Result<Vec<T>> {
    let start = run().map(|_| Instant::now())?;
    let mut results = Vec::new();
    while results.is_empty() || start.elapsed() < DURATION {
        results.push(run()?);
    }
    Ok(results)
}

/// The seconds that `run` takes for each of the items that it counts.
fn time(run: impl FnOnce() -> Result<usize>) -> Result<f64> {
    let start = Instant::now();
    run().map(|items| start.elapsed().as_secs_f64() / items as f64)
}

fn report(workload: &str, items: usize, mut run: impl FnMut() -> Result<()>) -> Result<()> {
    repeat(|| time(|| run().map(|()| items))).map(|times| print(workload, times))
}

fn print(workload: &str, mut times: Vec<f64>) {
    times.sort_by(f64::total_cmp);
    println!(
        "{}",
        serde_json::json!({"workload": workload, "median_us": times[times.len() / 2] * 1e6})
    );
}

fn eager_add() -> Result<()> {
    let ctx = Context::new()?;
    let x = ctx.constant([1.0f32; 16]);
    report("eager-add-16", 20_000, || {
        (0..20_000).try_for_each(|_| ctx.add(&x, black_box(&x)).map(|sum| drop(black_box(sum))))
    })
}

/// As in the JAX program: a loop that sends `x` in order and adds one to it, timed until the last
/// item is delivered.
fn outfeed(workload: &str, elements: usize, count: usize) -> Result<()> {
    let runtime = Runtime::with_cpus(1)?;
    let (sender, finished) = mpsc::channel();
    let is_last = move |_: &str, _, values: Vec<Tensor>| {
        if values[0].as_slice::<f32>()?[0] == count as f32 {
            _ = sender.send(());
        }
        Ok(())
    };
    let mut receiver = Receiver::new(is_last, [runtime.client()], 8 << 20)?;
    receiver.start()?;

    let mut cond = GraphBuilder::new();
    let mut body = GraphBuilder::new();
    let mut graph = GraphBuilder::new();
    let limit = cond.constant(count as i32);
    let going = cond.apply("Less", &["i", &limit]);
    let token =
        receiver.add_outfeed(&mut body, "i", 1, &[Value::new("x", DType::F32, [elements])])?;
    let step = body.constant(1);
    let one = body.constant(1.0f32);
    let next = [body.apply("AddV2", &[&token, &step]), body.apply("AddV2", &["x", &one])];
    graph.define(
        cond.into_function("cond(i: int32, x: float32) -> (going: bool)".parse()?, [going]),
    );
    graph.define(
        body.into_function("body(i: int32, x: float32) -> (j: int32, y: float32)".parse()?, next),
    );
    let start = [graph.constant(0), graph.constant(&vec![1.0f32; elements][..])];
    let end = graph
        .op("While")
        .inputs(start)
        .attr("cond", FunctionRef::from("cond"))
        .attr("body", FunctionRef::from("body"))
        .finish();

    let step = Session::builder().runtime(runtime).build(graph.finish())?.prepare(
        &[],
        &[&end.output(1)],
        &[],
    )?;
    report(workload, count, || step.call(&[]).map(|_| finished.recv().expect("the receiver lives")))
}

/// On each of `devices`, a chain of `length` products of square matrices.
fn products(devices: usize, threads: usize, size: usize, length: usize) -> Result<Callable> {
    let mut graph = GraphBuilder::new();
    let mut ends = Vec::new();
    let values: Vec<f32> = (0..size * size).map(|i| (i % 7) as f32 / (3 * size) as f32).collect();
    for device in 0..devices {
        let matrix = graph
            .on(&format!("/cpu:{device}"))
            .constant(Tensor::from_slice([size, size], &values)?);
        ends.push(
            (0..length)
                .fold(matrix.clone(), |product, _| graph.apply("MatMul", &[&product, &matrix])),
        );
    }
    let runtime =
        Runtime::builder(Client::builder().cpus(devices).threads(threads).build()?).build()?;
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

/// The time of a step while two threads call the session in turn, and while they do so at once.
/// They count their steps for a fixed time, so that neither a slow spell nor one core's speed
/// decides.
fn callers(name: &str, step: &Callable) -> Result<()> {
    const TURN: Duration = Duration::from_millis(30);
    const RETURNS: &str = "steps return their failures";
    let count = || {
        let start = Instant::now();
        let mut steps = 0;
        while start.elapsed() < TURN {
            steps += step.call(&[]).map(|_| 1)?;
        }
        Result::<usize>::Ok(steps)
    };
    let count_in_turn =
        || Ok(count()? + std::thread::scope(|scope| scope.spawn(count).join()).expect(RETURNS)?);
    let count_both = || {
        std::thread::scope(|scope| {
            let other = scope.spawn(count);
            Ok(count()? + other.join().expect(RETURNS)?)
        })
    };
    let (alone, together) =
        repeat(|| Ok((time(count_in_turn)?, time(count_both)?)))?.into_iter().unzip();
    print(&format!("{name}-1-caller"), alone);
    print(&format!("{name}-2-callers"), together);
    Ok(())
}

/// With an argument, it runs only that group of workloads.
fn main() -> Result<()> {
    type Group = fn() -> Result<()>;
    let groups: [(_, Group); 4] = [
        ("footprint", footprint::main),
        ("eager", eager_add),
        ("outfeed", || {
            outfeed("outfeed-64B", 16, 2_000).and_then(|()| outfeed("outfeed-1MiB", 1 << 18, 200))
        }),
        ("cores", two_cores),
    ];
    let wanted = std::env::args().nth(1);
    groups
        .iter()
        .filter(|(name, _)| wanted.as_ref().is_none_or(|wanted| wanted == name))
        .try_for_each(|(_, run)| run())
}
