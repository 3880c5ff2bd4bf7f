//! Devices: where tensors live and kernels run. A [`Client`] holds the devices of one process.
//!
//! ```
//! use rondel_device::{Client, DType, DeviceName};
//!
//! let client = Client::builder().cpus(2).build()?;
//! let device = client.find(&"/cpu:1".parse::<DeviceName>()?)?;
//! assert_eq!(device.full_name(), "/job:localhost/replica:0/task:0/device:CPU:1");
//!
//! let _tensor = device.allocate(DType::F32, [256].into())?;
//! assert_eq!(device.allocator().stats().bytes_in_use, 1024);
//! # Ok::<(), rondel_device::Status>(())
//! ```
#![forbid(unsafe_code)]

mod assignment;
mod client;
mod device;
#[cfg(all(test, rondel_loom))]
mod loom_tests;
mod memory;
mod name;
mod outfeed;
mod resources;
mod share;
mod streams;
#[cfg(all(test, not(rondel_loom)))]
mod tests;

pub use assignment::{DeviceAssignment, GlobalDeviceId};
pub use client::{Client, ClientBuilder};
pub use device::Device;
pub use name::DeviceName;
pub use outfeed::{Listener, OutfeedItem, OutfeedQueue};
pub use resources::{Resource, Resources};
pub use rondel_pool::{Guest, Pool, Timer};
pub use rondel_status::{Code, Result, Status};
pub use rondel_sync::{CancelToken, Deadline, Registration};
pub use rondel_tensor as tensor;
pub use rondel_tensor::{DType, Element, Shape, Tensor};
pub use share::Share;
pub use streams::{Done, Streams};
