//! Collectives on slices, among threads, processes and hosts. They need no C library, and never
//! hang.
//!
//! ```
//! use rondel_collectives::{Group, ReduceOp};
//!
//! // Under `rondel launch`, mpirun, torchrun or srun this joins the job. Alone, it is a group of one.
//! let mut group = Group::from_env()?;
//! let mut gradients = vec![group.rank() as f32; 1000];
//! group.all_reduce(&mut gradients, ReduceOp::Mean)?;
//! assert_eq!(gradients[0], (group.size() - 1) as f32 / 2.0);
//! # Ok::<(), rondel_collectives::Status>(())
//! ```
//!
//! # What a [`Group`] promises
//! - **Equal bits.** All ranks get the same result. `f16` and `bf16` accumulate in `f32`.
//! - **Checked calls.** Ranks that differ in call, count, type, op or root get an error that shows
//!   both calls. No rank returns `Ok` before all are known to match.
//! - **No hang.** When a rank dies, stops, aborts or stays away, every other rank gets an error that names
//!   it, with a [`Fault`] as its source.
//! - **A way on.** A failed group stays failed, but its survivors can agree on a new one, and
//!   take newcomers in, with [`regroup`](Group::regroup). After a failed call, the contents of its output are
//!   unspecified.

mod algorithms;
mod calls;
#[cfg(feature = "cuda")]
mod gpu;
mod group;
mod messages;
mod record;
mod regroup;
mod request;
#[cfg(feature = "test-util")]
mod simulation;
mod start;
mod worker;

#[cfg(feature = "cuda")]
pub use gpu::GpuGroup;
pub use group::{Group, GroupHandle};
pub use record::{CallRecord, Outcome};
pub use regroup::Changes;
pub use request::Request;
#[cfg(feature = "test-util")]
pub use rondel_collective_call::Kind;
pub use rondel_collective_call::{Algorithm, ReduceOp};
pub use rondel_simd::{Accumulator, Element, ElementType, Merge, bf16, f16};
pub use rondel_status::{Code, Result, Status};
pub use rondel_sync::Deadline;
pub use rondel_transport as transport;
pub use rondel_transport::{
    Fault, Interrupt, Join, Lane, Mailbox, NodeId, SharedBuffer, Transport,
};
#[cfg(feature = "test-util")]
pub use simulation::{Cost, Simulation};
