//! Agreeing on the group that replaces this one. It is single-decree Paxos among the members.
//!
//! 1. The first member that is present *leads*. It opens a ballot, and each member *promises* once it
//!    regroups too.
//! 2. When every member has promised, has gone or is absent, and they are a [majority](super::quorum),
//!    the leader *proposes*: what an earlier ballot may have decided, or else a new group.
//! 3. When those members have *voted* likewise, that is *decided*. The decision floods as an abort
//!    does, to the ranks that are left out as well.
//!
//! The others only watch the leader, and so it takes a number of messages and of new links that is
//! linear in the group's size.

use std::collections::BTreeSet;
use std::time::Duration;

use rondel_status::{Result, Status, status};

use super::Group;
use super::quorum::Reports;
use crate::Time;
use crate::fault::Departure;
use crate::notice::{Ballot, News, Proposal, Report};
use crate::peers::Peers;
use crate::stopwatch::Stopwatch;
use crate::view::Member;

/// Even a leader whose patience is spent gives the others this long to answer.
const TIME_TO_ANSWER: Duration = Duration::from_millis(500);

/// A rank leaves another's ballot alone for this long, even if it cannot hear that leader. Otherwise
/// two that cannot hear each other would overtake each other for ever.
const TIME_TO_FINISH: Duration = Duration::from_secs(1);

/// Later ranks wait for a leader longer by multiples of this, so that not all take over at once.
const STAGGER: Duration = Duration::from_millis(250);

/// An election ends without a result once this many leaders could have used up their time.
const MAX_LEADERS_AWAITED: u32 = 4;

/// How an election ends for this rank.
#[derive(Debug)]
pub enum Outcome {
    Decided(Proposal),
    GaveUp(Status),
}

#[derive(Debug, Default)]
pub struct Election {
    /// `None` until this rank regroups.
    clock: Option<Clock>,
    /// The highest ballot that it knows of.
    ballot: Option<Ballot>,
    vote: Option<Proposal>,
    role: Role,
    applicants: Vec<Member>,
    decision: Option<Proposal>,
}

#[derive(Clone, Copy, Debug)]
struct Clock {
    stopwatch: Stopwatch,
    /// How long a member may take to come.
    patience: Duration,
    /// What the stopwatch showed when the highest ballot last took a step.
    last_step: Duration,
}

impl Clock {
    fn since_last_step(&self) -> Duration {
        self.stopwatch.elapsed() - self.last_step
    }
}

#[derive(Debug, Default)]
enum Role {
    #[default]
    Following,
    GatheringPromises(Reports),
    GatheringVotes {
        proposal: Proposal,
        reports: Reports,
        votes: BTreeSet<usize>,
    },
}

impl Election {
    pub fn has_begun(&self) -> bool {
        self.clock.is_some()
    }

    pub fn next_timer(&self) -> Option<Time> {
        self.clock.map(|clock| clock.stopwatch.next_reading())
    }

    pub fn read_clock(&mut self, now: Time) {
        if let Some(clock) = &mut self.clock {
            clock.stopwatch.read(now);
        }
    }

    fn note_step(&mut self) {
        if let Some(clock) = &mut self.clock {
            clock.last_step = clock.stopwatch.elapsed();
        }
    }
}

/// What every member does.
impl Group {
    /// Takes part from now on. The members that have not come after `patience` are absent.
    pub fn regroup(&mut self, patience: Duration, applicants: Vec<Member>, peers: &mut Peers) {
        if self.election.has_begun() {
            return;
        }
        self.fail(status!(Aborted, "{} has begun to regroup", self.own_name()), peers);
        let stopwatch = Stopwatch::start(peers.now);
        let patience = patience.max(TIME_TO_ANSWER);
        self.election.clock = Some(Clock { stopwatch, patience, last_step: Duration::ZERO });
        self.election.applicants = applicants;
        self.tell_all(&News::Regrouping, peers);
        self.promise(peers);
    }

    pub(super) fn brief_on_election(&self, rank: usize, peers: &mut Peers) {
        if !self.election.has_begun() {
            return;
        }
        self.tell(rank, News::Regrouping, peers);
        let Some(ballot) = self.election.ballot else { return };
        match &self.election.role {
            Role::Following if ballot.leader == rank => self.promise(peers),
            Role::Following => {}
            Role::GatheringPromises(_) => self.tell(rank, News::Prepare(ballot), peers),
            Role::GatheringVotes { proposal, reports, .. } => {
                if reports.contains_key(&rank) {
                    self.tell(rank, News::Propose(proposal.clone()), peers);
                }
            }
        }
    }

    pub(super) fn prepare(&mut self, from: usize, ballot: Ballot, peers: &mut Peers) {
        match self.election.ballot {
            Some(higher) if higher > ballot => self.tell(from, News::Prepare(higher), peers),
            _ if ballot.leader == self.rank || ballot.leader >= self.view.size() => {}
            _ => {
                self.election.ballot = Some(ballot);
                self.election.role = Role::Following;
                self.election.note_step();
                self.promise(peers);
            }
        }
    }

    fn promise(&self, peers: &mut Peers) {
        if let Some(ballot) = self.election.ballot.filter(|_| self.election.has_begun()) {
            self.tell(ballot.leader, News::Promise(ballot, self.report(peers).into()), peers);
        }
    }

    fn report(&self, peers: &Peers) -> Report {
        let ranks = 0..self.view.size();
        let is_silent =
            |&rank: &usize| matches!(self.departure(rank, peers), Some(Departure::Silent(_)));
        let is_waiting = |applicant: &Member| peers.departure(applicant.id).is_none();
        Report {
            member: peers.me,
            vote: self.election.vote.clone(),
            silent: ranks.clone().filter(is_silent).collect(),
            abstained: ranks.filter(|&rank| self.has_abstained(rank, peers)).collect(),
            applicants: self.election.applicants.iter().copied().filter(is_waiting).collect(),
        }
    }

    pub(super) fn vote(&mut self, from: usize, proposal: Proposal, peers: &mut Peers) {
        let Some(ballot) = self.election.ballot.filter(|_| self.election.has_begun()) else {
            return;
        };
        if proposal.ballot == ballot {
            self.election.vote = Some(proposal);
            self.election.note_step();
            self.tell(from, News::Vote(ballot), peers);
        } else {
            self.tell(from, News::Prepare(ballot), peers);
        }
    }

    pub(super) fn learn(&mut self, decision: Proposal) {
        // A later ballot proposes another group only if all voters of this one have died. Their
        // decision may still be in transit, and it died with them.
        let is_void =
            self.election.vote.as_ref().is_some_and(|vote| {
                vote.ballot > decision.ballot && vote.view.id != decision.view.id
            });
        if !is_void {
            self.election.decision = Some(decision);
        }
    }

    /// Takes every step that is due. Returns the outcome, if there is one.
    pub fn review_election(&mut self, peers: &mut Peers) -> Option<Outcome> {
        if let Some(decision) = self.election.decision.take() {
            return Some(Outcome::Decided(decision));
        }
        let clock = self.election.clock?;
        let waited = clock.stopwatch.elapsed();
        if waited / MAX_LEADERS_AWAITED > self.time_for_a_leader(clock) {
            let cause = status!(DeadlineExceeded, "the ranks did not agree within {waited:?}");
            return Some(Outcome::GaveUp(cause));
        }
        if matches!(self.election.role, Role::Following) && self.should_lead(clock, peers) {
            self.open_ballot(peers);
        }
        let outcome = self.propose_if_due(peers).and_then(|()| self.decide_if_due(peers));
        outcome.map_or_else(|cause| Some(Outcome::GaveUp(cause)), |it| it.map(Outcome::Decided))
    }

    fn time_for_a_leader(&self, clock: Clock) -> Duration {
        clock.patience.saturating_add(TIME_TO_FINISH + STAGGER * (self.rank + 1).ilog2())
    }

    /// Watches the members that could lead before this rank. Returns whether none of them does.
    fn should_lead(&self, clock: Clock, peers: &mut Peers) -> bool {
        let is_overdue = clock.since_last_step() > self.time_for_a_leader(clock);
        if let Some(Ballot { leader, .. }) = self.election.ballot {
            self.watch(leader, peers);
            if self.left.contains_key(&leader) {
                // It has found no majority. The next leaders should not each take as long to see that.
                self.watch_all(peers);
            } else if self.is_present(leader, peers) {
                return is_overdue;
            } else if !self.is_gone(leader, peers) && clock.since_last_step() < TIME_TO_FINISH {
                return false;
            }
        }

        // A whole host may be cut off. Watching twice as many ranks as have gone quiet finds the end of
        // such a run in few steps, where watching one at a time would take a time-out for each.
        let earlier = Vec::from_iter((0..self.rank).filter(|&rank| !self.is_gone(rank, peers)));
        let quiet = earlier.iter().take_while(|&&rank| peers.is_quiet(self.node(rank))).count();
        for &rank in earlier.iter().take(2 * quiet + 1) {
            self.watch(rank, peers);
        }
        if quiet == earlier.len() {
            self.watch_all(peers);
        }
        is_overdue || !earlier.iter().any(|&rank| self.is_present(rank, peers))
    }

    fn watch_all(&self, peers: &mut Peers) {
        for member in self.view.members.iter() {
            peers.watch(member);
        }
    }
}

/// What a leader does.
impl Group {
    fn open_ballot(&mut self, peers: &mut Peers) {
        let round = self.election.ballot.map_or(0, |ballot| ballot.round.saturating_add(1));
        let ballot = Ballot { round, leader: self.rank };
        self.election.ballot = Some(ballot);
        self.election.role = Role::GatheringPromises(Reports::new());
        self.election.note_step();
        self.tell_all(&News::Prepare(ballot), peers);
        self.watch_all(peers);
    }

    pub(super) fn note_promise(&mut self, from: usize, ballot: Ballot, report: Report) {
        if self.election.ballot == Some(ballot)
            && report.member.id == self.node(from)
            && let Role::GatheringPromises(reports) = &mut self.election.role
        {
            reports.insert(from, report);
        }
    }

    fn propose_if_due(&mut self, peers: &mut Peers) -> Result<()> {
        let Election { clock: Some(clock), ballot: Some(ballot), .. } = self.election else {
            return Ok(());
        };
        let Role::GatheringPromises(reports) = &self.election.role else { return Ok(()) };
        let has_promised = |rank| rank == self.rank || reports.contains_key(&rank);
        let is_patient =
            clock.stopwatch.elapsed() < clock.patience || clock.since_last_step() < TIME_TO_ANSWER;
        let is_awaited = |rank| !has_promised(rank) && self.is_present(rank, peers);
        if is_patient && (0..self.view.size()).rev().any(is_awaited) {
            return Ok(());
        }

        let mut reports = reports.clone();
        reports.insert(self.rank, self.report(peers));
        self.check_majority(|rank| reports.contains_key(&rank), &reports, peers)?;
        let votes = reports.values().filter_map(|report| report.vote.as_ref());
        let view = match votes.max_by_key(|vote| vote.ballot) {
            Some(latest) => latest.view.clone(),
            None => self.successor(ballot, &reports, peers),
        };

        let proposal = Proposal { ballot, view };
        for &rank in reports.keys() {
            self.tell(rank, News::Propose(proposal.clone()), peers);
        }
        self.election.vote = Some(proposal.clone());
        self.election.role = Role::GatheringVotes { proposal, reports, votes: [self.rank].into() };
        self.election.note_step();
        Ok(())
    }

    pub(super) fn note_vote(&mut self, from: usize, ballot: Ballot) {
        if let Role::GatheringVotes { proposal, reports, votes } = &mut self.election.role
            && proposal.ballot == ballot
            && reports.contains_key(&from)
        {
            votes.insert(from);
        }
    }

    /// A mere majority of votes would do, but then those voters could all die, and take the decision
    /// with them.
    fn decide_if_due(&self, peers: &Peers) -> Result<Option<Proposal>> {
        let Election { clock: Some(clock), role, .. } = &self.election else { return Ok(None) };
        let Role::GatheringVotes { proposal, reports, votes } = role else { return Ok(None) };
        let is_patient = clock.since_last_step() < clock.patience;
        let is_awaited = |&rank: &usize| !votes.contains(&rank) && self.is_present(rank, peers);
        if is_patient && reports.keys().rev().any(is_awaited) {
            return Ok(None);
        }
        self.check_majority(|rank| votes.contains(&rank), reports, peers)?;
        Ok(Some(proposal.clone()))
    }
}
