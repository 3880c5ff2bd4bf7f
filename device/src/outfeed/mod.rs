//! A device's queue of values for the host.
//!
//! An item is *admitted* if it fits under the limit, or if the queue is empty. Otherwise its
//! producer *parks*: the item and a callback wait in line, and no thread does. Only a listener
//! makes room, so without one a full queue is an error. Items leave in the order in which they were
//! pushed, a *batch* at a time. All but a batch's first count against the limit until the listener
//! comes back for more.

mod items;

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rondel_status::{Result, Status, ensure, status};
use rondel_sync::atomic::{AtomicBool, Ordering::Relaxed};
use rondel_sync::{CancelToken, Condvar, Deadline, Mutex, MutexGuard, Registration, spin_until};

use self::items::Items;
pub use self::items::OutfeedItem;
use crate::Done;

/// How long a listener stays awake for the next item. Waking it would cost the producer a system
/// call.
const SPIN: Duration = Duration::from_micros(20);

/// How long a listener that had caught up lets items gather. Taking each as it comes would pass the
/// queue's cache lines between the cores for every one. Tuned on `outfeed-64B`.
const LINGER: Duration = Duration::from_micros(20);

/// A batch takes at most this part of the limit, so that producers have the rest while it is
/// delivered.
const BATCH_SHARE: usize = 8;

/// A handle to a bounded queue of [`OutfeedItem`]s, with at most one [`Listener`].
#[derive(Clone)]
pub struct OutfeedQueue(Arc<Shared>);

struct Shared {
    device: String,
    /// Whether the listener has something to do, for spinning without the lock.
    has_work: AtomicBool,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    admitted: Items,
    /// The bytes of those, and `batch_bytes`.
    bytes: usize,
    /// The bytes of the batch that is being delivered, apart from its first item.
    batch_bytes: usize,
    parked: VecDeque<Parked>,
    /// The last ticket given to a push, by which a cancellation finds it in `parked`.
    tickets: u64,
    /// The limit of the listener, if there is one.
    limit: Option<usize>,
    /// Once the listener is told to stop: how many more items it gets.
    last_items: Option<usize>,
    closed: bool,
}

struct Parked {
    ticket: u64,
    item: OutfeedItem,
    done: Done<()>,
    _cancellation: Registration,
}

impl State {
    fn has_room(&self, item: &OutfeedItem) -> bool {
        self.bytes == 0
            || self.bytes + item.bytes()
                <= self.limit.unwrap_or(OutfeedQueue::LIMIT_WITHOUT_LISTENER)
    }

    fn admit(&mut self, item: OutfeedItem) {
        let bytes = item.bytes();
        self.bytes += bytes;
        self.admitted.push(item, bytes);
    }

    fn take_batch(&mut self) -> Items {
        let most = self.last_items.unwrap_or(usize::MAX);
        let room = self.limit.unwrap_or(0) / BATCH_SHARE;
        let mut count = 0;
        for bytes in self.admitted.sizes().take(most) {
            match count {
                0 => self.bytes -= bytes,
                _ if self.batch_bytes + bytes <= room => self.batch_bytes += bytes,
                _ => break,
            }
            count += 1;
        }
        self.last_items = self.last_items.map(|left| left - count);
        self.admitted.take(count)
    }

    fn end_batch(&mut self) {
        self.bytes -= std::mem::take(&mut self.batch_bytes);
    }
}

impl fmt::Debug for OutfeedQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OutfeedQueue").field("device", &self.device()).finish_non_exhaustive()
    }
}

impl OutfeedQueue {
    /// The bytes that a queue holds for a listener that is yet to come.
    pub const LIMIT_WITHOUT_LISTENER: usize = 16 << 20;

    /// An empty queue. `device` names it in errors.
    pub fn new(device: &str) -> Self {
        let device = device.into();
        let has_work = AtomicBool::new(false);
        Self(Arc::new(Shared {
            device,
            has_work,
            state: Mutex::default(),
            changed: Condvar::new(),
        }))
    }

    /// The name of the queue's device.
    pub fn device(&self) -> &str {
        &self.0.device
    }

    /// The bytes that count against the limit.
    pub fn queued_bytes(&self) -> usize {
        self.0.state.lock().bytes
    }

    /// Admits `item` if there is room, and otherwise gives it back.
    pub fn try_push(&self, item: OutfeedItem) -> Result<Option<OutfeedItem>> {
        let mut state = self.0.state.lock();
        if !self.would_admit(&state, &item)? {
            return Ok(Some(item));
        }
        state.admit(item);
        self.publish(state);
        Ok(None)
    }

    /// Calls `done` once `item` is admitted, or with the reason why it never will be. It never
    /// blocks.
    pub fn push(&self, item: OutfeedItem, cancel: &CancelToken, done: Done<()>) {
        let ticket = {
            let mut state = self.0.state.lock();
            state.tickets += 1;
            state.tickets
        };
        let queue = self.clone();
        let _cancellation = cancel.on_cancel(move |cause| queue.withdraw(ticket, cause));
        let mut state = self.0.state.lock();
        // A cancellation from before this lock found nothing to withdraw, so it is checked here.
        let outcome = match cancel.check().and_then(|()| self.would_admit(&state, &item)) {
            Ok(false) => {
                return state.parked.push_back(Parked { ticket, item, done, _cancellation });
            }
            Ok(true) => {
                state.admit(item);
                Ok(())
            }
            Err(error) => Err(error),
        };
        self.publish(state);
        done(outcome);
    }

    /// Becomes the queue's listener, with a limit on the admitted bytes. It fails if there is one
    /// already.
    pub fn listen(&self, limit: usize) -> Result<Listener> {
        let mut state = self.0.state.lock();
        ensure!(
            state.limit.is_none(),
            FailedPrecondition,
            "the outfeed of {} already has a receiver",
            self.device()
        );
        state.limit = Some(limit);
        Ok(Listener { queue: self.clone(), is_behind: AtomicBool::new(false) })
    }

    /// Fails parked and later pushes. The listener still gets what was admitted.
    pub fn close(&self) {
        let mut state = self.0.state.lock();
        state.closed = true;
        self.fail_parked(state, self.closed());
    }

    fn would_admit(&self, state: &State, item: &OutfeedItem) -> Result<bool> {
        let admits = state.parked.is_empty() && state.has_room(item);
        match state.limit {
            _ if state.closed => Err(self.closed()),
            None if !admits => Err(self.no_listener()),
            _ => Ok(admits),
        }
    }

    fn withdraw(&self, ticket: u64, cause: Status) {
        let mut state = self.0.state.lock();
        let parked = state
            .parked
            .iter()
            .position(|parked| parked.ticket == ticket)
            .and_then(|i| state.parked.remove(i));
        self.admit_parked(state);
        if let Some(parked) = parked {
            (parked.done)(Err(cause));
        }
    }

    fn admit_parked(&self, mut state: MutexGuard<'_, State>) {
        let mut resumed = Vec::new();
        while state.parked.front().is_some_and(|parked| state.has_room(&parked.item)) {
            let Parked { item, done, _cancellation, .. } =
                state.parked.pop_front().expect("checked above");
            state.admit(item);
            resumed.push((done, _cancellation));
        }
        self.publish(state);
        for (done, _cancellation) in resumed {
            done(Ok(()));
        }
    }

    fn fail_parked(&self, mut state: MutexGuard<'_, State>, cause: Status) {
        let parked = std::mem::take(&mut state.parked);
        self.publish(state);
        for Parked { done, .. } in parked {
            done(Err(cause.clone()));
        }
    }

    /// Releases the lock and tells the listener of any change.
    fn publish(&self, state: MutexGuard<'_, State>) {
        self.0.has_work.store(
            !state.admitted.is_empty() || state.closed || state.last_items.is_some(),
            Relaxed,
        );
        drop(state);
        self.0.changed.notify_all();
    }

    fn closed(&self) -> Status {
        status!(
            FailedPrecondition,
            "the outfeed of {} is closed, since its client was dropped",
            self.device()
        )
    }

    fn no_listener(&self) -> Status {
        status!(
            FailedPrecondition,
            "the outfeed of {} is full, and no receiver listens to it",
            self.device()
        )
    }
}

/// The receiving end of an [`OutfeedQueue`]. Dropping it fails the parked producers and frees the
/// queue for another.
#[derive(Debug)]
pub struct Listener {
    queue: OutfeedQueue,
    /// Whether the last batch left items waiting.
    is_behind: AtomicBool,
}

impl Listener {
    /// The queue.
    pub fn queue(&self) -> &OutfeedQueue {
        &self.queue
    }

    /// Waits for the next items. It gives none once the queue was closed or the listener stopped,
    /// and all was delivered.
    ///
    /// It fails only at the deadline. An item that cannot be handed over is an error in its place.
    pub fn next_batch(&self, deadline: Deadline) -> Result<Vec<Result<OutfeedItem>>> {
        let shared = &self.queue.0;
        if !self.is_behind.load(Relaxed) && spin_until(SPIN, || shared.has_work.load(Relaxed)) {
            spin_until(LINGER, || false);
        }
        let mut state = shared.state.lock();
        let mut timed_out = false;
        state.end_batch();
        if state.admitted.is_empty() && !state.parked.is_empty() {
            self.queue.admit_parked(state);
            state = shared.state.lock();
        }
        while state.admitted.is_empty() && !state.closed && state.last_items.is_none() {
            ensure!(!timed_out, DeadlineExceeded, "no outfeed came from {}", shared.device);
            (state, timed_out) = shared.changed.wait(state, deadline);
        }
        let batch = state.take_batch();
        self.is_behind.store(!state.admitted.is_empty() || !state.parked.is_empty(), Relaxed);
        self.queue.admit_parked(state);
        Ok(batch.unpack())
    }

    /// Makes [`next_batch`](Self::next_batch) end after the items pushed so far, the parked ones
    /// included.
    pub fn stop(&self) {
        let mut state = self.queue.0.state.lock();
        let pushed = state.admitted.len() + state.parked.len();
        state.last_items.get_or_insert(pushed);
        self.queue.publish(state);
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let mut state = self.queue.0.state.lock();
        state.end_batch();
        state.limit = None;
        state.last_items = None;
        self.queue.fail_parked(state, self.queue.no_listener());
    }
}
