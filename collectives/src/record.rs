//! The record of a rank's recent calls.

use std::collections::VecDeque;
use std::fmt;

use rondel_status::{Result, Status};
use rondel_sync::Mutex;

use rondel_collective_call::Call;

/// The calls that a record keeps.
const LENGTH: usize = 64;

/// How a call ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It has not.
    Running,
    /// Well.
    Done,
    /// With this error.
    Failed(Status),
}

/// One of a rank's recent calls.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallRecord {
    /// Counts this rank's calls on the group, from 1.
    pub number: u64,
    /// The call, such as `all_reduce(f32[1024], Sum)`.
    pub call: String,
    /// How it ended.
    pub outcome: Outcome,
}

impl fmt::Display for CallRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{} {}: ", self.number, self.call)?;
        match &self.outcome {
            Outcome::Running => f.write_str("running"),
            Outcome::Done => f.write_str("done"),
            Outcome::Failed(status) => status.fmt(f),
        }
    }
}

/// Every call writes to it, so it shares no cache line.
#[derive(Default)]
#[repr(align(128))]
pub struct Record(Mutex<VecDeque<(u64, Call, Outcome)>>);

impl Record {
    /// Returns the call's number.
    pub fn begin(&self, call: Call) -> u64 {
        let mut calls = self.0.lock();
        let number = calls.back().map_or(1, |&(number, ..)| number + 1);
        if calls.len() == LENGTH {
            calls.pop_front();
        }
        calls.push_back((number, call, Outcome::Running));
        number
    }

    pub fn end(&self, number: u64, result: Result<(), &Status>) {
        if let Some((.., outcome)) = self.0.lock().iter_mut().rfind(|(known, ..)| *known == number)
        {
            *outcome =
                result.map_or_else(|status| Outcome::Failed(status.clone()), |()| Outcome::Done);
        }
    }

    pub fn read(&self) -> Vec<CallRecord> {
        let calls = self.0.lock().clone();
        calls
            .into_iter()
            .map(|(number, call, outcome)| CallRecord { number, call: call.to_string(), outcome })
            .collect()
    }
}
