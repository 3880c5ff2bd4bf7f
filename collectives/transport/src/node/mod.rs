//! One rank's standing in a job: its control links, and the thread that serves them. Its groups
//! share it.
//!
//! A *channel* names a link among those between two ranks: [`CONTROL`], or a group's id. Either end
//! dials when it first needs the link. If both do at once, the lower rank's call stands.

mod control;
mod exchange;
mod lanes;
#[cfg(all(test, rondel_loom))]
mod loom_tests;
mod mailbox;
mod service;
#[cfg(all(test, not(rondel_loom)))]
mod tests;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::JoinHandle;
use std::time::Instant;

use rondel_status::{Result, Status, status};
use rondel_sync::{CancelToken, Condvar, Deadline, Mutex};

pub use self::control::{Departure, Whereabouts};
use self::control::{Later, Peer};
pub use self::lanes::Lane;
pub use self::mailbox::{Alarm, Mailbox, RecvId};
use crate::join::Member;
use crate::join::door::Door;
use crate::join::handshake::{
    self, CHECK_INTERVAL, Credentials, Failure, Hello, Patience, Verdict,
};
use crate::link::{Link, Pipe};
use crate::memory::Registry;
use crate::sys::Waker;

/// The channel of control links.
pub const CONTROL: u64 = 0;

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

    pub fn gone(&self, rank: usize, departure: Departure) -> Status {
        let how = match departure {
            Departure::Left => "has left the group",
            Departure::Lost => "is gone: its process ended, or its connection broke",
        };
        status!(Unavailable, "{} {how}", self.name(rank)).with_cause(Culprit(rank))
    }
}

/// The cause of a failure that one member's absence brought about.
#[derive(Debug, thiserror::Error)]
#[error("rank {0} was absent")]
pub struct Culprit(pub usize);

impl Culprit {
    pub fn of(failure: &Status) -> Option<usize> {
        std::error::Error::source(failure)?.downcast_ref().map(|Self(rank)| *rank)
    }
}

enum Network {
    Threads(Arc<OnceLock<Vec<Weak<Shared>>>>),
    Sockets(Credentials),
}

enum Channel {
    Dialling,
    /// Made, and not yet picked up by its mesh.
    Parked(Box<dyn Link>),
    Taken,
}

#[derive(Default)]
struct State {
    channels: HashMap<(u64, usize), Channel>,
    peers: BTreeMap<usize, Peer>,
    groups: HashMap<u64, Arc<Membership>>,
    retired: VecDeque<u64>,
    aborted: VecDeque<(u64, Status)>,
    /// Lost peers, and when their groups fail.
    doomed: VecDeque<(Deadline, usize)>,
    /// When groups fail, and why, unless the alarm is dropped first.
    alarms: BTreeMap<(Instant, u64), (u64, Status)>,
    /// When the service thread will next look at the alarms without being woken.
    alarms_due: Deadline,
    diallers: Vec<JoinHandle<()>>,
    service: Option<JoinHandle<()>>,
    next_id: u64,
}

fn remember<T>(queue: &mut VecDeque<T>, item: T) {
    queue.truncate(REMEMBERED - 1);
    queue.push_front(item);
}

pub struct Shared {
    pub rank: usize,
    pub members: Arc<[Member]>,
    pub buffers: Arc<Registry>,
    /// The largest message on a control link.
    control_message: usize,
    network: Network,
    state: Mutex<State>,
    /// Notified when a channel stops dialling.
    dialled: Condvar,
    /// Ends the service thread's sleep.
    waker: Arc<Waker>,
    stopping: AtomicBool,
    /// Whether a caller has polled the control links since the service thread last looked.
    polled: AtomicBool,
    /// Whether the service thread leaves those links to callers, and so will look again soon
    /// without being woken. Both flags change under the lock.
    relieved: AtomicBool,
}

/// Owns the service thread. The last group's drop says goodbye to the peers and ends it.
pub struct Node {
    pub shared: Arc<Shared>,
}

impl Node {
    /// The ranks of a job that lives in this process.
    pub fn threads(size: usize) -> Result<Vec<Self>> {
        let crowded =
            size > 1 && size > std::thread::available_parallelism().map_or(1, usize::from);
        let members: Arc<[_]> =
            vec![Member { host: 0, island: 0, crowded, local: None, tcp: None }; size].into();
        let directory = Arc::new(OnceLock::new());
        let start =
            |rank| Self::start(rank, members.clone(), Network::Threads(directory.clone()), None);
        let nodes = (0..size).map(start).collect::<Result<Vec<_>>>()?;
        directory.get_or_init(|| nodes.iter().map(|node| Arc::downgrade(&node.shared)).collect());
        Ok(nodes)
    }

    /// One rank of a job of processes.
    pub fn process(rank: usize, members: Vec<Member>, door: Door) -> Result<Self> {
        Self::start(rank, members.into(), Network::Sockets(door.credentials.clone()), Some(door))
    }

    fn start(
        rank: usize,
        members: Arc<[Member]>,
        network: Network,
        door: Option<Door>,
    ) -> Result<Self> {
        let shared = Arc::new(Shared {
            rank,
            control_message: (crate::mesh::max_message(members.iter().map(|member| member.island))
                / 4)
            .max(4096),
            members,
            buffers: Arc::default(),
            network,
            state: Mutex::default(),
            dialled: Condvar::new(),
            waker: Waker::new()?,
            stopping: AtomicBool::new(false),
            polled: AtomicBool::new(false),
            relieved: AtomicBool::new(false),
        });
        // A lone rank needs the thread only once it sets an alarm.
        if shared.members.len() > 1 {
            shared.spawn_service(&mut shared.state.lock(), door)?;
        }
        Ok(Self { shared })
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Ordering::Relaxed);
        self.shared.waker.wake();
        let mut state = self.shared.state.lock();
        let diallers = std::mem::take(&mut state.diallers);
        let service = state.service.take();
        drop(state);
        // A callback may drop the last group on one of these threads, which then ends by itself.
        let others = diallers.into_iter().chain(service);
        others
            .filter(|thread| thread.thread().id() != std::thread::current().id())
            .for_each(|thread| drop(thread.join()));
    }
}

impl Shared {
    fn spawn_service(self: &Arc<Self>, state: &mut State, door: Option<Door>) -> Result<()> {
        if state.service.is_none() {
            let shared = self.clone();
            let builder = std::thread::Builder::new().name("rondel-control".into());
            state.service = Some(builder.spawn(move || shared.serve(door))?);
        }
        Ok(())
    }

    #[inline]
    pub fn is_threads(&self) -> bool {
        matches!(self.network, Network::Threads(_))
    }

    /// Changes the state, then runs the callbacks that became due, outside the lock.
    fn update<R>(&self, change: impl FnOnce(&mut State, &mut Later) -> R) -> R {
        let mut later = Later::default();
        let result = change(&mut self.state.lock(), &mut later);
        later.run();
        result
    }

    /// Enters a group. It has failed already if a member is known to be gone or to have aborted it.
    pub fn register(&self, group: &Arc<Membership>) {
        let mut state = self.state.lock();
        state.groups.insert(group.id, group.clone());
        let aborted = state
            .aborted
            .iter()
            .position(|(id, _)| *id == group.id)
            .and_then(|at| state.aborted.remove(at));
        let gone = |(rank, peer)| Some(group.gone(rank, state.peers.get(peer)?.departure?));
        let cause = aborted
            .map(|(_, cause)| cause)
            .or_else(|| group.members.iter().enumerate().find_map(gone));
        drop(state);
        if let Some(cause) = cause {
            self.abort(group, cause);
        }
    }

    /// Leaves a group: its keyed transfers fail, and its links close.
    pub fn retire(&self, group: &Membership) {
        self.update(|state, later| {
            group.failure.cancel(status!(
                Cancelled,
                "{} has dropped the group",
                group.name(group.rank)
            ));
            self.leave(state, group, later);
            state.groups.remove(&group.id);
            state.channels.retain(|&(channel, _), _| channel != group.id);
            remember(&mut state.retired, group.id);
        });
    }

    /// Returns a group's data link to `peer`, making it if need be.
    pub fn data_link(
        &self,
        group: u64,
        peer: usize,
        max_message: usize,
        patience: Patience<'_>,
    ) -> Result<Box<dyn Link>, Failure> {
        self.connect(group, peer, max_message, patience)?;
        match self.state.lock().channels.insert((group, peer), Channel::Taken) {
            Some(Channel::Parked(link)) if link.max_message() == max_message => Ok(link),
            Some(Channel::Parked(link)) => Err(Failure::Fatal(status!(
                DataLoss,
                "its link carries messages of {} bytes, not {max_message}",
                link.max_message()
            ))),
            _ => Err(Failure::Refused(Verdict::Retired)),
        }
    }

    /// Makes sure that the control link to `peer` exists.
    pub fn control_link(&self, peer: usize, patience: Patience<'_>) -> Result<(), Failure> {
        self.connect(CONTROL, peer, self.control_message, patience)
    }

    fn connect(
        &self,
        channel: u64,
        peer: usize,
        max_message: usize,
        patience: Patience<'_>,
    ) -> Result<(), Failure> {
        let key = (channel, peer);
        let mut mine = false;
        let failure = loop {
            let mut state = self.state.lock();
            match state.channels.get(&key) {
                Some(Channel::Parked(_) | Channel::Taken) => return Ok(()),
                _ if state.peers.get(&peer).is_some_and(|peer| peer.departure.is_some()) => {
                    break Failure::Refused(Verdict::Retired);
                }
                Some(Channel::Dialling) => {
                    drop(self.dialled.wait(state, patience.deadline.min(CHECK_INTERVAL.into())))
                }
                None => {
                    state.channels.insert(key, Channel::Dialling);
                    drop(state);
                    mine = true;
                    match self.dial(channel, peer, max_message, patience) {
                        Ok(link) => {
                            self.park(&mut self.state.lock(), channel, peer, link);
                            return Ok(());
                        }
                        Err(Failure::Refused(Verdict::Crossed)) => continue,
                        Err(failure) => break failure,
                    }
                }
            }
            if let Err(failure) = patience.check() {
                break failure;
            }
        };
        let mut state = self.state.lock();
        match state.channels.get(&key) {
            // The peer's own call came through meanwhile; it may have finished with the link and
            // left.
            Some(Channel::Parked(_) | Channel::Taken) => return Ok(()),
            Some(Channel::Dialling) if mine => drop(state.channels.remove(&key)),
            _ => {}
        }
        self.dialled.notify_all();
        Err(failure)
    }

    fn dial(
        &self,
        channel: u64,
        peer: usize,
        max_message: usize,
        patience: Patience<'_>,
    ) -> Result<Box<dyn Link>, Failure> {
        match &self.network {
            Network::Threads(directory) => {
                let other = directory.get().and_then(|nodes| nodes[peer].upgrade());
                let other = other.ok_or(Failure::Refused(Verdict::Retired))?;
                let [mine, theirs] = Pipe::pair(max_message)?;
                other.admit(channel, self.rank, || Box::new(theirs)).map_err(Failure::Refused)?;
                Ok(Box::new(mine))
            }
            Network::Sockets(credentials) => {
                let member = &self.members[peer];
                let near = member
                    .local
                    .clone()
                    .filter(|_| member.island == self.members[self.rank].island);
                let address = near
                    .or(member.tcp.map(Into::into))
                    .ok_or(Failure::Refused(Verdict::Retired))?;
                let [from, to, size, max_message] =
                    [self.rank, peer, self.members.len(), max_message].map(|n| n as u64);
                handshake::dial(
                    &address,
                    credentials,
                    Hello { from, to, size, channel, max_message },
                    patience,
                )
            }
        }
    }

    /// Decides on a peer's call. `welcome` runs under the lock, so its answer precedes any message
    /// on the link.
    fn admit(
        &self,
        channel: u64,
        peer: usize,
        welcome: impl FnOnce() -> Box<dyn Link>,
    ) -> Result<(), Verdict> {
        let mut state = self.state.lock();
        if self.stopping.load(Ordering::Relaxed) || state.retired.contains(&channel) {
            return Err(Verdict::Retired);
        }
        match state.channels.get(&(channel, peer)) {
            Some(Channel::Dialling) if peer < self.rank => {}
            Some(_) => return Err(Verdict::Crossed),
            None => {}
        }
        self.park(&mut state, channel, peer, welcome());
        Ok(())
    }

    fn park(&self, state: &mut State, channel: u64, peer: usize, link: Box<dyn Link>) {
        if channel == CONTROL {
            state.channels.insert((channel, peer), Channel::Taken);
            self.peer(state, peer).link = Some(link);
            self.waker.wake();
        } else {
            state.channels.insert((channel, peer), Channel::Parked(link));
        }
        self.dialled.notify_all();
    }
}
