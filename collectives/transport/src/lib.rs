//! Links between threads, processes and hosts, and the way a job's ranks find each other.
//!
//! ```
//! use rondel_sync::{Deadline, oneshot};
//! use rondel_transport::Mesh;
//!
//! // Ranks in other processes come from `Join::from_env()?.connect()?` instead.
//! let meshes = Mesh::threads(2)?;
//! let (promise, mut received) = oneshot();
//! meshes[1].mailbox().recv(0, b"greeting", |result| promise.set(result));
//! meshes[0].mailbox().send(1, b"greeting", b"hello".to_vec(), |_| {});
//! assert_eq!(received.wait(Deadline::NEVER).unwrap()?, b"hello");
//! # Ok::<(), rondel_status::Status>(())
//! ```
//!
//! A *link* carries messages between two ranks, in order and without blocking: through shared
//! memory between threads and between the processes of one host, and through TCP otherwise. Links
//! are made on first use, in two planes.
//!
//! - A [`Mesh`] is one group's *data links*. The calling thread polls them itself, which is what
//!   makes collectives fast.
//! - *Control links* belong to the process's rank and are served by one background thread, so they
//!   work while the caller computes. They carry aborts and heartbeats, notice deaths, answer where
//!   a rank is, and move a [`Mailbox`]'s transfers and lanes.

#[cfg(not(unix))]
compile_error!("rondel-transport needs a Unix-like system");

mod acceptor;
mod fault;
mod handshake;
mod join;
mod limits;
mod link;
#[cfg(all(test, rondel_loom))]
mod loom_tests;
#[allow(unsafe_code)]
mod memory;
mod mesh;
#[cfg(all(test, not(rondel_loom)))]
#[allow(unsafe_code)]
mod mutation;
mod node;
mod sys;
mod topology;

pub use fault::Fault;
pub use handshake::Interrupt;
pub use join::{Join, Transport};
pub use memory::SharedBuffer;
pub use mesh::{Loan, Mesh, Signature};
pub use node::{Alarm, Lane, Mailbox, RecvId};
pub use topology::Topology;
