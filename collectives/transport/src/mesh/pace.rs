//! Whether a wait should spin, yield or sleep, judged by who else wants the core.

use std::time::Duration;

use rondel_membership::Member;

use crate::limits::POLLS_BEFORE_YIELDING;
use crate::node::Identity;

/// A yield that takes this long gave the core to unrelated work for a whole time slice. A sleeper
/// is served sooner.
const LOST_SLICE: Duration = Duration::from_millis(2);
/// The most waits that go straight to sleep after that.
const MAX_PENALTY: u32 = 256;
/// Of the waits for a peer on the same core, one in this many sleeps.
const REPLACE_EVERY: u32 = 16;

pub struct Pace {
    /// Whether the host has more ranks than cores.
    oversubscribed: bool,
    /// The core on which the current call began, as [`crate::sys::current_core`] gives it.
    pub core: u64,
    /// The core that each member on this host last sent from.
    cores: Vec<Option<u64>>,
    shared_waits: u32,
    penalty: u32,
    sleeps_left: u32,
}

impl Pace {
    pub fn new(me: &Identity, members: &[Member]) -> Self {
        let cores = members.iter().map(|it| (it.host == me.member.host).then_some(0)).collect();
        Self {
            oversubscribed: me.is_oversubscribed,
            core: 0,
            cores,
            shared_waits: 0,
            penalty: 0,
            sleeps_left: 0,
        }
    }

    #[inline]
    pub fn heard_from(&mut self, peer: usize, core: u64) {
        // Another rank's thread may use the same cache line, so it is written only for a change.
        if let Some(known) = self.cores[peer].as_mut().filter(|known| **known != core) {
            *known = core;
        }
    }

    #[inline]
    fn shares_core(&self, peer: usize) -> bool {
        self.core != 0 && self.cores[peer] == Some(self.core)
    }

    /// Spinning only delays a peer that needs this core.
    #[inline]
    pub fn spins(&self, peer: usize) -> usize {
        if self.oversubscribed || self.shares_core(peer) { 1 } else { POLLS_BEFORE_YIELDING }
    }

    pub fn should_yield(&mut self, peer: usize) -> bool {
        if let Some(left) = self.sleeps_left.checked_sub(1) {
            self.sleeps_left = left;
            return false;
        }
        // Two ranks that yield to each other stay on one core. The kernel looks for an idle one
        // when it wakes a sleeper.
        let stuck = !self.oversubscribed && self.shares_core(peer);
        self.shared_waits = if stuck { self.shared_waits + 1 } else { 0 } % REPLACE_EVERY;
        self.shared_waits != 1
    }

    pub fn yielded(&mut self, took: Duration, with_success: bool) {
        if took > LOST_SLICE {
            self.sleeps_left = self.penalty;
            self.penalty = (4 * self.penalty + 4).min(MAX_PENALTY);
        } else if with_success {
            self.penalty = self.penalty.saturating_sub(1);
        }
    }
}
