//! A meeting point for values: a sender leaves one under a [`Key`], and a receiver takes it. Either
//! may come first.
//!
//! ```
//! use std::time::Duration;
//! use rondel_rendezvous::{Exchange, Key, Message, StepTable};
//!
//! let steps = StepTable::new();
//! let key: Key = "/device:CPU:0;1;/device:CPU:1;loss;0:0".parse()?;
//!
//! let rendezvous = steps.find_or_create(7);
//! let same_key = key.clone();
//! std::thread::spawn(move || rendezvous.send(&same_key, Message::live(0.25)));
//!
//! let message = steps.find_or_create(7).recv(&key, Duration::from_secs(60).into())?;
//! assert_eq!((message.value, message.is_dead), (0.25, false));
//! steps.remove(7);
//! # Ok::<(), rondel_rendezvous::Status>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Send and receive by key | A [`Rendezvous`] |
//! | Skip the look-ups for keys that are known in advance | [`Slots`] |
//! | Keep a rendezvous for each step, and clean it up | A [`StepTable`], through a [`StepGuard`] |
//! | Reach other processes | An [`Exchange`] and a [`RendezvousMgr`] of your own |
#![forbid(unsafe_code)]

mod exchange;
mod frame;
mod key;
mod local;
#[cfg(all(test, rondel_loom))]
mod loom_tests;
mod manager;
mod message;
mod queues;
mod slots;
mod step_table;
#[cfg(test)]
mod test_subscriber;
#[cfg(all(test, not(rondel_loom)))]
mod tests;

pub use exchange::{Callback, Exchange};
pub use frame::{FrameIter, FrameName};
pub use key::Key;
pub use local::{Recv, Rendezvous, Ticket};
pub use manager::{RendezvousMgr, StepGuard};
pub use message::Message;
pub use rondel_status::{Code, Result, Status};
pub use rondel_sync::{CancelToken, Deadline, Registration};
pub use slots::{Slots, Subscriber};
pub use step_table::{GLOBAL_STEP, StepState, StepTable};
