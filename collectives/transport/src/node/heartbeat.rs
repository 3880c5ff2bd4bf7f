//! Noticing a peer that is stopped, or whose link is cut. Neither closes a socket.
//!
//! Each process has a heartbeat thread, which *ticks* [`TICKS_PER_TIMEOUT`] times in a time-out. At
//! each tick it sends a heartbeat on every control link, and counts the tick against every peer.
//! Any message from a peer sets its count back to zero. A peer whose count passes the limit is
//! *silent*, and every group that it is in fails.
//!
//! - A slow peer is not silent. Its heartbeat thread runs no calls and no callback of a receive, so
//!   it ticks however long those take.
//! - A slow reader blames nobody. A message that waits unread counts as heard.
//! - A job that is stopped as a whole survives. Silence is counted in ticks and not in seconds, so
//!   a pause of any length is one tick.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rondel_sync::{Pending, WaitError};

use super::protocol::kind;
use super::state::{Departure, Shared, State};

const TICKS_PER_TIMEOUT: u32 = 12;

impl Shared {
    /// Ticks until the other end of `stop` is dropped.
    pub(super) fn send_heartbeats(self: &Arc<Self>, timeout: Duration, mut stop: Pending<()>) {
        let interval = timeout / TICKS_PER_TIMEOUT;
        while stop.wait(interval.into()) == Err(WaitError::TimedOut) {
            let state = &mut *self.state.lock();
            self.link_awaited_peers(state);
            for rank in self.tick(state) {
                let departure = Departure::Silent(timeout);
                // The abort goes out first, so that a peer that resumes learns why it failed.
                self.fail_groups_of(state, rank, departure);
                self.depart(state, rank, departure);
                // The socket closes once the service thread stops polling it.
                self.waker.wake();
            }
        }
    }

    /// The path to a peer on another host can be cut while all that peer's control links work. So a
    /// call that sleeps on such a peer gets a control link along the same path.
    fn link_awaited_peers(self: &Arc<Self>, state: &mut State) {
        let domain = self.members[self.rank].memory_domain;
        let awaited: Vec<usize> = state
            .groups
            .values()
            .filter_map(|group| group.members.get(group.waiting_on.load(Relaxed)).copied())
            .filter(|&rank| self.members[rank].memory_domain != domain)
            .collect();
        for rank in awaited {
            self.reach(state, rank);
        }
    }

    /// Sends the heartbeats, and returns the peers that are now silent.
    fn tick(&self, state: &mut State) -> Vec<usize> {
        let mut silent = Vec::new();
        for (&rank, peer) in &mut state.peers {
            if peer.departure.is_some() || peer.link.is_none() && !peer.dialling {
                continue;
            }
            peer.silent_ticks += 1;
            if let Some(link) = &mut peer.link {
                // A message, or the link's end, is the service thread's to handle.
                if link.try_recv(0) != Ok(false) {
                    peer.silent_ticks = 0;
                    self.waker.wake();
                }
                if peer.notices.is_empty() {
                    self.tell(peer, [kind::HEARTBEAT, 0, 0], &[]);
                }
            }
            if peer.silent_ticks > TICKS_PER_TIMEOUT {
                silent.push(rank);
            }
        }
        silent
    }
}
