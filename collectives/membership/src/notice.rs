//! What processes tell each other.

use rondel_status::{Code, Status};
use serde::{Deserialize, Serialize};

use crate::fault::Fault;
use crate::progress::Whereabouts;
use crate::view::{GroupId, Member, View};

/// A failure's message is cut to this many bytes for the other ranks.
const MAX_MESSAGE: usize = 4000;

/// A message from one machine to another. The driver serialises it as it likes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Notice(pub(crate) Body);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Body {
    Heartbeat,
    /// The sender's process leaves the job.
    Goodbye,
    /// The sender wants to be admitted.
    Apply(Member),
    /// The sender has no group that could admit the receiver.
    Dismiss,
    About(GroupId, News),
}

/// What is said about one group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum News {
    /// The group has failed.
    Abort(Failure),
    /// The sender has left the group for good.
    Leave {
        may_have_voted: bool,
    },
    /// Asks for a `Here`.
    Where,
    Here(Whereabouts),
    /// The sender has begun to regroup, and may vote from now on.
    Regrouping,
    /// The highest ballot that the sender knows of.
    Prepare(Ballot),
    /// The sender will vote in no lower ballot than this.
    Promise(Ballot, Box<Report>),
    /// Asks for a vote.
    Propose(Proposal),
    Vote(Ballot),
    /// The group has been replaced.
    Decided(Proposal),
}

/// A group's first failure.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    code: i32,
    message: String,
    fault: Option<Fault>,
    /// The calls that the rank where it began had completed.
    pub calls_completed: u64,
}

impl Failure {
    pub fn new(cause: &Status, calls_completed: u64) -> Self {
        let message = cause.message();
        Self {
            code: cause.code().number(),
            message: message[..message.floor_char_boundary(MAX_MESSAGE)].into(),
            fault: Fault::of(cause),
            calls_completed,
        }
    }

    pub fn to_status(&self) -> Status {
        let cause =
            Status::new(Code::from_number(self.code).unwrap_or(Code::Unknown), &self.message);
        match self.fault {
            Some(fault) => cause.with_cause(fault),
            None => cause,
        }
    }
}

/// One attempt to agree. Within a round, the later rank wins: it leads only because it has given up
/// on the earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ballot {
    pub round: u32,
    pub leader: usize,
}

/// The group that a ballot puts to the vote.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Proposal {
    pub ballot: Ballot,
    pub view: View,
}

/// What a rank tells a leader along with its promise.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    /// The rank itself, as it can be reached now.
    pub member: Member,
    /// The last proposal for which it voted.
    pub vote: Option<Proposal>,
    /// The ranks that it cannot hear.
    pub silent: Vec<usize>,
    /// The ranks that it knows to have gone without voting.
    pub abstained: Vec<usize>,
    /// The newcomers that have applied to it.
    pub applicants: Vec<Member>,
}
