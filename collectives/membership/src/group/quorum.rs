//! Who may go on, and with whom.
//!
//! A member that takes no part in a ballot is one of these.
//!
//! | It is | If | It counts |
//! |---|---|---|
//! | *Absent* | It is silent, or has not come in time. It may be alive, and in a ballot of its own | Against |
//! | *Abstaining* | It has left, or its death was witnessed, before it could vote | For nothing |
//! | *Unaccounted* | It has gone, and may have voted first | Against, if any is absent |
//!
//! A ballot needs more members than count against it. So if two ballots pass, either they share a
//! voter, or all voters of the first have gone.

use std::collections::{BTreeMap, BTreeSet};

use rondel_status::{Result, bail};

use super::Group;
use crate::fault::Departure;
use crate::notice::{Ballot, Report};
use crate::peers::Peers;
use crate::view::{MAX_RANKS, View};

/// The most ranks that a message names.
const MAX_NAMED: usize = 8;

/// The promises of one ballot, by rank.
pub type Reports = BTreeMap<usize, Report>;

impl Group {
    /// Whether a member is neither silent nor gone.
    pub(super) fn is_present(&self, rank: usize, peers: &Peers) -> bool {
        self.departure(rank, peers).is_none()
    }

    pub(super) fn is_gone(&self, rank: usize, peers: &Peers) -> bool {
        matches!(self.departure(rank, peers), Some(Departure::Left | Departure::Lost))
    }

    pub(super) fn has_abstained(&self, rank: usize, peers: &Peers) -> bool {
        match self.left.get(&rank) {
            Some(may_have_voted) => !may_have_voted,
            None => peers.was_death_witnessed(self.node(rank)) && !self.regrouping.contains(&rank),
        }
    }

    /// Fails unless the ranks that `take_part` outnumber those that count against them.
    pub(super) fn check_majority(
        &self,
        take_part: impl Fn(usize) -> bool,
        reports: &Reports,
        peers: &Peers,
    ) -> Result<()> {
        let abstained = BTreeSet::from_iter(reports.values().flat_map(|report| &report.abstained));
        let (taking_part, missing): (Vec<_>, Vec<_>) =
            (0..self.view.size()).partition(|&rank| take_part(rank));
        let (unaccounted, absent): (Vec<_>, Vec<_>) = missing
            .into_iter()
            .filter(|rank| !abstained.contains(rank) && !self.has_abstained(*rank, peers))
            .partition(|&rank| self.is_gone(rank, peers));
        let against = absent.len() + unaccounted.len();
        if absent.is_empty() || taking_part.len() > against {
            return Ok(());
        }

        let names = Vec::from_iter(absent.iter().take(MAX_NAMED).map(|&rank| self.view.name(rank)));
        let more = if absent.len() > MAX_NAMED { " and others" } else { "" };
        bail!(
            Unavailable,
            "{} of {} ranks are no majority, and the rest may go on without them: {}{more} did not \
             come, and may be alive",
            taking_part.len(),
            taking_part.len() + against,
            names.join(", ")
        )
    }

    /// The group that a leader proposes if no rank has voted before: the survivors in their order,
    /// and then the newcomers.
    pub(super) fn successor(&self, ballot: Ballot, reports: &Reports, peers: &Peers) -> View {
        let mut survivors =
            BTreeSet::from_iter(reports.keys().copied().filter(|&it| !self.is_gone(it, peers)));
        while let Some(rank) = least_heard(&survivors, reports, self.rank) {
            survivors.remove(&rank);
        }

        let mut members = Vec::from_iter(survivors.iter().map(|rank| reports[rank].member));
        let mut applicants = Vec::from_iter(reports.values().flat_map(|it| it.applicants.clone()));
        applicants.retain(|applicant| self.view.rank_of(applicant.id).is_none());
        applicants.sort_by_key(|applicant| (applicant.id.rank_in_job(), applicant.id));
        applicants.dedup_by_key(|applicant| applicant.id);
        members.extend(applicants);
        members.truncate(MAX_RANKS);

        let id = self.view.id.derive([u64::MAX, ballot.round.into(), ballot.leader as u64]);
        View { id, members: members.into() }
    }
}

/// The rank that most others of `ranks` cannot hear, if there is any such. Two ranks may both reach
/// the leader and not each other, and a group with both would fail again.
fn least_heard(ranks: &BTreeSet<usize>, reports: &Reports, leader: usize) -> Option<usize> {
    let mut complaints = BTreeMap::<usize, usize>::new();
    for &silent in ranks.iter().flat_map(|rank| &reports[rank].silent) {
        if silent != leader && ranks.contains(&silent) {
            *complaints.entry(silent).or_default() += 1;
        }
    }
    complaints.into_iter().max_by_key(|&(_, count)| count).map(|(rank, _)| rank)
}
