//! Making links.
//!
//! A *channel* names a link among those between two ranks: [`CONTROL`], or a group's id. Either end
//! dials when it first needs the link. If both do at once, the lower rank's call stands.

use std::sync::atomic::Ordering;

use rondel_status::status;

use super::protocol::CONTROL;
use super::state::{Channel, Network, Shared, State};
use crate::handshake::{self, CHECK_INTERVAL, Failure, Hello, Verdict, WaitLimit};
use crate::link::{Link, Pipe};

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
        self.connect(CONTROL, peer, self.control_message, limit)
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
            self.peer(state, peer).silent_ticks = 0;
            self.waker.wake();
        } else {
            state.channels.insert((channel, peer), Channel::Parked(link));
        }
        self.dialled.notify_all();
    }
}
