//! Non-blocking collectives. One background thread for each group runs them in the order in which
//! they were started.

use crate::group::{Engine, Settings};
use crate::request::Request;
use crate::worker::Worker;
use crate::{Group, ReduceOp};
use rondel_simd::Element;
use rondel_status::{Result, Status, ensure, status};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// How often a wait asks its interrupt.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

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
        if self.mailbox().is_inherited() {
            // The worker's thread is the parent's, and every call here fails at once.
            promise.set(work(self));
            return request;
        }
        let settings = Settings { interrupt: None, ..self.settings.clone() };
        let view = || Group {
            worker: None,
            engine: None,
            handle: self.handle.clone(),
            settings: settings.clone(),
            is_in_background: true,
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
        self.mailbox().check_process()?;
        if self.engine.is_none() {
            self.recall()?;
        }
        self.engine.as_deref_mut().ok_or_else(|| status!(Internal, "a started call lost the group"))
    }

    #[cold]
    fn recall(&mut self) -> Result<()> {
        ensure!(
            !self.mailbox().is_inherited(),
            FailedPrecondition,
            "the group is busy in the process from which this one was forked"
        );
        let (promise, request) = Request::new();
        match &self.worker {
            Some(worker) => worker.push(Box::new(|view| promise.set(Ok(view.engine.take())))),
            None => promise.set(Ok(None)),
        }
        self.engine = self.block_on(request).ok().flatten();
        self.apply_settings();
        Ok(())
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
