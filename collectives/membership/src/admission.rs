//! Newcomers, on their way into a group.
//!
//! A newcomer *applies* to any member of a group that is open, its *sponsor*. The sponsor names it
//! in its next promise, so the leader puts it in the next group. The newcomer learns that as any
//! member does that is behind: from the decision, which opens every link to it.

use crate::event::Event;
use crate::notice::Body;
use crate::peers::Peers;
use crate::view::{MAX_RANKS, Member, NodeId, View};

#[derive(Debug, Default)]
pub struct Admission {
    /// The member to which this process has applied, until it is admitted or dismissed.
    sponsor: Option<Member>,
    /// The newcomers that have applied to this process.
    applicants: Vec<Member>,
}

/// A newcomer's side.
impl Admission {
    pub fn apply(&mut self, sponsor: Member, peers: &mut Peers) {
        self.sponsor = Some(sponsor);
        peers.watch(&sponsor);
        self.brief(sponsor.id, peers);
    }

    pub fn brief(&self, node: NodeId, peers: &mut Peers) {
        if self.sponsor.is_some_and(|sponsor| sponsor.id == node) {
            peers.tell(node, Body::Apply(peers.me));
        }
    }

    /// Ends the application. Returns whether there was one.
    pub fn withdraw(&mut self) -> bool {
        self.sponsor.take().is_some()
    }

    pub fn dismissed_by(&mut self, node: NodeId, peers: &mut Peers) {
        if self.sponsor.take_if(|sponsor| sponsor.id == node).is_some() {
            peers.events.push_back(Event::Dismissed);
        }
    }
}

/// A sponsor's side.
impl Admission {
    pub fn add(&mut self, applicant: Member) {
        self.applicants.retain(|known| known.id != applicant.id);
        if self.applicants.len() < MAX_RANKS {
            self.applicants.push(applicant);
        }
    }

    pub fn applicants(&self) -> &[Member] {
        &self.applicants
    }

    pub fn admitted_to(&mut self, view: &View) {
        self.applicants.retain(|applicant| view.rank_of(applicant.id).is_none());
    }

    pub fn dismiss_all(&mut self, peers: &mut Peers) {
        for applicant in self.applicants.drain(..) {
            peers.tell(applicant.id, Body::Dismiss);
        }
    }
}

impl Admission {
    /// The processes that matter to either side.
    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.sponsor.iter().chain(&self.applicants)
    }

    /// Ends the applications whose other side is silent or has gone.
    pub fn review(&mut self, peers: &mut Peers) {
        if let Some(sponsor) = self.sponsor.filter(|it| peers.departure(it.id).is_some()) {
            self.dismissed_by(sponsor.id, peers);
        }
        let is_away = |applicant: &mut Member| peers.departure(applicant.id).is_some();
        for applicant in Vec::from_iter(self.applicants.extract_if(.., is_away)) {
            peers.tell(applicant.id, Body::Dismiss);
        }
    }
}
