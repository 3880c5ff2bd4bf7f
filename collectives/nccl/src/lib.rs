//! NCCL cliques: the communicators of an ordered set of GPUs, made once and shared while in use.
//!
//! ```
//! use std::time::Duration;
//! use rondel_cuda::Fake;
//! use rondel_device::{GlobalDeviceId, Streams};
//! use rondel_nccl::{CliqueKey, Cliques, Collective, Nccl, ReduceOp};
//! use rondel_sync::Deadline;
//! use rondel_tensor::Tensor;
//!
//! // With two cards, these are `Platform::open()?` and `Nccl::open()?`.
//! let (fake, folder) = (Fake::new(2, 0), tempfile::tempdir().unwrap());
//! let (platform, nccl) = (fake.platform(), Nccl::double(&fake, folder.path()));
//!
//! let (ids, gpus) = ([0, 1].map(GlobalDeviceId), [platform.gpu(0, "a")?, platform.gpu(1, "b")?]);
//! let deadline = Deadline::after(Duration::from_secs(60));
//! let clique = Cliques::new(nccl).acquire(CliqueKey::new(ids)?, ids.into_iter().zip(gpus.clone()), deadline)?;
//!
//! let (a, b) = (gpus[0].upload(&Tensor::from([1.0f32, 2.0]))?, gpus[1].upload(&Tensor::from([3.0f32, 6.0]))?);
//! clique.start(Collective::AllReduce(ReduceOp::Mean), &[(&a, &a), (&b, &b)], deadline)?.wait(deadline)?;
//! assert_eq!(gpus[1].read(&b, deadline)?, Tensor::from([2.0f32, 4.0]));
//! # Ok::<(), rondel_status::Status>(())
//! ```
//!
//! Communicators are non-blocking, so no call into NCCL waits for a peer: every wait is a poll of
//! ours, which ends on an error, an abort or a deadline. Any of those aborts the clique, and its
//! first cause is what every user sees.

mod api;
mod clique;
mod cliques;
#[cfg(feature = "test-util")]
mod double;
mod key;
#[cfg(all(test, rondel_loom))]
mod loom_tests;
mod real;
mod release;
#[cfg(all(test, not(rondel_loom)))]
mod tests;

pub use api::{Nccl, UniqueId};
pub use clique::{Clique, Running};
pub use cliques::{Cliques, IdRequest};
pub use key::CliqueKey;
pub use release::Release;
pub use rondel_collective_call::{Collective, ReduceOp};
