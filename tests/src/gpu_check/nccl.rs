//! The real NCCL.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rondel_cuda::{Gpu, Platform};
use rondel_device::{GlobalDeviceId, Streams};
use rondel_nccl::{Clique, CliqueKey, Cliques, Collective, Nccl, ReduceOp};
use rondel_status::{Code, Result, ensure};
use rondel_sync::Deadline;
use rondel_tensor::{DType, Tensor};
use rondel_tests::gpu::soon;

fn key(size: usize) -> Result<CliqueKey> {
    CliqueKey::new((0..size as u32).map(GlobalDeviceId))
}

fn acquire(nccl: &Nccl, gpus: &[Arc<Gpu>]) -> Result<Clique> {
    Cliques::new(nccl.clone()).acquire(
        key(gpus.len())?,
        (0..).map(GlobalDeviceId).zip(gpus.iter().cloned()),
        soon(),
    )
}

/// Runs each collective, small and large. Element `i` of rank `r` is `i % 100 + r`.
fn exercise(clique: &Clique, gpus: &[Arc<Gpu>]) -> Result<()> {
    let size = gpus.len();
    for part in [3, 1 << 20] {
        let input =
            |rank: usize| Vec::from_iter((0..part * size).map(|index| (index % 100 + rank) as f32));
        let sums = Vec::from_iter(
            input(0).iter().map(|value| value * size as f32 + (size * (size - 1) / 2) as f32),
        );
        let expected = |collective, rank: usize| match collective {
            Collective::AllReduce(ReduceOp::Sum) => sums.clone(),
            Collective::ReduceScatter(_) => sums[rank * part..][..part].into(),
            Collective::AllGather => (0..size).flat_map(input).collect(),
            _ => input(size - 1),
        };
        let reductions = [ReduceOp::Sum, ReduceOp::Max].map(Collective::AllReduce);
        let others = [
            Collective::ReduceScatter(ReduceOp::Sum),
            Collective::AllGather,
            Collective::Broadcast(Some(size - 1)),
        ];
        for collective in reductions.into_iter().chain(others) {
            let pair = |(rank, gpu): (usize, &Arc<Gpu>)| {
                let output = gpu.allocate(DType::F32, [expected(collective, rank).len()].into())?;
                Ok((gpu.upload(&Tensor::vector(&input(rank)))?, output))
            };
            let pairs = gpus.iter().enumerate().map(pair).collect::<Result<Vec<_>>>()?;
            let buffers: Vec<_> = pairs.iter().map(|(input, output)| (input, output)).collect();
            clique.start(collective, &buffers, soon())?.wait(soon())?;
            for (rank, (gpu, (_, output))) in gpus.iter().zip(&pairs).enumerate() {
                let is_right =
                    gpu.read(output, soon())? == Tensor::vector(&expected(collective, rank));
                ensure!(is_right, Internal, "{collective:?} is wrong at rank {rank}");
            }
        }
    }
    println!("a clique of {size}: all collectives are right");
    Ok(())
}

/// A rank on each card, and a set-up whose other rank never comes.
pub fn on_distinct_cards(platform: &Platform) -> Result<()> {
    let nccl = Nccl::open()?;
    let gpus = (0..platform.cards()).map(|card| platform.gpu(card, "gpu"));
    let gpus = gpus.collect::<Result<Vec<_>>>()?;
    println!("{nccl:?}");
    exercise(&acquire(&nccl, &gpus)?, &gpus)?;

    let cliques = Cliques::new(nccl).with_id_callback(|request| request.nccl.unique_id());
    let start = Instant::now();
    let stuck = cliques.acquire(
        key(2)?,
        [(GlobalDeviceId(0), gpus[0].clone())],
        Duration::from_secs(1).into(),
    );
    println!(
        "a set-up with an absent rank and a deadline of 1 s, after {:.1?}: {stuck:?}",
        start.elapsed()
    );
    ensure!(
        stuck.is_err_and(|error| error.code() == Code::DeadlineExceeded),
        Internal,
        "it did not time out"
    );
    Ok(())
}

/// Two ranks on one card, if this NCCL allows it. Then one of them stays away from a collective.
pub fn on_one_card(platform: &Platform) -> Result<()> {
    let nccl = Nccl::open()?;
    let gpus = [platform.gpu(0, "first")?, platform.gpu(0, "second")?];
    match acquire(&nccl, &gpus) {
        Err(refusal) if refusal.code() == Code::InvalidArgument => {
            println!("{nccl:?} refuses two ranks on one card: {refusal}");
            return Ok(());
        }
        clique => exercise(&clique?, &gpus)?,
    }

    // Each rank as a process of its own would hold it.
    let id = nccl.unique_id()?;
    let join = |rank: usize| {
        let local = [(GlobalDeviceId(rank as u32), gpus[rank].clone())];
        let clique = Cliques::new(nccl.clone()).with_id_callback(move |_| Ok(id)).acquire(
            key(2)?,
            local,
            soon(),
        )?;
        let x = gpus[rank].upload(&Tensor::from([1.0f32; 4]))?;
        clique.start(Collective::AllReduce(ReduceOp::Sum), &[(&x, &x)], soon())?.wait(soon())?;
        Result::<_>::Ok((clique, x))
    };
    let (ours, theirs) = std::thread::scope(|scope| {
        let other = scope.spawn(|| join(1));
        (join(0), other.join().expect("failures are returned"))
    });
    let (clique, x) = ours?;
    let _idle = theirs?;
    let start = Instant::now();
    ensure!(
        gpus[0].read(&x, soon())? == Tensor::from([2.0f32; 4]),
        Internal,
        "the ranks did not meet"
    );
    let deadline = Deadline::after(Duration::from_secs(1));
    let stuck =
        clique.start(Collective::AllReduce(ReduceOp::Sum), &[(&x, &x)], deadline)?.wait(deadline);
    println!(
        "a collective with an absent rank and a deadline of 1 s, after {:.1?}: {stuck:?}",
        start.elapsed()
    );
    ensure!(
        stuck.is_err_and(|error| error.code() == Code::DeadlineExceeded),
        Internal,
        "it did not time out"
    );
    gpus[0].synchronize(soon())
}
