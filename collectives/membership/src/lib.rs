//! Who is in a group of processes, who has failed it, and who goes on.
//!
//! A [`Machine`] is one process's side of that protocol. It does no I/O and reads no clock: its
//! driver tells it the time and what has happened, and carries out its [`Event`]s. So the same code
//! runs on sockets, and in a deterministic simulation of many processes.
//!
//! ```
//! use std::time::Duration;
//!
//! use rondel_membership::{DialError, Event, Machine, Member, NodeId, View};
//!
//! let members = [0, 1].map(|rank| Member::new(NodeId::founder(rank)));
//! let view = View::of_job(members.into());
//! let mut machine = Machine::new(members[0], Duration::from_secs(60));
//! machine.enter(view.clone());
//!
//! // Nobody listens where rank 1 should be, so it is dead, and rank 0 goes on alone.
//! machine.regroup(view.id, Duration::from_secs(600));
//! let next = loop {
//!     match machine.next_event().unwrap() {
//!         Event::Dial(peer) => machine.dial_failed(peer.id, DialError::Refused),
//!         Event::Regrouped(_, outcome) => break outcome?,
//!         _ => {}
//!     }
//! };
//! assert_eq!(*next.view.members, members[..1]);
//! # Ok::<(), rondel_status::Status>(())
//! ```
//!
//! | Module | Job |
//! |---|---|
//! | `peers` | Dials, sends heartbeats, and tells the dead from the silent |
//! | `group` | Floods a group's first failure, and notes who has left it |
//! | `group::blame` | Finds the cause of a call that cannot go on |
//! | `group::election` | Agrees on the group that replaces a failed one |
//! | `group::quorum` | Says who may go on, and with whom |
//! | `admission` | Keeps the newcomers that wait for that |
#![forbid(unsafe_code)]

mod admission;
mod event;
mod fault;
mod group;
mod machine;
mod notice;
mod peers;
mod progress;
#[cfg(test)]
mod simulation;
mod stopwatch;
mod view;

pub use event::{Event, Membership};
pub use fault::{Departure, Fault};
pub use machine::Machine;
pub use notice::Notice;
pub use peers::DialError;
pub use progress::Progress;
pub use view::{GroupId, MAX_RANKS, Member, NodeId, View, neighbours};

/// A moment, as the time since any start that the driver keeps to.
pub type Time = std::time::Duration;
