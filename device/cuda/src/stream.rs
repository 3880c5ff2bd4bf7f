//! Streams, and the order between them.
//!
//! A stream numbers its work from 1. A block's [`History`] holds, for each stream, the numbers of
//! its last use and its last write there. Before work is queued, its stream waits for the event of
//! each other stream that wrote an operand, or used the result. Events are recorded only when
//! somebody needs one, and a wait that an earlier one covers is skipped. An event stands only for
//! work that is already queued, so waits form no cycle.
//!
//! A history's lock may be held while a stream's is taken, never the reverse, and never two of a
//! kind.

use std::fmt;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rondel_status::{Result, Status, ensure};
use rondel_sync::{Deadline, Mutex, spin_until};
use rondel_tensor::DType;
use smallvec::SmallVec;

use crate::command::{BATCH, Command};
use crate::driver::{Driver, EventId, StreamId};

/// How long a waiter polls before it starts to sleep, and then how long it sleeps between polls.
pub(crate) const SPIN: Duration = Duration::from_micros(500);
pub(crate) const NAP: Duration = Duration::from_micros(50);

/// A batch this long is launched before its stream waits, so that it overlaps the awaited work.
const WORTH_A_LAUNCH: usize = 4;

pub(crate) struct Stream {
    driver: Arc<dyn Driver>,
    /// Distinct among the streams of a platform.
    number: usize,
    id: StreamId,
    event: EventId,
    state: Mutex<State>,
}

struct State {
    issued: u64,
    /// The work that `event` stands for.
    recorded: u64,
    /// By the number of another stream, its work that this one has waited for.
    awaited: Vec<u64>,
    /// Small commands that have been issued but not launched, and the type of their kernels.
    batch: Vec<Command>,
    batch_type: DType,
    spare_events: Vec<EventId>,
    /// A batch that failed to launch leaves results unwritten, so nothing later may succeed.
    failure: Option<Status>,
}

/// When each stream last touched a block. It outlives the block's tensors, which makes reuse safe.
#[derive(Default)]
pub(crate) struct History(Mutex<SmallVec<[Use; 2]>>);

struct Use {
    stream: Arc<Stream>,
    any: u64,
    write: u64,
}

#[derive(Clone, Copy)]
pub(crate) enum Access<'a> {
    Read(&'a History),
    Write(&'a History),
}

impl<'a> Access<'a> {
    fn parts(self) -> (&'a History, bool) {
        match self {
            Self::Read(history) => (history, false),
            Self::Write(history) => (history, true),
        }
    }
}

impl History {
    /// Whether `stream` can overwrite the block without waiting for another.
    pub fn is_free_for(&self, stream: &Stream) -> bool {
        self.0.lock().iter().all(|used| {
            used.stream.number == stream.number || stream.has_awaited(&used.stream, used.any)
        })
    }

    /// Waits until no queued work uses the block.
    pub fn wait_until_idle(&self, deadline: Deadline) -> Result<()> {
        let uses = std::mem::take(&mut *self.0.lock());
        uses.iter().try_for_each(|used| used.stream.fence()?.wait(deadline))
    }
}

impl Stream {
    pub fn new(driver: &Arc<dyn Driver>, number: usize) -> Result<Arc<Self>> {
        let id = driver.create_stream()?;
        let event = driver.create_event().inspect_err(|_| driver.destroy_stream(id))?;
        let state = State {
            issued: 0,
            recorded: 0,
            awaited: Default::default(),
            batch: Default::default(),
            batch_type: DType::F32,
            spare_events: Default::default(),
            failure: Default::default(),
        };
        Ok(Arc::new(Self { driver: driver.clone(), number, id, event, state: Mutex::new(state) }))
    }

    /// Queues whatever `work` gives the driver, after all that conflicts with it.
    pub fn enqueue(
        self: &Arc<Self>,
        accesses: &[Access<'_>],
        work: impl FnOnce(&dyn Driver, StreamId) -> Result<()>,
    ) -> Result<()> {
        self.issue(accesses, |state| {
            self.launch_batch(state).and_then(|()| work(&*self.driver, self.id))
        })
    }

    /// Adds a small command to the batch. With no type, it suits the kernels of any.
    pub fn append(
        self: &Arc<Self>,
        accesses: &[Access<'_>],
        dtype: Option<DType>,
        command: &Command,
    ) -> Result<()> {
        self.issue(accesses, |state| {
            let dtype = dtype.unwrap_or(state.batch_type);
            if dtype != state.batch_type || state.batch.len() == BATCH || state.failure.is_some() {
                self.launch_batch(state)?;
            }
            if state.batch.is_empty() {
                self.driver.prepare(dtype)?;
                state.batch_type = dtype;
            }
            state.batch.push(*command);
            Ok(())
        })
    }

    #[inline]
    fn issue(
        self: &Arc<Self>,
        accesses: &[Access<'_>],
        work: impl FnOnce(&mut State) -> Result<()>,
    ) -> Result<()> {
        self.order_after(accesses)?;
        let mut state = self.state.lock();
        work(&mut state)?;
        state.issued += 1;
        let number = state.issued;
        drop(state);
        self.note(accesses, number);
        Ok(())
    }

    /// Orders the stream after all that conflicts with `accesses`, and launches the batch, for work
    /// that is queued behind this type's back. [`adopt`](Self::adopt) follows that work.
    pub fn lend(&self, accesses: &[Access<'_>]) -> Result<StreamId> {
        self.order_after(accesses)?;
        self.launch_batch(&mut self.state.lock()).map(|()| self.id)
    }

    pub fn adopt(self: &Arc<Self>, accesses: &[Access<'_>]) {
        let mut state = self.state.lock();
        state.issued += 1;
        let number = state.issued;
        drop(state);
        self.note(accesses, number);
    }

    fn order_after(&self, accesses: &[Access<'_>]) -> Result<()> {
        for (history, writes) in accesses.iter().map(|access| access.parts()) {
            for used in history.0.lock().iter().filter(|used| used.stream.number != self.number) {
                self.wait_for(&used.stream, if writes { used.any } else { used.write })?;
            }
        }
        Ok(())
    }

    fn note(self: &Arc<Self>, accesses: &[Access<'_>], number: u64) {
        for (history, writes) in accesses.iter().map(|access| access.parts()) {
            let mut uses = history.0.lock();
            let write = if writes { number } else { 0 };
            match uses.iter_mut().find(|used| used.stream.number == self.number) {
                Some(used) => {
                    (used.any, used.write) = (used.any.max(number), used.write.max(write));
                }
                None => uses.push(Use { stream: self.clone(), any: number, write }),
            }
        }
    }

    fn has_awaited(&self, other: &Self, work: u64) -> bool {
        self.state.lock().awaited.get(other.number).copied().unwrap_or(0) >= work
    }

    fn wait_for(&self, other: &Self, work: u64) -> Result<()> {
        if self.has_awaited(other, work) {
            return Ok(());
        }
        let covered = other.record(work)?;
        let mut state = self.state.lock();
        if state.batch.len() >= WORTH_A_LAUNCH {
            self.launch_batch(&mut state)?;
        }
        // If the event has been recorded again since, this only waits for more.
        self.driver.wait(self.id, other.event)?;
        if state.awaited.len() <= other.number {
            state.awaited.resize(other.number + 1, 0);
        }
        state.awaited[other.number] = state.awaited[other.number].max(covered);
        Ok(())
    }

    /// Makes the event cover `work`, and returns all that it covers.
    fn record(&self, work: u64) -> Result<u64> {
        let mut state = self.state.lock();
        if state.recorded < work {
            self.launch_batch(&mut state)?;
            self.driver.record(self.event, self.id)?;
            state.recorded = state.issued;
        }
        Ok(state.recorded)
    }

    fn launch_batch(&self, state: &mut State) -> Result<()> {
        if !state.batch.is_empty() {
            state.failure = self.driver.launch(self.id, state.batch_type, &state.batch).err();
            state.batch.clear();
        }
        state.failure.clone().map_or(Ok(()), Err)
    }

    pub fn fence(self: &Arc<Self>) -> Result<Fence> {
        let mut state = self.state.lock();
        self.launch_batch(&mut state)?;
        let event = state.spare_events.pop().map_or_else(|| self.driver.create_event(), Ok)?;
        drop(state);
        let fence = Fence { stream: self.clone(), event };
        self.driver.record(event, self.id).map(|()| fence)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let events = self.state.get_mut().spare_events.drain(..).chain([self.event]);
        for event in events {
            self.driver.destroy_event(event);
        }
        self.driver.destroy_stream(self.id);
    }
}

/// A point in a stream that the host can watch.
pub struct Fence {
    stream: Arc<Stream>,
    event: EventId,
}

impl Fence {
    /// Whether the work before it is done. It fails if any of that did.
    pub fn is_done(&self) -> Result<bool> {
        self.stream.driver.is_done(self.event)
    }

    /// Waits until the work before it is done.
    pub fn wait(&self, deadline: Deadline) -> Result<()> {
        let mut done = Ok(false);
        spin_until(SPIN, || {
            done = self.is_done();
            !matches!(done, Ok(false))
        });
        while !done? {
            let card = self.stream.driver.name();
            ensure!(
                !deadline.has_passed(),
                DeadlineExceeded,
                "the deadline passed before the {card} finished its work"
            );
            thread::sleep(NAP);
            done = self.is_done();
        }
        Ok(())
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        self.stream.state.lock().spare_events.push(self.event);
    }
}

impl fmt::Debug for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fence").field("event", &self.event).finish_non_exhaustive()
    }
}
