use std::fmt;
use std::str::FromStr;

use rondel_status::{Result, Status, status};

/// A device's name, or a pattern for one: any part may be left open.
///
/// It parses from `/job:w/replica:0/task:1/device:GPU:0`, from any subset of those parts, from the
/// legacy `/cpu:1` and from `CPU:1`; `*` leaves a part open. Names order by job, replica, task,
/// kind and index, as ranks do.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub struct DeviceName {
    /// The job, such as `worker`.
    pub job: Option<String>,
    /// The replica of the job.
    pub replica: Option<u32>,
    /// The process within the job.
    pub task: Option<u32>,
    /// The kind of device, such as `CPU`.
    pub kind: Option<String>,
    /// The position among the task's devices of that kind.
    pub index: Option<u32>,
}

impl DeviceName {
    /// `/job:<job>/replica:0/task:<task>`, with the device left open.
    pub fn task(job: &str, task: u32) -> Self {
        Self { job: Some(job.into()), replica: Some(0), task: Some(task), kind: None, index: None }
    }

    /// This name with another kind and index.
    #[must_use]
    pub fn with_device(&self, kind: &str, index: u32) -> Self {
        Self { kind: Some(kind.into()), index: Some(index), ..self.clone() }
    }

    /// Whether no part is open.
    pub fn is_full(&self) -> bool {
        self.job.is_some()
            && self.replica.is_some()
            && self.task.is_some()
            && self.kind.is_some()
            && self.index.is_some()
    }

    /// Whether `other` has every part that this name gives.
    pub fn matches(&self, other: &Self) -> bool {
        other.or(self) == *other && self.or(other) == *other
    }

    /// Whether both are in the same process.
    pub fn same_task(&self, other: &Self) -> bool {
        (&self.job, self.replica, self.task) == (&other.job, other.replica, other.task)
    }

    /// This name, with its open parts taken from `fallback`.
    #[must_use]
    pub fn or(&self, fallback: &Self) -> Self {
        Self {
            job: self.job.clone().or_else(|| fallback.job.clone()),
            replica: self.replica.or(fallback.replica),
            task: self.task.or(fallback.task),
            kind: self.kind.clone().or_else(|| fallback.kind.clone()),
            index: self.index.or(fallback.index),
        }
    }

    fn read_part(&mut self, part: &str) -> Option<()> {
        let open_or = |text: &str, valid: fn(char) -> bool| match text {
            "*" => Some(None),
            _ => (text.starts_with(|c: char| c.is_ascii_alphabetic()) && text.chars().all(valid))
                .then(|| Some(text.to_owned())),
        };
        let number = |text: &str| match text {
            "*" => Some(None),
            _ => text.parse().ok().filter(|_| !text.starts_with('+')).map(Some),
        };
        match part.split_once(':')? {
            ("job", job) => {
                self.job = open_or(job, |c| c.is_ascii_alphanumeric() || c == '_' || c == '-')?;
            }
            ("replica", replica) => self.replica = number(replica)?,
            ("task", task) => self.task = number(task)?,
            (key, rest) => {
                let legacy = |kind: &str| {
                    kind.eq_ignore_ascii_case("cpu") || kind.eq_ignore_ascii_case("gpu")
                };
                let (kind, index) = match key {
                    "device" => rest.split_once(':').unwrap_or((rest, "*")),
                    _ if legacy(key) => (key, rest),
                    _ => return None,
                };
                let kind = if legacy(kind) { &kind.to_ascii_uppercase() } else { kind };
                self.kind = open_or(kind, |c| c.is_ascii_alphanumeric() || c == '_')?;
                self.index = number(index)?;
            }
        }
        Some(())
    }
}

impl FromStr for DeviceName {
    type Err = Status;

    fn from_str(text: &str) -> Result<Self> {
        let mut name = Self::default();
        for part in text.trim().split('/').filter(|part| !part.is_empty()) {
            name.read_part(part).ok_or_else(|| {
                status!(
                    InvalidArgument,
                    "{text:?} is not a device name like /job:w/task:0/device:CPU:1 (see {part:?})"
                )
            })?;
        }
        Ok(name)
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(job) = &self.job {
            write!(f, "/job:{job}")?;
        }
        if let Some(replica) = &self.replica {
            write!(f, "/replica:{replica}")?;
        }
        if let Some(task) = &self.task {
            write!(f, "/task:{task}")?;
        }
        match (self.kind.as_deref(), self.index) {
            (None, None) => Ok(()),
            (Some(kind), None) => write!(f, "/device:{kind}:*"),
            (kind, Some(index)) => write!(f, "/device:{}:{index}", kind.unwrap_or("*")),
        }
    }
}
