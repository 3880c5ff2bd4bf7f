//! Collectives on tensors among devices: many at once, matched by key, and holding no thread while
//! they wait.
//!
//! ```
//! use rondel_collective_executor::{Collective, CollectiveExecutor, Key, ReduceOp, Request};
//! use rondel_device::Client;
//! use rondel_sync::CancelToken;
//! use rondel_tensor::Tensor;
//!
//! let client = Client::builder().cpus(2).build()?;
//! let executor = CollectiveExecutor::new();
//! let (sender, results) = std::sync::mpsc::channel();
//! for (device, values) in client.devices().iter().zip([[1.0f32, 2.0], [3.0, 6.0]]) {
//!     let mean = Collective::AllReduce(ReduceOp::Mean);
//!     let request = Request::new(Key::new(1, 7), 2, mean, values.into());
//!     let sender = sender.clone();
//!     executor.start(device, request, &CancelToken::new(), move |result| sender.send(result).unwrap());
//! }
//! assert_eq!(results.recv().unwrap()?, Tensor::from([2.0f32, 4.0]));
//! # Ok::<(), rondel_status::Status>(())
//! ```
//!
//! A request waits until all of its group's members in this process have made theirs. They then form a
//! [`Meeting`], which a [`Backend`] such as NCCL may take. Otherwise it runs here: by one pass over
//! the inputs if they are all at hand, or on the ring, which reaches other processes through a
//! [`Cluster`]. Ranks follow the devices' names.
#![forbid(unsafe_code)]

mod among_processes;
mod cluster;
mod direct;
mod dispatch;
mod executor;
#[cfg(feature = "cuda")]
mod gpu;
mod instance;
#[cfg(all(test, rondel_loom))]
mod loom_tests;
mod meeting;
mod member;
mod options;
mod peer;
mod request;
mod ring;
mod routes;
mod signature;
#[cfg(all(test, not(rondel_loom)))]
mod tests;

pub use cluster::{Cluster, ProcessCall, Route};
pub use executor::CollectiveExecutor;
#[cfg(feature = "cuda")]
pub use gpu::GpuBackend;
pub use meeting::Meeting;
pub use member::Member;
pub use options::Backend;
pub use peer::Peer;
pub use request::{Key, Request};
pub use ring::RingBuffer;
pub use rondel_collective_call::{Algorithm, Collective, ReduceOp};
pub use rondel_ring::Buffer;
pub use rondel_simd::Merge;
pub use signature::{Signature, Subdivisions};
