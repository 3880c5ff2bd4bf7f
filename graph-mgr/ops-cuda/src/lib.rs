//! GPU kernels for the ops of `rondel-ops`, built from the array operations of
//! [`rondel_cuda::Gpu`].
//!
//! ```
//! use rondel_cuda::{Fake, Platform};
//! use rondel_device::Client;
//! use rondel_graph::Attrs;
//! use rondel_sync::Deadline;
//! use rondel_tensor::Tensor;
//!
//! let mut ops = rondel_ops::registry();
//! rondel_ops_cuda::install(&mut ops);
//!
//! let platform = Platform::open().unwrap_or_else(|_| Fake::new(1, 0).platform());
//! let client = platform.add_gpus(Client::builder(), 1).build()?;
//! let gpu = &client.devices()[1];
//! let mut outputs = ops.evaluate(gpu, "Relu", Attrs::new(), vec![[-1.0f32, 2.0].into()])?;
//! assert!(outputs[0].device_buffer().is_some());
//! assert_eq!(gpu.read(outputs.remove(0), Deadline::NEVER)?, Tensor::from([0.0f32, 2.0]));
//! # Ok::<(), rondel_status::Status>(())
//! ```
//!
//! Floats are computed on the GPU. Integers are mostly shapes, indices and counters, which the host
//! needs, so their kernels stay the CPU's, and indices are checked there before they travel.
//!
//! Each GPU kernel stands in front of the CPU's. Whatever it declines, be it a wrong shape or one
//! beyond its limits, goes to that kernel, so both devices refuse the same input with the same
//! words.
#![forbid(unsafe_code)]

mod arrays;
mod elementwise;
mod kernels;
mod products;
mod reductions;
mod slices;
#[cfg(test)]
mod tests;
mod variables;

use std::sync::Arc;

use rondel_collective_executor::CollectiveExecutor;
pub use rondel_collective_executor::GpuBackend;
use rondel_graph::{Node, Role};
use rondel_kernel::{Kernel, Memory, Registry};

/// Gives the ops in `ops` their kernels for devices of kind `GPU`.
pub fn install(ops: &mut Registry) {
    let kernels = &mut kernels::Kernels::new(ops);
    arrays::define(kernels);
    elementwise::define(kernels);
    products::define(kernels);
    reductions::define(kernels);
    slices::define(kernels);
    variables::define(kernels);
}

/// Lets the collective ops work in the memory of GPUs. A runtime takes both:
/// `Runtime::builder(client).ops(install).collectives(collectives)`.
pub fn collectives(executor: CollectiveExecutor) -> CollectiveExecutor {
    executor.with_backend(Arc::new(GpuBackend::new()))
}

/// Whether `kernel`, made for `node` on a GPU, works on floats in host memory, which costs copies.
pub fn falls_back(node: &Node, kernel: &dyn Kernel) -> bool {
    let mut inputs = node.input_types().iter().enumerate();
    let mut outputs = node.output_types().iter().enumerate();
    (node.role() == Role::Compute && node.op() != "Const")
        && (inputs
            .any(|(index, dtype)| dtype.is_float() && kernel.input_memory(index) == Memory::Host)
            || outputs.any(|(index, dtype)| {
                dtype.is_float() && kernel.output_memory(index) == Memory::Host
            }))
}
