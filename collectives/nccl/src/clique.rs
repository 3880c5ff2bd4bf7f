//! One clique, from its set-up to its end.
//!
//! Its phases are `New`, `Claimed` by the caller who sets it up, `Open` and `Failed`. Communicators
//! are only touched under the lock, by calls that never wait, so any thread can take them away and
//! abort them.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rondel_cuda::{Fence, Gpu, RawStream};
use rondel_refmap::Handle;
use rondel_status::{Result, Status, ensure, status};
use rondel_sync::{CancelToken, Deadline, Mutex, spin_until};
use rondel_tensor::Tensor;

use crate::api::{Communicators, Nccl};
use crate::{CliqueKey, Collective};

/// How long a waiter polls before it starts to sleep, and then how long it sleeps between polls.
const SPIN: Duration = Duration::from_micros(300);
const NAP: Duration = Duration::from_micros(100);

enum Phase {
    New,
    Claimed,
    Open(Box<dyn Communicators>),
    Failed(Status),
}

pub(crate) struct Shared {
    ranks: Vec<(usize, Arc<Gpu>)>,
    turn: Arc<Mutex<()>>,
    phase: Mutex<Phase>,
}

impl Shared {
    pub fn new(ranks: Vec<(usize, Arc<Gpu>)>, turn: Arc<Mutex<()>>) -> Self {
        Self { ranks, turn, phase: Mutex::new(Phase::New) }
    }
}

/// This process's communicators among an ordered set of GPUs. They end with the last clone.
#[derive(Clone)]
pub struct Clique(pub(crate) Handle<CliqueKey, Shared>);

impl Clique {
    /// The global ids, by rank.
    pub fn key(&self) -> &CliqueKey {
        Handle::key(&self.0)
    }

    /// This process's ranks, in ascending order.
    pub fn local_ranks(&self) -> impl Iterator<Item = usize> {
        self.0.ranks.iter().map(|(rank, _)| *rank)
    }

    /// Ends the running collectives and fails the later ones, from any thread. Returns the first
    /// cause.
    pub fn abort(&self, cause: Status) -> Status {
        let mut phase = self.0.phase.lock();
        if let Phase::Failed(first) = &*phase {
            return first.clone();
        }
        let cause = cause.context(self.key());
        let _aborted_after_the_lock = std::mem::replace(&mut *phase, Phase::Failed(cause.clone()));
        drop(phase);
        cause
    }

    /// Queues a collective on the stream of each local rank, given its input and its output, which
    /// may be the same. All processes must start their collectives in one order, even those of
    /// different cliques.
    pub fn start(
        &self,
        collective: Collective,
        buffers: &[(&Tensor, &Tensor)],
        deadline: Deadline,
    ) -> Result<Running> {
        self.start_after(|| Ok(()), collective, buffers, deadline)
    }

    /// Like [`start`](Self::start), but calls `barrier` just before the launch, with the process's
    /// allocations held back. Threads that each start some ranks of a clique must meet there, or an
    /// allocation between their launches could deadlock.
    pub fn start_after(
        &self,
        barrier: impl FnOnce() -> Result<()>,
        collective: Collective,
        buffers: &[(&Tensor, &Tensor)],
        deadline: Deadline,
    ) -> Result<Running> {
        let count = self.check(collective, buffers)?;
        let mut turn = None;
        self.wait("an earlier collective to be queued", deadline, || {
            turn = self.0.turn.try_lock();
            self.poll().map(|_| turn.is_some())
        })?;
        let launch = |streams: &[RawStream]| {
            let hold = self.0.ranks[0].1.hold_allocations();
            self.wait("an allocation", deadline, || self.poll().map(|_| hold.is_quiet()))?;
            barrier()?;
            self.with(|comms| {
                comms.launch(collective, buffers[0].0.dtype(), count, streams).map(|()| true)
            })?;
            self.wait("NCCL to queue a collective", deadline, || self.poll())
        };
        let fences = self
            .lend(buffers, &mut Vec::new(), launch)
            .and_then(|()| self.0.ranks.iter().map(|(_, gpu)| gpu.fence()).collect());
        Ok(Running {
            clique: self.clone(),
            collective,
            fences: fences.map_err(|error| self.abort(error))?,
        })
    }

    /// Borrows the stream of each rank in turn, and launches when it has them all.
    fn lend(
        &self,
        buffers: &[(&Tensor, &Tensor)],
        streams: &mut Vec<RawStream>,
        launch: impl FnOnce(&[RawStream]) -> Result<()>,
    ) -> Result<()> {
        let Some((input, output)) = buffers.get(streams.len()) else { return launch(streams) };
        self.0.ranks[streams.len()].1.lend(input, output, |stream| {
            streams.push(stream);
            self.lend(buffers, streams, launch)
        })
    }

    /// The length of the shorter of input and output.
    fn check(&self, collective: Collective, buffers: &[(&Tensor, &Tensor)]) -> Result<usize> {
        let size = self.key().ids().len();
        let local = self.0.ranks.len();
        let given = buffers.len();
        ensure!(
            given == local,
            InvalidArgument,
            "{given} pairs of buffers were given for {local} local ranks"
        );
        let dtype = buffers[0].0.dtype();
        let count = buffers[0].0.len().min(buffers[0].1.len());
        ensure!(
            Nccl::supports(collective, dtype),
            Unimplemented,
            "NCCL has no {collective:?} of {dtype}"
        );
        let lengths = match collective {
            Collective::ReduceScatter(_) => (count.saturating_mul(size), count),
            Collective::AllGather => (count, count.saturating_mul(size)),
            _ => (count, count),
        };
        if let Collective::Broadcast(Some(root)) = collective {
            ensure!(root < size, InvalidArgument, "the root {root} is not one of the {size} ranks");
        }
        for (input, output) in buffers {
            ensure!(
                (input.len(), output.len()) == lengths
                    && input.dtype() == dtype
                    && output.dtype() == dtype,
                InvalidArgument,
                "{collective:?} of {dtype} among {size} ranks cannot make {}{} of {}{}",
                output.dtype(),
                output.shape(),
                input.dtype(),
                input.shape()
            );
        }
        Ok(count)
    }

    /// Runs `connect` unless another caller has, and waits until the communicators are ready.
    pub(crate) fn set_up(
        self,
        deadline: Deadline,
        cancel: &CancelToken,
        connect: impl FnOnce() -> Result<Box<dyn Communicators>>,
    ) -> Result<Self> {
        let mut phase = self.0.phase.lock();
        if matches!(*phase, Phase::New) {
            *phase = Phase::Claimed;
            drop(phase);
            let comms = connect().map_err(|error| self.abort(error))?;
            phase = self.0.phase.lock();
            if matches!(*phase, Phase::Claimed) {
                *phase = Phase::Open(comms);
            }
        }
        drop(phase);
        self.wait("all ranks to join", deadline, || cancel.check().and_then(|()| self.poll()))
            .map(|()| self)
    }

    /// Calls the communicators, if they exist yet. Their failure aborts the clique.
    fn with(&self, call: impl FnOnce(&mut dyn Communicators) -> Result<bool>) -> Result<bool> {
        let outcome = match &mut *self.0.phase.lock() {
            Phase::New | Phase::Claimed => Ok(false),
            Phase::Open(comms) => call(&mut **comms),
            Phase::Failed(cause) => Err(cause.clone()),
        };
        outcome.map_err(|error| self.abort(error))
    }

    pub(crate) fn poll(&self) -> Result<bool> {
        self.with(|comms| comms.poll())
    }

    fn wait(
        &self,
        what: impl fmt::Display,
        deadline: Deadline,
        mut is_over: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        let mut over = Ok(false);
        spin_until(SPIN, || {
            over = is_over();
            !matches!(over, Ok(false))
        });
        while !over.map_err(|error| self.abort(error))? {
            if deadline.has_passed() {
                return Err(self.abort(status!(
                    DeadlineExceeded,
                    "the deadline passed while waiting for {what}"
                )));
            }
            if cfg!(rondel_loom) {
                rondel_sync::thread::yield_now();
            } else {
                std::thread::sleep(NAP);
            }
            over = is_over();
        }
        Ok(())
    }
}

impl fmt::Debug for Clique {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self.key(), f)
    }
}

/// A collective on its streams. Later work may be queued behind it at once, but is valid only if
/// this succeeds.
///
/// Dropping it unfinished aborts the clique, since nobody would be left to end a wait for a dead
/// peer.
#[must_use = "dropping it aborts the clique"]
pub struct Running {
    clique: Clique,
    collective: Collective,
    /// Those that have not been reached.
    fences: Vec<Fence>,
}

impl Running {
    /// Whether it has finished.
    pub fn poll(&mut self) -> Result<bool> {
        while let Some(fence) = self.fences.last() {
            if !fence.is_done().map_err(|error| self.clique.abort(error))? {
                break;
            }
            self.fences.pop();
        }
        // Asked last: an aborted kernel also reaches its fence.
        self.clique.poll().map(|_| self.fences.is_empty())
    }

    /// Waits until it has finished. At the deadline it aborts the clique.
    pub fn wait(mut self, deadline: Deadline) -> Result<()> {
        let clique = self.clique.clone();
        let collective = self.collective;
        clique.wait(format_args!("the other ranks' {collective:?}"), deadline, || self.poll())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if !self.fences.is_empty() && !self.poll().unwrap_or(true) {
            self.clique.abort(status!(Cancelled, "{:?} was abandoned", self.collective));
        }
    }
}

impl fmt::Debug for Running {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} in {:?}", self.collective, self.clique)
    }
}
