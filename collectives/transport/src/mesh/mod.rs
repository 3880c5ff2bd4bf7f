//! One rank's data links in a group.

#[allow(unsafe_code)]
mod loan;
mod pace;
mod wait;

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rondel_status::{Result, Status, bail, ensure, status};
use rondel_sync::{CancelToken, Deadline};

pub use self::loan::{Loan, ReadOnlyLoan};
use crate::fault::Fault;
use crate::handshake::{Interrupt, encode};
use crate::limits::{DEFAULT_TIMEOUT, check_job_size};
use crate::link::{Link, Stores, Want};
use crate::mailbox::Mailbox;
use crate::node::{DIRECTION_BITS, Membership, Node};
use crate::sys::{self, Waker};
use crate::topology::Topology;

/// The id of the group of all ranks.
const WORLD: u64 = DIRECTION_BITS + 1;

/// The low byte of a head's last word. The rest is the core that the sender is on.
const PLAIN: u64 = 0;
const OFFER: u64 = 1;
const READ_ONLY_OFFER: u64 = 2;

/// What a call is. Every message carries its call's words, and the receiver compares them with its
/// own.
#[derive(Clone, Copy, Debug)]
pub struct Signature {
    /// Equal on ranks whose calls match.
    pub words: [u64; 2],
    /// Puts any rank's words into an error message.
    pub describe: fn([u64; 2]) -> String,
}

/// One rank's links to the other members of a group, for algorithms that all members run in the
/// same order.
///
/// Within a [call](Self::begin), a rank sends and receives messages of up to
/// [`Topology::max_message`] bytes, whose lengths both sides know. A link holds
/// [`DEPTH`](Self::DEPTH) messages, so ranks can all send before they receive. Every wait ends: on
/// data, on the group's failure, or at the call's deadline. Any error fails the group on all ranks.
pub struct Mesh {
    links: Vec<Option<Box<dyn Link>>>,
    mailbox: Mailbox,
    topology: Topology,
    signature: Signature,
    /// Set by the call's first slow wait, so that a fast call never reads the clock.
    deadline: Option<Deadline>,
    /// When a spared call gives up, from its first sight of the failure.
    grace_end: OnceLock<Deadline>,
    timeout: Duration,
    interrupt: Option<Interrupt>,
    pace: pace::Pace,
    mappings: loan::Mappings,
    /// For this rank's own buffer, where peers have read it.
    stores: Stores,
    /// How often each list of members has formed a subgroup.
    subgroups: HashMap<u64, u64>,
    node: Arc<Node>,
}

impl Mesh {
    /// The messages that a link holds in each direction.
    pub const DEPTH: usize = crate::link::DEPTH;

    /// The meshes of `size` ranks in this process, one for each thread.
    pub fn threads(size: usize) -> Result<Vec<Self>> {
        check_job_size(size)?;
        Node::threads(size)?
            .into_iter()
            .map(|node| Self::of_job(node, DEFAULT_TIMEOUT, None))
            .collect()
    }

    pub(crate) fn of_job(
        node: Node,
        timeout: Duration,
        interrupt: Option<Interrupt>,
    ) -> Result<Self> {
        let rank = node.shared.rank;
        let members = (0..node.shared.members.len()).collect();
        Self::new(Arc::new(node), WORLD, rank, members, timeout, interrupt)
    }

    fn new(
        node: Arc<Node>,
        id: u64,
        rank: usize,
        members: Vec<usize>,
        timeout: Duration,
        interrupt: Option<Interrupt>,
    ) -> Result<Self> {
        let shared = node.shared.clone();
        let size = members.len();
        let topology =
            Topology::new(members.iter().map(|&member| shared.members[member].memory_domain));
        let group = Arc::new(Membership {
            id,
            rank,
            members,
            failure: CancelToken::new(),
            waker: Waker::new()?,
            calls_entered: AtomicU64::new(0),
            calls_completed: AtomicU64::new(0),
            calls_spared: AtomicU64::new(0),
            waiting_on: AtomicUsize::new(usize::MAX),
            observer: OnceLock::new(),
        });
        let mut mesh = Self {
            links: (0..size).map(|_| None).collect(),
            pace: pace::Pace::new(&shared, &group.members),
            mailbox: Mailbox::new(shared, group, topology.max_message()),
            topology,
            signature: Signature { words: [0; 2], describe: |_| "the forming of the group".into() },
            deadline: None,
            grace_end: OnceLock::new(),
            timeout,
            interrupt,
            mappings: loan::Mappings::default(),
            stores: Stores::default(),
            subgroups: HashMap::new(),
            node,
        };
        mesh.mailbox.check()?;
        for peer in mesh.topology.watched_by(rank) {
            mesh.dial(peer, |node, peer, limit| node.control_link(peer, limit))?;
        }
        Ok(mesh)
    }

    /// The mesh of some of this group's ranks, numbered as listed. Exactly those ranks call this,
    /// with the same list. It needs no other rank, and works after this group has failed. The first
    /// call on it should be a barrier.
    pub fn subgroup(&mut self, members: &[usize]) -> Result<Self> {
        let mut listed = vec![false; self.size()];
        for &member in members {
            ensure!(
                member < self.size(),
                InvalidArgument,
                "there is no rank {member} in a group of {}",
                self.size()
            );
            ensure!(
                !std::mem::replace(&mut listed[member], true),
                InvalidArgument,
                "rank {member} is listed twice"
            );
        }
        let Some(rank) = members.iter().position(|&member| member == self.rank()) else {
            bail!(InvalidArgument, "rank {} is not among the members {members:?}", self.rank());
        };
        let list =
            sys::digest(&encode(&members.iter().map(|&member| member as u64).collect::<Vec<_>>()));
        let count = self.subgroups.entry(list).and_modify(|count| *count += 1).or_default();
        let id = sys::digest(&encode(&[self.mailbox.group.id, list, *count]));
        let id = (id & !DIRECTION_BITS).max(2 * WORLD);
        let members = members.iter().map(|&member| self.mailbox.group.members[member]).collect();
        Self::new(self.node.clone(), id, rank, members, self.timeout, self.interrupt.clone())
    }

    /// This rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.mailbox.group.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.links.len()
    }

    /// Which ranks share a host. It is the same on every rank.
    #[inline]
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// Whether the ranks are the threads of one process.
    #[inline]
    pub fn is_threads(&self) -> bool {
        self.mailbox.node.is_threads()
    }

    /// The group's transfers between two ranks.
    pub fn mailbox(&self) -> &Mailbox {
        &self.mailbox
    }

    /// The limit on each call.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Limits each call, from its first wait.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// What can interrupt a call.
    pub fn interrupt(&self) -> Option<&Interrupt> {
        self.interrupt.as_ref()
    }

    /// Lets calls be interrupted, or not.
    pub fn set_interrupt(&mut self, interrupt: Option<Interrupt>) {
        self.interrupt = interrupt;
    }

    /// Starts the next call, unless the group has failed.
    #[inline]
    pub fn begin(&mut self, signature: Signature) -> Result<()> {
        let calls = &self.mailbox.group.calls_entered;
        calls.store(calls.load(Relaxed) + 1, Relaxed);
        self.signature = signature;
        self.deadline = None;
        self.pace.core = sys::current_core();
        self.mailbox.check()
    }

    /// Notes that the call has completed here. A later failure on this rank then lets slower ranks
    /// complete it too.
    #[inline]
    pub fn end(&mut self) {
        let group = &self.mailbox.group;
        group.calls_completed.store(group.calls_entered.load(Relaxed), Relaxed);
    }

    /// Sends a message, waiting for room if need be.
    #[inline]
    pub fn send(&mut self, to: usize, body: &[u8]) -> Result<()> {
        self.send_tagged(to, PLAIN, body)
    }

    fn send_tagged(&mut self, to: usize, tag: u64, body: &[u8]) -> Result<()> {
        let head = [self.signature.words[0], self.signature.words[1], self.pace.core << 8 | tag];
        self.wait(to, Want { message: false, room: true }, |link| link.try_send(&head, body))
    }

    /// Waits for the next message from a rank, and checks that it belongs to a matching call and
    /// has `len` bytes. It stays in place for [`body`](Self::body) until
    /// [`release`](Self::release).
    pub fn recv(&mut self, from: usize, len: usize) -> Result<()> {
        loop {
            match self.peek(from, len)? {
                (PLAIN, got) if got == len => return Ok(()),
                (PLAIN, got) => {
                    return Err(self.fail(status!(
                        DataLoss,
                        "{} sent {got} bytes, not {len}",
                        self.name(from)
                    )));
                }
                // An offer to lend, which a rank with nothing to lend has not waited for.
                _ => self.release(from),
            }
        }
    }

    /// Returns the next message's tag and length.
    #[inline]
    fn peek(&mut self, from: usize, likely_len: usize) -> Result<(u64, usize)> {
        self.check()?;
        self.wait(from, Want { message: true, room: false }, |link| link.try_recv(likely_len))?;
        match self.link(from).message() {
            ([first, second, last], body) if [first, second] == self.signature.words => {
                let len = body.len();
                self.pace.heard_from(from, last >> 8);
                Ok((last & 0xff, len))
            }
            ([first, second, _], _) => Err(self.mismatch(from, [first, second])),
        }
    }

    /// The body of the message that was received, aligned for every element type.
    ///
    /// # Panics
    /// If no message from that rank is waiting.
    #[inline]
    pub fn body(&self, from: usize) -> &[u8] {
        self.link(from).message().1
    }

    /// Ends the use of the message that was received.
    ///
    /// # Panics
    /// If no message from that rank is waiting.
    #[inline]
    pub fn release(&mut self, from: usize) {
        self.links[from].as_mut().expect("a message is waiting").release();
    }

    /// Fails the group on every rank, naming the current call. Returns the group's first failure.
    #[cold]
    pub fn fail(&self, cause: Status) -> Status {
        let first = self.mailbox.node.abort(&self.mailbox.group, cause.context(self.call()));
        self.mailbox.group.calls_spared.store(0, Relaxed);
        first
    }

    /// How errors name a rank.
    fn name(&self, rank: usize) -> String {
        self.mailbox.group.name(rank)
    }

    #[inline]
    fn link(&self, peer: usize) -> &dyn Link {
        self.links[peer].as_deref().expect("a message is waiting")
    }

    fn call(&self) -> String {
        (self.signature.describe)(self.signature.words)
    }

    #[cold]
    fn mismatch(&self, peer: usize, theirs: [u64; 2]) -> Status {
        let mut calls = [(self.rank(), self.call()), (peer, (self.signature.describe)(theirs))];
        calls.sort();
        let [first, second] =
            calls.map(|(rank, call)| format!("{} called {call}", self.name(rank)));
        let error = status!(InvalidArgument, "the ranks' calls differ: {first}, but {second}");
        let fault = Fault::CallsDiffer(self.rank().min(peer), self.rank().max(peer));
        self.mailbox.node.abort(&self.mailbox.group, error.with_cause(fault))
    }
}

impl Drop for Mesh {
    fn drop(&mut self) {
        self.mailbox.close();
        self.links.clear();
    }
}

impl fmt::Debug for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mesh")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}
