//! A job's start and end.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use rondel_collectives::{Fault, Group};
use rondel_device::{Client, ClientBuilder, Share};
use rondel_runtime::{Runtime, RuntimeBuilder};
use rondel_status::{Result, Status, bail, ensure, status};
use rondel_sync::{CancelToken, Deadline};
use rondel_tensor::Tensor;

use crate::collectives::Collectives;
use crate::directory::Directory;
use crate::hub::{FAREWELL, Hub};
use crate::steps::JobRendezvousMgr;
use crate::wire::Frame;

/// How long the processes wait for each other at the start, where each may be loading a model.
const START_TIMEOUT: Duration = Duration::from_secs(600);

/// How long a process that has failed waits for rank 0 to report that.
const REPORT_TIMEOUT: Duration = Duration::from_secs(10);

/// How often a process that waits for the end looks whether the job has failed.
const LOOK_AGAIN: Duration = Duration::from_millis(100);

/// One process's part in a job. All processes make the same calls on it, in the same order. Clones
/// share it.
#[derive(Clone)]
pub struct Job {
    pub(crate) hub: Arc<Hub>,
    /// Exchanges at the start take the place of steps, with ids far below theirs.
    exchanges: Arc<AtomicI64>,
}

impl Job {
    /// Joins the job that a launcher started, as [`Group::from_env`] does. With no launcher, it has
    /// one process.
    pub fn from_env() -> Result<Self> {
        Group::from_env().map(Self::new)
    }

    /// A job of the ranks of `group`.
    pub fn new(group: Group) -> Self {
        Self { hub: Hub::start(group), exchanges: Arc::new(AtomicI64::new(FAREWELL + 1)) }
    }

    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.hub.rank()
    }

    /// The number of processes.
    pub fn size(&self) -> usize {
        self.hub.mailbox.size()
    }

    /// This process's block of `count` global ids. Lower ranks get the longer blocks, and the
    /// highest may get none.
    pub fn block(&self, count: usize) -> Range<usize> {
        Share::new(self.rank(), self.size()).block(count)
    }

    /// Starts a client with this process's [block](Self::block) of the job's `count` CPU devices,
    /// in which `CPU:n` has the global id `n`. GPUs that are added to it are counted and dealt in the
    /// same way. Processes that run on the same cores divide them among their pools.
    pub fn cpus(&self, count: usize) -> Result<ClientBuilder> {
        ensure!(
            count <= Client::MAX_DEVICES,
            InvalidArgument,
            "{count} devices exceed the limit of {}",
            Client::MAX_DEVICES
        );
        let ours = [host(), cores()];
        let all = self.gather(&ours)?;
        let sharers = all.iter().take(count).filter(|theirs| **theirs == ours).count();
        let threads = std::thread::available_parallelism().map_or(1, usize::from) / sharers.max(1);
        let neighbours = (0..self.size()).filter(|&rank| all[rank].first() == ours.first());
        let share = Share::new(self.rank(), self.size()).on_a_host_with(neighbours);
        Ok(Client::builder().cpus(count).share(share).threads(threads.max(1)))
    }

    /// Starts a runtime on the devices of all processes, of which `client` has this one's. Their
    /// names and global ids must differ. A job has one runtime, which any number of sessions and
    /// eager contexts may use.
    pub fn runtime(&self, client: Client) -> Result<RuntimeBuilder> {
        let directory =
            Arc::new(Directory::new(self.rank(), &self.gather(&Directory::describe(&client))?)?);
        let steps = JobRendezvousMgr { hub: self.hub.clone(), directory: directory.clone() };
        let cluster = Arc::new(Collectives { steps: steps.clone(), known: Arc::default() });
        Ok(Runtime::builder(client)
            .remote_devices(directory.remote.iter().cloned())
            .remote_rendezvous(Arc::new(steps))
            .collectives(|collectives| collectives.with_cluster(cluster)))
    }

    /// Fails in every process unless all give the same named values. The error shows the first
    /// difference.
    pub fn agree(&self, facts: &[(&str, &str)]) -> Result<()> {
        let all = self.gather(&Vec::from_iter(
            facts.iter().flat_map(|&(name, value)| [name.into(), value.into()]),
        ))?;
        let value = |rank: usize, name: &str| {
            all[rank]
                .as_chunks()
                .0
                .iter()
                .find(|[other, _]| other == name)
                .map_or("none", |[_, value]| value)
        };
        for rank in 1..all.len() {
            let mut names = all[0].iter().step_by(2).chain(all[rank].iter().step_by(2));
            if let Some(name) = names.find(|name| value(0, name) != value(rank, name)) {
                let first = value(0, name);
                let other = value(rank, name);
                bail!(
                    InvalidArgument,
                    "the processes differ in {name}: rank 0 has {first}, but rank {rank} has {other}"
                );
            }
        }
        Ok(())
    }

    /// Fails the running and later steps of every process. The error keeps the code of `cause`, and
    /// names this rank.
    pub fn abort(&self, cause: Status) {
        self.hub.fail(&cause.context(format_args!("rank {}", self.rank())), true);
    }

    /// Ends the job, and returns its outcome: the first failure of any process.
    ///
    /// Rank 0 passes that to `report` while the others wait, since a launcher kills all processes
    /// at the first that exits with a failure. If rank 0 is lost, each of the others reports.
    pub fn finish(self, outcome: Result<()>, report: impl FnOnce(&Result<()>)) -> Result<()> {
        let hub = &self.hub;
        if let Err(error) = &outcome {
            self.abort(error.clone());
        }
        if hub.is_first() {
            // A process's failure comes on the same lane as its farewell, and before it.
            let outcome = outcome
                .and_then(|()| hub.others().try_for_each(|rank| self.farewell(rank).map(drop)));
            let outcome = outcome.and_then(|()| hub.table.status());
            report(&outcome);
            let failed = Vec::from_iter(outcome.is_err().then(|| true.into()));
            hub.announce(&Frame::Signal(FAREWELL, "end".into(), failed));
            return outcome;
        }
        hub.tell(0, &Frame::Signal(FAREWELL, "end".into(), Vec::new()));
        match self.farewell(0) {
            Ok(failed) if failed.is_empty() => outcome,
            Ok(_) => outcome.and_then(|()| hub.table.status()),
            Err(lost) => {
                let outcome = outcome.and_then(|()| hub.table.status()).and(Err(lost));
                report(&outcome);
                outcome
            }
        }
    }

    /// Waits for as long as a rank works. Once the job has failed, only rank 0's report is worth
    /// waiting for.
    fn farewell(&self, rank: usize) -> Result<Vec<Tensor>> {
        let hub = &self.hub;
        let mut deadline = None;
        loop {
            if let Some(farewell) = hub.wait(&hub.farewells, rank, "end", LOOK_AGAIN.into())? {
                return Ok(farewell);
            }
            if let Err(cause) = hub.table.status()
                && (rank != 0
                    || deadline.get_or_insert(Deadline::after(REPORT_TIMEOUT)).has_passed())
            {
                return Err(cause);
            }
        }
    }

    /// Every rank's `lines`, in every process. It is meant for settings at the start, and waits up
    /// to ten minutes.
    pub fn gather(&self, lines: &[String]) -> Result<Vec<Vec<String>>> {
        self.gather_with(lines, START_TIMEOUT.into(), &CancelToken::new())
    }

    /// Like [`gather`](Self::gather), but it waits until `deadline`, which may be
    /// [`Deadline::NEVER`], or until `cancel` is cancelled.
    ///
    /// A process that gives up fails this exchange in all, and the job goes on. The wait also ends
    /// when the job fails, as it does when a process dies or gives no sign of life.
    pub fn gather_with(
        &self,
        lines: &[String],
        deadline: Deadline,
        cancel: &CancelToken,
    ) -> Result<Vec<Vec<String>>> {
        let id = self.exchanges.fetch_add(1, Relaxed);
        let hub = self.hub.clone();
        let _cancel = cancel.on_cancel(move |cause| hub.abort_step(id, &cause, true));
        let all = self.exchange(id, lines, deadline);
        if let Err(error) = &all {
            self.hub.abort_step(id, error, true);
        }
        self.hub.table.remove(id);
        all
    }

    fn exchange(&self, id: i64, lines: &[String], deadline: Deadline) -> Result<Vec<Vec<String>>> {
        let hub = &self.hub;
        let state = hub.table.find_or_create(id);
        let others = Vec::from_iter(hub.others());
        let late = |rank| {
            status!(DeadlineExceeded, "timed out waiting for rank {rank} to exchange its settings")
                .with_cause(Fault::PeerLate(rank))
        };

        let ours = lines.iter().map(|line| line.as_bytes().into()).collect();
        let frame =
            Frame::Signal(id, "start".into(), vec![Tensor::from_strings([lines.len()], ours)?]);
        for &rank in &others {
            hub.send(rank, &frame)?;
        }

        let mut all = vec![Vec::new(); self.size()];
        all[self.rank()] = lines.to_vec();
        for &rank in &others {
            let theirs =
                hub.wait(&state.signals, rank, "start", deadline)?.ok_or_else(|| late(rank))?;
            let lines = theirs.first().map(Tensor::as_strings).transpose()?.unwrap_or_default();
            all[rank] = lines.iter().map(|line| String::from_utf8_lossy(line).into()).collect();
        }
        hub.barrier((id, &state), &others, deadline, late, &|| ())?;
        Ok(all)
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}

/// Names the machine. Where that is not known, all processes share one.
fn host() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

/// Names the cores that this process may run on, if that is known.
fn cores() -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    status.lines().find(|line| line.starts_with("Cpus_allowed:")).unwrap_or("").into()
}
