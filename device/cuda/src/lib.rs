//! NVIDIA GPUs as devices. CUDA is loaded at run time, so this builds with no toolkit and runs with
//! no driver.
//!
//! ```
//! use rondel_cuda::{Fake, Function, Gpu, Platform};
//! use rondel_device::{Client, Streams};
//! use rondel_sync::Deadline;
//! use rondel_tensor::Tensor;
//!
//! let platform = Platform::open().unwrap_or_else(|_| Fake::new(1, 0).platform());
//! let client = platform.add_gpus(Client::builder(), 1).build()?;
//! let gpu = Gpu::of(&client.devices()[1]).unwrap();
//!
//! let x = gpu.upload(&Tensor::from([1.0f32, 2.0, 3.0]))?;
//! gpu.apply(Function::Mul, &x, &[&x, &Tensor::scalar(10.0f32)])?; // Queued; only `read` waits.
//! assert_eq!(gpu.read(&x, Deadline::NEVER)?, Tensor::from([10.0f32, 20.0, 30.0]));
//! # Ok::<(), rondel_status::Status>(())
//! ```
//!
//! # Terms
//! - A *card* is a physical GPU. A [`Gpu`] is a logical device on one, with its own allocator and
//!   three streams: one computes, one copies in and one copies out.
//! - A *command* is one array operation. Small ones gather into a *batch* that costs a single
//!   launch.
//! - Each block of memory remembers when each stream last read and wrote it. Work that conflicts
//!   with another stream's waits for an event there, so the host never waits between operations,
//!   and a freed block is reused at once.
//!
//! All of that runs unchanged over the real driver and over `Fake`, a driver in host
//! memory that the feature `test-util` adds.

mod allocator;
mod command;
mod compute;
mod driver;
#[cfg(feature = "test-util")]
mod fake;
mod gate;
mod gpu;
mod layout;
mod library;
#[cfg(all(test, rondel_loom))]
mod loom_tests;
mod platform;
mod poller;
mod real;
mod staging;
mod stream;
#[cfg(all(test, not(rondel_loom)))]
mod tests;

pub use command::{Function, Reduction};
pub use compute::MatMul;
#[cfg(feature = "test-util")]
pub use fake::{Fake, GroupLaunch};
pub use gate::Hold;
pub use gpu::{Gpu, RawStream};
pub use layout::{Strided, Strides, broadcast_shape};
pub use library::Library;
pub use platform::Platform;
pub use real::Compiler;
pub use stream::Fence;
