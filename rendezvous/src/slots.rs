//! Keys that are resolved ahead of time, and one receiver for all of them.
//!
//! A graph knows its edges when it is planned. It adds their keys to [`Slots`] once, and each step
//! then [subscribes](crate::Exchange::subscribe) to them with one call, which stands for a Recv of
//! every key. A Send under a resolved key hands its message straight to the subscriber: it hashes
//! nothing, allocates nothing, and takes no lock of the rendezvous.
//!
//! A slot of a subscription is *open* until somebody swaps its flag, which decides every race:
//!
//! - A Send that closes a slot delivers to the subscriber. Later Sends of that key are queued like
//!   any others.
//! - An abort closes all slots, and tells the subscriber if any was open. A Send that finds its slot
//!   closed takes the lock, and learns of the abort there.
//!
//! So each slot gets its message or is covered by the abort. A message whose Send closed its slot
//! first may still arrive after the abort.

use std::sync::{Arc, Weak};

use foldhash::HashMap;
use rondel_status::Status;
use rondel_sync::atomic::{AtomicBool, Ordering::AcqRel, Ordering::Acquire};

use crate::{Key, Message};

/// A set of keys, numbered from zero.
///
/// ```
/// use std::sync::{Arc, mpsc};
/// use rondel_rendezvous::{Exchange, Key, Message, Rendezvous, Slots, Status, Subscriber};
///
/// struct Forward(mpsc::Sender<(usize, f32)>);
///
/// impl Subscriber<f32> for Forward {
///     fn receive(self: Arc<Self>, slot: usize, message: Message<f32>) {
///         self.0.send((slot, message.value)).unwrap();
///     }
///
///     fn abort(self: Arc<Self>, _cause: Status) {}
/// }
///
/// // Once:
/// let mut slots = Slots::new();
/// let loss = slots.add(&Key::new("/device:CPU:0", 1, "/device:CPU:1", "loss"));
/// let slots = Arc::new(slots);
///
/// // In each step:
/// let (sender, received) = mpsc::channel();
/// let subscriber = Arc::new(Forward(sender));
/// let rendezvous = Rendezvous::new();
/// assert!(rendezvous.subscribe(&slots, Arc::<Forward>::downgrade(&subscriber)));
/// rendezvous.send(&loss, Message::live(0.25))?;
/// assert_eq!(received.try_recv(), Ok((0, 0.25)));
/// # Ok::<(), Status>(())
/// ```
#[derive(Debug, Default)]
pub struct Slots {
    /// The resolved keys, by slot.
    keys: Vec<Key>,
    by_key: HashMap<Key, usize>,
}

impl Slots {
    /// An empty set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives `key` the next slot, unless it has one, and returns it resolved.
    pub fn add(&mut self, key: &Key) -> Key {
        let slot = *self.by_key.entry(key.clone()).or_insert(self.keys.len());
        if slot == self.keys.len() {
            self.keys.push(key.with_slot(slot));
        }
        self.keys[slot].clone()
    }

    /// The slot of `key`. For a key that was resolved here, this is one comparison.
    #[inline]
    pub fn find(&self, key: &Key) -> Option<usize> {
        let slot = key.slot_hint();
        if self.keys.get(slot).is_some_and(|own| own.is_clone_of(key)) {
            return Some(slot);
        }
        self.by_key.get(key).copied()
    }

    /// The resolved keys, by slot.
    pub fn keys(&self) -> &[Key] {
        &self.keys
    }
}

/// Receives the first message under each key of some [`Slots`]. It is called on the sender's
/// thread, under no lock.
pub trait Subscriber<T>: Send + Sync {
    /// Called at most once for each slot.
    fn receive(self: Arc<Self>, slot: usize, message: Message<T>);

    /// Called once, if the rendezvous is aborted or dropped while some slot has no message.
    fn abort(self: Arc<Self>, cause: Status);
}

pub(crate) struct Subscription<T> {
    slots: Arc<Slots>,
    is_closed: Box<[AtomicBool]>,
    /// It is weak because a subscriber usually holds its rendezvous.
    subscriber: Weak<dyn Subscriber<T>>,
}

impl<T> Subscription<T> {
    pub fn new(slots: &Arc<Slots>, subscriber: Weak<dyn Subscriber<T>>) -> Self {
        let is_closed = slots.keys.iter().map(|_| AtomicBool::new(false)).collect();
        Self { slots: slots.clone(), is_closed, subscriber }
    }

    /// Closes the slot of `key`, and returns it if it was open. The caller must then
    /// [deliver](Self::deliver).
    #[inline]
    pub fn claim(&self, key: &Key) -> Option<usize> {
        self.slots.find(key).filter(|&slot| !self.is_closed[slot].swap(true, AcqRel))
    }

    #[inline]
    pub fn deliver(&self, slot: usize, message: Message<T>) {
        if let Some(subscriber) = self.subscriber.upgrade() {
            subscriber.receive(slot, message);
        }
    }

    pub fn has_open_slots(&self) -> bool {
        self.is_closed.iter().any(|is_closed| !is_closed.load(Acquire))
    }

    pub fn abort(&self, cause: &Status) {
        let mut any_was_open = false;
        for is_closed in &self.is_closed {
            any_was_open |= !is_closed.swap(true, AcqRel);
        }
        if any_was_open && let Some(subscriber) = self.subscriber.upgrade() {
            subscriber.abort(cause.clone());
        }
    }
}
