//! The threads that work on one step, and the barrier at its end.
//!
//! | A partition is | Until |
//! |---|---|
//! | *queued* as a job | a worker claims it |
//! | *owned* by that worker, who alone touches it | it is idle, or its turn ends |
//! | *parked* while it awaits outputs, and holds no thread | something arrives, which queues it |
//! | *finished* | the step ends with its last partition |
//!
//! Every such change is made under the one lock of the [`State`], and so is every delivery to an
//! inbox. That is why no wake-up is lost:
//!
//! 1. An owner parks its partition only if the inbox is empty. An arrival either comes before that
//!    look, or finds the partition parked.
//! 2. An abort of the slots unparks every partition, and leaves a flag for those that are owned.
//! 3. A worker is *polling* unless it is inside a long kernel. It takes the lock within
//!    microseconds, and leaves only if there is no job. So a new job wakes nobody while some worker
//!    is polling, and otherwise whoever queued it finds a thread.
//!
//! Only a worker that finds it has much to do brings in others: the waiting caller first, then the
//! pool. Cheap partitions therefore take turns on a single thread.

mod stall;
mod state;
mod worker;

use std::sync::Arc;
use std::time::{Duration, Instant};

use rondel_device::Done;
use rondel_kernel::{Completion, Outputs, Sink, Step};
use rondel_rendezvous::{Message, Subscriber};
use rondel_status::{Result, Status};
use rondel_sync::atomic::{AtomicBool, Ordering::Relaxed};
use rondel_sync::{Condvar, Deadline, Mutex, MutexGuard};
use rondel_tensor::Tensor;

use self::state::{Caller, Entry, State};
use self::worker::Worker;
use crate::flow::Task;
use crate::invocation::Environment;
use crate::options::{Fetched, RunOptions};
use crate::partition::Arrival;
use crate::plan::{NODE_BITS, Plan};
use crate::shared::{Shared, SlotOwner};
use crate::trace::Trace;

/// How long the caller stays awake when it has no job; as long as the pool's threads do.
const SPIN: Duration = Duration::from_micros(200);

/// About what it costs to wake the pool and be woken by it. Tuned on `cargo xtask worker --bench`.
const SHORT_START: Duration = Duration::from_micros(100);

/// How often an idle caller lets the step's other processes know that it is blocked.
const REPORT_EVERY: Duration = Duration::from_millis(50);

/// A completion's token is the partition, the iteration and the node, in 12, 28 and 24 bits.
const ITERATION_BITS: u32 = 28;

/// What the steps of one calling thread use. Different callers write to no memory in common, not
/// even a reference count.
#[repr(align(128))]
pub(crate) struct CallerLocal {
    executor: Shared,
    /// The partitions of finished steps, so that a warm step allocates none.
    spare: Mutex<Vec<Vec<Entry>>>,
    /// For [`RunOptions::start_here_if_short`]. It only steers scheduling, so loom need not see it.
    pub starts_quickly: std::sync::atomic::AtomicBool,
}

impl CallerLocal {
    pub fn new(executor: Shared) -> Self {
        Self { executor, spare: Mutex::default(), starts_quickly: false.into() }
    }

    #[inline(always)]
    fn new_state(&self, feeds: &[Tensor]) -> State {
        let plans = &*self.executor.plans;
        let spare = self.spare.lock().pop();
        let mut entries = spare.unwrap_or_else(|| plans.iter().map(Entry::new).collect());
        for (entry, plan) in entries.iter_mut().zip(plans) {
            entry.unowned().reset(plan, feeds);
        }
        State::new(entries)
    }
}

pub(crate) struct Scheduler {
    step: Arc<Step>,
    local: Arc<CallerLocal>,
    trace: Option<Box<Trace>>,
    state: Mutex<State>,
    /// Whether the step's rendezvous delivers to the slots. It is set before any partition starts.
    is_subscribed: AtomicBool,
    /// Mirrors [`Caller::Idle`], for spinning without the lock.
    caller_is_idle: AtomicBool,
    wake_caller: Condvar,
}

impl Scheduler {
    /// Runs a step, with this thread as its first worker.
    pub fn run(
        local: &Arc<CallerLocal>,
        step: Arc<Step>,
        feeds: &[Tensor],
        options: RunOptions,
    ) -> Result<Fetched> {
        // Until the state is shared, the first job needs no lock.
        let mut state = local.new_state(feeds);
        if state.next_job().is_none() {
            return Ok(Fetched::new());
        }
        state.add_worker();
        let first = state.claim(0);

        let scheduler = Self::new(local, step, options, state);
        let mut worker = Worker::caller(&scheduler);
        let state = worker.run_partition(0, first);
        scheduler.await_end(worker.work(state))
    }

    /// Leaves a step to the pool, unless it may start here.
    pub fn start(
        local: &Arc<CallerLocal>,
        step: Arc<Step>,
        feeds: &[Tensor],
        options: RunOptions,
        done: Done<Fetched>,
    ) {
        let pool = &local.executor.pool;
        let may_start_here =
            options.start_here_if_short && !local.executor.plans.iter().any(Plan::has_loops);
        // As long as a worker is counted, nothing that arrives starts the step early.
        let mut state = local.new_state(feeds);
        state.add_worker();
        let scheduler = Self::new(local, step, options, state);
        let timer = scheduler.step.deadline().instant().map(|deadline| {
            let scheduler = Arc::downgrade(&scheduler);
            pool.spawn_at(deadline, move || {
                if let Some(scheduler) = scheduler.upgrade() {
                    scheduler.time_out();
                }
            })
        });
        let done: Done<Fetched> = match timer {
            Some(timer) => Box::new(move |outcome| {
                drop(timer);
                done(outcome);
            }),
            None => done,
        };
        let mut state = scheduler.state.lock();
        state.caller = Caller::Detached(Some(done));
        state.remove_worker();
        state.spawned += 1;
        drop(state);

        if !may_start_here {
            return pool.spawn(|| scheduler.join());
        }
        let timed = local.clone();
        let join = move || {
            let start = Instant::now();
            scheduler.join();
            timed.starts_quickly.store(start.elapsed() < SHORT_START, Relaxed);
        };
        if local.starts_quickly.load(Relaxed) { join() } else { pool.spawn(join) }
    }

    #[inline(always)]
    fn new(
        local: &Arc<CallerLocal>,
        step: Arc<Step>,
        options: RunOptions,
        state: State,
    ) -> Arc<Self> {
        let scheduler = Arc::new(Self {
            trace: options.collector.map(|collector| Box::new(Trace::new(collector, step.id()))),
            step,
            local: local.clone(),
            state: Mutex::new(state),
            is_subscribed: AtomicBool::new(false),
            caller_is_idle: AtomicBool::new(false),
            wake_caller: Condvar::new(),
        });
        if !local.executor.slot_owners.is_empty() {
            let subscriber = Arc::<Self>::downgrade(&scheduler);
            let rendezvous = scheduler.step.rendezvous();
            let is_subscribed = rendezvous.subscribe(&local.executor.slots, subscriber);
            scheduler.is_subscribed.store(is_subscribed, Relaxed);
        }
        scheduler
    }

    #[inline]
    fn plans(&self) -> &[Plan] {
        &self.local.executor.plans
    }

    fn is_subscribed(&self) -> bool {
        self.is_subscribed.load(Relaxed)
    }

    #[inline(always)]
    fn with_environment<R>(
        self: &Arc<Self>,
        partition: usize,
        work: impl FnOnce(&Environment<'_>) -> R,
    ) -> R {
        work(&Environment {
            plan: &self.plans()[partition],
            partition,
            step: &self.step,
            trace: self.trace.as_deref(),
            completion: &|task| Completion::new(self.clone(), pack_token(partition, task)),
        })
    }

    /// What the caller does once it has no job: it waits, and works whenever it is woken.
    fn await_end<'a>(self: &'a Arc<Self>, mut state: MutexGuard<'a, State>) -> Result<Fetched> {
        let mut deadline = self.step.deadline();
        while state.unfinished > 0 {
            state = self.fail_if_deadlocked(state);
            if state.unfinished > 0 {
                state = self.idle(state, &mut deadline);
                state.add_worker();
                state = Worker::caller(self).work(state);
            }
        }
        self.conclude(state)
    }

    /// Returns when the caller is woken. At `deadline` it cancels the step, and clears that.
    fn idle<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        deadline: &mut Deadline,
    ) -> MutexGuard<'a, State> {
        state.caller = Caller::Idle;
        self.caller_is_idle.store(true, Relaxed);
        drop(state);
        self.step.spin_until(SPIN, || !self.caller_is_idle.load(Relaxed));

        let mut state = self.state.lock();
        while let Caller::Idle = state.caller {
            let next_report =
                if self.reports_blocking() { REPORT_EVERY.into() } else { Deadline::NEVER };
            let timed_out;
            (state, timed_out) = self.wake_caller.wait(state, next_report.min(*deadline));
            if !timed_out {
                continue;
            }
            drop(state);
            if deadline.has_passed() {
                // Cancelled kernels end by themselves.
                self.time_out();
                *deadline = Deadline::NEVER;
            } else {
                self.step.rendezvous().report_blocked(&|| self.deadlock(self.state.lock()));
            }
            state = self.state.lock();
        }
        state.caller = Caller::Working;
        state
    }

    /// What a [spawned](State::spawned) thread does.
    fn join(self: Arc<Self>) {
        let mut state = self.state.lock();
        state.spawned -= 1;
        state.add_worker();
        state = Worker::in_pool(&self).work(state);
        if state.unfinished > 0 {
            return drop(self.fail_if_deadlocked(state));
        }
        if let Some(done) = state.caller.take_callback() {
            let outcome = self.conclude(state);
            // The step is gone by the time its end is known.
            drop(self);
            done(outcome);
        } else if self.mark_caller_woken(&mut state) {
            drop(state);
            self.wake_caller.notify_one();
        }
    }

    /// Gathers the fetches, and keeps the partitions' memory for the next step.
    fn conclude(&self, mut state: MutexGuard<'_, State>) -> Result<Fetched> {
        let mut entries = std::mem::take(&mut state.entries);
        drop(state);
        let mut fetched = Vec::new();
        fetched.resize_with(self.local.executor.fetches, || None);
        let mut gave_up = false;
        for (entry, plan) in entries.iter_mut().zip(self.plans()) {
            // A message may have come after its partition gave up.
            entry.inbox.clear();
            let partition = entry.unowned();
            partition.flow.end(plan);
            while let Some((index, value)) = partition.flow.fetched.pop() {
                fetched[index] = Some(value);
            }
            gave_up |= partition.gave_up;
        }
        self.local.spare.lock().push(entries);
        // A cancellation that came too late to stop anything is no failure.
        if gave_up {
            self.step.cancel_token().check()?;
        }
        Ok(fetched)
    }

    /// How many threads have nothing to do, in this step or any other.
    fn idle_threads(&self) -> usize {
        let pool = &self.local.executor.pool;
        let state = self.state.lock();
        pool.threads().saturating_sub(state.workers + state.waiting_jobs()).min(pool.spare())
    }

    /// Finds threads for the waiting jobs, as far as the pool's size allows, and releases the lock.
    fn find_workers(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        let pool = &self.local.executor.pool;
        let wanted = state.waiting_jobs().min(pool.threads().saturating_sub(state.workers));
        let wakes_caller = wanted > 0 && self.mark_caller_woken(&mut state);
        let coming = state.spawned + usize::from(matches!(state.caller, Caller::Waking));
        let missing = wanted.saturating_sub(coming);
        state.spawned += missing;
        drop(state);
        if wakes_caller {
            self.wake_caller.notify_one();
        }
        for _ in 0..missing {
            let scheduler = self.clone();
            pool.spawn(|| scheduler.join());
        }
    }

    /// Releases the lock after a change from outside the workers, which may have queued a job.
    #[inline]
    fn notify(self: &Arc<Self>, state: MutexGuard<'_, State>) {
        if state.polling == 0 {
            self.find_workers(state);
        }
    }

    /// Returns whether the caller was idle. It must then be notified, after the lock is released.
    fn mark_caller_woken(&self, state: &mut State) -> bool {
        let was_idle = matches!(state.caller, Caller::Idle);
        if was_idle {
            state.caller = Caller::Waking;
            self.caller_is_idle.store(false, Relaxed);
        }
        was_idle
    }
}

impl Sink for Scheduler {
    fn complete(self: Arc<Self>, token: u64, outcome: Result<Outputs>) {
        let (partition, task) = unpack_token(token);
        let mut state = self.state.lock();
        state.deliver(partition, Arrival::Completed(task, outcome));
        self.notify(state);
    }
}

impl Subscriber<Tensor> for Scheduler {
    fn receive(self: Arc<Self>, slot: usize, message: Message<Tensor>) {
        let SlotOwner { partition, node } = self.local.executor.slot_owners[slot];
        let value = (!message.is_dead).then_some(message.value);
        let mut state = self.state.lock();
        // A cancelled step may have ended without it.
        if state.unfinished > 0 {
            state.deliver(partition as usize, Arrival::Received(node, value));
            self.notify(state);
        }
    }

    fn abort(self: Arc<Self>, cause: Status) {
        // The partitions that are unparked below must see the cancellation.
        self.step.cancel_token().cancel(cause);
        let mut state = self.state.lock();
        state.slots_are_aborted = true;
        for index in 0..state.entries.len() {
            state.unpark(index);
        }
        self.notify(state);
    }
}

fn pack_token(partition: usize, task: Task) -> u64 {
    let iteration = (partition as u64) << ITERATION_BITS | u64::from(task.iteration);
    iteration << NODE_BITS | u64::from(task.node)
}

fn unpack_token(token: u64) -> (usize, Task) {
    let field = |shift: u32, bits: u32| (token >> shift) as u32 & ((1 << bits) - 1);
    let task = Task { node: field(0, NODE_BITS), iteration: field(NODE_BITS, ITERATION_BITS) };
    ((token >> (NODE_BITS + ITERATION_BITS)) as usize, task)
}
