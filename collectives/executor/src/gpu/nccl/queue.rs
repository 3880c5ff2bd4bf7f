//! The collectives that wait for their turn.
//!
//! Proposals are made and heard on the threads that bring them. The worker may be waiting for a
//! process that needs one of them before it can go on.
//!
//! A failure ends a clique, and the processes learn of that at different times. So each counts the
//! *generations* of a clique, and a collective runs in the latest that any of them has reached.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use rondel_nccl::CliqueKey;
use rondel_status::{Result, Status, bail};
use rondel_sync::{Condvar, Deadline, Mutex};
use rondel_tensor::Tensor;

use super::Job;
use super::order::{Order, Stamp};

/// How often running collectives, and the tokens of waiting ones, are polled.
const POLL: Duration = Duration::from_micros(20);

#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    waiting: Order<Job>,
    generations: HashMap<CliqueKey, u64>,
    is_closed: bool,
}

/// What the worker should do next.
pub enum Next {
    Start(Job),
    Fail(Job, Status),
    Poll,
    Exit,
}

impl Queue {
    pub fn push(self: &Arc<Self>, mut job: Job) {
        let circle = job.circle.clone();
        let cancel = job.cancel.clone();
        let mut state = self.state.lock();
        let generation = state.generations.get(&job.clique).copied().unwrap_or(0);
        job.generation = generation;
        let own = state.waiting.propose(circle.process(), circle.others(), job);
        drop(state);
        self.changed.notify_one();

        let proposal = Tensor::from([own.time, own.process, generation]);
        circle.tell("proposal", &proposal, &cancel);
        let queue = self.clone();
        circle.listen("proposal", &proposal, move |theirs| {
            if let Err(cause) = theirs.and_then(|theirs| queue.hear(own.time, &theirs)) {
                cancel.cancel(cause);
            }
        });
    }

    fn hear(&self, own_time: u64, proposal: &Tensor) -> Result<()> {
        let &[time, process, generation] = proposal.as_slice()? else {
            bail!(DataLoss, "a process proposed {proposal} for the order of launches");
        };
        if let Some(job) = self.state.lock().waiting.hear(own_time, Stamp { time, process }) {
            job.generation = job.generation.max(generation);
        }
        self.changed.notify_one();
        Ok(())
    }

    /// Waits briefly, or for as long as there is nothing to watch.
    pub fn next(&self, has_running: bool) -> Next {
        let mut state = self.state.lock();
        if let Some(job) = state.waiting.withdraw(|job| job.cancel.is_cancelled()) {
            let cause = job.cancel.check().expect_err("it is cancelled");
            return Next::Fail(job, cause);
        }
        if let Some(job) = state.waiting.pop() {
            return Next::Start(job);
        }
        let is_idle = state.waiting.is_empty() && !has_running;
        if is_idle && state.is_closed {
            return Next::Exit;
        }
        drop(self.changed.wait(state, if is_idle { Deadline::NEVER } else { POLL.into() }));
        Next::Poll
    }

    /// Moves a clique on to a generation, unless it is past that. Returns the one that it was in.
    pub fn advance(&self, clique: &CliqueKey, generation: u64) -> u64 {
        let mut state = self.state.lock();
        let current = state.generations.entry(clique.clone()).or_default();
        std::mem::replace(current, generation.max(*current))
    }

    pub fn close(&self) {
        self.state.lock().is_closed = true;
        self.changed.notify_one();
    }
}
