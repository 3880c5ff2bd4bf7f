//! What the threads of one rank share. All that changes is under one lock, in [`State`].

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rondel_status::{Status, status};
use rondel_sync::{CancelToken, Condvar, Deadline, Mutex, Promise};

use super::protocol::Notice;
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
    pub observer: OnceLock<Weak<dyn Observer>>,
}

/// What a group's mailbox must hear of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum News {
    /// A message link to a member has been made.
    Link,
    /// A member may have gone, or the group has failed.
    Departure,
}

pub trait Observer: Send + Sync {
    /// It is called under the node's lock, and so may only take note.
    fn notify(&self, news: News);
}

impl Membership {
    pub(super) fn notify(&self, news: News) {
        if let Some(observer) = self.observer.get().and_then(Weak::upgrade) {
            observer.notify(news);
        }
    }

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

impl State {
    pub fn peer(&mut self, rank: usize) -> &mut Peer {
        self.peers.entry(rank).or_default()
    }
}

pub fn remember<T>(queue: &mut VecDeque<T>, newest: T) {
    queue.truncate(REMEMBERED - 1);
    queue.push_front(newest);
}

pub struct Shared {
    pub rank: usize,
    pub members: Arc<[Member]>,
    pub buffers: Arc<Registry>,
    pub(super) network: Network,
    pub(super) state: Mutex<State>,
    /// Notified when a channel stops dialling.
    pub(super) dialled: Condvar,
    /// Ends the service thread's sleep.
    pub(super) waker: Arc<Waker>,
    pub(super) stopping: AtomicBool,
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

#[derive(Default)]
pub struct Peer {
    pub link: Option<Box<dyn Link>>,
    pub departure: Option<Departure>,
    /// Those that the link has not taken yet.
    pub notices: VecDeque<Notice>,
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

    /// Writes the notices that fit. Returns whether any did. A failed write shows later, as the end
    /// of the link's input.
    pub fn flush(&mut self) -> bool {
        let Some(link) = &mut self.link else { return false };
        let before = self.notices.len();
        while self
            .notices
            .pop_front_if(|(head, body)| link.try_send(head, body) == Ok(true))
            .is_some()
        {}
        self.notices.len() < before
    }
}

impl Shared {
    #[inline]
    pub fn is_threads(&self) -> bool {
        matches!(self.network, Network::Threads(_))
    }

    /// Whether this rank's host has more ranks than cores.
    #[inline]
    pub fn is_oversubscribed(&self) -> bool {
        self.members[self.rank].oversubscribed
    }
}
