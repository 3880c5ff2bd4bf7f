//! Finding out why a call cannot go on. The rank that it waits for is often not the one to blame.

use std::time::Duration;

use rondel_status::{Status, status};

use super::Group;
use crate::Time;
use crate::fault::Fault;
use crate::notice::News;
use crate::peers::Peers;
use crate::progress::Whereabouts;
use crate::stopwatch::Stopwatch;

/// How long a broken data link waits for a notice that says why.
const EXPLANATION: Duration = Duration::from_millis(400);
/// How long a rank has to say where it is.
const ANSWER: Duration = Duration::from_millis(250);

/// A search for the cause. It ends with the group's failure.
#[derive(Debug)]
pub struct Inquiry {
    suspect: usize,
    reason: Reason,
    /// The time since the suspect became one.
    pub stopwatch: Stopwatch,
}

#[derive(Debug)]
enum Reason {
    /// It has closed a data link, perhaps because of a failure whose notice is on its way.
    BrokenLink { otherwise: Status },
    /// A call has passed its deadline. Each rank in `chain` waits for the next, and the last for the
    /// suspect, which has been asked where it is.
    Overdue { timeout: Duration, chain: Vec<usize> },
}

impl Inquiry {
    fn new(suspect: usize, reason: Reason, now: Time) -> Self {
        Self { suspect, reason, stopwatch: Stopwatch::start(now) }
    }

    fn has_asked(&self, rank: usize) -> bool {
        self.suspect == rank && matches!(self.reason, Reason::Overdue { .. })
    }

    fn has_expired(&self) -> bool {
        self.stopwatch.elapsed()
            >= match self.reason {
                Reason::BrokenLink { .. } => EXPLANATION,
                Reason::Overdue { .. } => ANSWER,
            }
    }
}

impl Group {
    pub fn link_broke(&mut self, rank: usize, otherwise: Status, peers: &Peers) {
        if self.failure.is_none() {
            self.inquiry = Some(Inquiry::new(rank, Reason::BrokenLink { otherwise }, peers.now));
        }
    }

    pub fn timed_out(&mut self, awaited: usize, timeout: Duration, peers: &mut Peers) {
        if self.failure.is_none() {
            self.ask(awaited, vec![self.rank], timeout, peers);
        }
    }

    fn ask(&mut self, suspect: usize, chain: Vec<usize>, timeout: Duration, peers: &mut Peers) {
        self.inquiry = Some(Inquiry::new(suspect, Reason::Overdue { timeout, chain }, peers.now));
        self.watch(suspect, peers);
        self.tell(suspect, News::Where, peers);
    }

    pub(super) fn brief_on_inquiry(&self, rank: usize, peers: &mut Peers) {
        if self.inquiry.as_ref().is_some_and(|inquiry| inquiry.has_asked(rank)) {
            self.tell(rank, News::Where, peers);
        }
    }

    pub(super) fn follow_inquiry(&mut self, from: usize, theirs: Whereabouts, peers: &mut Peers) {
        let inquiry = self.inquiry.take_if(|inquiry| inquiry.has_asked(from));
        let Some(Inquiry { reason: Reason::Overdue { timeout, mut chain }, .. }) = inquiry else {
            return;
        };
        let call = self.progress.read().entered;
        let (finding, is_to_blame) = match theirs.awaited.filter(|&it| it < self.view.size()) {
            // A rank that waits is not to blame, even if it is still in the call before.
            Some(next) if next != from && !chain.contains(&next) => {
                chain.push(from);
                return self.ask(next, chain, timeout, peers);
            }
            Some(_) => ("which is waiting too: a link between the ranks is cut", false),
            None if theirs.entered < call => ("which is alive but has not made this call", true),
            None if theirs.completed < call => ("which is slow in this call", true),
            None => ("which has finished this call: its data is late", false),
        };
        let cause = self.overdue(timeout, from, finding);
        self.fail(if is_to_blame { cause.with_cause(Fault::PeerLate(from)) } else { cause }, peers);
    }

    /// Ends the inquiry if the suspect is known to have gone, or its time is up.
    pub fn review_inquiry(&mut self, peers: &mut Peers) {
        let Some(inquiry @ &Inquiry { suspect, .. }) = self.inquiry.as_ref() else { return };
        let cause = match (self.departure(suspect, peers), &inquiry.reason) {
            (Some(departure), _) => self.view.gone(suspect, departure),
            _ if !inquiry.has_expired() => return,
            (None, Reason::BrokenLink { otherwise }) => otherwise.clone(),
            (None, &Reason::Overdue { timeout, .. }) => {
                let finding = "which does not answer: it is stopped, or its link is cut";
                self.overdue(timeout, suspect, finding).with_cause(Fault::PeerLate(suspect))
            }
        };
        self.fail(cause, peers);
    }

    fn overdue(&self, timeout: Duration, suspect: usize, finding: &str) -> Status {
        let me = self.own_name();
        let suspect = self.view.name(suspect);
        status!(
            DeadlineExceeded,
            "{me} timed out after {timeout:?} waiting for {suspect}, {finding}"
        )
    }
}
