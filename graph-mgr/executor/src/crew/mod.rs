//! The threads that work on one step, and the barrier at its end.
//!
//! A partition is *queued* as a job, *owned* by a member, *parked* while it waits for mail from
//! deferred kernels, or finished. Mail for a parked partition queues it again, so waiting holds no
//! thread.
//!
//! A member is *attentive* unless it is away in a long kernel. An attentive member looks at the
//! jobs within microseconds, so a new job wakes nobody while there is one. Only a member that finds
//! it has much to do calls for help: the waiting caller first, then the pool. Cheap partitions
//! therefore take turns on a single thread.

mod board;
mod member;

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rondel_device::Done;
use rondel_kernel::{Completion, Outputs, Sink, Step};
use rondel_status::{Code, Result, Status};
use rondel_sync::atomic::{AtomicBool, Ordering::Relaxed};
use rondel_sync::{Condvar, Deadline, Mutex, MutexGuard, Registration};
use rondel_tensor::Tensor;

use self::board::Board;
pub(crate) use self::board::{Mail, Part, Post};
pub(crate) use self::member::Member;
use crate::drive::Partition;
use crate::flow::Task;
use crate::plan::{Action, ITEM_BITS, Plan};
use crate::{Collector, Fetched, Lane, RunOptions};

/// How long the caller stays awake when it has no job; as long as the pool's workers do.
const SPIN: Duration = Duration::from_micros(200);

/// About what it costs to wake the pool and be woken by it. Tuned on `cargo xtask worker --bench`.
const SHORT_START: Duration = Duration::from_micros(100);

/// A token is the partition, the iteration and the item, in 12, 28 and 24 bits.
const ITERATION_BITS: u32 = 28;

/// How often an idle caller lets the step's other processes know that it is blocked.
const REPORT_EVERY: Duration = Duration::from_millis(50);

/// The most nodes that the error of a time-out lists.
const MAX_LISTED: usize = 12;

pub(crate) struct Crew {
    pub step: Arc<Step>,
    pub collector: Option<Arc<Collector>>,
    lane: Arc<Lane>,
    board: Mutex<Board>,
    /// Mirrors `board.caller_is_idle`, for spinning without the lock.
    caller_is_idle: AtomicBool,
    wake_caller: Condvar,
    _cuts_links: Registration,
}

impl Crew {
    /// `prepare` gets the board while that needs no lock.
    #[inline(always)]
    fn new(
        lane: &Arc<Lane>,
        step: Arc<Step>,
        feeds: &[Tensor],
        options: RunOptions,
        prepare: impl FnOnce(&mut Board),
    ) -> Arc<Self> {
        let new_part = |plan| Part {
            state: Some(Box::new(Partition::new(plan))),
            is_parked: false,
            inbox: Vec::new(),
        };
        let spare = lane.spare.lock().pop();
        let mut parts = spare.unwrap_or_else(|| lane.plans.iter().map(new_part).collect());
        let is_traced = options.collector.is_some();
        let uses_links = lane.has_links && !is_traced && !step.has_rendezvous();
        for (part, plan) in parts.iter_mut().zip(&*lane.plans) {
            part.state
                .as_mut()
                .expect("a finished step owns no partition")
                .begin(plan, feeds, is_traced, uses_links);
        }
        let mut board = Board { unfinished: parts.len(), parts, ..Board::default() };
        prepare(&mut board);
        let cancel = uses_links.then(|| step.cancel_token().clone());
        let new = |_cuts_links| Self {
            _cuts_links,
            step,
            collector: options.collector,
            lane: lane.clone(),
            board: Mutex::new(board),
            caller_is_idle: AtomicBool::new(false),
            wake_caller: Condvar::new(),
        };
        let cut_links = |crew: Weak<Self>| move |_| crew.upgrade().iter().for_each(Self::cut_links);
        match cancel {
            Some(cancel) => Arc::new_cyclic(|crew| new(cancel.on_cancel(cut_links(crew.clone())))),
            None => Arc::new(new(Registration::default())), // It takes two atomic operations fewer.
        }
    }

    /// Works on a new step until it ends.
    pub fn run(
        lane: &Arc<Lane>,
        step: Arc<Step>,
        feeds: &[Tensor],
        options: RunOptions,
    ) -> Result<Fetched> {
        let mut first = None;
        let crew = Self::new(lane, step, feeds, options, |board| first = board.claim_first());
        let Some(first) = first else { return Ok(Fetched::new()) };
        crew.stay(Member { crew: &crew, guest: Some(None) }.begin(first))
    }

    /// Waits for the step's end, and helps whenever it is roused.
    fn stay<'a>(self: &'a Arc<Self>, mut board: MutexGuard<'a, Board>) -> Result<Fetched> {
        let mut deadline = self.step.deadline();
        loop {
            if board.unfinished == 0 {
                return self.conclude(board);
            }
            board = self.fail_if_deadlocked(board);
            if board.unfinished == 0 {
                continue;
            }
            board.caller_is_idle = true;
            self.caller_is_idle.store(true, Relaxed);
            drop(board);
            self.step.spin_until(SPIN, || !self.caller_is_idle.load(Relaxed));
            board = self.board.lock();
            while board.caller_is_idle {
                let timed_out;
                let report = if self.is_alone_across_processes() {
                    Deadline::after(REPORT_EVERY)
                } else {
                    Deadline::NEVER
                };
                (board, timed_out) = self.wake_caller.wait(board, deadline.min(report));
                if timed_out && !deadline.has_passed() {
                    drop(board);
                    self.step.rendezvous().report_blocked(&|| self.deadlock(self.board.lock()));
                    board = self.board.lock();
                } else if timed_out {
                    drop(board);
                    self.time_out();
                    (board, deadline) = (self.board.lock(), Deadline::NEVER); // Cancelled kernels end by themselves.
                }
            }
            board.caller_is_coming = false;
            board = Member { crew: self, guest: Some(None) }.work(board);
        }
    }

    /// Leaves a new step to the pool, unless it may start here.
    pub fn start(
        lane: &Arc<Lane>,
        step: Arc<Step>,
        feeds: &[Tensor],
        options: RunOptions,
        done: Done<Fetched>,
    ) {
        let here_if_short = options.start_here_if_short;
        Self::new(lane, step, feeds, options, |_| ()).hand_over(done, here_if_short);
    }

    fn hand_over(self: Arc<Self>, done: Done<Fetched>, here_if_short: bool) {
        let timer = self.step.deadline().instant().map(|when| {
            let crew = Arc::downgrade(&self);
            self.lane
                .pool
                .spawn_at(when, move || crew.upgrade().iter().for_each(|crew| crew.time_out()))
        });
        let mut board = self.board.lock();
        (board.done, board.summoned) = (Some((done, timer)), 1);
        drop(board);
        if !here_if_short || self.lane.plans.iter().any(|plan| plan.frames.len() > 1) {
            return self.summon();
        }
        let lane = self.lane.clone();
        let same_lane = self.lane.clone();
        let join = move || {
            let start = Instant::now();
            self.join();
            same_lane.starts_quickly.store(start.elapsed() < SHORT_START, Relaxed);
        };
        if lane.starts_quickly.load(Relaxed) { join() } else { lane.pool.spawn(join) }
    }

    #[inline]
    pub fn plan(&self, part: usize) -> &Plan {
        &self.lane.plans[part]
    }

    /// How many threads have nothing to do, in this step or any other.
    pub fn idle_threads(&self) -> usize {
        let pool = &self.lane.pool;
        let board = self.board.lock();
        pool.threads().saturating_sub(board.members + board.waiting_jobs()).min(pool.spare())
    }

    pub fn completion(self: &Arc<Self>, part: usize, task: Task) -> Completion {
        let token = ((part as u64) << ITERATION_BITS | u64::from(task.iteration)) << ITEM_BITS
            | u64::from(task.item);
        Completion::new(self.clone(), token)
    }

    /// Finds threads for the waiting jobs, as far as the pool's limit allows, and releases the
    /// lock.
    fn call_for_help(self: &Arc<Self>, mut board: MutexGuard<'_, Board>) {
        let mut wanted =
            board.waiting_jobs().min(self.lane.pool.threads().saturating_sub(board.members));
        let wakes_caller = wanted > 0 && self.rouse_caller(&mut board);
        wanted = wanted.saturating_sub(board.summoned + usize::from(board.caller_is_coming));
        board.summoned += wanted;
        drop(board);
        if wakes_caller {
            self.wake_caller.notify_one();
        }
        (0..wanted).for_each(|_| self.clone().summon());
    }

    /// Wakes the parked partitions of a cancelled step, since the Sends that they are linked to may
    /// never run.
    fn cut_links(self: &Arc<Self>) {
        let mut board = self.board.lock();
        board.links_are_cut = true;
        (0..board.parts.len()).for_each(|part| board.unpark(part));
        if board.attentive == 0 && !board.jobs.is_empty() {
            self.call_for_help(board);
        }
    }

    fn rouse_caller(&self, board: &mut Board) -> bool {
        self.caller_is_idle.store(false, Relaxed);
        board.caller_is_coming |= board.caller_is_idle;
        std::mem::take(&mut board.caller_is_idle)
    }

    fn summon(self: Arc<Self>) {
        self.lane.pool.clone().spawn(|| self.join());
    }

    /// What a summoned thread does.
    fn join(self: Arc<Self>) {
        let mut board = self.board.lock();
        board.summoned -= 1;
        board = Member { crew: &self, guest: None }.work(board);
        if board.unfinished > 0 {
            drop(self.fail_if_deadlocked(board));
            return;
        }
        if let Some((done, _timer)) = board.done.take() {
            let outcome = self.conclude(board);
            drop(self); // The step is gone by the time its end is known.
            done(outcome);
        } else if self.rouse_caller(&mut board) {
            drop(board);
            self.wake_caller.notify_one();
        }
    }

    /// Gathers the fetches, and keeps the partitions' memory for the next step.
    fn conclude(&self, mut board: MutexGuard<'_, Board>) -> Result<Fetched> {
        let mut parts = std::mem::take(&mut board.parts);
        drop(board);
        let mut fetched = Vec::new();
        let mut gave_up = false;
        fetched.resize_with(self.lane.fetches, || None);
        for (part, plan) in parts.iter_mut().zip(&*self.lane.plans) {
            let state = part.state.as_mut().expect("a finished step owns no partition");
            state.flow.end(plan);
            // Linked Sends may have run after their Recvs gave up.
            part.inbox.clear();
            while let Some((index, value)) = state.flow.fetched.pop() {
                fetched[index] = Some(value);
            }
            gave_up |= state.gave_up;
        }
        self.lane.spare.lock().push(parts);
        // A cancellation that came too late to stop anything is no failure.
        if gave_up { self.step.cancel_token().check().map(|()| fetched) } else { Ok(fetched) }
    }

    fn is_alone_across_processes(&self) -> bool {
        self.step.is_alone() && self.step.has_rendezvous() && !self.step.rendezvous().is_local()
    }

    fn fail_if_deadlocked<'a>(&'a self, board: MutexGuard<'a, Board>) -> MutexGuard<'a, Board> {
        if !self.step.is_alone() || self.is_alone_across_processes() || !self.is_blocked(&board) {
            return board;
        }
        if let Some(error) = self.deadlock(board) {
            self.step.cancel_token().cancel(error);
        }
        self.board.lock()
    }

    /// Whether nothing runs, and every kernel that is left waits for another node.
    fn is_blocked(&self, board: &Board) -> bool {
        let states = board.parts.iter().filter_map(|part| part.state.as_ref());
        board.unfinished > 0
            && board.members + board.waiting_jobs() == 0
            && states.map(|state| state.awaited).sum::<usize>() == self.step.blocked_kernels()
    }

    fn deadlock(&self, board: MutexGuard<'_, Board>) -> Option<Status> {
        let has_deadline = self.step.deadline() != Deadline::NEVER;
        let code = if has_deadline { Code::DeadlineExceeded } else { Code::FailedPrecondition };
        let what = "the step can never finish, since nothing is left that could wake its nodes";
        self.is_blocked(&board).then(|| self.explain(board, code, what))
    }

    /// Cancels the step with an error that says what it was waiting for.
    #[cold]
    fn time_out(&self) {
        let what = "the step passed its deadline";
        let error = self.explain(self.board.lock(), Code::DeadlineExceeded, what);
        self.step.cancel_token().cancel(error);
    }

    #[cold]
    fn explain(&self, board: MutexGuard<'_, Board>, code: Code, what: &str) -> Status {
        let mut waits = Vec::new();
        let mut lines = vec![what.to_owned()];
        for (part, plan) in board.parts.iter().zip(&*self.lane.plans) {
            match &part.state {
                Some(state) => {
                    waits.extend(state.flow.deferred(plan).into_iter().map(|wait| (plan, wait)))
                }
                None => lines.push(format!("{} was still computing", plan.device)),
            }
        }
        drop(board);
        for &(plan, (item, position)) in waits.iter().take(MAX_LISTED) {
            let Action::Kernel(kernel) = &plan.items[item as usize].action else {
                unreachable!("only kernels defer")
            };
            let awaited =
                kernel.waits_for(&self.step, position).unwrap_or_else(|| "its kernel".into());
            let node = &plan.labels[item as usize];
            lines.push(format!("{node} on {} was waiting for {awaited}", plan.device));
        }
        if waits.len() > MAX_LISTED {
            lines.push(format!("{} more nodes were waiting", waits.len() - MAX_LISTED));
        }
        Status::new(code, lines.join("\n  "))
    }
}

impl Sink for Crew {
    fn complete(self: Arc<Self>, token: u64, outcome: Result<Outputs>) {
        let field = |shift: u32, bits: u32| (token >> shift) as u32 & ((1 << bits) - 1);
        let task = Task { item: field(0, ITEM_BITS), iteration: field(ITEM_BITS, ITERATION_BITS) };
        let mut board = self.board.lock();
        board.post((token >> (ITEM_BITS + ITERATION_BITS)) as usize, Mail { task, outcome });
        if board.attentive == 0 {
            self.call_for_help(board);
        }
    }
}
