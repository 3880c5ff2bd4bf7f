//! Where a rank stands in a group's sequence of calls.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

const NOBODY: usize = usize::MAX;

/// The thread that makes a group's calls writes this, and the machine reads it when something goes
/// wrong. So a healthy call never meets the machine. It shares no cache line.
#[derive(Debug)]
#[repr(align(128))]
pub struct Progress {
    entered: AtomicU64,
    completed: AtomicU64,
    /// The calls that may go on although the group has failed. It is set before the failure is
    /// published, which orders it.
    spared: AtomicU64,
    awaited: AtomicUsize,
}

/// A rank's [`Progress`] at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Whereabouts {
    pub entered: u64,
    pub completed: u64,
    pub awaited: Option<usize>,
}

impl Progress {
    pub(crate) fn new() -> Self {
        Self { entered: 0.into(), completed: 0.into(), spared: 0.into(), awaited: NOBODY.into() }
    }

    /// Notes that the next call has begun.
    #[inline]
    pub fn enter_call(&self) {
        self.entered.store(self.entered.load(Relaxed) + 1, Relaxed);
    }

    /// Notes that it has completed on this rank.
    #[inline]
    pub fn complete_call(&self) {
        self.completed.store(self.entered.load(Relaxed), Relaxed);
    }

    /// Whether any call has completed on this rank.
    pub fn has_completed_a_call(&self) -> bool {
        self.completed.load(Relaxed) > 0
    }

    /// Notes the rank on which the current call sleeps, if it does.
    pub fn set_awaited(&self, rank: Option<usize>) {
        self.awaited.store(rank.unwrap_or(NOBODY), Relaxed);
    }

    /// Whether the current call may go on although the group has failed. That is so for a moment if
    /// the failure began on a rank that had completed the call, since the others then have all
    /// that they need to complete it too.
    pub fn is_call_spared(&self) -> bool {
        (1..=self.spared.load(Relaxed)).contains(&self.entered.load(Relaxed))
    }

    /// Ends that moment for this rank, whose call has failed after all.
    pub fn stop_sparing(&self) {
        self.spare(0);
    }

    pub(crate) fn spare(&self, calls: u64) {
        self.spared.store(calls, Relaxed);
    }

    pub(crate) fn read(&self) -> Whereabouts {
        Whereabouts {
            entered: self.entered.load(Relaxed),
            completed: self.completed.load(Relaxed),
            awaited: Some(self.awaited.load(Relaxed)).filter(|&rank| rank != NOBODY),
        }
    }
}
