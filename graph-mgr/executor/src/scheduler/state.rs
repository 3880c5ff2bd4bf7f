//! What the threads of a step share under its lock.

use std::collections::VecDeque;

use rondel_device::Done;

use crate::options::Fetched;
use crate::partition::{Arrival, Offload, Partition};
use crate::plan::Plan;

/// A partition, as the scheduler keeps it.
pub(crate) struct Entry {
    /// `None` while a worker owns it.
    pub(super) partition: Option<Box<Partition>>,
    pub(super) is_parked: bool,
    /// The arrivals that its owner has not fetched yet.
    pub(super) inbox: Vec<Arrival>,
}

impl Entry {
    pub(super) fn new(plan: &Plan) -> Self {
        let partition = Some(Box::new(Partition::new(plan)));
        Self { partition, is_parked: false, inbox: Vec::new() }
    }

    /// The partition, before the step starts or after it has ended.
    pub(super) fn unowned(&mut self) -> &mut Partition {
        self.partition.as_mut().expect("workers own partitions only while the step runs")
    }
}

pub(super) enum Job {
    Run(usize),
    Offload(Offload),
}

/// Who learns of the step's end.
#[derive(Default)]
pub(super) enum Caller {
    /// The calling thread is among the workers, or about to look at the state.
    #[default]
    Working,
    /// It spins or sleeps.
    Idle,
    /// It has been woken, and will join the workers.
    Waking,
    /// Nobody waits. The worker that ends the step takes the callback and calls it.
    Detached(Option<Done<Fetched>>),
}

impl Caller {
    /// The callback of a detached step. Only the first to ask gets it.
    pub fn take_callback(&mut self) -> Option<Done<Fetched>> {
        match self {
            Self::Detached(done) => done.take(),
            _ => None,
        }
    }
}

#[derive(Default)]
pub(super) struct State {
    /// By partition. It is empty once the step has ended.
    pub entries: Vec<Entry>,
    /// The partitions from this index on have not started. They are the first jobs.
    first_unstarted: usize,
    pub jobs: VecDeque<Job>,
    /// The number of partitions that have not finished.
    pub unfinished: usize,
    /// The number of threads that work on the step.
    pub workers: usize,
    /// The number of those that are not inside a long kernel.
    pub polling: usize,
    /// The number of pool tasks that will join. They may be late, so nothing that could proceed
    /// without them waits for them.
    pub spawned: usize,
    pub caller: Caller,
    /// Whether the rendezvous has been aborted, so that no partition may park for a slot.
    pub slots_are_aborted: bool,
}

impl State {
    pub fn new(entries: Vec<Entry>) -> Self {
        Self { unfinished: entries.len(), entries, ..Self::default() }
    }

    pub fn waiting_jobs(&self) -> usize {
        self.entries.len().saturating_sub(self.first_unstarted) + self.jobs.len()
    }

    #[inline]
    pub fn next_job(&mut self) -> Option<Job> {
        if self.first_unstarted < self.entries.len() {
            self.first_unstarted += 1;
            return Some(Job::Run(self.first_unstarted - 1));
        }
        self.jobs.pop_front()
    }

    pub fn add_worker(&mut self) {
        self.workers += 1;
        self.polling += 1;
    }

    pub fn remove_worker(&mut self) {
        self.workers -= 1;
        self.polling -= 1;
    }

    /// Takes a queued partition, with its arrivals.
    #[inline]
    pub fn claim(&mut self, index: usize) -> Box<Partition> {
        let mut partition = self.entries[index].partition.take().expect("it is queued only once");
        self.fetch_arrivals(index, &mut partition);
        partition
    }

    /// Takes a partition back from its owner, and queues, parks or finishes it.
    #[inline]
    pub fn release(&mut self, index: usize, partition: Box<Partition>, has_ready_tasks: bool) {
        let entry = &mut self.entries[index];
        let has_arrivals = !entry.inbox.is_empty() || !partition.arrivals.is_empty();
        let must_give_up = self.slots_are_aborted && partition.awaited_slots > 0;
        if has_ready_tasks || has_arrivals || must_give_up {
            self.jobs.push_back(Job::Run(index));
        } else if partition.awaited_completions + partition.awaited_slots > 0 {
            entry.is_parked = true;
        } else {
            self.unfinished -= 1;
        }
        entry.partition = Some(partition);
    }

    #[inline(always)]
    pub fn deliver(&mut self, index: usize, arrival: Arrival) {
        self.entries[index].inbox.push(arrival);
        self.unpark(index);
    }

    #[inline]
    pub fn fetch_arrivals(&mut self, index: usize, partition: &mut Partition) {
        let inbox = &mut self.entries[index].inbox;
        // Neither buffer is freed.
        if partition.arrivals.is_empty() {
            std::mem::swap(inbox, &mut partition.arrivals);
        } else {
            partition.arrivals.append(inbox);
        }
    }

    #[inline]
    pub fn unpark(&mut self, index: usize) {
        if std::mem::take(&mut self.entries[index].is_parked) {
            self.jobs.push_back(Job::Run(index));
        }
    }
}
