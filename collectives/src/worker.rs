//! A background thread that runs jobs in order, on a value of its own.

use crossbeam_channel::Sender;
use rondel_status::Result;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::JoinHandle;

type Job<T> = Box<dyn FnOnce(&mut T) + Send>;

pub(crate) struct Worker<T> {
    jobs: Option<Sender<Job<T>>>,
    /// Calls that have not ended. Each is counted off before its result shows.
    pub in_flight: Arc<AtomicUsize>,
    thread: Option<JoinHandle<()>>,
}

impl<T: Send + 'static> Worker<T> {
    pub fn spawn(mut view: T) -> Result<Self> {
        let (jobs, queue) = crossbeam_channel::unbounded::<Job<T>>();
        // A job catches its own work's panic. This one is for a waker's or a buffer's.
        let serve = move || {
            for job in queue {
                drop(catch_unwind(AssertUnwindSafe(|| job(&mut view))));
            }
        };
        let thread = std::thread::Builder::new().name("rondel-calls".into()).spawn(serve)?;
        Ok(Self { jobs: Some(jobs), in_flight: Arc::default(), thread: Some(thread) })
    }

    pub fn push(&self, job: Job<T>) {
        if let Some(jobs) = &self.jobs {
            drop(jobs.send(job));
        }
    }

    pub fn is_busy(&self) -> bool {
        self.in_flight.load(Relaxed) > 0
    }
}

impl<T> Drop for Worker<T> {
    fn drop(&mut self) {
        self.jobs = None;
        // A waker may drop the group on that thread, which then ends by itself.
        let other =
            self.thread.take().filter(|thread| thread.thread().id() != std::thread::current().id());
        other.map(JoinHandle::join);
    }
}
