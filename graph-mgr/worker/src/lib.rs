//! A TensorFlow task without TensorFlow: serves the gRPC `WorkerService`, so that a stock master
//! uses this process as a worker or a parameter server of a `tf.compat.v1.Session`.
//!
//! ```
//! use rondel_worker::{ClusterSpec, Server};
//!
//! let cluster = ClusterSpec::new().job("ps", ["127.0.0.1:0"]).job("worker", ["127.0.0.1:2222"]);
//! let server = Server::builder(cluster, "ps", 0).start()?;
//! println!("{} listens on {}", server.task(), server.addresses()[0]);
//! drop(server); // It cancels the calls, and frees the port.
//! # Ok::<(), rondel_status::Status>(())
//! ```
//!
//! The protocol has no authentication. So a server binds only its own address, answers only
//! loopback and its cluster's hosts, and lets graphs use files only in the folders that it was
//! given. It logs through [`tracing`].
#![forbid(unsafe_code)]

mod access;
mod cluster;
mod collectives;
mod grpc;
mod identity;
mod leader;
mod listen;
#[cfg(all(test, rondel_loom))]
mod loom_tests;
mod peers;
mod proto;
mod rendezvous;
mod run;
mod server;
mod service;
mod session_calls;
mod sessions;
mod steps;
mod task;
mod tasks;
mod tensors;
#[cfg(all(test, not(rondel_loom)))]
mod tests;
mod variants;
mod worker;

pub use access::Hosts;
pub use cluster::{ClusterSpec, TfConfig};
pub use server::{Load, Server, ServerBuilder};
