//! What one process holds of each step, with no I/O.
//!
//! A step's entry is made by whichever comes first, its start here or a message for it. A message
//! for a step that has ended here is dropped, so nothing of a step outlasts its clean-up.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use rondel_rendezvous::{Exchange, Key, Rendezvous};
use rondel_status::{Result, Status};
use rondel_sync::{CancelToken, Mutex};
use rondel_tensor::Tensor;

use crate::deadlock::Reports;
use crate::parts::Parts;

/// How many ended steps are remembered. A message is late only by as long as it takes to cross a
/// link.
const REMEMBERED: usize = 4096;

/// Lists of tensors by [sender and name](slot).
pub type Slots = Rendezvous<Vec<Tensor>>;

pub fn slot(from: usize, name: &str) -> Key {
    Key::new("", from as u64, "", name)
}

/// One step in this process.
#[derive(Default)]
pub struct Entry {
    pub tensors: Rendezvous<Tensor>,
    pub signals: Slots,
    /// Only [`fail`](Self::fail) cancels it.
    pub failure: CancelToken,
    pub parts: Parts,
    pub reports: Reports,
}

impl Entry {
    /// Fails all that waits, and all that comes later. Returns whether this was the first failure.
    pub fn fail(&self, cause: &Status) -> bool {
        // The token goes first, so that the step's error is the cause and not that of a kernel
        // which it ended.
        let is_first = self.failure.cancel(cause.clone());
        if is_first {
            self.tensors.abort(cause.clone());
            self.signals.abort(cause.clone());
            self.parts.fail(cause);
        }
        is_first
    }
}

#[derive(Default)]
pub struct Table(Mutex<State>);

#[derive(Default)]
struct State {
    entries: HashMap<i64, Arc<Entry>>,
    ended: VecDeque<i64>,
    highest_ended: Option<i64>,
    failure: Option<Status>,
}

impl Table {
    /// The entry of a step, unless that has ended.
    pub fn find(&self, step: i64) -> Option<Arc<Entry>> {
        let mut state = self.0.lock();
        if let Some(entry) = state.entries.get(&step) {
            return Some(entry.clone());
        }
        if Some(step) <= state.highest_ended && state.ended.contains(&step) {
            return None;
        }
        let entry = state.entries.entry(step).or_default().clone();
        let failure = state.failure.clone();
        drop(state);
        failure.inspect(|cause| _ = entry.fail(cause));
        Some(entry)
    }

    /// Ends a step, and returns its entry.
    pub fn remove(&self, step: i64) -> Option<Arc<Entry>> {
        let mut state = self.0.lock();
        state.ended.truncate(REMEMBERED - 1);
        state.ended.push_front(step);
        state.highest_ended = state.highest_ended.max(Some(step));
        state.entries.remove(&step)
    }

    /// Fails every step, now and later. Returns whether this was the first such failure.
    pub fn fail(&self, cause: &Status) -> bool {
        let mut state = self.0.lock();
        if state.failure.is_some() {
            return false;
        }
        state.failure = Some(cause.clone());
        let entries = Vec::from_iter(state.entries.values().cloned());
        drop(state);
        entries.iter().for_each(|entry| _ = entry.fail(cause));
        true
    }

    pub fn check(&self) -> Result<()> {
        self.0.lock().failure.clone().map_or(Ok(()), Err)
    }

    #[cfg(test)]
    pub fn steps(&self) -> Vec<i64> {
        self.0.lock().entries.keys().copied().collect()
    }
}
