//! How the processes of a job stop after the same step, whichever of them wants to.

use std::time::{Duration, Instant};

use rondel_status::Result;
use rondel_sync::Deadline;

use crate::processes::Process;

/// A vote costs some tens of microseconds. After steps shorter than this it would show, so one is
/// then taken only for every [`SHORT_STEPS_TO_A_VOTE`].
const SHORT_STEP: Duration = Duration::from_millis(1);
const SHORT_STEPS_TO_A_VOTE: u32 = 32;

pub struct StopVote<'a> {
    process: &'a Process,
    /// How long a vote waits for the others.
    timeout: Option<Duration>,
    /// The steps from the last vote to the next. All processes have the same number.
    interval: u32,
    steps_since: u32,
    last: Instant,
}

impl<'a> StopVote<'a> {
    pub fn new(process: &'a Process, timeout: Option<Duration>) -> Self {
        Self { process, timeout, interval: 1, steps_since: 0, last: Instant::now() }
    }

    /// Every process calls this after every step, with the exit status that it wishes to stop with.
    /// All get the same answer.
    pub fn after_step(&mut self, wish: Option<u8>) -> Result<Option<u8>> {
        if self.process.job().is_none() {
            return Ok(wish);
        }
        self.steps_since += 1;
        if self.steps_since < self.interval {
            return Ok(None);
        }
        let were_short = self.last.elapsed() < SHORT_STEP * self.interval;
        let deadline = self.timeout.map_or(Deadline::NEVER, Deadline::after);
        let votes = self.process.gather([wish.unwrap_or(0).into(), were_short.into()], deadline)?;
        let all_short = votes.iter().all(|&[_, were_short]| were_short == 1);
        self.interval = if all_short { SHORT_STEPS_TO_A_VOTE } else { 1 };
        self.steps_since = 0;
        self.last = Instant::now();
        Ok(votes.iter().map(|&[wish, _]| wish as u8).find(|&wish| wish != 0))
    }
}
