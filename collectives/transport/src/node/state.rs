//! What the threads of one rank share. All that changes is under one lock, in [`State`].

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rondel_status::{Status, status};
use rondel_sync::{CancelToken, Condvar, Deadline, Mutex, Promise};

use super::callbacks::Deferred;
use super::exchange::Exchange;
use crate::fault::Fault;
use crate::handshake::Credentials;
use crate::link::Link;
use crate::memory::Registry;
use crate::sys::Waker;
use crate::topology::Member;

/// How many ended groups are remembered, to answer ranks that are behind.
const REMEMBERED: usize = 256;

/// What the service thread knows of one of this rank's groups. Every call writes to it, so it
/// shares no cache line.
#[repr(align(128))]
pub struct Membership {
    pub id: u64,
    pub rank: usize,
    /// Each member's rank in the job.
    pub members: Vec<usize>,
    pub failure: CancelToken,
    /// Ends the sleep of the thread that is in a call.
    pub waker: Arc<Waker>,
    pub calls_entered: AtomicU64,
    pub calls_completed: AtomicU64,
    /// The calls that the rank where the failure began had completed. Set before `failure`, whose
    /// lock orders it.
    pub calls_spared: AtomicU64,
    /// The member that the current call sleeps on, or `usize::MAX`.
    pub waiting_on: AtomicUsize,
}

impl Membership {
    /// How errors name a member.
    pub fn name(&self, rank: usize) -> String {
        match self.members[rank] {
            in_job if in_job == rank => format!("rank {rank}"),
            in_job => format!("rank {rank} (#{in_job} in the job)"),
        }
    }

    /// The error for a member that has gone.
    pub fn gone(&self, rank: usize, departure: Departure) -> Status {
        let name = self.name(rank);
        match departure {
            Departure::Left => {
                status!(Unavailable, "{name} has left the group").with_cause(Fault::PeerLeft(rank))
            }
            Departure::Lost => {
                status!(Unavailable, "{name} is gone: its process ended, or its connection broke")
                    .with_cause(Fault::PeerLost(rank))
            }
            Departure::Silent(time) => status!(
                Unavailable,
                "{name} gave no sign of life for {time:?}: it is stopped, or its link is cut"
            )
            .with_cause(Fault::PeerSilent(rank)),
        }
    }
}

pub enum Network {
    Threads(Arc<OnceLock<Vec<Weak<Shared>>>>),
    Sockets(Credentials),
}

pub enum Channel {
    Dialling,
    /// Made, and not yet picked up by its mesh.
    Parked(Box<dyn Link>),
    Taken,
}

#[derive(Default)]
pub struct State {
    pub channels: HashMap<(u64, usize), Channel>,
    pub peers: BTreeMap<usize, Peer>,
    pub groups: HashMap<u64, Arc<Membership>>,
    pub retired: VecDeque<u64>,
    pub aborted: VecDeque<(u64, Status)>,
    /// Lost peers, and when their groups fail.
    pub doomed: VecDeque<(Deadline, usize)>,
    /// When groups fail, and why, unless the alarm is dropped first.
    pub alarms: BTreeMap<(Instant, u64), (u64, Status)>,
    /// When the service thread will next look at the alarms without being woken.
    pub alarms_due: Deadline,
    pub diallers: Vec<JoinHandle<()>>,
    pub service: Option<JoinHandle<()>>,
    pub next_id: u64,
}

pub fn remember<T>(queue: &mut VecDeque<T>, newest: T) {
    queue.truncate(REMEMBERED - 1);
    queue.push_front(newest);
}

pub struct Shared {
    pub rank: usize,
    pub members: Arc<[Member]>,
    pub buffers: Arc<Registry>,
    /// The largest message on a control link.
    pub(super) control_message: usize,
    pub(super) network: Network,
    pub(super) state: Mutex<State>,
    /// Notified when a channel stops dialling.
    pub(super) dialled: Condvar,
    /// Ends the service thread's sleep.
    pub(super) waker: Arc<Waker>,
    pub(super) stopping: AtomicBool,
    /// Whether a caller has polled the control links since the service thread last looked.
    pub(super) polled: AtomicBool,
    /// Whether the service thread leaves those links to callers, and so will look again soon
    /// without being woken. Both flags change under the lock.
    pub(super) relieved: AtomicBool,
}

/// How a peer went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    /// It said goodbye.
    Left,
    /// Its link ended without a goodbye.
    Lost,
    /// It sent nothing for this long.
    Silent(Duration),
}

/// Where a member stands in a group's sequence of calls.
pub struct Whereabouts {
    pub calls_entered: u64,
    pub waiting_on: u64,
}

pub struct Peer {
    pub link: Option<Box<dyn Link>>,
    pub departure: Option<Departure>,
    pub exchange: Exchange,
    /// The groups of ours that it has left.
    pub left: HashSet<u64>,
    pub queries: HashMap<u64, Promise<Whereabouts>>,
    /// Whether a thread has been started to make the link.
    pub dialling: bool,
    /// The [heartbeat](super::heartbeat) ticks since its last message.
    pub silent_ticks: u32,
}

impl Peer {
    pub fn departure_from(&self, group: u64) -> Option<Departure> {
        self.left.contains(&group).then_some(Departure::Left).or(self.departure)
    }
}

impl Shared {
    #[inline]
    pub fn is_threads(&self) -> bool {
        matches!(self.network, Network::Threads(_))
    }

    /// Changes the state, then runs the callbacks that became due, outside the lock.
    pub(super) fn update<R>(&self, change: impl FnOnce(&mut State, &mut Deferred) -> R) -> R {
        let mut deferred = Deferred::default();
        let result = change(&mut self.state.lock(), &mut deferred);
        deferred.run();
        result
    }

    pub(super) fn peer<'a>(&self, state: &'a mut State, rank: usize) -> &'a mut Peer {
        state.peers.entry(rank).or_insert_with(|| Peer {
            link: None,
            departure: None,
            exchange: Exchange::new(self.control_message, self.members.len()),
            left: HashSet::new(),
            queries: HashMap::new(),
            dialling: false,
            silent_ticks: 0,
        })
    }
}
