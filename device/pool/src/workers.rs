//! The queue and the threads behind a pool.
//!
//! A worker is running a task, *looking* for one (spinning, or on its way from a wake-up), or
//! asleep. Whoever adds a task makes sure that there are as many lookers as tasks, if the limit
//! allows. All three counts change under the lock.

use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rondel_sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use rondel_sync::{Condvar, Deadline, Mutex, MutexGuard, spin_until, thread};

use crate::parallel::Loop;

type Closure = Box<dyn FnOnce() + Send>;

pub(crate) enum Task {
    Call(Closure),
    /// A parallel loop, and the helper's number in it.
    Help(Arc<Loop>, usize),
}

impl Task {
    fn run(self) {
        match self {
            Self::Call(closure) => closure(),
            Self::Help(shared, thread) => shared.help(thread),
        }
    }
}

/// How long an idle worker stays awake. It bridges the gaps within and between steps, such as
/// the time that a large model takes to read its variables.
const SPIN: Duration = Duration::from_micros(600);

pub(crate) struct Workers {
    limit: usize,
    /// Queued tasks, running tasks and guests. Only a hint for sharing work.
    pub busy: AtomicUsize,
    /// Whether `tasks` is non-empty, for spinning without the lock.
    has_tasks: AtomicBool,
    state: Mutex<State>,
    wake: Condvar,
}

#[derive(Default)]
struct State {
    tasks: VecDeque<Task>,
    timers: BTreeMap<(Instant, u64), Closure>,
    timers_made: u64,
    started: usize,
    looking: usize,
    asleep: usize,
    /// Sleepers that were told to wake, and already count as looking.
    woken: usize,
    shut_down: bool,
}

impl Workers {
    pub fn new(limit: usize) -> Self {
        let busy = AtomicUsize::new(0);
        let has_tasks = AtomicBool::new(false);
        Self { limit, busy, has_tasks, state: Mutex::default(), wake: Condvar::new() }
    }

    pub fn push(self: &Arc<Self>, task: Task) {
        self.busy.fetch_add(1, Relaxed);
        let mut state = self.state.lock();
        state.tasks.push_back(task);
        self.has_tasks.store(true, Relaxed);
        if state.tasks.len() > state.looking {
            self.add_looker(state);
        }
    }

    pub fn add_timer(self: &Arc<Self>, when: Instant, task: Closure) -> (Instant, u64) {
        let mut state = self.state.lock();
        state.timers_made += 1;
        let key = (when, state.timers_made);
        state.timers.insert(key, task);
        if state.looking == 0 && state.next_timer() == Deadline::at(when) {
            self.add_looker(state); // It will sleep again, but only until `when`.
        }
        key
    }

    pub fn remove_timer(&self, key: (Instant, u64)) {
        let _dropped_after_the_lock = self.state.lock().timers.remove(&key);
    }

    pub fn shut_down(&self) {
        self.state.lock().shut_down = true;
        self.wake.notify_all();
    }

    fn add_looker(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        if state.asleep > 0 {
            state.asleep -= 1;
            state.woken += 1;
            state.looking += 1;
            drop(state);
            self.wake.notify_one();
        } else if state.started < self.limit {
            state.started += 1;
            state.looking += 1;
            drop(state);
            let workers = self.clone();
            if let Err(error) =
                thread::Builder::new().name("rondel-worker".into()).spawn(move || workers.work())
            {
                let mut state = self.state.lock();
                state.started -= 1;
                state.looking -= 1;
                assert!(state.started > 0, "the system refused the pool's first thread: {error}");
            }
        }
    }

    fn work(self: Arc<Self>) {
        let mut state = self.state.lock();
        let mut has_spun = false;
        loop {
            if let Some(task) = self.take(&mut state) {
                state.looking -= 1;
                if state.looking == 0 && !state.timers.is_empty() {
                    self.add_looker(state); // Someone else must watch the clock meanwhile.
                } else {
                    drop(state);
                }
                _ = catch_unwind(AssertUnwindSafe(|| task.run())); // The panic hook has reported it.
                state = self.state.lock();
                state.looking += 1;
                self.busy.fetch_sub(1, Relaxed);
                has_spun = false;
            } else if state.shut_down {
                return;
            } else if !has_spun {
                drop(state);
                has_spun = !spin_until(SPIN, || self.has_tasks.load(Relaxed)) || cfg!(rondel_loom);
                state = self.state.lock();
            } else {
                state.looking -= 1;
                state.asleep += 1;
                let deadline = state.next_timer();
                state = self.wake.wait(state, deadline).0;
                if state.woken > 0 {
                    state.woken -= 1;
                    has_spun = false;
                } else {
                    state.looking += 1;
                    state.asleep -= 1;
                }
            }
        }
    }

    fn take(&self, state: &mut State) -> Option<Task> {
        if state.next_timer().has_passed() {
            self.busy.fetch_add(1, Relaxed);
            return state.timers.pop_first().map(|(_, closure)| Task::Call(closure));
        }
        let task = state.tasks.pop_front();
        self.has_tasks.store(!state.tasks.is_empty(), Relaxed);
        task
    }
}

impl State {
    fn next_timer(&self) -> Deadline {
        self.timers.first_key_value().map_or(Deadline::NEVER, |(key, _)| Deadline::at(key.0))
    }
}
