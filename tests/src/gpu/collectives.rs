//! Collectives on GPUs beside the same on CPUs.

use std::sync::Arc;

use rondel_collective_executor::{Collective, CollectiveExecutor, Key, ReduceOp, Request};
use rondel_device::{Client, Device};
use rondel_status::{Result, ensure, status};
use rondel_sync::{CancelToken, Pending, oneshot};
use rondel_tensor::{DType, Tensor, f16};

use super::soon;

/// Starts a device's call.
pub fn start(
    executor: &CollectiveExecutor,
    device: &Arc<Device>,
    request: Request,
) -> Pending<Result<Tensor>> {
    let (promise, pending) = oneshot();
    executor.start(device, request, &CancelToken::new(), move |result| promise.set(result));
    pending
}

/// Waits for the result of a call.
pub fn finish(mut request: Pending<Result<Tensor>>) -> Result<Tensor> {
    request.wait(soon()).unwrap_or_else(|_| Err(status!(DeadlineExceeded, "a collective hangs")))
}

/// Small whole numbers, so that every order of merging gives the same bits.
fn input(dtype: DType, rank: usize, rows: usize) -> Result<Tensor> {
    let values = (0..rows * 3).map(|index| ((index * 7 + rank * 3) % 5) as i8 - 2);
    match dtype {
        DType::F16 => Tensor::from_slice([rows, 3], &Vec::from_iter(values.map(f16::from))),
        DType::F32 => Tensor::from_slice(
            [rows, 3],
            &Vec::from_iter(values.map(|value| f32::from(value) + 3.0)),
        ),
        DType::I32 => Tensor::from_slice([rows, 3], &Vec::from_iter(values.map(i32::from))),
        _ => Tensor::from_slice([rows, 3], &Vec::from_iter(values.map(i64::from))),
    }
}

/// Runs every kind of collective at once, each of `members` on its own executor, and compares the
/// results with those of CPUs. Every other member starts its calls in the opposite order, and keeps
/// its inputs. With `stays`, the results must be in the GPUs' memory.
pub fn compare(
    members: &[(&CollectiveExecutor, &Arc<Device>)],
    rows_each: usize,
    stays: bool,
) -> Result<()> {
    let size = members.len();
    let reference = CollectiveExecutor::new();
    let cpus = Client::builder().cpus(size).build()?;
    let reductions = ReduceOp::ALL.map(Collective::AllReduce);
    let others = [
        Collective::ReduceScatter(ReduceOp::Mean),
        Collective::AllGather,
        Collective::AllToAll,
        Collective::Broadcast(None),
    ];
    let ops = reductions.into_iter().chain(others);
    let cases: Vec<_> = ops
        .flat_map(|op| [DType::F16, DType::F32, DType::I32, DType::I64].map(|dtype| (op, dtype)))
        .collect();

    let mut started = Vec::new();
    let mut kept = Vec::new();
    for (rank, &(executor, device)) in members.iter().enumerate() {
        for index in (0..cases.len())
            .map(|index| if rank % 2 == 0 { index } else { cases.len() - 1 - index })
        {
            let (op, dtype) = &cases[index];
            let key = Key::new(1, index as i64);
            let request = |input: Tensor| match op {
                Collective::Broadcast(None) if rank != size - 1 => {
                    Request::receive(key, size, *dtype, input.shape().clone())
                }
                _ => Request::new(key, size, *op, input),
            };
            let host = input(*dtype, rank, rows_each * size)?;
            let there = device.streams().expect("a GPU").upload(&host)?;
            kept.extend((rank % 2 == 1).then(|| (device, there.clone(), host.clone())));
            started.push((
                index,
                device,
                start(executor, device, request(there)),
                start(&reference, &cpus.devices()[rank], request(host)),
            ));
        }
    }
    for (index, device, ours, theirs) in started {
        let got = finish(ours)?;
        let want = finish(theirs)?;
        let case = &cases[index];
        ensure!(
            !stays || got.device_buffer().is_some(),
            Internal,
            "{case:?} went through the host"
        );
        let got = device.read(got, soon())?;
        ensure!(got == want, Internal, "{case:?} on {device}: got {got}, expected {want}");
    }
    for (device, there, host) in kept {
        ensure!(
            device.read(there, soon())? == host,
            Internal,
            "an input on {device} was overwritten"
        );
    }
    Ok(())
}
