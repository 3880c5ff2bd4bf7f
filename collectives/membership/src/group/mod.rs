//! One group, as one of its members sees it.
//!
//! Each member keeps links to its [neighbours]. An abort floods along them, so it
//! reaches all survivors in a logarithmic number of hops. A rank passes an abort on before its own
//! call fails, so the cause is on its way before that rank can exit.

mod blame;
mod election;
mod quorum;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use rondel_status::Status;

use self::blame::Inquiry;
use self::election::Election;
pub use self::election::Outcome;
use crate::Time;
use crate::event::{Event, Membership};
use crate::fault::Departure;
use crate::notice::{Body, Failure, News, Proposal};
use crate::peers::Peers;
use crate::progress::Progress;
use crate::view::{GroupId, NodeId, View, neighbours};

/// How long a [spared](Progress::is_call_spared) call may go on.
const SPARED_FOR: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub struct Group {
    pub view: View,
    rank: usize,
    progress: Arc<Progress>,
    /// The group that this one replaced, and the decision that did so.
    origin: Option<(GroupId, Proposal)>,
    /// Whether it takes newcomers.
    pub is_open: bool,
    failure: Option<Failure>,
    spared_until: Option<Time>,
    /// The ranks that have said that they leave, and whether each may have voted.
    left: BTreeMap<usize, bool>,
    /// The ranks that have said that they regroup.
    regrouping: BTreeSet<usize>,
    inquiry: Option<Inquiry>,
    election: Election,
}

impl Group {
    /// A group with an `origin` makes its own links. The driver makes those of any other.
    pub fn new(
        view: View,
        rank: usize,
        origin: Option<(GroupId, Proposal)>,
        peers: &mut Peers,
    ) -> Self {
        let group = Self {
            view,
            rank,
            progress: Arc::new(Progress::new()),
            origin,
            is_open: false,
            failure: None,
            spared_until: None,
            left: BTreeMap::new(),
            regrouping: BTreeSet::new(),
            inquiry: None,
            election: Election::default(),
        };
        if group.origin.is_some() {
            for node in peers.linked_nodes() {
                group.brief(node, peers);
            }
            for neighbour in neighbours(rank, group.view.size()) {
                group.watch(neighbour, peers);
            }
        }
        group
    }

    pub fn membership(&self) -> Membership {
        Membership { view: self.view.clone(), rank: self.rank, progress: self.progress.clone() }
    }

    /// Tells a peer all that it would have heard about this group if it had always been linked.
    pub fn brief(&self, node: NodeId, peers: &mut Peers) {
        let Some(rank) = self.view.rank_of(node) else { return };
        if let Some((replaced, decision)) = &self.origin {
            peers.tell(node, Body::About(*replaced, News::Decided(decision.clone())));
        }
        if let Some(failure) = &self.failure {
            self.tell(rank, News::Abort(failure.clone()), peers);
        }
        self.brief_on_inquiry(rank, peers);
        self.brief_on_election(rank, peers);
    }

    pub fn receive(&mut self, from: usize, news: News, peers: &mut Peers) {
        match news {
            News::Abort(failure) => self.fail_as(failure.to_status(), failure, peers),
            News::Leave { may_have_voted } => self.note_leave(from, may_have_voted, peers),
            News::Where => self.tell(from, News::Here(self.progress.read()), peers),
            News::Here(whereabouts) => self.follow_inquiry(from, whereabouts, peers),
            News::Regrouping => _ = self.regrouping.insert(from),
            News::Prepare(ballot) => self.prepare(from, ballot, peers),
            News::Promise(ballot, report) => self.note_promise(from, ballot, *report),
            News::Propose(proposal) => self.vote(from, proposal, peers),
            News::Vote(ballot) => self.note_vote(from, ballot),
            News::Decided(decision) => self.learn(decision),
        }
    }

    /// Fails the group on every rank, unless it has failed before.
    pub fn fail(&mut self, cause: Status, peers: &mut Peers) {
        let failure = Failure::new(&cause, self.progress.read().completed);
        self.fail_as(cause, failure, peers);
    }

    fn fail_as(&mut self, cause: Status, failure: Failure, peers: &mut Peers) {
        if self.failure.is_some() {
            return;
        }
        self.progress.spare(failure.calls_completed);
        self.spared_until = Some(peers.now + SPARED_FOR);
        self.inquiry = None;
        self.tell_all(&News::Abort(failure.clone()), peers);
        self.failure = Some(failure);
        peers.events.push_back(Event::Failed(self.view.id, cause));
    }

    /// Fails the group if `node` is a member that has not left it in good order.
    pub fn fail_without(&mut self, node: NodeId, departure: Departure, peers: &mut Peers) {
        if let Some(rank) = self.view.rank_of(node).filter(|rank| !self.left.contains_key(rank)) {
            self.fail(self.view.gone(rank, departure), peers);
        }
    }

    /// Fails the group if any member is known to have gone.
    pub fn check_members(&mut self, peers: &mut Peers) {
        let gone = |rank| Some(self.view.gone(rank, peers.departure(self.node(rank))?));
        if let Some(cause) = (0..self.view.size()).find_map(gone) {
            self.fail(cause, peers);
        }
    }

    /// Unless the rank is known to have gone in another way, it has left the group.
    pub fn link_refused(&mut self, rank: usize, peers: &mut Peers) {
        if self.departure(rank, peers).is_none() && self.failure.is_none() {
            self.note_leave(rank, true, peers);
        }
    }

    fn note_leave(&mut self, rank: usize, may_have_voted: bool, peers: &mut Peers) {
        self.left.insert(rank, may_have_voted);
        peers.events.push_back(Event::Changed(self.view.id));
    }

    pub fn departure(&self, rank: usize, peers: &Peers) -> Option<Departure> {
        if self.left.contains_key(&rank) {
            return Some(Departure::Left);
        }
        peers.departure(self.node(rank))
    }

    /// The path to a peer on another host can be cut while all that peer's links to its neighbours
    /// work. So a call that sleeps on such a peer gets heartbeats along the same path.
    pub fn watch_awaited(&self, peers: &mut Peers) {
        let awaited = self.progress.read().awaited.and_then(|rank| self.view.members.get(rank));
        if let Some(member) = awaited.filter(|it| it.memory_domain != peers.me.memory_domain) {
            peers.watch(member);
        }
    }

    pub fn next_timer(&self) -> Option<Time> {
        let inquiry = self.inquiry.as_ref().map(|inquiry| inquiry.stopwatch.next_reading());
        [self.spared_until, inquiry, self.election.next_timer()].into_iter().flatten().min()
    }

    pub fn fire_timers(&mut self, peers: &mut Peers) {
        if self.spared_until.take_if(|end| *end <= peers.now).is_some() {
            self.progress.stop_sparing();
            peers.events.push_back(Event::Changed(self.view.id));
        }
        if let Some(inquiry) = &mut self.inquiry {
            inquiry.stopwatch.read(peers.now);
        }
        self.election.read_clock(peers.now);
    }

    /// What this rank says when it leaves.
    pub fn farewell(&self) -> News {
        News::Leave { may_have_voted: self.election.has_begun() }
    }

    /// Stops the calls that are still spared, since nothing will once the group is over.
    pub fn end(&self, last_word: &News, peers: &mut Peers) {
        self.progress.stop_sparing();
        self.tell_all(last_word, peers);
    }

    pub fn own_name(&self) -> String {
        self.view.name(self.rank)
    }

    fn node(&self, rank: usize) -> NodeId {
        self.view.members[rank].id
    }

    pub fn watch(&self, rank: usize, peers: &mut Peers) {
        peers.watch(&self.view.members[rank]);
    }

    fn tell(&self, rank: usize, news: News, peers: &mut Peers) {
        peers.tell(self.node(rank), Body::About(self.view.id, news));
    }

    /// Tells every member to which there is a link.
    fn tell_all(&self, news: &News, peers: &mut Peers) {
        for rank in 0..self.view.size() {
            if peers.is_linked(self.node(rank)) {
                self.tell(rank, news.clone(), peers);
            }
        }
    }
}
