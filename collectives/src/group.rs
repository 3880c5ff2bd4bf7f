//! Forming a group, and its settings.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rondel_simd::Element;
use rondel_status::{Result, ResultExt, Status, status};
use rondel_transport::{Interrupt, Join, Mailbox, Mesh, SharedBuffer, Signature};

use crate::algorithms::{self, Scratch};
use crate::record::Record;
use crate::worker::Worker;
use crate::{Algorithm, CallRecord};
use rondel_collective_call::{Call, Kind};

/// What runs collectives. It moves to the background thread while non-blocking calls are in flight.
#[repr(align(128))]
pub(crate) struct Engine {
    pub mesh: Mesh,
    pub scratch: Scratch,
}

#[derive(Clone)]
pub(crate) struct Settings {
    pub algorithm: Algorithm,
    pub timeout: Duration,
    pub interrupt: Option<Interrupt>,
}

/// One rank's membership of a group. All ranks make the same collective calls in the same order.
///
/// Dropping it waits for no other rank, and fails none that has made the same calls. If
/// non-blocking calls are still in flight, it aborts the group. In a forked child, its calls fail
/// and dropping it does nothing.
pub struct Group {
    /// Runs the non-blocking calls, on its own view of the group.
    pub(crate) worker: Option<Worker<Group>>,
    pub(crate) engine: Option<Box<Engine>>,
    pub(crate) handle: GroupHandle,
    pub(crate) settings: Settings,
    /// Whether this is the worker's view.
    pub(crate) is_in_background: bool,
}

/// The part of a [`Group`] that any thread may use, even during a call.
#[derive(Clone)]
pub struct GroupHandle {
    pub(crate) mailbox: Mailbox,
    pub(crate) record: Arc<Record>,
    hosts: usize,
}

impl GroupHandle {
    /// Fails the group's current and later calls on every rank. Their errors are `Aborted`, and
    /// carry this rank's number and `cause`. Only a group's first failure counts.
    pub fn abort(&self, cause: impl fmt::Display) {
        self.mailbox.abort(status!(Aborted, "{cause}"));
    }

    /// The group's first failure, if it has failed.
    pub fn failure(&self) -> Option<Status> {
        self.mailbox.check().err()
    }

    /// The rank whose death, departure or silence failed the group, if one did. After several
    /// faults at once, or a cut link, ranks may name different ones.
    pub fn culprit(&self) -> Option<usize> {
        self.mailbox.culprit()
    }

    /// This rank's last 64 calls, oldest first.
    pub fn recent_calls(&self) -> Vec<CallRecord> {
        self.record.read()
    }
}

impl Group {
    /// Joins the job that a launcher started, and waits for all of its ranks. With no launcher, the
    /// group has one rank. If the job is running and takes [newcomers](Self::newcomers), this waits
    /// to be admitted.
    ///
    /// It reads `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT`, or what mpirun, srun or
    /// Kubernetes set.
    pub fn from_env() -> Result<Self> {
        Self::join(Join::from_env()?)
    }

    /// Joins a job as `join` describes, and waits for all of its ranks.
    pub fn join(join: Join) -> Result<Self> {
        let mesh = join.connect()?;
        if mesh.is_newcomer() {
            Ok(Self::new(mesh, Algorithm::Auto))
        } else {
            Self::form(mesh, Algorithm::Auto)
        }
    }

    /// Makes all the ranks of a group within this process, to be handed to a thread each.
    ///
    /// ```
    /// # use rondel_collectives::{Group, ReduceOp};
    /// std::thread::scope(|scope| {
    ///     for mut group in Group::threads(3).unwrap() {
    ///         scope.spawn(move || {
    ///             let mut value = [group.rank()];
    ///             group.all_reduce(&mut value, ReduceOp::Sum).unwrap();
    ///             assert_eq!(value, [3]);
    ///         });
    ///     }
    /// });
    /// ```
    pub fn threads(size: usize) -> Result<Vec<Self>> {
        Ok(Mesh::threads(size)?.into_iter().map(|mesh| Self::new(mesh, Algorithm::Auto)).collect())
    }

    fn new(mesh: Mesh, algorithm: Algorithm) -> Self {
        let settings =
            Settings { algorithm, timeout: mesh.timeout(), interrupt: mesh.interrupt().cloned() };
        let handle = GroupHandle {
            mailbox: mesh.mailbox().clone(),
            record: Arc::default(),
            hosts: mesh.topology().hosts(),
        };
        Self {
            worker: None,
            engine: Some(Box::new(Engine { mesh, scratch: Scratch::default() })),
            handle,
            settings,
            is_in_background: false,
        }
    }

    /// Makes this the group of another mesh, with the same settings and record of calls.
    pub(crate) fn replace_mesh(&mut self, mesh: Mesh) {
        let mut next = Self::new(mesh, self.settings.algorithm);
        next.handle.record = self.handle.record.clone();
        *self = next;
    }

    /// No rank may use the group, or leave it, before all have their links.
    fn form(mut mesh: Mesh, algorithm: Algorithm) -> Result<Self> {
        let call = Call::new(Kind::Form);
        mesh.begin(signature(call))
            .and_then(|()| algorithms::barrier(&mut mesh))
            .context(|| call)?;
        mesh.end();
        Ok(Self::new(mesh, algorithm))
    }

    /// Forms a group of some of this one's ranks, numbered as listed. Exactly those ranks call
    /// this, with the same list.
    ///
    /// It needs no other rank, not even rank 0, and works after this group has failed. The new group starts with this one's settings, and is independent of it from then
    /// on.
    pub fn subgroup(&mut self, members: &[usize]) -> Result<Self> {
        Self::form(self.engine()?.mesh.subgroup(members)?, self.settings.algorithm)
    }

    /// Forms a subgroup of the ranks that give the same `colour`, in their present order. All ranks
    /// call this.
    pub fn split(&mut self, colour: u64) -> Result<Self> {
        let mut colours = vec![0u64; self.size()];
        self.run(Call::new(Kind::Split), |engine| {
            algorithms::all_gather(
                &mut engine.mesh,
                &colour.to_ne_bytes(),
                bytemuck::cast_slice_mut(&mut colours),
                |rank| 8 * rank,
            )
        })?;
        self.subgroup(&(0..self.size()).filter(|&rank| colours[rank] == colour).collect::<Vec<_>>())
    }

    /// This rank, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.handle.mailbox.rank()
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.handle.mailbox.size()
    }

    /// The number of hosts. Ranks that share memory are on one, and a rank that insists on TCP
    /// counts as its own.
    pub fn hosts(&self) -> usize {
        self.handle.hosts
    }

    /// Limits each later call. The default is ten minutes, or `RONDEL_TIMEOUT` seconds.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.settings.timeout = timeout;
        self.apply_settings();
    }

    /// Chooses how later reductions are computed.
    pub fn set_algorithm(&mut self, algorithm: Algorithm) {
        self.settings.algorithm = algorithm;
    }

    /// Lets blocking calls be interrupted, for instance by Ctrl-C in an interpreter. It is asked on
    /// the calling thread.
    pub fn set_interrupt(&mut self, interrupt: Option<Interrupt>) {
        self.settings.interrupt = interrupt;
        self.apply_settings();
    }

    pub(crate) fn apply_settings(&mut self) {
        if let Some(engine) = &mut self.engine {
            engine.mesh.set_timeout(self.settings.timeout);
            engine.mesh.set_interrupt(self.settings.interrupt.clone());
        }
    }

    /// Allocates `len` zeros that the ranks on this host read in place, which makes large
    /// calls faster when every rank's input is such a buffer, or a part of one. Only this rank
    /// takes part.
    ///
    /// The buffer owns its memory, all of which exists at once. If shared memory cannot be had, it
    /// is private.
    pub fn alloc<T: Element>(&self, len: usize) -> Result<SharedBuffer<T>> {
        self.handle.mailbox.alloc(len)
    }

    /// A handle for other threads.
    pub fn handle(&self) -> GroupHandle {
        self.handle.clone()
    }

    /// See [`GroupHandle::abort`].
    pub fn abort(&self, cause: impl fmt::Display) {
        self.handle.abort(cause);
    }

    /// See [`GroupHandle::recent_calls`].
    pub fn recent_calls(&self) -> Vec<CallRecord> {
        self.handle.recent_calls()
    }

    /// Keyed, non-blocking transfers of bytes between the ranks.
    #[inline]
    pub fn mailbox(&self) -> &Mailbox {
        &self.handle.mailbox
    }

    /// Runs one collective call, after the non-blocking ones that were started before it.
    #[inline]
    pub(crate) fn run(
        &mut self,
        call: Call,
        work: impl FnOnce(&mut Engine) -> Result<()>,
    ) -> Result<()> {
        self.engine()?;
        let (Some(engine), record) = (&mut self.engine, &self.handle.record) else {
            unreachable!("it was just fetched")
        };
        let number = record.begin(call);
        let result = engine
            .mesh
            .begin(signature(call))
            .and_then(|()| work(engine))
            .map(|()| engine.mesh.end())
            .context(|| call);
        record.end(number, result.as_ref().copied());
        result
    }

    /// Fails a call whose arguments are wrong. The ranks still compare calls, so that none waits
    /// for this one. If all made the same mistake, the group stays usable.
    #[cold]
    pub(crate) fn reject(&mut self, call: Call, problem: impl fmt::Display) -> Result<()> {
        self.run(call.invalid(), |engine| {
            Err(match algorithms::barrier(&mut engine.mesh).map(|()| engine.mesh.end()) {
                Ok(()) => status!(InvalidArgument, "{problem}"),
                Err(failure) => status!(InvalidArgument, "{problem}; then {}", failure.message())
                    .with_cause(failure),
            })
        })
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if self.mailbox().is_inherited() {
            // Its thread is the parent's.
            std::mem::forget(self.worker.take());
        } else if self.worker.as_ref().is_some_and(Worker::is_busy) {
            self.abort("it was dropped with calls in flight");
        }
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for GroupHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GroupHandle").field(&self.mailbox).finish()
    }
}

/// A call as the transport carries and compares it.
#[inline]
pub(crate) fn signature(call: Call) -> Signature {
    Signature { words: call.words(), describe: |words| Call::from_words(words).to_string() }
}
