//! `rondel bench all-reduce` and its relatives: they time one call of a group on `f32`.
//!
//! Each call gets freshly written input, between two untimed barriers. A call's time is its slowest
//! rank's, the figure is the median call, and the result is checked.

use std::time::Instant;

use rondel_collectives::{Algorithm, Group, ReduceOp, Transport};
use rondel_status::{Result, Status, ensure, status};

use super::call::Call;
use crate::failure::{Outcome, print};
use crate::{launch, processes};

/// Each size is run until it has moved this much, within these numbers of calls.
const BYTES_PER_SIZE: usize = 256 << 20;
const MIN_CALLS: usize = 9;
const MAX_CALLS: usize = 501;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Links {
    Thread,
    Shm,
    Tcp,
}

#[derive(Debug, clap::Args)]
pub struct Args {
    /// How the ranks are linked [default: processes, which share memory where they can]
    #[arg(long)]
    transport: Option<Links>,
    /// The number of ranks
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..=256))]
    ranks: u16,
    /// Use buffers from Group::alloc, which peers read in place
    #[arg(long)]
    group_buffers: bool,
    /// Do not bind each rank to a core, which is otherwise done when there are enough, as MPI does
    #[arg(long)]
    no_bind: bool,
    /// auto, ring or reproducible
    #[arg(long, default_value = "auto")]
    algorithm: Algorithm,
    /// The sizes of the whole buffer, each a multiple of 4, with an optional KiB, MiB or GiB
    #[arg(long, required = true, value_name = "N[,N]...", value_delimiter = ',', value_parser = parse_bytes)]
    bytes: Vec<usize>,
    /// How often to make the call at each size [default: from 9 to 501, to move 256 MiB]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    calls: Option<u16>,
    /// Print a line of JSON for each size
    #[arg(long)]
    json: bool,
}

fn parse_bytes(text: &str) -> Result<usize, String> {
    let bytes = crate::bytes::parse(text)?;
    if bytes % size_of::<f32>() == 0 { Ok(bytes) } else { Err("expected a multiple of 4".into()) }
}

/// Runs the benchmark, as the whole job or as one of its ranks.
pub fn main(call: Call, args: &Args) -> Outcome {
    let join = processes::join_from_env()?;
    match args.transport {
        Some(Links::Thread) => std::thread::scope(|scope| {
            let groups = Group::threads(args.ranks.into())?;
            let threads: Vec<_> = groups
                .into_iter()
                .map(|group| scope.spawn(|| measure(group, None, call, args)))
                .collect();
            threads.into_iter().try_for_each(|thread| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
        })?,
        _ if join.size() == 1 && args.ranks > 1 => {
            let command = [std::env::current_exe().map_err(Status::from)?.into()]
                .into_iter()
                .chain(std::env::args_os().skip(1))
                .collect();
            return launch::main(&launch::Args::unlabelled(args.ranks, command));
        }
        Some(Links::Shm) => {
            measure(Group::join(join.transport(Transport::Shm))?, None, call, args)?
        }
        Some(Links::Tcp) => {
            let is_on_one_host = std::env::var("LOCAL_WORLD_SIZE") == Ok(join.size().to_string());
            let group = Group::join(join.transport(Transport::Tcp))?;
            measure(group, is_on_one_host.then(Group::from_env).transpose()?, call, args)?;
        }
        None => measure(Group::join(join)?, None, call, args)?,
    }
    Ok(())
}

/// `probe` has the same ranks in shared memory, if `group` does not.
fn measure(mut group: Group, mut probe: Option<Group>, call: Call, args: &Args) -> Outcome {
    group.set_algorithm(args.algorithm);
    #[cfg(target_os = "linux")]
    if !args.no_bind {
        bind(&group);
    }
    for &bytes in &args.bytes {
        let len = bytes / size_of::<f32>();
        let usual_calls = (BYTES_PER_SIZE / bytes.max(1)).clamp(MIN_CALLS, MAX_CALLS);
        let calls = args.calls.map_or(usual_calls, usize::from);
        let barrier_before = barrier_ns(probe.as_mut().unwrap_or(&mut group))?;
        let median_us = if args.group_buffers {
            let buffers =
                group.alloc(len).and_then(|it| Ok((it, group.alloc(call.output_len(len))?)));
            buffers.and_then(|(mut input, mut output)| {
                median_us(&mut group, call, calls, &mut input, &mut output)
            })
        } else {
            let buffers = plain(len).and_then(|input| Ok((input, plain(call.output_len(len))?)));
            buffers.and_then(|(mut input, mut output)| {
                median_us(&mut group, call, calls, &mut input, &mut output)
            })
        };
        let median_us = median_us.inspect_err(|error| group.abort(error.message()))?;
        let barrier_ns = [barrier_before, barrier_ns(probe.as_mut().unwrap_or(&mut group))?];
        let line = if args.json {
            let line = serde_json::json!({
                "bytes": bytes,
                "ranks": group.size(),
                "median_us": (median_us * 1e3).round() / 1e3,
                "barrier_ns": barrier_ns,
            });
            line.to_string()
        } else {
            format!(
                "{bytes:>12} B {median_us:>12.3} µs {:>8.2} GB/s",
                bytes as f64 / median_us / 1e3
            )
        };
        if group.rank() == 0 {
            print(line)?;
        }
    }
    Ok(())
}

/// Binds this thread to a core of its own. If that fails, the figures are only noisier.
#[cfg(target_os = "linux")]
fn bind(group: &Group) {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    let Some(allowed) =
        sched_getaffinity(None).ok().filter(|allowed| allowed.count() as usize >= group.size())
    else {
        return;
    };
    let mut own = CpuSet::new();
    if let Some(core) = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).nth(group.rank())
    {
        own.set(core);
    }
    let _ = sched_setaffinity(None, &own);
}

fn plain(len: usize) -> Result<Vec<f32>> {
    let mut values = Vec::new();
    values
        .try_reserve_exact(len)
        .map_err(|_| status!(ResourceExhausted, "no memory for {len} elements"))?;
    values.resize(len, 0.0);
    Ok(values)
}

/// What a barrier takes in a run of them. On one host, that tells how far apart the ranks' cores are.
fn barrier_ns(group: &mut Group) -> Result<Option<u64>> {
    const BARRIERS: u32 = 20;
    if group.hosts() > 1 {
        return Ok(None);
    }
    let mut times = [0; 11];
    for time in &mut times {
        let start = Instant::now();
        (0..BARRIERS).try_for_each(|_| group.barrier())?;
        *time = (start.elapsed() / BARRIERS).as_nanos() as u64;
    }
    times.sort_unstable();
    Ok(Some(times[times.len() / 2]))
}

fn median_us(
    group: &mut Group,
    call: Call,
    calls: usize,
    input: &mut [f32],
    output: &mut [f32],
) -> Result<f64> {
    let rank = group.rank();
    let mut times = Vec::with_capacity(calls);
    for round in 0..calls {
        Call::fill(input, rank + round);
        group.barrier()?;
        let start = Instant::now();
        call.make(group, input, output)?;
        times.push(start.elapsed().as_secs_f64() * 1e6);
        group.barrier()?;
    }
    let is_right = call.is_right(group, calls - 1, input, output);
    ensure!(is_right, Internal, "rank {rank} got a wrong result");
    group.all_reduce(&mut times, ReduceOp::Max)?;
    times.sort_by(f64::total_cmp);
    Ok(times[calls / 2])
}
