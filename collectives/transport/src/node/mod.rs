//! One process's standing in a job: its links, and the driver of its
//! [`Machine`](rondel_membership::Machine). Its groups share it.

mod alarm;
mod channels;
mod control;
mod driver;
mod group;
mod groups;
mod protocol;
mod service;
mod state;
#[cfg(all(test, not(rondel_loom)))]
mod tests;

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};

use rondel_membership::{Member, NodeId, View};
use rondel_status::Result;

pub use self::alarm::Alarm;
pub use self::group::{Group, News, Observer, inherited};
pub use self::protocol::Direction;
use self::state::Network;
pub use self::state::{Identity, Shared};
use crate::acceptor::Acceptor;
use crate::limits::DEFAULT_HEARTBEAT_TIMEOUT;

/// Owns the rank's threads. The last group's drop says goodbye to the peers and ends them.
pub struct Node {
    pub shared: Arc<Shared>,
}

impl Node {
    /// The ranks of a job that lives in this process.
    pub fn threads(size: usize) -> Result<(Vec<Self>, View)> {
        let view = View::of_job((0..size).map(NodeId::founder).map(Member::new).collect());
        let is_oversubscribed =
            size > 1 && size > thread::available_parallelism().map_or(1, usize::from);
        let directory = Arc::new(OnceLock::new());
        let mut nodes = Vec::new();
        for &member in view.members.iter() {
            let identity = Identity {
                member,
                is_oversubscribed,
                shares_buffers: false,
                heartbeat_timeout: DEFAULT_HEARTBEAT_TIMEOUT,
            };
            let shared = Shared::new(identity, Network::Threads(directory.clone()))?;
            // A lone rank needs the thread only once it sets an alarm.
            if size > 1 {
                shared.spawn_service(&mut shared.state.lock(), None)?;
            }
            nodes.push(Self { shared });
        }
        directory.get_or_init(|| nodes.iter().map(|node| Arc::downgrade(&node.shared)).collect());
        Ok((nodes, view))
    }

    /// One rank of a job of processes.
    pub fn process(identity: Identity, acceptor: Acceptor) -> Result<Self> {
        let shared = Shared::new(identity, Network::Sockets(acceptor.credentials.clone()))?;
        shared.spawn_service(&mut shared.state.lock(), Some(acceptor))?;
        Ok(Self { shared })
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // No thread starts once this is seen under the lock.
        self.shared.stopping.store(true, Ordering::Relaxed);
        self.shared.waker.wake();
        let mut state = self.shared.state.lock();
        let diallers = std::mem::take(&mut state.diallers);
        let service = state.service.take();
        drop(state);
        for thread in diallers.into_iter().chain(service) {
            join_unless_current(thread);
        }
    }
}

/// A callback may drop a group on the very thread that serves it, which then ends by itself.
pub fn join_unless_current(thread: JoinHandle<()>) {
    if thread.thread().id() != thread::current().id() {
        _ = thread.join();
    }
}
