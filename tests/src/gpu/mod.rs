//! Checks that run on any [`Platform`]: on the fake in the tests, and on a card in
//! `rondel-gpu-check`.

pub mod collectives;
pub mod kernels;

use std::time::Duration;

use rondel_cuda::Platform;
use rondel_graph_mgr::{Client, Runtime, RuntimeBuilder};
use rondel_sync::Deadline;

/// A runtime with one CPU and `gpus` logical GPUs.
pub fn runtime(platform: &Platform, gpus: usize) -> RuntimeBuilder {
    let client = platform.add_gpus(Client::builder(), gpus).build().expect("logical GPUs");
    Runtime::builder(client).ops(rondel_ops_cuda::install).collectives(rondel_ops_cuda::collectives)
}

/// A wait that takes this long has hung.
pub fn soon() -> Deadline {
    Deadline::after(Duration::from_secs(60))
}
