//! Finds a step in which every process waits for another, with no I/O.
//!
//! A process is *passive* in a step if it has done its part, or if only a message can wake its
//! nodes. One that has been so for a while sends rank 0 a [`Report`], with the number of messages
//! that it has sent to and received from each process. The step is deadlocked once every process
//! has reported, some are not done, and both ends of every channel give the same count.
//!
//! The reports are made at different times, which is safe. Suppose that some process woke after its
//! report, and take the first that did. The message that woke it was sent before its sender's
//! report, and channels keep their order, so the sender counted more messages than the receiver.
//! A process that is slow, or has not begun the step, makes no report.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use foldhash::HashMap;
use rondel_collectives::Lane;
use rondel_status::Status;
use rondel_sync::Mutex;

/// A count for each channel between this process and the others.
pub struct Counts(Vec<AtomicU64>);

/// The position in [`Counts`] of one of the two channels that lead to or from `peer`.
fn channel(peer: usize, lane: Lane) -> usize {
    2 * peer + usize::from(lane == Lane::Urgent)
}

impl Counts {
    pub fn new(processes: usize) -> Self {
        Self((0..2 * processes).map(|_| AtomicU64::new(0)).collect())
    }

    pub fn add(&self, peer: usize, lane: Lane) {
        self.0[channel(peer, lane)].fetch_add(1, SeqCst);
    }

    pub fn read(&self) -> Vec<u64> {
        self.0.iter().map(|count| count.load(SeqCst)).collect()
    }
}

/// What a passive process tells rank 0.
#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    /// The messages that had been acted on before the process was seen to be passive.
    pub received: Vec<u64>,
    /// The messages that had been sent after that.
    pub sent: Vec<u64>,
    /// The error that lists its waiting nodes, or `None` if it has done its part.
    pub waits: Option<Status>,
}

/// The latest report of each process in one step. Only rank 0 holds those of the others.
#[derive(Default)]
pub struct Reports(Mutex<HashMap<usize, Report>>);

impl Reports {
    /// Notes a report, and returns whether it differs from that rank's last.
    pub fn note(&self, rank: usize, report: &Report) -> bool {
        self.0.lock().insert(rank, report.clone()).as_ref() != Some(report)
    }

    /// The step's error, if the reports show that the processes `ranks` are deadlocked.
    pub fn deadlock(&self, ranks: &[usize]) -> Option<Status> {
        let reports = self.0.lock();
        let reports: Vec<_> =
            ranks.iter().map(|rank| Some((*rank, reports.get(rank)?))).collect::<Option<_>>()?;
        for &(from, sender) in &reports {
            for &(to, receiver) in &reports {
                for lane in [Lane::Bulk, Lane::Urgent] {
                    let sent = sender.sent.get(channel(to, lane))?;
                    if sent != receiver.received.get(channel(from, lane))? {
                        return None;
                    }
                }
            }
        }
        merge(reports.iter().filter_map(|(_, report)| report.waits.as_ref()))
    }
}

/// The most processes whose waiting nodes an error lists.
const MAX_LISTED: usize = 8;

/// Joins errors that have the same first line.
fn merge<'a>(mut errors: impl Iterator<Item = &'a Status>) -> Option<Status> {
    let first = errors.next()?;
    let mut message = first.message().to_owned();
    for error in errors.by_ref().take(MAX_LISTED - 1) {
        for line in error.message().lines().skip(1) {
            message.extend(["\n", line]);
        }
    }
    let unlisted = errors.count();
    if unlisted > 0 {
        message += &format!("\n  {unlisted} more processes were waiting");
    }
    Some(Status::new(first.code(), message))
}
