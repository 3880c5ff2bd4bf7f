//! What the threads of one rank share. All that changes is under one lock, in [`State`].

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rondel_membership::{GroupId, Machine, Member, NodeId};
use rondel_status::{Result, Status};
use rondel_sync::{Condvar, Deadline, Mutex};

use super::control::ControlLink;
use super::group::Group;
use crate::handshake::Credentials;
use crate::link::Link;
use crate::memory::Registry;
use crate::sys::Waker;

/// What a process knows about itself once it has found its job.
pub struct Identity {
    pub member: Member,
    /// Whether it shares its cores with more ranks than there are cores.
    pub is_oversubscribed: bool,
    /// Whether other processes may read its buffers in place.
    pub shares_buffers: bool,
    pub heartbeat_timeout: Duration,
}

pub enum Network {
    /// The nodes by their ids.
    Threads(Arc<OnceLock<Vec<Weak<Shared>>>>),
    Sockets(Credentials),
}

pub enum Channel {
    Dialling,
    /// Made, and not yet picked up by its mesh.
    Parked(Box<dyn Link>),
    Taken,
}

/// How far this process is as a newcomer.
pub enum Application {
    Waiting,
    Admitted(Result<Arc<Group>>),
    Dismissed,
}

pub struct State {
    pub machine: Machine,
    pub control_links: BTreeMap<NodeId, ControlLink>,
    pub channels: HashMap<(u64, NodeId), Channel>,
    pub groups: HashMap<GroupId, Arc<Group>>,
    /// What has replaced each group that is over and has not been dropped, or why nothing has.
    pub successors: HashMap<GroupId, Result<Arc<Group>>>,
    pub application: Application,
    /// When groups fail, and why, unless the alarm is dropped first.
    pub alarms: BTreeMap<(Instant, u64), (GroupId, Status)>,
    pub alarms_set: u64,
    /// When the service thread will next look at the alarms without being woken.
    pub alarms_due: Deadline,
    /// Likewise for the machine's timers.
    pub timers_due: Deadline,
    /// One that the service thread has yet to accept on.
    pub new_listener: Option<socket2::Socket>,
    pub diallers: Vec<JoinHandle<()>>,
    pub service: Option<JoinHandle<()>>,
}

pub struct Shared {
    pub identity: Identity,
    pub buffers: Arc<Registry>,
    pub(super) this: Weak<Self>,
    pub(super) network: Network,
    /// The start of the machine's clock.
    pub(super) started: Instant,
    pub(super) state: Mutex<State>,
    /// Notified when a channel stops dialling, and when a group fails or begins.
    pub(super) changed: Condvar,
    /// Ends the service thread's sleep.
    pub(super) waker: Arc<Waker>,
    pub(super) stopping: AtomicBool,
}

impl Shared {
    pub(super) fn new(identity: Identity, network: Network) -> Result<Arc<Self>> {
        let waker = Waker::new()?;
        let state = State {
            machine: Machine::new(identity.member, identity.heartbeat_timeout),
            control_links: BTreeMap::new(),
            channels: HashMap::new(),
            groups: HashMap::new(),
            successors: HashMap::new(),
            application: Application::Waiting,
            alarms: BTreeMap::new(),
            alarms_set: 0,
            alarms_due: Deadline::NEVER,
            timers_due: Deadline::NEVER,
            new_listener: None,
            diallers: Vec::new(),
            service: None,
        };
        Ok(Arc::new_cyclic(|this| Self {
            identity,
            buffers: Arc::default(),
            this: this.clone(),
            network,
            started: Instant::now(),
            state: Mutex::new(state),
            changed: Condvar::new(),
            waker,
            stopping: AtomicBool::new(false),
        }))
    }

    pub fn id(&self) -> NodeId {
        self.identity.member.id
    }

    pub fn shares_memory_with(&self, peer: &Member) -> bool {
        peer.memory_domain == self.identity.member.memory_domain
    }

    #[inline]
    pub fn is_threads(&self) -> bool {
        matches!(self.network, Network::Threads(_))
    }
}
