//! The links to other processes, and what they show about them.
//!
//! **The dead.** A link that ends proves nothing, since a network can break one. So the peer is
//! dialled again, and is *dead* only once its host answers that nobody listens there.
//!
//! **The silent.** A stopped process closes no socket, and neither does a cut link. So each process
//! *ticks* [`TICKS_PER_TIMEOUT`] times in a time-out. At each tick it sends a heartbeat on every
//! link, and counts the tick against every peer. A peer whose count passes the limit is *silent*
//! until it speaks again. Since that counts ticks and not seconds, a process that was stopped
//! itself blames nobody when it wakes.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::Time;
use crate::event::Event;
use crate::fault::Departure;
use crate::notice::{Body, Notice};
use crate::view::{Member, NodeId};

const TICKS_PER_TIMEOUT: u32 = 12;

/// A peer that has missed this many ticks is probably on its way to being silent.
const QUIET_TICKS: u32 = 2;

/// The groups of a peer whose link has ended fail this much later. If it merely exited without
/// dropping them, the others can still finish the last call that they shared.
const GRACE: Duration = Duration::from_millis(250);

/// Why a link could not be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DialError {
    /// The peer's host has answered, and the peer is not there.
    Refused,
    /// Anything else. The peer may be alive.
    Unreachable,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Link {
    #[default]
    Down,
    Dialling,
    Up,
    /// The peer has said goodbye.
    Left,
    /// Its process has ended. That was *witnessed* if a working link ended with it, so that all it
    /// ever sent here has been heard.
    Dead {
        was_witnessed: bool,
    },
}

#[derive(Debug, Default)]
struct Peer {
    link: Link,
    /// Where to dial, if this process needs the link.
    address: Option<Member>,
    ticks_unheard: u32,
    /// Whether anything has come on the current link, and it was not silent when it ended.
    has_spoken: bool,
    /// When its groups fail, if its link has ended and has not been made again.
    grace_end: Option<Time>,
}

impl Peer {
    fn is_gone(&self) -> bool {
        matches!(self.link, Link::Left | Link::Dead { .. })
    }

    fn is_silent(&self) -> bool {
        !self.is_gone() && self.ticks_unheard > TICKS_PER_TIMEOUT
    }
}

/// All that lies outside one group: the other processes, the time, and the driver.
#[derive(Debug)]
pub struct Peers {
    pub me: Member,
    pub now: Time,
    pub events: VecDeque<Event>,
    peers: BTreeMap<NodeId, Peer>,
    heartbeat_timeout: Duration,
    next_tick: Time,
}

impl Peers {
    pub fn new(me: Member, heartbeat_timeout: Duration) -> Self {
        Self {
            me,
            now: Time::ZERO,
            events: VecDeque::new(),
            peers: BTreeMap::new(),
            heartbeat_timeout,
            next_tick: heartbeat_timeout / TICKS_PER_TIMEOUT,
        }
    }

    /// Keeps a link to `member` from now on, and counts its silence.
    pub fn watch(&mut self, member: &Member) {
        if member.id == self.me.id {
            return;
        }
        let peer = self.peers.entry(member.id).or_default();
        let is_new = peer.address.replace(*member).is_none();
        if is_new && peer.link == Link::Down {
            peer.link = Link::Dialling;
            self.events.push_back(Event::Dial(*member));
        }
    }

    /// Sends a notice if there is a link. Nothing is queued: a new link is told what it has missed.
    pub fn tell(&mut self, node: NodeId, body: Body) {
        if self.is_linked(node) {
            self.events.push_back(Event::Send(node, Notice(body)));
        }
    }

    pub fn is_linked(&self, node: NodeId) -> bool {
        self.peers.get(&node).is_some_and(|peer| peer.link == Link::Up)
    }

    pub fn linked_nodes(&self) -> Vec<NodeId> {
        self.peers.keys().copied().filter(|&node| self.is_linked(node)).collect()
    }

    pub fn departure(&self, node: NodeId) -> Option<Departure> {
        let peer = self.peers.get(&node)?;
        match peer.link {
            Link::Left => Some(Departure::Left),
            Link::Dead { .. } => Some(Departure::Lost),
            _ => peer.is_silent().then_some(Departure::Silent(self.heartbeat_timeout)),
        }
    }

    pub fn is_quiet(&self, node: NodeId) -> bool {
        self.peers.get(&node).is_some_and(|peer| peer.ticks_unheard >= QUIET_TICKS)
    }

    pub fn was_death_witnessed(&self, node: NodeId) -> bool {
        self.peers.get(&node).is_some_and(|peer| peer.link == Link::Dead { was_witnessed: true })
    }

    /// Notes a new link. Returns whether it is kept.
    pub fn linked(&mut self, node: NodeId) -> bool {
        let peer = self.peers.entry(node).or_default();
        if peer.is_gone() {
            self.events.push_back(Event::Close(node));
            return false;
        }
        *peer = Peer { link: Link::Up, address: peer.address, ..Peer::default() };
        self.tell(node, Body::Heartbeat);
        true
    }

    /// Notes a sign of life. Returns whether it counts, which it does only on a link that is kept.
    pub fn heard(&mut self, node: NodeId) -> bool {
        let Some(peer) = self.peers.get_mut(&node).filter(|peer| peer.link == Link::Up) else {
            return false;
        };
        peer.ticks_unheard = 0;
        peer.has_spoken = true;
        true
    }

    pub fn left(&mut self, node: NodeId) {
        self.peers.entry(node).or_default().link = Link::Left;
        self.events.push_back(Event::Close(node));
    }

    /// Notes that a link has ended without a goodbye. `address` is the peer's, if it still matters.
    pub fn unlinked(&mut self, node: NodeId, address: Option<Member>) {
        let Some(peer) = self.peers.get_mut(&node).filter(|peer| peer.link == Link::Up) else {
            return;
        };
        let Some(address) = address else {
            self.peers.remove(&node);
            return;
        };
        peer.has_spoken &= !peer.is_silent();
        peer.link = Link::Down;
        peer.address = None;
        peer.grace_end = Some(self.now + GRACE);
        self.watch(&address);
    }

    pub fn dial_failed(&mut self, node: NodeId, error: DialError) {
        let Some(peer) = self.peers.get_mut(&node).filter(|peer| peer.link == Link::Dialling)
        else {
            return;
        };
        peer.link = match error {
            DialError::Refused => {
                let is_prompt = peer.grace_end.is_some_and(|end| self.now < end);
                Link::Dead { was_witnessed: peer.has_spoken && is_prompt }
            }
            DialError::Unreachable => Link::Down,
        };
    }

    /// Stops dialling the peers that no longer matter, and forgets those without a link.
    pub fn retain(&mut self, matters: impl Fn(NodeId) -> bool) {
        self.peers.retain(|&node, peer| {
            peer.address.take_if(|_| !matters(node));
            matters(node) || matches!(peer.link, Link::Up | Link::Dialling)
        });
    }

    pub fn next_timer(&self) -> Time {
        self.peers.values().filter_map(|peer| peer.grace_end).fold(self.next_tick, Time::min)
    }

    /// Returns the peers whose grace is over.
    pub fn take_lost(&mut self) -> Vec<(NodeId, Departure)> {
        let is_over = |(&node, peer): (&NodeId, &mut Peer)| {
            peer.grace_end.take_if(|end| *end <= self.now).map(|_| (node, Departure::Lost))
        };
        self.peers.iter_mut().filter_map(is_over).collect()
    }

    /// Ticks if that is due, and then returns the peers that have just become silent.
    pub fn tick(&mut self) -> Option<Vec<(NodeId, Departure)>> {
        if self.now < self.next_tick {
            return None;
        }
        self.next_tick = self.now.saturating_add(self.heartbeat_timeout / TICKS_PER_TIMEOUT);
        let mut silent = Vec::new();
        for (&node, peer) in &mut self.peers {
            match (peer.link, peer.address) {
                // What a silent peer does not read must leave room for what it needs to hear.
                (Link::Up, _) if peer.is_silent() => continue,
                (Link::Up, _) => self.events.push_back(Event::Send(node, Notice(Body::Heartbeat))),
                (Link::Down, Some(address)) => {
                    peer.link = Link::Dialling;
                    self.events.push_back(Event::Dial(address));
                }
                (Link::Dialling, _) => {}
                _ => continue,
            }
            peer.ticks_unheard = peer.ticks_unheard.saturating_add(1);
            if peer.ticks_unheard == TICKS_PER_TIMEOUT + 1 {
                silent.push((node, Departure::Silent(self.heartbeat_timeout)));
            }
        }
        Some(silent)
    }
}
