//! One rank's standing in a job: its control links, and the threads that serve them. Its groups
//! share it.

mod alarm;
mod channels;
mod control;
mod heartbeat;
mod protocol;
mod service;
mod state;
#[cfg(all(test, not(rondel_loom)))]
mod tests;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rondel_status::Result;
use rondel_sync::{Condvar, Mutex, Promise, oneshot};

pub use self::alarm::Alarm;
pub use self::protocol::{DIRECTION_BITS, Direction};
use self::state::Network;
pub use self::state::{Departure, Membership, News, Observer, Shared, Whereabouts};
use crate::acceptor::Acceptor;
use crate::sys::Waker;
use crate::topology::Member;

/// Owns the rank's threads. The last group's drop says goodbye to the peers and ends them.
pub struct Node {
    pub shared: Arc<Shared>,
    /// The heartbeat thread, which runs until the promise is dropped. Threads of one process stop
    /// together and have no link to cut, so they need none.
    heartbeats: Option<(JoinHandle<()>, Promise<()>)>,
}

impl Node {
    /// The ranks of a job that lives in this process.
    pub fn threads(size: usize) -> Result<Vec<Self>> {
        let oversubscribed =
            size > 1 && size > thread::available_parallelism().map_or(1, usize::from);
        let member = Member { host: 0, memory_domain: 0, oversubscribed, local: None, tcp: None };
        let members: Arc<[_]> = vec![member; size].into();
        let directory = Arc::new(OnceLock::new());
        let start =
            |rank| Self::start(rank, members.clone(), Network::Threads(directory.clone()), None);
        let nodes = (0..size).map(start).collect::<Result<Vec<_>>>()?;
        directory.get_or_init(|| nodes.iter().map(|node| Arc::downgrade(&node.shared)).collect());
        Ok(nodes)
    }

    /// One rank of a job of processes.
    pub fn process(
        rank: usize,
        members: Vec<Member>,
        acceptor: Acceptor,
        heartbeat_timeout: Duration,
    ) -> Result<Self> {
        let network = Network::Sockets(acceptor.credentials.clone());
        let mut node = Self::start(rank, members.into(), network, Some(acceptor))?;

        let shared = node.shared.clone();
        let (running, stop) = oneshot();
        let thread = thread::Builder::new()
            .name("rondel-heartbeat".into())
            .spawn(move || shared.send_heartbeats(heartbeat_timeout, stop))?;
        node.heartbeats = Some((thread, running));
        Ok(node)
    }

    fn start(
        rank: usize,
        members: Arc<[Member]>,
        network: Network,
        acceptor: Option<Acceptor>,
    ) -> Result<Self> {
        let shared = Arc::new(Shared {
            rank,
            members,
            buffers: Arc::default(),
            network,
            state: Mutex::default(),
            dialled: Condvar::new(),
            waker: Waker::new()?,
            stopping: AtomicBool::new(false),
        });
        // A lone rank needs the thread only once it sets an alarm.
        if shared.members.len() > 1 {
            shared.spawn_service(&mut shared.state.lock(), acceptor)?;
        }
        Ok(Self { shared, heartbeats: None })
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // This thread ends first, since it may start diallers.
        if let Some((thread, running)) = self.heartbeats.take() {
            drop(running);
            join_unless_current(thread);
        }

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
