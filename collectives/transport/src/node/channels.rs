//! Making links.
//!
//! A *channel* names a link among those between two ranks: their control link, a group's data link,
//! or one of its message links. Either end dials when it first needs the link. If both do at once, the
//! lower rank's call stands.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use rondel_status::{Result, ensure, status};

use super::protocol::{CONTROL, CONTROL_MESSAGE, Direction, group_of, message_channel};
use super::state::{Channel, Departure, Membership, Network, News, Shared, State};
use crate::handshake::{self, CHECK_INTERVAL, Failure, Hello, Verdict, WaitLimit};
use crate::link::{Link, Pipe};

/// A peer that cannot be dialled in the background for this long is lost.
const DIAL_TIMEOUT: Duration = Duration::from_secs(120);

impl Shared {
    /// Returns a group's data link to `peer`, making it if need be.
    pub fn data_link(
        &self,
        group: u64,
        peer: usize,
        max_message: usize,
        limit: WaitLimit<'_>,
    ) -> Result<Box<dyn Link>, Failure> {
        self.connect(group, peer, max_message, limit)?;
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
    pub fn control_link(&self, peer: usize, limit: WaitLimit<'_>) -> Result<(), Failure> {
        self.connect(CONTROL, peer, CONTROL_MESSAGE, limit)
    }

    /// Makes the link on which this rank sends messages to a member. The control link comes first,
    /// so that each will hear when the other goes.
    pub fn message_link(
        &self,
        group: &Membership,
        member: usize,
        max_message: usize,
    ) -> Result<(), Failure> {
        let peer = group.members[member];
        let limit = WaitLimit { deadline: DIAL_TIMEOUT.into(), check: &|| group.failure.check() };
        self.control_link(peer, limit)?;
        let is_local = self.members[peer].memory_domain == self.members[self.rank].memory_domain;
        let direction = if is_local { Direction::Both } else { Direction::Outbound };
        self.connect(
            message_channel(group.id, self.rank, peer, direction),
            peer,
            max_message,
            limit,
        )
    }

    /// The message links to members that either end has made since the last call.
    pub fn take_message_links(&self, group: &Membership) -> Vec<(usize, Direction, Box<dyn Link>)> {
        let mut links = Vec::new();
        for (&(id, peer), channel) in &mut self.state.lock().channels {
            let mut directions =
                [Direction::Inbound, Direction::Outbound, Direction::Both].into_iter();
            if matches!(channel, Channel::Parked(_))
                && let Some(direction) =
                    directions.find(|&it| id == message_channel(group.id, self.rank, peer, it))
                && let Some(member) = group.members.iter().position(|&member| member == peer)
                && let Channel::Parked(link) = std::mem::replace(channel, Channel::Taken)
            {
                links.push((member, direction, link));
            }
        }
        links
    }

    /// Runs `dial` on a short-lived thread. Meanwhile, the silence of `peer` counts against it.
    pub fn spawn_dialler(
        self: &Arc<Self>,
        peer: usize,
        dial: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        let mut state = self.state.lock();
        self.reach(&mut state, peer);
        spawn(&mut state, dial)
    }

    /// Starts to make the control link to a peer in the background, unless it exists.
    pub(super) fn reach(self: &Arc<Self>, state: &mut State, rank: usize) {
        let peer = state.peer(rank);
        if peer.link.is_some() || peer.departure.is_some() || peer.dialling {
            return;
        }
        peer.dialling = true;
        let shared = self.clone();
        let dial = move || {
            let check = || {
                ensure!(!shared.stopping.load(Ordering::Relaxed), Cancelled, "stopping");
                Ok(())
            };
            let limit = WaitLimit { deadline: DIAL_TIMEOUT.into(), check: &check };
            if shared.control_link(rank, limit).is_err() {
                // It may have left in good order. If it died, its neighbours fail its groups.
                shared.depart(&mut shared.state.lock(), rank, Departure::Lost);
            }
        };
        if spawn(state, dial).is_err() {
            self.depart(state, rank, Departure::Lost);
        }
    }

    fn connect(
        &self,
        channel: u64,
        peer: usize,
        max_message: usize,
        limit: WaitLimit<'_>,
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
                    drop(self.dialled.wait(state, limit.deadline.min(CHECK_INTERVAL.into())));
                }
                None => {
                    state.channels.insert(key, Channel::Dialling);
                    drop(state);
                    mine = true;
                    match self.dial(channel, peer, max_message, limit) {
                        Ok(link) => {
                            self.park(&mut self.state.lock(), channel, peer, link);
                            return Ok(());
                        }
                        Err(Failure::Refused(Verdict::Crossed)) => continue,
                        Err(failure) => break failure,
                    }
                }
            }
            if let Err(failure) = limit.check() {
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
        limit: WaitLimit<'_>,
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
                    .filter(|_| member.memory_domain == self.members[self.rank].memory_domain);
                let address = near
                    .or(member.tcp.map(Into::into))
                    .ok_or(Failure::Refused(Verdict::Retired))?;
                let [from, to, size, max_message] =
                    [self.rank, peer, self.members.len(), max_message].map(|n| n as u64);
                handshake::dial(
                    &address,
                    credentials,
                    Hello { from, to, size, channel, max_message },
                    limit,
                )
            }
        }
    }

    /// Decides on a peer's call. `welcome` runs under the lock, so its answer precedes any message
    /// on the link.
    pub(super) fn admit(
        &self,
        channel: u64,
        peer: usize,
        welcome: impl FnOnce() -> Box<dyn Link>,
    ) -> Result<(), Verdict> {
        let mut state = self.state.lock();
        if self.stopping.load(Ordering::Relaxed) || state.retired.contains(&group_of(channel)) {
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
            state.peer(peer).link = Some(link);
            state.peer(peer).silent_ticks = 0;
            self.waker.wake();
        } else {
            state.channels.insert((channel, peer), Channel::Parked(link));
            if let Some(group) = state.groups.get(&group_of(channel))
                && channel != group.id
            {
                group.notify(News::Link);
            }
        }
        self.dialled.notify_all();
    }
}

fn spawn(state: &mut State, dial: impl FnOnce() + Send + 'static) -> Result<()> {
    state.diallers.retain(|thread| !thread.is_finished());
    state.diallers.push(std::thread::Builder::new().name("rondel-dial".into()).spawn(dial)?);
    Ok(())
}
