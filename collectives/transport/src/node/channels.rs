//! Making links.
//!
//! Either end dials when it first needs a link. If both do at once, the call of the lower id stands.

use std::io::{self, ErrorKind};
use std::sync::atomic::Ordering;
use std::time::Duration;

use rondel_membership::{DialError, Member, NodeId};
use rondel_status::{Result, ensure, status};

use super::control::{CONTROL_MESSAGE, ControlLink};
use super::group::{Group, News};
use super::protocol::{
    CONTROL, Direction, data_channel, group_of, is_for_messages, message_channel,
};
use super::state::{Channel, Network, Shared, State};
use crate::handshake::{self, CHECK_INTERVAL, Failure, Hello, Verdict, WaitLimit};
use crate::link::{Link, Pipe};
use crate::sys;

/// The limit on a dial in the background.
const DIAL_TIMEOUT: Duration = Duration::from_secs(120);

/// A dying process may take a connection and then reset it. It refuses one of the next few.
const DIALS_AFTER_A_RESET: usize = 3;

/// A link that is wanted.
#[derive(Clone, Copy)]
struct Wanted {
    peer: Member,
    channel: u64,
    max_message: usize,
    /// The size of its group, which says how many such links there may be.
    group_size: usize,
}

impl Shared {
    /// Returns a group's data link to a rank, making it if need be.
    pub fn data_link(
        &self,
        group: &Group,
        rank: usize,
        max_message: usize,
        limit: WaitLimit<'_>,
    ) -> Result<Box<dyn Link>, Failure> {
        let peer = group.view.members[rank];
        let channel = data_channel(group.view.id);
        self.connect(Wanted { peer, channel, max_message, group_size: group.view.size() }, limit)?;
        match self.state.lock().channels.insert((channel, peer.id), Channel::Taken) {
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
    pub fn control_link(&self, peer: Member, limit: WaitLimit<'_>) -> Result<(), Failure> {
        let wanted = Wanted { peer, channel: CONTROL, max_message: CONTROL_MESSAGE, group_size: 0 };
        self.connect(wanted, limit)
    }

    /// Makes the link on which this rank sends messages to another. The control link comes first, so
    /// that each will hear when the other goes.
    pub fn message_link(
        &self,
        group: &Group,
        rank: usize,
        max_message: usize,
        check: &dyn Fn() -> Result<()>,
    ) -> Result<(), Failure> {
        let peer = group.view.members[rank];
        let limit = WaitLimit { deadline: DIAL_TIMEOUT.into(), check };
        self.control_link(peer, limit)?;
        let direction =
            if self.shares_memory_with(&peer) { Direction::Both } else { Direction::Outbound };
        let channel = message_channel(group.view.id, self.id(), peer.id, direction);
        self.connect(Wanted { peer, channel, max_message, group_size: group.view.size() }, limit)
    }

    /// The message links to members that either end has made since the last call.
    pub fn take_message_links(&self, group: &Group) -> Vec<(usize, Direction, Box<dyn Link>)> {
        let mut links = Vec::new();
        for (&(id, peer), channel) in &mut self.state.lock().channels {
            let mut directions =
                [Direction::Inbound, Direction::Outbound, Direction::Both].into_iter();
            if matches!(channel, Channel::Parked(_))
                && let Some(direction) =
                    directions.find(|&it| id == message_channel(group.view.id, self.id(), peer, it))
                && let Some(rank) = group.view.rank_of(peer)
                && let Channel::Parked(link) = std::mem::replace(channel, Channel::Taken)
            {
                links.push((rank, direction, link));
            }
        }
        links
    }

    /// Runs `dial` on a short-lived thread. Meanwhile, the silence of `rank` counts against it.
    pub fn spawn_dialler(
        &self,
        group: &Group,
        rank: usize,
        dial: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        let state = &mut *self.state.lock();
        self.drive(state, |machine| machine.watch(group.view.id, rank));
        spawn(state, dial)
    }

    /// Makes a control link in the background, and tells the machine if that fails.
    pub(super) fn dial_control_link(&self, state: &mut State, peer: Member) {
        let Some(shared) = self.this.upgrade().filter(|_| !self.is_stopping()) else { return };
        let dial = move || {
            if let Err(error) = shared.reach(peer) {
                shared.drive(&mut shared.state.lock(), |it| it.dial_failed(peer.id, error));
            }
        };
        if spawn(state, dial).is_err() {
            state.machine.dial_failed(peer.id, DialError::Unreachable);
        }
    }

    fn reach(&self, peer: Member) -> Result<(), DialError> {
        let check = || {
            ensure!(!self.is_stopping(), Cancelled, "this rank leaves the job");
            Ok(())
        };
        let limit = WaitLimit { deadline: DIAL_TIMEOUT.into(), check: &check };
        for _ in 0..=DIALS_AFTER_A_RESET {
            return match self.control_link(peer, limit) {
                Ok(()) => Ok(()),
                Err(Failure::Io(error)) => match error.kind() {
                    ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => continue,
                    ErrorKind::ConnectionRefused => Err(DialError::Refused),
                    _ => Err(DialError::Unreachable),
                },
                // It is leaving, or another process has its address now.
                Err(Failure::Refused(_)) => Err(DialError::Refused),
                Err(Failure::TimedOut | Failure::Fatal(_)) => Err(DialError::Unreachable),
            };
        }
        Err(DialError::Unreachable)
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    /// Returns once the link exists, whoever has made it.
    fn connect(&self, wanted: Wanted, limit: WaitLimit<'_>) -> Result<(), Failure> {
        let key = (wanted.channel, wanted.peer.id);
        let mut state = self.state.lock();
        loop {
            match state.channels.get(&key) {
                Some(Channel::Parked(_) | Channel::Taken) => return Ok(()),
                _ if state.machine.is_gone(wanted.peer.id) => {
                    return Err(Failure::Refused(Verdict::Retired));
                }
                // Its links are forgotten, so a dial could put a second in place of one that the peer
                // has yet to read.
                _ if state.machine.has_ended(group_of(wanted.channel)) => {
                    return Err(Failure::Fatal(status!(Cancelled, "this rank has left the group")));
                }
                Some(Channel::Dialling) => {}
                None => {
                    state.channels.insert(key, Channel::Dialling);
                    drop(state);
                    let dialled = self.dial(wanted, limit);
                    state = self.state.lock();
                    match dialled {
                        Ok(link) => {
                            self.park(&mut state, wanted.channel, wanted.peer.id, link);
                            return Ok(());
                        }
                        // The peer's own call has come through. It may have finished with the link
                        // and left.
                        Err(_)
                            if matches!(
                                state.channels.get(&key),
                                Some(Channel::Parked(_) | Channel::Taken)
                            ) =>
                        {
                            return Ok(());
                        }
                        Err(failure) => {
                            state.channels.remove(&key);
                            self.changed.notify_all();
                            // After a crossing, the peer's call is on its way. Or the peer has yet to
                            // see that an earlier link has ended, and the next dial succeeds.
                            if !matches!(failure, Failure::Refused(Verdict::Crossed)) {
                                return Err(failure);
                            }
                        }
                    }
                }
            }
            drop(self.changed.wait(state, limit.deadline.min(CHECK_INTERVAL.into())));
            let verdict = limit.check();
            state = self.state.lock();
            if !matches!(state.channels.get(&key), Some(Channel::Parked(_) | Channel::Taken)) {
                verdict?;
            }
        }
    }

    fn dial(&self, wanted: Wanted, limit: WaitLimit<'_>) -> Result<Box<dyn Link>, Failure> {
        let Wanted { peer, channel, max_message, group_size } = wanted;
        let credentials = match &self.network {
            Network::Sockets(credentials) => credentials,
            Network::Threads(directory) => {
                let other = directory.get().and_then(|it| it[peer.id.rank_in_job()].upgrade());
                let other = other.ok_or(Failure::Refused(Verdict::Retired))?;
                let [mine, theirs] = Pipe::pair(max_message)?;
                other.admit(channel, self.id(), || Box::new(theirs)).map_err(Failure::Refused)?;
                return Ok(Box::new(mine));
            }
        };
        let near =
            peer.local.filter(|_| self.shares_memory_with(&peer)).and_then(sys::local_address);
        let address = near.or(peer.tcp.map(Into::into)).ok_or_else(|| {
            io::Error::other("it shares no memory with this rank, and has no TCP port")
        })?;
        let hello = Hello {
            from: self.id().0,
            to: peer.id.0,
            size: group_size as u64,
            channel,
            max_message: max_message as u64,
        };
        // A socket holds far more notices than a pipe, and keeps them for a peer that is stopped.
        let may_share_memory = channel != CONTROL;
        handshake::dial(&address, credentials, hello, may_share_memory, limit)
    }

    /// Decides on a peer's call. `welcome` runs under the lock, so its answer precedes any message
    /// on the link.
    pub(super) fn admit(
        &self,
        channel: u64,
        peer: NodeId,
        welcome: impl FnOnce() -> Box<dyn Link>,
    ) -> Result<(), Verdict> {
        let mut state = self.state.lock();
        if self.is_stopping() || state.machine.has_ended(group_of(channel)) {
            return Err(Verdict::Retired);
        }
        match state.channels.get(&(channel, peer)) {
            Some(Channel::Dialling) if peer < self.id() => {}
            Some(_) => return Err(Verdict::Crossed),
            None => {}
        }
        self.park(&mut state, channel, peer, welcome());
        Ok(())
    }

    fn park(&self, state: &mut State, channel: u64, peer: NodeId, link: Box<dyn Link>) {
        if channel == CONTROL {
            state.channels.insert((channel, peer), Channel::Taken);
            state.control_links.insert(peer, ControlLink::new(link));
            self.drive(state, |machine| machine.linked(peer));
            self.waker.wake();
        } else {
            state.channels.insert((channel, peer), Channel::Parked(link));
            if let Some(group) = state.groups.get(&group_of(channel))
                && is_for_messages(channel)
            {
                group.notify(News::Link);
            }
        }
        self.changed.notify_all();
    }
}

fn spawn(state: &mut State, dial: impl FnOnce() + Send + 'static) -> Result<()> {
    state.diallers.retain(|thread| !thread.is_finished());
    state.diallers.push(std::thread::Builder::new().name("rondel-dial".into()).spawn(dial)?);
    Ok(())
}
