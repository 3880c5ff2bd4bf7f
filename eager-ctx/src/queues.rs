//! Async mode: a thread for each device, which runs that device's jobs in order.
//!
//! A job that touches several devices runs on the first one's thread, while the others' wait at a
//! fence. Jobs enter all their queues under one lock, so every queue agrees on their order and
//! fences cannot wait in a circle.

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use rondel_status::{Result, Status, ensure};
use rondel_sync::{Condvar, Deadline, Mutex, MutexGuard};

/// The most jobs in flight. A caller that is further ahead waits.
const MAX_IN_FLIGHT: usize = 1 << 14;

type Job = Box<dyn FnOnce() + Send>;

pub(crate) struct Queues {
    /// By ordinal. A thread starts with its device's first job. It is empty once closed.
    workers: Mutex<Vec<Option<Worker>>>,
    progress: Arc<Progress>,
}

struct Worker {
    jobs: Sender<Job>,
    thread: JoinHandle<()>,
}

#[derive(Default)]
struct Progress {
    tally: Mutex<Tally>,
    changed: Condvar,
}

#[derive(Default)]
struct Tally {
    in_flight: usize,
    first_error: Option<Status>,
}

impl Queues {
    pub fn new(devices: usize) -> Self {
        Self { workers: Mutex::new((0..devices).map(|_| None).collect()), progress: Arc::default() }
    }

    /// Queues `job` behind the earlier work of all `devices`, which are distinct and at least one.
    pub fn push(
        &self,
        devices: &[usize],
        deadline: Deadline,
        job: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<()> {
        self.progress.wait_below(MAX_IN_FLIGHT, deadline)?.in_flight += 1;
        let ticket = Ticket { progress: self.progress.clone(), error: None };

        let mut workers = self.workers.lock();
        ensure!(!workers.is_empty(), Cancelled, "the eager context was dropped");
        for &device in devices {
            if workers[device].is_none() {
                let (jobs, queued) = unbounded::<Job>();
                let thread = thread::Builder::new().name("rondel-eager".into()).spawn(|| {
                    for job in queued {
                        job();
                    }
                })?;
                workers[device] = Some(Worker { jobs, thread });
            }
        }
        let send = |device: usize, job: Job| {
            if let Some(worker) = &workers[device] {
                _ = worker.jobs.send(job);
            }
        };
        let fence = |&device: &usize| {
            let (arrive, arrived) = bounded::<()>(0);
            // The first send meets the job as it starts. The second fails when the job ends and
            // drops the receiver.
            send(device, Box::new(move || _ = (arrive.send(()), arrive.send(()))));
            arrived
        };
        let fences: Vec<Receiver<()>> = devices[1..].iter().map(fence).collect();
        let run = move || {
            for fence in &fences {
                _ = fence.recv();
            }
            ticket.finish(job());
        };
        send(devices[0], Box::new(run));
        Ok(())
    }

    /// Waits for every job, and returns the first error since the last call.
    pub fn sync(&self, deadline: Deadline) -> Result<()> {
        self.progress.wait_below(1, deadline)?.first_error.take().map_or(Ok(()), Err)
    }

    /// Ends the threads once they have gone through their queues.
    pub fn close(&self) {
        let workers = std::mem::take(&mut *self.workers.lock());
        let threads: Vec<_> = workers.into_iter().flatten().map(|worker| worker.thread).collect();
        if threads.iter().all(|handle| handle.thread().id() != thread::current().id()) {
            for handle in threads {
                _ = handle.join();
            }
        }
    }
}

impl Progress {
    fn wait_below(&self, limit: usize, deadline: Deadline) -> Result<MutexGuard<'_, Tally>> {
        let mut tally = self.tally.lock();
        let mut timed_out = false;
        while tally.in_flight >= limit {
            ensure!(
                !timed_out,
                DeadlineExceeded,
                "{} queued ops have not finished",
                tally.in_flight
            );
            (tally, timed_out) = self.changed.wait(tally, deadline);
        }
        Ok(tally)
    }
}

/// Counts a job as in flight until it is dropped.
struct Ticket {
    progress: Arc<Progress>,
    error: Option<Status>,
}

impl Ticket {
    fn finish(mut self, outcome: Result<()>) {
        self.error = outcome.err();
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut tally = self.progress.tally.lock();
        tally.in_flight -= 1;
        tally.first_error = tally.first_error.take().or(self.error.take());
        if tally.in_flight == 0 || tally.in_flight == MAX_IN_FLIGHT / 2 {
            self.progress.changed.notify_all();
        }
    }
}
