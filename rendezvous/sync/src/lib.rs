//! The one source of synchronisation in rondel.
//!
//! Locks, atomics and threads come from parking_lot and `std`, or from loom under
//! `--cfg rondel_loom`, so loom checks the code that ships. On top of them stand the three ways in
//! which a wait ends: a value ([`oneshot`]), a [`Deadline`] and a [`CancelToken`].
//!
//! ```
//! use std::time::Duration;
//! use rondel_status::status;
//! use rondel_sync::{CancelToken, Deadline, oneshot};
//!
//! let token = CancelToken::new();
//! let (promise, mut pending) = oneshot();
//! let _registration = token.on_cancel(move |cause| promise.set(cause));
//!
//! std::thread::spawn(move || token.cancel(status!(Cancelled, "enough")));
//! let cause = pending.wait(Deadline::after(Duration::from_secs(60))).unwrap();
//! assert_eq!(cause.message(), "enough");
//! ```
#![forbid(unsafe_code)]

mod cancel;
mod deadline;
#[cfg(all(test, rondel_loom))]
mod loom_tests;
mod oneshot;
mod per_thread;
#[cfg_attr(rondel_loom, path = "shim/loom.rs")]
#[cfg_attr(not(rondel_loom), path = "shim/real.rs")]
mod shim;
mod spin;

pub use cancel::{CancelToken, Registration};
pub use deadline::Deadline;
pub use oneshot::{Pending, Promise, WaitError, oneshot};
pub use per_thread::PerThread;
pub use shim::*;
pub use spin::spin_until;
