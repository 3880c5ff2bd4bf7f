//! One thread's work on a step.

use std::sync::Arc;

use rondel_device::Guest;
use rondel_sync::MutexGuard;

use super::Scheduler;
use super::state::{Job, State};
use crate::invocation::Environment;
use crate::partition::{Offload, Partition, Pause};

/// How many pauses a partition makes before it gives way to others that have no thread.
const PAUSES_IN_A_TURN: u32 = 64;

/// A thread while it works on a step. Its methods take and return the scheduler's lock where they
/// can, which saves releasing and taking it between jobs.
pub(super) struct Worker<'a> {
    scheduler: &'a Arc<Scheduler>,
    thread: Thread<'a>,
}

enum Thread<'a> {
    Pool,
    /// The step's caller. In a tiny step, the pool never learns of it.
    Caller,
    /// The caller, once the pool counts it among its busy threads.
    Guest {
        _presence: Guest<'a>,
    },
}

impl<'a> Worker<'a> {
    pub fn in_pool(scheduler: &'a Arc<Scheduler>) -> Self {
        Self { scheduler, thread: Thread::Pool }
    }

    pub fn caller(scheduler: &'a Arc<Scheduler>) -> Self {
        Self { scheduler, thread: Thread::Caller }
    }

    /// Does jobs until there are none, and then leaves. It must have been
    /// [added](State::add_worker).
    pub fn work(mut self, mut state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        while let Some(job) = state.next_job() {
            state = match job {
                Job::Run(index) => {
                    let partition = state.claim(index);
                    drop(state);
                    self.run_partition(index, partition)
                }
                Job::Offload(offload) => {
                    drop(state);
                    self.run_offload(offload)
                }
            };
        }
        state.remove_worker();
        state
    }

    /// Runs a partition for one turn, and hands it back.
    pub fn run_partition(
        &mut self,
        index: usize,
        mut partition: Box<Partition>,
    ) -> MutexGuard<'a, State> {
        let scheduler = self.scheduler;
        let has_ready_tasks = scheduler
            .with_environment(index, |environment| self.run_turn(environment, &mut partition));
        let mut state = scheduler.state.lock();
        state.release(index, partition, has_ready_tasks);
        state
    }

    /// Returns whether the turn ended before the partition was idle.
    #[inline]
    fn run_turn(&mut self, environment: &Environment<'_>, partition: &mut Partition) -> bool {
        let scheduler = self.scheduler;
        let index = environment.partition;
        if !partition.has_started {
            partition.start(environment, scheduler.is_subscribed());
        }
        for pause in 1..=PAUSES_IN_A_TURN {
            match partition.run_short_tasks(environment, pause == PAUSES_IN_A_TURN) {
                Pause::Idle => return false,
                Pause::Checkpoint => {
                    let mut state = self.check_in();
                    state.fetch_arrivals(index, partition);
                    scheduler.find_workers(state);
                }
                Pause::Long(task) => {
                    let offloads = partition
                        .take_offloads(environment, |taken| taken < scheduler.idle_threads());
                    let long = || partition.run_long_task(environment, task);
                    let ((), mut state) = self.without_polling(offloads, long);
                    state.fetch_arrivals(index, partition);
                }
            }
        }
        partition.end_turn();
        true
    }

    fn run_offload(&mut self, offload: Offload) -> MutexGuard<'a, State> {
        let scheduler = self.scheduler;
        let index = offload.partition;
        let long = || scheduler.with_environment(index, |environment| offload.run(environment));
        let (arrival, mut state) = self.without_polling(Vec::new(), long);
        if let Some(arrival) = arrival {
            state.deliver(index, arrival);
        }
        state
    }

    /// Leaves `offloads` and the waiting jobs to other threads, and does something long.
    fn without_polling<R>(
        &mut self,
        offloads: Vec<Offload>,
        long: impl FnOnce() -> R,
    ) -> (R, MutexGuard<'a, State>) {
        let mut state = self.check_in();
        state.jobs.extend(offloads.into_iter().map(Job::Offload));
        state.polling -= 1;
        self.scheduler.find_workers(state);
        let result = long();
        let mut state = self.scheduler.state.lock();
        state.polling += 1;
        (result, state)
    }

    /// Takes the lock in a step that has proved not to be tiny, which is also when the pool and the
    /// clock are worth a look.
    fn check_in(&mut self) -> MutexGuard<'a, State> {
        let Scheduler { step, local, state, .. } = &**self.scheduler;
        if let Thread::Caller = self.thread {
            self.thread = Thread::Guest { _presence: local.executor.pool.guest() };
        }
        if step.deadline().has_passed() && !step.cancel_token().is_cancelled() {
            self.scheduler.time_out();
        }
        state.lock()
    }
}
