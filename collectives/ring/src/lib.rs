//! The ring all-reduce, with no I/O of its own.
//!
//! ```
//! use rondel_ring::{Action, Cut, Machine, Rings, Schedule};
//!
//! // Three ranks on one host sum six numbers. A vector stands in for the network.
//! let schedule = Schedule::new(Rings::new(&[3], &[0])?, 6, Cut::Even);
//! let mut ranks: Vec<_> = (0..3).map(|rank| (Machine::new(schedule.clone(), rank), vec![rank + 1; 6])).collect();
//! let (mut sent, mut awaited) = (Vec::new(), Vec::new());
//! while ranks.iter().any(|(machine, _)| machine.outcome().is_none()) {
//!     for (rank, (machine, values)) in ranks.iter_mut().enumerate() {
//!         while let Some(action) = machine.poll() {
//!             match &action {
//!                 Action::Recv(transfer) => awaited.push(transfer.clone()),
//!                 Action::Send(transfer) => sent.push((transfer.clone(), values[transfer.range.clone()].to_vec())),
//!                 // This example adds as it receives, below, and has no final op.
//!                 Action::Reduce(_) | Action::Finalize(_) => {}
//!             }
//!             if !matches!(action, Action::Recv(_)) {
//!                 machine.complete(action.field(), Ok(()));
//!             }
//!         }
//!         for (transfer, chunk) in sent.extract_if(.., |(t, _)| t.to == rank && awaited.contains(t)) {
//!             for (mine, theirs) in values[transfer.range].iter_mut().zip(chunk) {
//!                 *mine = if transfer.pass == rondel_ring::Pass::Reduce { *mine + theirs } else { theirs };
//!             }
//!             machine.complete(transfer.field, Ok(()));
//!         }
//!     }
//! }
//! assert!(ranks.iter().all(|(_, values)| values == &[6; 6]));
//! # Ok::<(), rondel_ring::Status>(())
//! ```
//!
//! # Terms
//! - A *subdivision* is one order of the ranks around the ring ([`Rings`]). A rank's place in it is
//!   its *position*.
//! - A *field* is a run of elements. There are `ranks × subdivisions` of them ([`Schedule`]).
//! - Each field travels twice around its subdivision's ring, once in each [`Pass`].
//!
//! A [`Machine`] says what one rank does next, and suits a caller that polls. [`run`] drives a
//! machine from callbacks, over any [`Link`], on any [`Buffer`], even one in a device's memory.
#![forbid(unsafe_code)]

mod driver;
#[cfg(all(test, rondel_loom))]
mod loom_tests;
mod machine;
mod schedule;
#[cfg(test)]
mod testing;
#[cfg(all(test, not(rondel_loom)))]
mod tests;

pub use driver::{Buffer, Callback, Link, Run, run};
pub use machine::{Action, Machine, Pass, Transfer};
pub use rondel_status::{Code, Result, Status};
pub use schedule::{Cut, Rings, Schedule};
