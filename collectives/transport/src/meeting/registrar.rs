//! How a running group finds its newcomers.
//!
//! A newcomer does what it would do in a job that forms: as rank 0 it listens at the meeting, and as
//! any other it calls there. So the group does both as well.
//!
//! - The first member on each host listens on the meeting's port, and answers each caller with an
//!   [`Invitation`]. When that member goes, the next takes over.
//! - The first member of all calls at the meeting, and invites a rank 0 that it finds there.
//!
//! Nothing of this runs until the program first asks for newcomers or regroups. So the address is free
//! for any other use in a program that does neither.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rondel_membership::Member;
use rondel_status::{Result, ensure};
use rondel_sync::{Deadline, Mutex};

use super::address::PeerAddress;
use super::endpoint::Endpoint;
use super::frame::{Frame, Invitation};
use crate::acceptor::Acceptor;
use crate::handshake::{self, Credentials, Failure, Hello, Verdict, WaitLimit};
use crate::node::{Group, Shared};

/// The channel in the hello of a member that brings an invitation.
pub const INVITING: u64 = 1;

/// How long a newcomer that has been trying takes to apply once it can. It tries ten times a second.
const TIME_TO_APPLY: Duration = Duration::from_millis(300);

/// The limit on an exchange with one newcomer.
const EXCHANGE: Duration = Duration::from_secs(1);

/// How many newcomers are expected at once.
const CALLERS: usize = 256;

/// What a member needs to receive newcomers.
pub struct Reception {
    pub endpoint: Endpoint,
    /// Those of the job, which a newcomer knows.
    pub credentials: Credentials,
    /// Tells this run from any other of the same job.
    pub run: u64,
    pub address: PeerAddress,
    /// Whether this rank would talk to a newcomer on another host.
    pub allows_tcp: bool,
}

pub struct Registrar {
    service: Arc<Service>,
    /// Empty until it is opened.
    threads: Vec<JoinHandle<()>>,
}

/// What the threads share.
struct Service {
    reception: Reception,
    node: Arc<Shared>,
    is_closing: AtomicBool,
    /// Whether this process listens at the meeting's own address.
    holds_meeting: AtomicBool,
    /// By when the newcomers that waited before the latest change will have applied.
    applications_due: Mutex<Deadline>,
}

impl Registrar {
    pub fn new(reception: Reception, node: Arc<Shared>) -> Self {
        let service = Service {
            reception,
            node,
            is_closing: AtomicBool::new(false),
            holds_meeting: AtomicBool::new(false),
            applications_due: Mutex::new(Deadline::NEVER),
        };
        Self { service: Arc::new(service), threads: Vec::new() }
    }

    /// Starts to receive newcomers for a group and its successors, unless it does already.
    pub fn open(&mut self, group: &Group) -> Result<()> {
        if !self.threads.is_empty() {
            return Ok(());
        }
        let Service { reception, node, .. } = &*self.service;
        // A job that has begun on one host had no use for TCP. It stays there if it cannot listen.
        let needs_listener = reception.allows_tcp
            && reception.endpoint.port().is_some()
            && node.identity.member.tcp.is_none();
        let listen = || reception.address.listen(reception.address.look_up().ok()?).ok();
        node.open(group, needs_listener.then(listen).flatten());

        self.service.expect_applications();
        let jobs = [
            ("rondel-registrar", Service::answer_callers as fn(&Service)),
            ("rondel-inviter", Service::invite),
        ];
        for (name, job) in jobs {
            let service = self.service.clone();
            self.threads
                .push(thread::Builder::new().name(name.into()).spawn(move || job(&service))?);
        }
        Ok(())
    }

    /// Gives the newcomers that could not find this group until just now the time to apply.
    pub fn await_applications(&self) {
        let due = *self.service.applications_due.lock();
        thread::sleep(due.remaining().unwrap_or_default());
    }
}

impl Drop for Registrar {
    fn drop(&mut self) {
        self.service.is_closing.store(true, Relaxed);
        for thread in self.threads.drain(..) {
            _ = thread.join();
        }
    }
}

impl Service {
    fn check(&self) -> Result<()> {
        ensure!(!self.is_closing.load(Relaxed), Cancelled, "the group has been dropped");
        Ok(())
    }

    fn expect_applications(&self) {
        *self.applications_due.lock() = TIME_TO_APPLY.into();
    }

    /// `None` unless this process is the first of those in an open group that are `among` some.
    fn invitation(&self, among: impl Fn(&Member) -> bool) -> Option<Invitation> {
        let (me, members) = self.node.open_group()?;
        members.iter().find(|&member| among(member)).filter(|first| first.id == me.id)?;
        Some(Invitation {
            run: self.reception.run,
            heartbeat_timeout: self.node.identity.heartbeat_timeout,
            sponsor: me,
            members,
            meeting_host: self.reception.address.reached,
        })
    }

    fn answer_callers(&self) {
        let limit = WaitLimit { deadline: Deadline::NEVER, check: &|| self.check() };
        let host = self.node.identity.member.host;
        let mut addresses = None;
        while limit.check().is_ok() {
            if self.invitation(|member| member.host == host).is_some()
                && let Ok(mut acceptor) =
                    self.listen(addresses.get_or_insert_with(|| self.look_up()))
            {
                self.expect_applications();
                while self.answer(&mut acceptor, limit).is_some() {}
                self.holds_meeting.store(false, Relaxed);
            }
            _ = limit.poll(&mut []);
        }
    }

    /// The meeting's addresses, and after them this host's own.
    fn look_up(&self) -> Vec<SocketAddr> {
        let Reception { endpoint, address, .. } = &self.reception;
        let own = SocketAddr::new(address.reached, endpoint.port().unwrap_or(0));
        match endpoint.look_up() {
            Ok(addresses) if addresses.is_empty() => addresses,
            addresses => addresses.into_iter().flatten().chain([own]).collect(),
        }
    }

    fn listen(&self, addresses: &[SocketAddr]) -> std::io::Result<Acceptor> {
        let listener = self.reception.endpoint.listen(addresses)?;
        let holds_meeting = match (addresses.split_last(), listener.local_addr()?.as_socket()) {
            (Some((_own, of_meeting)), Some(bound)) => of_meeting.contains(&bound),
            _ => true,
        };
        self.holds_meeting.store(holds_meeting, Relaxed);
        Acceptor::new(vec![listener], self.reception.credentials.clone(), 0, CALLERS)
    }

    /// Answers those who call within a moment. `None` means that this process admits nobody any more.
    fn answer(&self, acceptor: &mut Acceptor, limit: WaitLimit<'_>) -> Option<()> {
        limit.poll(&mut Vec::from_iter(acceptor.watches())).ok()?;
        let me = self.node.id();
        let invitation = Frame::Invitation(self.invitation(|member| member.id == me)?);
        for request in acceptor.accept() {
            request.answer(&acceptor.credentials, Verdict::Running);
            if request.hello.channel != INVITING {
                _ = invitation
                    .write(&request.socket, WaitLimit { deadline: EXCHANGE.into(), ..limit });
            }
        }
        Some(())
    }

    fn invite(&self) {
        let limit = WaitLimit { deadline: Deadline::NEVER, check: &|| self.check() };
        while limit.check().is_ok() {
            if !self.holds_meeting.load(Relaxed)
                && let Some(invitation) = self.invitation(|_| true)
                && self.visit(invitation, WaitLimit { deadline: EXCHANGE.into(), ..limit }).is_ok()
            {
                self.expect_applications();
            }
            _ = limit.poll(&mut []).and_then(|()| limit.poll(&mut []));
        }
    }

    /// Succeeds if a rank 0 waits at the meeting.
    fn visit(&self, invitation: Invitation, limit: WaitLimit<'_>) -> Result<(), Failure> {
        let socket = self.reception.endpoint.connect(limit)?;
        let hello = Hello { channel: INVITING, ..Hello::default() };
        match handshake::introduce(&socket, &self.reception.credentials, hello, None, limit)? {
            Verdict::Stream => Frame::Invitation(invitation).write(&socket, limit),
            other => Err(Failure::Refused(other)),
        }
    }
}
