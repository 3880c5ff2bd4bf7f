//! Runs one computation over the processes of a job. Tensors and collectives travel on the
//! transports of
//! [`rondel_collectives`]: shared memory within a host, and TCP between hosts.
//!
//! ```
//! use rondel_collectives::Group;
//! use rondel_graph_mgr::{DType, GraphBuilder, Session, Tensor};
//! use rondel_remote::Job;
//!
//! fn process(job: Job) -> rondel_status::Result<()> {
//!     let mut graph = GraphBuilder::new();
//!     let x = graph.on("/cpu:0").placeholder("x", DType::F32, []);
//!     let y = graph.on("/cpu:1").apply("Square", &[&x]);
//!
//!     let runtime = job.runtime(job.cpus(2)?.build()?)?.build()?;
//!     let session = Session::builder().runtime(runtime).build(graph.finish())?;
//!     let fetched = session.run(&[("x", 3.0f32.into())], &[&y], &[])?;
//!     assert_eq!(fetched, if job.rank() == 0 { vec![Tensor::from(9.0f32)] } else { vec![] });
//!     Ok(())
//! }
//!
//! // Under a launcher, each process calls `process(Job::from_env()?)`.
//! std::thread::scope(|scope| {
//!     for group in Group::threads(2).unwrap() {
//!         scope.spawn(|| process(Job::new(group)).unwrap());
//!     }
//! });
//! ```
//!
//! Every process makes the same calls in the same order, so they agree on step ids by counting, and
//! each runs the partitions of its own devices. A step ends in all processes together: if it fails
//! in one, it fails in all with that error, and the next can run. If a process goes, the job fails.
#![forbid(unsafe_code)]

mod collectives;
mod deadlock;
mod directory;
mod groups;
mod hub;
mod job;
#[cfg(all(test, rondel_loom))]
mod loom_tests;
mod parts;
mod sequencer;
mod state;
mod steps;
#[cfg(all(test, not(rondel_loom)))]
mod tests;
mod transfer;
mod wire;

pub use job::Job;
pub use rondel_collectives::{Fault, Group};
pub use rondel_sync::{CancelToken, Deadline};
