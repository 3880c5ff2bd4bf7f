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
//! let (rendezvous, same_key) = (steps.find_or_create(7), key.clone());
//! std::thread::spawn(move || rendezvous.send(&same_key, Message::live(0.25)));
//!
//! let message = steps.find_or_create(7).recv(&key, Duration::from_secs(60).into())?;
//! assert_eq!((message.value, message.is_dead), (0.25, false));
//! steps.remove(7);
//! # Ok::<(), rondel_rendezvous::Status>(())
//! ```
#![forbid(unsafe_code)]

mod frame;
mod key;
mod local;
#[cfg(all(test, rondel_loom))]
mod loom_tests;
mod step_table;
#[cfg(all(test, not(rondel_loom)))]
mod tests;

pub use frame::{FrameIter, FrameName};
pub use key::Key;
pub use local::{Recv, Rendezvous, Ticket};
pub use rondel_status::{Code, Result, Status};
pub use step_table::{GLOBAL_STEP, StepTable};

/// A value in transit. A dead one says that its branch of the graph was not taken, and its value
/// means nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message<T> {
    /// The value.
    pub value: T,
    /// Whether it is dead.
    pub is_dead: bool,
}

impl<T> Message<T> {
    /// A message that is not dead.
    pub fn live(value: T) -> Self {
        Self { value, is_dead: false }
    }
}

/// Receives one message, or the reason why none will come.
pub type Callback<T> = Box<dyn FnOnce(Result<Message<T>>) + Send>;

/// What a step needs of its rendezvous. [`Rendezvous`] serves one process; others reach across
/// processes.
pub trait Exchange<T>: Send + Sync + 'static {
    /// Leaves a message under `key`. It never blocks, and fails only after an abort.
    fn send(&self, key: &Key, message: Message<T>) -> Result<()>;

    /// Takes the next message under `key` if it is here, which saves making a callback.
    fn try_recv(&self, key: &Key) -> Result<Option<Message<T>>>;

    /// Calls `done` once with the next message under `key`, perhaps before returning, or with the
    /// abort's status.
    fn recv_then(&self, key: &Key, done: Callback<T>);

    /// Fails all waiting and later calls with `cause`, and drops the messages. The first cause
    /// stays.
    fn abort(&self, cause: Status);

    /// Whether every sender is in this process. If so, a step in which all nodes wait for each
    /// other is deadlocked. If not, it can only [report that](Self::report_blocked).
    fn is_local(&self) -> bool {
        false
    }

    /// Lets an exchange that reaches other processes find a deadlock among them, and abort the
    /// step. The step calls this now and then while it has nothing to run.
    ///
    /// `probe` gives this process's account of the deadlock if, at that moment, only a message can
    /// wake its part of the step.
    fn report_blocked(&self, _probe: &dyn Fn() -> Option<Status>) {}

    /// Stays awake until `ready` holds or `budget` is spent, and returns whether it held. An
    /// exchange that reaches other processes uses the time to move messages.
    fn spin_until(&self, budget: std::time::Duration, ready: &mut dyn FnMut() -> bool) -> bool {
        rondel_sync::spin_until(budget, ready)
    }
}
