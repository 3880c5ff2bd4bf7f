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
//! are made on first use, and are of three kinds.
//!
//! - A [`Mesh`] is one group's *data links*, for calls that all ranks make in the same order. The
//!   calling thread polls them itself.
//! - A [`Mailbox`] is one group's *message links*, for transfers between two ranks in any order. A
//!   thread that waits for one polls them likewise, and otherwise a background thread does.
//! - *Control links* belong to the process's rank, and have a background thread of their own. They
//!   carry no data, only the notices of [`rondel_membership`]: heartbeats, aborts and votes.

#[cfg(not(unix))]
compile_error!("rondel-transport needs a Unix-like system");

mod acceptor;
mod handshake;
mod join;
mod limits;
mod link;
#[cfg(all(test, rondel_loom))]
mod loom_tests;
mod mailbox;
mod meeting;
#[allow(unsafe_code)]
mod memory;
mod mesh;
#[cfg(all(test, not(rondel_loom)))]
#[allow(unsafe_code)]
mod mutation;
mod node;
mod sys;
mod topology;

pub use handshake::Interrupt;
pub use join::{Join, Transport};
pub use link::copy::copy_piece;
pub use mailbox::{Address, Collector, Envelope, Lane, Mailbox, Patience, Sink, Source};
pub use memory::SharedBuffer;
pub use mesh::{Loan, Mesh, ReadOnlyLoan, Signature};
pub use node::Alarm;
pub use rondel_membership::{Fault, NodeId};
pub use topology::Topology;
