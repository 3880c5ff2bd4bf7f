//! The threads that work on one step, and the barrier at its end.
//!
//! A partition is *queued* as a job, *owned* by a member, *parked* while it waits for mail from deferred kernels, or
//! finished. Mail for a parked partition queues it again, so waiting holds no thread.
//!
//! A member is *attentive* unless it is away in a long kernel. An attentive member looks at the jobs within
//! microseconds, so a new job wakes nobody while there is one. Only a member that finds it has much to do calls for
//! help: the waiting caller first, then the pool. Cheap partitions therefore take turns on a single thread.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rondel_device::{Done, Guest, Timer};
use rondel_kernel::{Completion, Outputs, Sink, Step};
use rondel_status::{Result, status};
use rondel_sync::atomic::{AtomicBool, Ordering::Relaxed};
use rondel_sync::{Condvar, Deadline, Mutex, MutexGuard, Registration};
use rondel_tensor::Tensor;

use crate::call::Offload;
use crate::drive::{Partition, Pause};
use crate::flow::Task;
use crate::plan::{Action, ITEM_BITS, Plan};
use crate::{Collector, Fetched, RunOptions, Shared};

/// How long the caller stays awake when it has no job; as long as the pool's workers do.
const SPIN: Duration = Duration::from_micros(200);

/// A token is the partition, the iteration and the item, in 12, 28 and 24 bits.
const ITERATION_BITS: u32 = 28;

/// The most nodes that the error of a time-out lists.
const MAX_LISTED: usize = 12;

pub(crate) struct Crew {
    pub step: Arc<Step>,
    pub collector: Option<Arc<Collector>>,
    executor: Arc<Shared>,
    board: Mutex<Board>,
    /// Mirrors `board.caller_is_idle`, for spinning without the lock.
    caller_is_idle: AtomicBool,
    wake_caller: Condvar,
    _cuts_links: Registration,
}

/// The result of a deferred kernel or of a linked Recv.
pub(crate) struct Mail {
    pub task: Task,
    pub outcome: Result<Outputs>,
}

/// The mail in the hands of a partition's owner.
#[derive(Default)]
pub(crate) struct Post {
    pub incoming: Vec<Mail>,
    /// Each with the partition that it is for.
    pub outgoing: Vec<(usize, Mail)>,
}

pub(crate) struct Part {
    /// `None` while a member owns it.
    state: Option<Box<Partition>>,
    is_parked: bool,
    inbox: Vec<Mail>,
}

enum Job {
    Drive(usize),
    Offload(Offload),
}

#[derive(Default)]
struct Board {
    parts: Vec<Part>,
    /// The partitions from here on have not started. They are the first jobs.
    unstarted: usize,
    jobs: VecDeque<Job>,
    unfinished: usize,
    members: usize,
    attentive: usize,
    /// Pool tasks that will join. They may be late, so nothing that could proceed without them waits for them.
    summoned: usize,
    caller_is_idle: bool,
    /// Whether the caller has been roused and has not joined yet.
    caller_is_coming: bool,
    /// Whether the step is cancelled, so that no partition may park for a link.
    links_are_cut: bool,
    /// For a step without a caller: whom to tell, and what watches the deadline.
    done: Option<(Done<Fetched>, Option<Timer>)>,
}

impl Board {
    fn waiting_jobs(&self) -> usize {
        self.parts.len().saturating_sub(self.unstarted) + self.jobs.len()
    }

    fn next_job(&mut self) -> Option<Job> {
        if self.unstarted < self.parts.len() {
            self.unstarted += 1;
            return Some(Job::Drive(self.unstarted - 1));
        }
        self.jobs.pop_front()
    }

    fn post(&mut self, part: usize, mail: Mail) {
        self.parts[part].inbox.push(mail);
        self.unpark(part);
    }

    /// Sends a partition's mail, and fetches what has come for it.
    fn exchange(&mut self, part: usize, post: &mut Post) {
        while let Some((to, mail)) = post.outgoing.pop() {
            self.post(to, mail);
        }
        let inbox = &mut self.parts[part].inbox;
        // Neither buffer is freed.
        if post.incoming.is_empty() { std::mem::swap(inbox, &mut post.incoming) } else { post.incoming.append(inbox) }
    }

    fn unpark(&mut self, part: usize) {
        if std::mem::take(&mut self.parts[part].is_parked) {
            self.jobs.push_back(Job::Drive(part));
        }
    }
}

impl Crew {
    pub fn new(executor: &Arc<Shared>, step: Arc<Step>, feeds: &[Tensor], options: RunOptions) -> Arc<Self> {
        let new_part = |plan| Part { state: Some(Box::new(Partition::new(plan))), is_parked: false, inbox: Vec::new() };
        let spare = executor.spare.lock().pop();
        let mut parts = spare.unwrap_or_else(|| executor.plans.iter().map(new_part).collect());
        let is_traced = options.collector.is_some();
        let uses_links = executor.has_links && !is_traced && !step.has_rendezvous();
        for (part, plan) in parts.iter_mut().zip(&executor.plans) {
            part.state.as_mut().expect("a finished step owns no partition").begin(plan, feeds, is_traced, uses_links);
        }
        let cut_links = |crew: Weak<Self>| move |_| crew.upgrade().iter().for_each(Self::cut_links);
        Arc::new_cyclic(|crew| Self {
            _cuts_links: match uses_links {
                true => step.cancel_token().on_cancel(cut_links(crew.clone())),
                false => Registration::default(),
            },
            step,
            collector: options.collector,
            executor: executor.clone(),
            board: Mutex::new(Board { unfinished: parts.len(), parts, ..Board::default() }),
            caller_is_idle: AtomicBool::new(false),
            wake_caller: Condvar::new(),
        })
    }

    /// Works on the step until it ends.
    pub fn run(self: Arc<Self>) -> Result<Fetched> {
        let (mut board, mut deadline) = (self.board.lock(), self.step.deadline());
        loop {
            board.caller_is_coming = false;
            board = Member { crew: &self, guest: Some(None) }.work(board);
            if board.unfinished == 0 {
                return self.conclude(board);
            }
            board.caller_is_idle = true;
            self.caller_is_idle.store(true, Relaxed);
            drop(board);
            self.step.spin_until(SPIN, || !self.caller_is_idle.load(Relaxed));
            board = self.board.lock();
            while board.caller_is_idle {
                let timed_out;
                (board, timed_out) = self.wake_caller.wait(board, deadline);
                if timed_out {
                    drop(board);
                    self.time_out();
                    (board, deadline) = (self.board.lock(), Deadline::NEVER); // Cancelled kernels end by themselves.
                }
            }
        }
    }

    /// Leaves the step to the pool.
    pub fn start(self: Arc<Self>, done: Done<Fetched>) {
        let timer = self.step.deadline().instant().map(|when| {
            let crew = Arc::downgrade(&self);
            self.executor.pool.spawn_at(when, move || crew.upgrade().iter().for_each(|crew| crew.time_out()))
        });
        let mut board = self.board.lock();
        (board.done, board.summoned) = (Some((done, timer)), 1);
        drop(board);
        self.summon();
    }

    #[inline]
    pub fn plan(&self, part: usize) -> &Plan {
        &self.executor.plans[part]
    }

    /// How many threads have nothing to do, in this step or any other.
    pub fn idle_threads(&self) -> usize {
        let (pool, board) = (&self.executor.pool, self.board.lock());
        pool.threads().saturating_sub(board.members + board.waiting_jobs()).min(pool.spare())
    }

    pub fn completion(self: &Arc<Self>, part: usize, task: Task) -> Completion {
        let token = ((part as u64) << ITERATION_BITS | u64::from(task.iteration)) << ITEM_BITS | u64::from(task.item);
        Completion::new(self.clone(), token)
    }

    /// Finds threads for the waiting jobs, as far as the pool's limit allows, and releases the lock.
    fn call_for_help(self: &Arc<Self>, mut board: MutexGuard<'_, Board>) {
        let mut wanted = board.waiting_jobs().min(self.executor.pool.threads().saturating_sub(board.members));
        let wakes_caller = wanted > 0 && self.rouse_caller(&mut board);
        wanted = wanted.saturating_sub(board.summoned + usize::from(board.caller_is_coming));
        board.summoned += wanted;
        drop(board);
        if wakes_caller {
            self.wake_caller.notify_one();
        }
        (0..wanted).for_each(|_| self.clone().summon());
    }

    /// Wakes the parked partitions of a cancelled step, since the Sends that they are linked to may never run.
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
        self.executor.pool.clone().spawn(move || {
            let mut board = self.board.lock();
            board.summoned -= 1;
            board = Member { crew: &self, guest: None }.work(board);
            if board.unfinished > 0 {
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
        });
    }

    /// Gathers the fetches, and keeps the partitions' memory for the next step.
    fn conclude(&self, mut board: MutexGuard<'_, Board>) -> Result<Fetched> {
        let mut parts = std::mem::take(&mut board.parts);
        drop(board);
        let (mut fetched, mut gave_up) = (Vec::new(), false);
        fetched.resize_with(self.executor.fetches, || None);
        for (part, plan) in parts.iter_mut().zip(&self.executor.plans) {
            let state = part.state.as_mut().expect("a finished step owns no partition");
            state.flow.end(plan);
            // Linked Sends may have run after their Recvs gave up.
            part.inbox.clear();
            while let Some((index, value)) = state.flow.fetched.pop() {
                fetched[index] = Some(value);
            }
            gave_up |= state.gave_up;
        }
        self.executor.spare.lock().push(parts);
        // A cancellation that came too late to stop anything is no failure.
        if gave_up { self.step.cancel_token().check().map(|()| fetched) } else { Ok(fetched) }
    }

    /// Cancels the step with an error that says what it was waiting for.
    #[cold]
    fn time_out(&self) {
        let (mut waits, mut running) = (Vec::new(), Vec::new());
        for (part, plan) in self.board.lock().parts.iter().zip(&self.executor.plans) {
            match &part.state {
                Some(state) => waits.extend(state.flow.deferred(plan).into_iter().map(|wait| (plan, wait))),
                None => running.push(format!("{} was still computing", plan.device)),
            }
        }
        let describe = |&(plan, (item, position)): &(&Plan, (u32, _))| {
            let Action::Kernel(kernel) = &plan.items[item as usize].action else { unreachable!("only kernels defer") };
            let awaited = kernel.waits_for(&self.step, position).unwrap_or_else(|| "its kernel".into());
            format!("{} on {} was waiting for {awaited}", plan.labels[item as usize], plan.device)
        };
        let more = (waits.len() > MAX_LISTED).then(|| format!("{} more nodes were waiting", waits.len() - MAX_LISTED));
        let lines = running.into_iter().chain(waits.iter().take(MAX_LISTED).map(describe)).chain(more);
        let details: String = lines.flat_map(|line| ["\n  ".into(), line]).collect();
        self.step.cancel_token().cancel(status!(DeadlineExceeded, "the step passed its deadline{details}"));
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

/// A thread while it works for a crew.
pub(crate) struct Member<'a> {
    pub crew: &'a Arc<Crew>,
    /// `Some` for the caller, who tells the pool of its presence only once it has much to do.
    guest: Option<Option<Guest<'a>>>,
}

impl<'a> Member<'a> {
    /// Does jobs until there are none.
    fn work(mut self, mut board: MutexGuard<'a, Board>) -> MutexGuard<'a, Board> {
        (board.members, board.attentive) = (board.members + 1, board.attentive + 1);
        while let Some(job) = board.next_job() {
            board = match job {
                Job::Drive(part) => self.drive(board, part),
                Job::Offload(offload) => {
                    drop(board);
                    let crew = self.crew;
                    let mail = self.away(Vec::new(), None, || offload.run(crew));
                    let mut board = crew.board.lock();
                    mail.into_iter().for_each(|(part, mail)| board.post(part, mail));
                    board
                }
            };
        }
        (board.members, board.attentive) = (board.members - 1, board.attentive - 1);
        board
    }

    fn drive(&mut self, mut board: MutexGuard<'a, Board>, index: usize) -> MutexGuard<'a, Board> {
        let mut state = board.parts[index].state.take().expect("a partition is queued once");
        board.exchange(index, &mut state.post);
        drop(board);
        let pause = state.drive(self, index);

        let mut board = self.crew.board.lock();
        board.exchange(index, &mut state.post);
        let must_give_up = board.links_are_cut && state.awaited_links > 0;
        if pause == Pause::GaveWay || must_give_up || !state.post.incoming.is_empty() {
            board.jobs.push_back(Job::Drive(index));
        } else if state.awaited + state.awaited_links > 0 {
            board.parts[index].is_parked = true;
        } else {
            board.unfinished -= 1;
        }
        board.parts[index].state = Some(state);
        board
    }

    /// After a run of short kernels: exchanges the partition's mail, and shares the other jobs.
    pub fn checkpoint(&mut self, part: usize, post: &mut Post) {
        self.announce();
        let mut board = self.crew.board.lock();
        board.exchange(part, post);
        self.crew.call_for_help(board);
    }

    /// Shares `offloads` and the other jobs, and does something long. A partition's mail is exchanged on both sides.
    pub fn away<R>(
        &mut self,
        offloads: Vec<Offload>,
        mut post: Option<(usize, &mut Post)>,
        long: impl FnOnce() -> R,
    ) -> R {
        self.announce();
        let mut board = self.crew.board.lock();
        post.iter_mut().for_each(|(part, post)| board.exchange(*part, post));
        board.jobs.extend(offloads.into_iter().map(Job::Offload));
        board.attentive -= 1;
        self.crew.call_for_help(board);
        let result = long();
        let mut board = self.crew.board.lock();
        board.attentive += 1;
        post.iter_mut().for_each(|(part, post)| board.exchange(*part, post));
        result
    }

    /// What a member does now and then in a step that is not tiny.
    fn announce(&mut self) {
        if let Some(guest @ None) = &mut self.guest {
            *guest = Some(self.crew.executor.pool.guest());
        }
        if self.crew.step.deadline().has_passed() && !self.crew.step.cancel_token().is_cancelled() {
            self.crew.time_out();
        }
    }
}
