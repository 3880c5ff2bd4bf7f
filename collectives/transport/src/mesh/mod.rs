//! One rank's data links in a group.

#[allow(unsafe_code)]
mod loan;
mod pace;
mod regroup;
mod wait;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rondel_membership::{Fault, GroupId, Progress, View};
use rondel_status::{Result, Status, bail, ensure, status};
use rondel_sync::Deadline;

pub use self::loan::{Loan, ReadOnlyLoan};
use crate::handshake::Interrupt;
use crate::limits::{DEFAULT_TIMEOUT, check_job_size};
use crate::link::{Link, Stores, Want};
use crate::mailbox::Mailbox;
use crate::meeting::{Reception, Registrar};
use crate::node::{Group, Node, inherited};
use crate::sys;
use crate::topology::Topology;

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
/// data, on the group's failure, or at the call's deadline. Any error fails the group on all ranks,
/// and so does not say in which call it came.
pub struct Mesh {
    links: Vec<Option<Box<dyn Link>>>,
    mailbox: Mailbox,
    topology: Topology,
    signature: Signature,
    /// Set by the call's first slow wait, so that a fast call never reads the clock.
    deadline: Option<Deadline>,
    progress: Arc<Progress>,
    timeout: Duration,
    interrupt: Option<Interrupt>,
    pace: pace::Pace,
    mappings: loan::Mappings,
    /// For this rank's own buffer, where peers have read it.
    stores: Stores,
    /// How often each list of members has formed a subgroup.
    subgroups: HashMap<GroupId, u64>,
    /// Whether this process came to a job that was running, and had completed no call in it before
    /// this group.
    is_newcomer: bool,
    /// The job's own group has it, and its successors.
    registrar: Option<Registrar>,
    node: Arc<Node>,
}

impl Mesh {
    /// The messages that a link holds in each direction.
    pub const DEPTH: usize = crate::link::DEPTH;

    /// The meshes of `size` ranks in this process, one for each thread.
    pub fn threads(size: usize) -> Result<Vec<Self>> {
        check_job_size(size)?;
        let (nodes, view) = Node::threads(size)?;
        let mesh = |node: Node| {
            let group = node.shared.enter(view.clone())?;
            Self::of_job(node, group, None, DEFAULT_TIMEOUT, None)
        };
        nodes.into_iter().map(mesh).collect()
    }

    pub(crate) fn of_job(
        node: Node,
        group: Arc<Group>,
        reception: Option<Reception>,
        timeout: Duration,
        interrupt: Option<Interrupt>,
    ) -> Result<Self> {
        let is_newcomer = group.view.id != GroupId::JOB;
        let registrar = reception.map(|reception| Registrar::new(reception, node.shared.clone()));
        let mut mesh = Self::new(Arc::new(node), group, timeout, interrupt);
        mesh.is_newcomer = is_newcomer;
        mesh.registrar = registrar;
        if is_newcomer {
            mesh.applicants()?;
        } else {
            mesh.link_to_neighbours()?;
        }
        Ok(mesh)
    }

    fn new(
        node: Arc<Node>,
        group: Arc<Group>,
        timeout: Duration,
        interrupt: Option<Interrupt>,
    ) -> Self {
        let members = &group.view.members;
        let topology = Topology::new(members.iter().map(|member| member.memory_domain as usize));
        Self {
            links: members.iter().map(|_| None).collect(),
            pace: pace::Pace::new(&node.shared.identity, members),
            progress: group.progress.clone(),
            mailbox: Mailbox::new(node.shared.clone(), group, topology.max_message()),
            topology,
            signature: Signature { words: [0; 2], describe: |_| "the forming of the group".into() },
            deadline: None,
            timeout,
            interrupt,
            mappings: loan::Mappings::default(),
            stores: Stores::default(),
            subgroups: HashMap::new(),
            is_newcomer: false,
            registrar: None,
            node,
        }
    }

    fn link_to_neighbours(&mut self) -> Result<()> {
        self.mailbox.check()?;
        for peer in self.topology.watched_by(self.rank()) {
            self.dial(peer, |node, group, limit| {
                node.control_link(group.view.members[peer], limit)
            })?;
        }
        Ok(())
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
        if !members.contains(&self.rank()) {
            bail!(InvalidArgument, "rank {} is not among the members {members:?}", self.rank());
        }
        if self.is_inherited() {
            return Err(inherited());
        }
        let view = &self.mailbox.group.view;
        let list = view.id.derive(members.iter().map(|&member| member as u64));
        let count = self.subgroups.entry(list).and_modify(|count| *count += 1).or_default();
        let members = members.iter().map(|&member| view.members[member]).collect();
        let group = self.node.shared.enter(View { id: list.derive([*count]), members })?;
        let mut mesh = Self::new(self.node.clone(), group, self.timeout, self.interrupt.clone());
        mesh.link_to_neighbours()?;
        Ok(mesh)
    }

    /// Whether this process has been admitted to a job that was running, and has completed no call
    /// in it yet.
    pub fn is_newcomer(&self) -> bool {
        self.is_newcomer && !self.progress.has_completed_a_call()
    }

    fn is_inherited(&self) -> bool {
        self.mailbox.is_inherited()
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
        self.progress.enter_call();
        self.signature = signature;
        self.deadline = None;
        self.pace.core = sys::current_core();
        self.mailbox.check()
    }

    /// Notes that the call has completed here. A later failure on this rank then lets slower ranks
    /// complete it too.
    #[inline]
    pub fn end(&mut self) {
        self.progress.complete_call();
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

    /// Fails the group on every rank, naming this one. Returns the group's first failure.
    #[cold]
    pub fn fail(&self, cause: Status) -> Status {
        let cause = cause.context(format_args!("{} failed", self.name(self.rank())));
        self.give_up(self.mailbox.node.abort(&self.mailbox.group, cause))
    }

    /// Passes on the group's first failure. The current call is not spared from it.
    fn give_up(&self, first: Status) -> Status {
        self.progress.stop_sparing();
        first
    }

    /// How errors name a rank.
    fn name(&self, rank: usize) -> String {
        self.mailbox.group.view.name(rank)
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
        if self.is_inherited() {
            // All that could wait for a thread or reach a peer is kept from being dropped.
            let links = std::mem::take(&mut self.links);
            std::mem::forget((
                links,
                self.registrar.take(),
                self.mailbox.clone(),
                self.node.clone(),
            ));
            return;
        }
        self.registrar = None;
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
