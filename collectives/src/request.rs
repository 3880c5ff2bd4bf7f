//! Non-blocking collectives. One background thread for each group runs them in the order in which
//! they were started.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam_channel::Sender;
use rondel_simd::Element;
use rondel_status::{Result, Status, status};
use rondel_sync::{Deadline, Pending, Promise, WaitError, oneshot};
use rondel_transport::Mailbox;

use crate::group::{Engine, Settings};
use crate::{Group, ReduceOp};

/// How often a wait asks its interrupt.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// How long a wait moves a message itself, before it leaves that to the progress thread.
const POLLING: Duration = Duration::from_millis(1);

/// A call in flight, which owns its buffer and gives it back. Block on it or await it, under any
/// executor.
///
/// It ends by the group's time limit at the latest, counted from when its turn comes. Dropping it
/// does not stop the call.
#[must_use = "the result holds the buffer, or the error"]
pub struct Request<B> {
    outcome: Pending<Result<B>>,
    /// For a message, which a thread that waits for it helps to move.
    mailbox: Option<Mailbox>,
}

impl<B> Request<B> {
    pub(crate) fn new() -> (Promise<Result<B>>, Self) {
        let (promise, pending) = oneshot();
        (promise, Self { outcome: pending, mailbox: None })
    }

    pub(crate) fn polling(self, mailbox: Mailbox) -> Self {
        Self { mailbox: Some(mailbox), ..self }
    }

    fn wait_until(&mut self, deadline: Deadline) -> Result<Result<B>, WaitError> {
        if let Some(mailbox) = &self.mailbox {
            let budget = deadline.remaining().map_or(POLLING, |left| left.min(POLLING));
            mailbox.spin_until(budget, &mut || self.outcome.is_ready());
        }
        self.outcome.wait(deadline)
    }

    /// Blocks until the call has ended.
    pub fn wait(mut self) -> Result<B> {
        settle(self.wait_until(Deadline::NEVER))
    }

    /// Blocks for at most `timeout`. `None` means that the call goes on.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<Result<B>> {
        match self.wait_until(timeout.into()) {
            Err(WaitError::TimedOut) => None,
            result => Some(settle(result)),
        }
    }

    /// Whether a wait would return at once.
    pub fn is_finished(&self) -> bool {
        self.outcome.is_ready()
    }
}

fn settle<B>(result: Result<Result<B>, WaitError>) -> Result<B> {
    result.unwrap_or_else(|_| {
        Err(status!(FailedPrecondition, "the request's result has already been taken"))
    })
}

impl<B> Future for Request<B> {
    type Output = Result<B>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<B>> {
        Pin::new(&mut self.outcome).poll(context).map(settle)
    }
}

impl<B> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("finished", &self.is_finished()).finish()
    }
}

/// Runs on the background thread, with that thread's own view of the group.
type Job = Box<dyn FnOnce(&mut Group) + Send>;

pub(crate) struct Worker {
    jobs: Option<Sender<Job>>,
    /// Calls that have not ended. Each is counted off before its result shows.
    in_flight: Arc<AtomicUsize>,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    fn spawn(mut view: Group) -> Result<Self> {
        let (jobs, queue) = crossbeam_channel::unbounded::<Job>();
        // A job catches its own work's panic. This one is for a waker's or a buffer's.
        let serve = move || {
            for job in queue {
                drop(catch_unwind(AssertUnwindSafe(|| job(&mut view))));
            }
        };
        let thread = std::thread::Builder::new().name("rondel-calls".into()).spawn(serve)?;
        Ok(Self { jobs: Some(jobs), in_flight: Arc::default(), thread: Some(thread) })
    }

    fn push(&self, job: Job) {
        if let Some(jobs) = &self.jobs {
            drop(jobs.send(job));
        }
    }

    pub fn is_busy(&self) -> bool {
        self.in_flight.load(Relaxed) > 0
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.jobs = None;
        // A waker may drop the group on that thread, which then ends by itself.
        let other =
            self.thread.take().filter(|thread| thread.thread().id() != std::thread::current().id());
        other.map(JoinHandle::join);
    }
}

impl Group {
    /// Runs `work` in the background, after all calls started before it and before all later ones,
    /// blocking or not. It may make any calls on the group. The other `start_` methods are
    /// shorthands for this.
    ///
    /// ```
    /// # use rondel_collectives::{Group, ReduceOp};
    /// # let mut group = Group::from_env()?;
    /// let mut gradients = vec![1.0f32; 1000];
    /// let request = group.start(move |group| group.all_reduce(&mut gradients, ReduceOp::Mean).map(|()| gradients));
    /// // Compute something else here.
    /// let gradients = request.wait()?;
    /// # Ok::<(), rondel_collectives::Status>(())
    /// ```
    pub fn start<B: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Group) -> Result<B> + Send + 'static,
    ) -> Request<B> {
        let (promise, request) = Request::new();
        let settings = Settings { interrupt: None, ..self.settings.clone() };
        let view = || Group {
            worker: None,
            engine: None,
            handle: self.handle.clone(),
            settings: settings.clone(),
        };
        let worker = match self.worker.take().map_or_else(|| Worker::spawn(view()), Ok) {
            Ok(worker) => self.worker.insert(worker),
            Err(status) => {
                promise.set(Err(self.handle.mailbox.abort(status.context("starting a thread"))));
                return request;
            }
        };
        let engine = self.engine.take();
        let in_flight = worker.in_flight.clone();
        in_flight.fetch_add(1, Relaxed);
        worker.push(Box::new(move |view| {
            view.engine = engine.or(view.engine.take());
            view.settings = settings;
            view.apply_settings();
            let result = catch_unwind(AssertUnwindSafe(|| work(view))).unwrap_or_else(|panic| {
                Err(view.mailbox().abort(Status::from_panic("a started call", &*panic)))
            });
            // The work may have started calls of its own.
            let _ = view.engine();
            in_flight.fetch_sub(1, Relaxed);
            promise.set(result);
        }));
        request
    }

    /// Starts an [`all_reduce`](Self::all_reduce) of a `Vec`, a buffer from [`alloc`](Self::alloc),
    /// or the like.
    pub fn start_all_reduce<T: Element, B: AsMut<[T]> + Send + 'static>(
        &mut self,
        mut values: B,
        op: ReduceOp,
    ) -> Request<B> {
        self.start(move |group| group.all_reduce(values.as_mut(), op).map(|()| values))
    }

    /// Starts a [`reduce`](Self::reduce).
    pub fn start_reduce<T: Element, B: AsMut<[T]> + Send + 'static>(
        &mut self,
        mut values: B,
        op: ReduceOp,
        root: usize,
    ) -> Request<B> {
        self.start(move |group| group.reduce(values.as_mut(), op, root).map(|()| values))
    }

    /// Starts a [`broadcast`](Self::broadcast).
    pub fn start_broadcast<T: Element, B: AsMut<[T]> + Send + 'static>(
        &mut self,
        mut values: B,
        root: usize,
    ) -> Request<B> {
        self.start(move |group| group.broadcast(values.as_mut(), root).map(|()| values))
    }

    /// Starts an [`all_gather`](Self::all_gather) into a new vector.
    pub fn start_all_gather<T: Element>(
        &mut self,
        mine: impl AsRef<[T]> + Send + 'static,
    ) -> Request<Vec<T>> {
        self.start(move |group| {
            let mut all = vec![T::zeroed(); mine.as_ref().len() * group.size()];
            group.all_gather(mine.as_ref(), &mut all).map(|()| all)
        })
    }

    /// Starts a [`reduce_scatter`](Self::reduce_scatter) into a new vector.
    pub fn start_reduce_scatter<T: Element>(
        &mut self,
        all: impl AsRef<[T]> + Send + 'static,
        op: ReduceOp,
    ) -> Request<Vec<T>> {
        self.start(move |group| {
            let mut mine = vec![T::zeroed(); all.as_ref().len() / group.size()];
            group.reduce_scatter(all.as_ref(), &mut mine, op).map(|()| mine)
        })
    }

    /// Starts an [`all_to_all`](Self::all_to_all) into a new vector.
    pub fn start_all_to_all<T: Element>(
        &mut self,
        input: impl AsRef<[T]> + Send + 'static,
    ) -> Request<Vec<T>> {
        self.start(move |group| {
            let mut output = vec![T::zeroed(); input.as_ref().len()];
            group.all_to_all(input.as_ref(), &mut output).map(|()| output)
        })
    }

    /// Starts an [`all_gather_uneven`](Self::all_gather_uneven).
    pub fn start_all_gather_uneven<T: Element>(
        &mut self,
        mine: impl AsRef<[T]> + Send + 'static,
    ) -> Request<(Vec<T>, Vec<usize>)> {
        self.start(move |group| group.all_gather_uneven(mine.as_ref()))
    }

    /// Starts a [`gather`](Self::gather) into a new vector, which is empty except at the root.
    pub fn start_gather<T: Element>(
        &mut self,
        mine: impl AsRef<[T]> + Send + 'static,
        root: usize,
    ) -> Request<Vec<T>> {
        self.start(move |group| {
            let parts = if group.rank() == root { group.size() } else { 0 };
            let mut all = vec![T::zeroed(); mine.as_ref().len() * parts];
            group.gather(mine.as_ref(), &mut all, root).map(|()| all)
        })
    }

    /// Starts a [`scatter`](Self::scatter) into `mine`.
    pub fn start_scatter<T: Element, B: AsMut<[T]> + Send + 'static>(
        &mut self,
        all: impl AsRef<[T]> + Send + 'static,
        mut mine: B,
        root: usize,
    ) -> Request<B> {
        self.start(move |group| group.scatter(all.as_ref(), mine.as_mut(), root).map(|()| mine))
    }

    /// Starts a [`barrier`](Self::barrier).
    pub fn start_barrier(&mut self) -> Request<()> {
        self.start(Self::barrier)
    }

    /// The engine, once the background thread is done with it.
    #[inline]
    pub(crate) fn engine(&mut self) -> Result<&mut Engine> {
        if self.engine.is_none() {
            self.recall();
        }
        self.engine.as_deref_mut().ok_or_else(|| status!(Internal, "a started call lost the group"))
    }

    #[cold]
    fn recall(&mut self) {
        let (promise, request) = Request::new();
        match &self.worker {
            Some(worker) => worker.push(Box::new(|view| promise.set(Ok(view.engine.take())))),
            None => promise.set(Ok(None)),
        }
        self.engine = self.block_on(request).ok().flatten();
        self.apply_settings();
    }

    /// Waits for a request. An interrupt aborts the group, which ends the request.
    fn block_on<B>(&self, mut request: Request<B>) -> Result<B> {
        let Some(interrupt) = &self.settings.interrupt else { return request.wait() };
        loop {
            if let Some(result) = request.wait_timeout(CHECK_INTERVAL) {
                return result;
            }
            if let Err(cause) = interrupt() {
                self.mailbox().abort(cause);
            }
        }
    }
}
