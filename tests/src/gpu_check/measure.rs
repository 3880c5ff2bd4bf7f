//! Three measurements, in turns with PyTorch on the same card. Every loop ends when the GPU has
//! finished.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::Instant;

use rondel_collective_executor::{Collective, CollectiveExecutor, Key, ReduceOp, Request};
use rondel_cuda::Platform;
use rondel_eager_ctx::Context;
use rondel_graph_mgr::{Algorithm, Runtime, Session};
use rondel_status::{Result, ensure, status};
use rondel_tensor::Tensor;
use rondel_tests::gpu::collectives::{finish, start};
use rondel_tests::gpu::{runtime, soon};

const ROUNDS: usize = 3;
const RING_BYTES: usize = 256 << 20;

/// The ring's traffic in the card's memory, in tensors. Each rank reads two halves and writes one
/// to merge, then reads and writes one to copy. A plain copy's traffic is two.
const RING_TRAFFIC: f64 = 5.0;

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The median microseconds of a call, over seven loops of `count`.
fn time(runtime: &Runtime, count: usize, mut run: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut timed_loop = || {
        let start = Instant::now();
        (0..count).try_for_each(|_| run())?;
        let mut gpus = runtime.client().devices().iter().filter_map(|device| device.streams());
        gpus.try_for_each(|gpu| gpu.synchronize(soon()))
            .map(|()| start.elapsed().as_secs_f64() * 1e6 / count as f64)
    };
    timed_loop()?;
    (0..7).map(|_| timed_loop()).collect::<Result<_>>().map(median)
}

fn eager(platform: &Platform) -> Result<f64> {
    let context = Context::builder().runtime(runtime(platform, 1).build()?).build()?;
    let x = context.copy_to(&context.constant([0.5f32; 16]), "/gpu:0")?;
    let sum = context.add(&x, &x)?;
    ensure!(
        sum.device().kind() == "GPU" && sum.to_vec::<f32>()? == [1.0; 16],
        Internal,
        "the sum is not the GPU's"
    );
    time(context.runtime(), 10_000, || context.add(&x, &x).map(drop))
}

fn digits(platform: &Platform, fetches: &[&str]) -> Result<f64> {
    let case = rondel_tests::cases().into_iter().find(|case| case.name() == "models/train-digits");
    let case = case.ok_or_else(|| status!(NotFound, "the cases lack train-digits"))?;
    let runtime = runtime(platform, case.cpus()).build()?;
    let session =
        Session::builder().runtime(runtime).on_gpus(true).load(case.folder.join("graph.pb"))?;
    session.run(&[], &[], &case.list("init"))?;
    let step = session.prepare(&[], fetches, &case.list("targets"))?;
    time(session.runtime(), 200, || step.call(&[]).map(drop))
}

fn ring(platform: &Platform) -> Result<f64> {
    let runtime = runtime(platform, 2).algorithm(Algorithm::Ring).build()?;
    let executor = runtime.services().get::<CollectiveExecutor>().expect("a collective executor");
    let gpus = &runtime.client().devices()[1..];
    let host = Tensor::vector(&Vec::from_iter(
        (0..RING_BYTES / 4).map(|index| (index % 1009) as f32 - 500.0),
    ));
    let inputs = gpus
        .iter()
        .map(|gpu| gpu.streams().expect("a GPU").upload(&host))
        .collect::<Result<Vec<_>>>()?;
    let all_reduce = || {
        let request = |input: &Tensor| {
            Request::new(Key::new(1, 1), 2, Collective::AllReduce(ReduceOp::Sum), input.clone())
        };
        let calls: Vec<_> = gpus
            .iter()
            .zip(&inputs)
            .map(|(gpu, input)| start(&executor, gpu, request(input)))
            .collect();
        calls.into_iter().map(finish).collect::<Result<Vec<_>>>()
    };
    for (gpu, sum) in gpus.iter().zip(all_reduce()?) {
        let sum = gpu.read(sum, soon())?;
        let is_right = sum
            .as_slice::<f32>()?
            .iter()
            .zip(host.as_slice::<f32>()?)
            .all(|(&sum, &x)| sum == 2.0 * x);
        ensure!(is_right, Internal, "the ring's sum is wrong on {gpu}");
    }
    time(&runtime, 20, || all_reduce().map(drop))
}

pub fn all(platform: &Platform) -> Result<()> {
    let unusable = |why: &dyn std::fmt::Display| {
        status!(FailedPrecondition, "python3 with PyTorch gave no times: {why}")
    };
    let mut torch = Command::new("python3");
    torch
        .args(["-c", include_str!("../../peers/torch_gpu.py")])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut torch = torch.spawn().map_err(|error| unusable(&error))?;
    let mut ask = torch.stdin.take().expect("piped");
    let mut answers = BufReader::new(torch.stdout.take().expect("piped"));

    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let mut line = String::new();
        writeln!(ask)
            .and_then(|()| answers.read_line(&mut line))
            .map_err(|error| unusable(&error))?;
        let theirs: serde_json::Value =
            serde_json::from_str(&line).map_err(|error| unusable(&error))?;
        let theirs = ["eager", "step", "step-and-loss", "copy"]
            .map(|name| theirs[name].as_f64().unwrap_or(f64::NAN));
        let ours = [
            eager(platform)?,
            digits(platform, &[])?,
            digits(platform, &["loss"])?,
            ring(platform)?,
        ];
        println!("rondel {ours:.2?} µs, PyTorch {theirs:.2?} µs");
        rounds.push((ours, theirs));
    }
    drop(ask);
    torch.wait().map_err(|error| unusable(&error))?;

    let column = |index: usize| {
        let of = |pick: fn(f64, f64) -> f64| {
            median(rounds.iter().map(|(ours, theirs)| pick(ours[index], theirs[index])).collect())
        };
        (of(|ours, _| ours), of(|_, theirs| theirs), of(|ours, theirs| ours / theirs))
    };
    for (index, what) in ["an eager add", "a train-digits step", "the same, reading the loss"]
        .into_iter()
        .enumerate()
    {
        let (ours, theirs, ratio) = column(index);
        println!("{what}: {ours:.2} µs, PyTorch {theirs:.2} µs, ratio {ratio:.2}");
    }
    let (ours, copy, ratio) = column(3);
    let rate = |tensors: f64, micros: f64| tensors * RING_BYTES as f64 / micros / 1e3;
    let share = RING_TRAFFIC / 2.0 / ratio;
    println!(
        "a ring all-reduce of 256 MiB: {ours:.0} µs, {:.0} GB/s; a copy: {copy:.0} µs, {:.0} GB/s; {:.0}%",
        rate(RING_TRAFFIC, ours),
        rate(2.0, copy),
        share * 100.0
    );
    Ok(())
}
