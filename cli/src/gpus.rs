//! The options that add GPUs.

use std::collections::BTreeMap;
use std::sync::Arc;

use rondel_cuda::Platform;
use rondel_device::ClientBuilder;
use rondel_graph::Role;
use rondel_graph_mgr::{Runtime, RuntimeBuilder};
use rondel_kernel::KernelSpec;
use rondel_ops_cuda::GpuBackend;
use rondel_partition::Partition;
use rondel_status::{Result, ResultExt};

use crate::failure::{counted, note};
use crate::processes::Process;

#[derive(clap::Args)]
pub struct GpuArgs {
    /// The number of GPU devices in all. More than there are cards split the cards [default: none].
    #[arg(long, value_name = "N", help_heading = "Devices")]
    gpus: Option<u32>,
    /// Run what the graph puts on CPU n on GPU n. Without --gpus, there are as many GPUs as CPUs.
    #[arg(long, help_heading = "Devices")]
    pub on_gpus: bool,
}

impl GpuArgs {
    /// A runtime on the devices of `client` and the GPUs. CUDA is not touched unless there are
    /// some.
    pub fn runtime(
        &self,
        client: ClientBuilder,
        cpus: usize,
        process: &Process,
    ) -> Result<RuntimeBuilder> {
        let count = self.gpus.map_or(if self.on_gpus { cpus } else { 0 }, |count| count as usize);
        if count == 0 {
            return process.runtime(client.build()?);
        }
        let option = if self.gpus.is_some() { "--gpus" } else { "--on-gpus" };
        let client = Platform::open().context(|| option)?.add_gpus(client, count).build()?;
        let reports = process.reports();
        let report = move |reason: &str| {
            if reports {
                note(format_args!("note: {reason}"));
            }
        };
        let backend = Arc::new(GpuBackend::new().on_fallback(report));
        let runtime = process.runtime(client)?.ops(rondel_ops_cuda::install);
        Ok(runtime.collectives(|collectives| collectives.with_backend(backend)))
    }
}

/// A line for each op that is placed on a GPU but works on floats in host memory.
pub fn fallbacks(runtime: &Runtime, partitions: &[Partition]) -> Vec<String> {
    let mut ops = BTreeMap::<&str, (usize, &str)>::new();
    for partition in partitions {
        let device = runtime.local(&runtime.targets()[partition.target]);
        let Some(device) = device.filter(|device| device.streams().is_some()) else { continue };
        for node in partition.graph.nodes().iter().filter(|node| node.role() == Role::Compute) {
            let kernel = runtime.ops().create(&KernelSpec::new(node, device, runtime.services()));
            if kernel.is_ok_and(|kernel| rondel_ops_cuda::falls_back(node, &*kernel)) {
                ops.entry(node.op()).or_insert((0, &node.name)).0 += 1;
            }
        }
    }
    ops.iter()
        .map(|(op, (count, name))| format!("{op}: {}, such as '{name}'", counted(*count, "node")))
        .collect()
}
