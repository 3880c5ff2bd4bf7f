//! The failures of a receiver, until its owner takes them.

use std::fmt::Write;

use rondel_status::{Result, Status, status};

/// The most failures that are kept until they are taken. Later ones are counted.
const MAX_KEPT: usize = 1024;

/// The most failures that one error spells out. Repeats are only counted.
const MAX_LISTED: usize = 8;

#[derive(Debug, Default)]
pub(crate) struct Failures {
    kept: Vec<Status>,
    /// How many came while `kept` was full.
    overflow: u64,
}

impl Failures {
    pub fn push(&mut self, failure: &Status) {
        if self.kept.len() < MAX_KEPT {
            self.kept.push(failure.clone());
        } else {
            self.overflow += 1;
        }
    }

    /// Each failure in order, and a last one that counts those which were not kept.
    pub fn into_vec(mut self) -> Vec<Status> {
        if self.overflow > 0 {
            let overflow = self.overflow;
            self.kept.push(status!(
                ResourceExhausted,
                "{overflow} more outfeed items failed, beyond the {MAX_KEPT} failures that are kept"
            ));
        }
        self.kept
    }

    /// One error that has the first failure's code, and tells of the others.
    pub fn summary(&self) -> Result<()> {
        let [first, later @ ..] = &self.kept[..] else { return Ok(()) };
        if later.is_empty() {
            return Err(first.clone());
        }
        let mut message = first.message().to_owned();
        let mut listed = vec![first];
        for failure in later {
            if listed.len() < MAX_LISTED && !listed.contains(&failure) {
                listed.push(failure);
                _ = write!(message, "\n  then {failure}");
            }
        }
        let unlisted = (self.kept.len() - listed.len()) as u64 + self.overflow;
        if unlisted > 0 {
            _ = write!(message, "\n  and {unlisted} more outfeed items failed");
        }
        Err(Status::new(first.code(), message).with_cause(first.clone()))
    }
}
