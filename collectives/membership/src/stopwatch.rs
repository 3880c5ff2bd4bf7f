//! Measuring how long this process has waited for others.

use std::time::Duration;

use crate::Time;

const STEP: Duration = Duration::from_millis(50);

/// It stands still while the process does, so one that was stopped finds nobody late when it wakes.
/// For that it is read in short steps, and a longer gap counts as one.
#[derive(Clone, Copy, Debug)]
pub struct Stopwatch {
    elapsed: Duration,
    next_reading: Time,
}

impl Stopwatch {
    pub fn start(now: Time) -> Self {
        Self { elapsed: Duration::ZERO, next_reading: now + STEP }
    }

    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    pub fn next_reading(&self) -> Time {
        self.next_reading
    }

    pub fn read(&mut self, now: Time) {
        if now >= self.next_reading {
            self.elapsed += STEP;
            self.next_reading = now + STEP;
        }
    }
}
