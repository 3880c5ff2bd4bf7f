//! What a step needs of its rendezvous.

use std::sync::{Arc, Weak};
use std::time::Duration;

use rondel_status::{Result, Status};

use crate::{Key, Message, Slots, Subscriber};

/// Receives one message, or the reason why none will come.
pub type Callback<T> = Box<dyn FnOnce(Result<Message<T>>) + Send>;

/// What a step needs of its rendezvous. [`Rendezvous`](crate::Rendezvous) serves one process; others reach across
/// processes.
pub trait Exchange<T>: Send + Sync + 'static {
    /// Leaves a message under `key`. It never blocks, and fails only after an abort.
    fn send(&self, key: &Key, message: Message<T>) -> Result<()>;

    /// Takes the next message under `key` if it is here, which saves making a callback.
    fn try_recv(&self, key: &Key) -> Result<Option<Message<T>>>;

    /// Calls `done` once with the next message under `key`, perhaps before returning, or with the
    /// abort's status.
    fn recv_then(&self, key: &Key, done: Callback<T>);

    /// Has `subscriber` receive the next message under each key of `slots`, and returns whether it
    /// will. If not, the caller receives those keys one by one.
    ///
    /// A rendezvous takes one subscription in its life, and only while none of the keys is in use.
    fn subscribe(&self, _slots: &Arc<Slots>, _subscriber: Weak<dyn Subscriber<T>>) -> bool {
        false
    }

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
    fn spin_until(&self, budget: Duration, ready: &mut dyn FnMut() -> bool) -> bool {
        rondel_sync::spin_until(budget, ready)
    }
}
