//! Joining a job.

mod coordinator;
mod launchers;
#[cfg(all(test, not(rondel_loom)))]
mod mutation_tests;
mod newcomer;
#[allow(unsafe_code)]
mod pmi;
mod roster;
mod settings;
mod star;
#[cfg(all(test, not(rondel_loom)))]
mod tests;
mod waiting;

use std::fmt;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use rondel_status::{Result, ResultExt, ensure, status};

use self::coordinator::{Met, TIME_TO_TELL};
use self::roster::Joined;
pub use self::settings::Transport;
use self::settings::{Meeting, Settings};
use self::waiting::{Progress, Waiter};
use crate::handshake::{Interrupt, WaitLimit};
use crate::limits::check_job_size;
use crate::mesh::Mesh;

type Report = Arc<dyn Fn(&str) + Send + Sync>;

/// One rank's way into a job. Rank 0 is the *coordinator*: it listens until all have come, and
/// tells each where the others are. After that it has no special role.
///
/// If the job is running already and [takes newcomers](Mesh::applicants), the join ends at its next
/// regroup, and the rank and the size that it was given are of no account.
pub struct Join {
    settings: Settings,
    interrupt: Option<Interrupt>,
    on_wait: Option<Report>,
}

impl Join {
    /// Joins as `rank` of `size` through the coordinator at `host:port`. No environment variable is
    /// read.
    pub fn new(rank: usize, size: usize, coordinator: impl Into<String>) -> Self {
        Self::with(Settings::new(rank, size, Meeting::Tcp(coordinator.into())))
    }

    /// Reads what the innermost launcher set, and the `RONDEL_*` variables. With no launcher, the
    /// job has one rank.
    ///
    /// If a `RONDEL_*` variable is wrong, this takes up to two seconds to tell the other ranks.
    pub fn from_env() -> Result<Self> {
        let (settings, tuned) = launchers::from_env()?;
        let mut join = Self::with(settings);
        if let Err(cause) = &tuned
            && join.size() > 1
        {
            _ = join
                .wait(|it, waiter| coordinator::decline(it, cause, waiter.within(TIME_TO_TELL)));
        }
        tuned.map(|()| join)
    }

    fn with(settings: Settings) -> Self {
        Self { settings, interrupt: None, on_wait: None }
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.settings.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.settings.size
    }

    /// Names the job. Ranks that give another name are turned away.
    #[must_use]
    pub fn job(mut self, name: impl Into<String>) -> Self {
        self.settings.job = name.into();
        self
    }

    /// Sets a secret that every peer must prove to know. It is never sent. Data is not encrypted.
    #[must_use]
    pub fn token(mut self, secret: impl Into<Vec<u8>>) -> Self {
        self.settings.token = secret.into();
        self
    }

    /// Overrides the choice of transport.
    #[must_use]
    pub fn transport(mut self, transport: Transport) -> Self {
        self.settings.transport = transport;
        self
    }

    /// Tells peers to reach this rank at `host` or `host:port`, in place of the address that
    /// reached the coordinator.
    #[must_use]
    pub fn advertise(mut self, address: impl Into<String>) -> Self {
        self.settings.advertise = Some(address.into());
        self
    }

    /// Limits the join, and each later call until that is changed. The default is ten minutes.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// Sets how long a peer may give no sign of life before its groups fail. The default is a
    /// minute. Signs of life come from a background thread, so a slow peer still gives them. If the
    /// ranks set different limits, the longest holds.
    #[must_use]
    pub fn heartbeat_timeout(mut self, timeout: Duration) -> Self {
        self.settings.heartbeat_timeout = timeout;
        self
    }

    /// Calls `report` when the join has taken a few seconds, and then once a minute. It gets a
    /// sentence that says whom this rank awaits, and which environment variables told it to.
    #[must_use]
    pub fn on_wait(mut self, report: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.on_wait = Some(Arc::new(report));
        self
    }

    /// Lets the join and later calls be interrupted.
    #[must_use]
    pub fn interrupt(mut self, interrupt: Interrupt) -> Self {
        self.interrupt = Some(interrupt);
        self
    }

    /// Gives rank 0 a ready listener to coordinate on.
    #[must_use]
    pub fn listener(mut self, listener: TcpListener) -> Self {
        self.settings.listener = Some(listener.into());
        self
    }

    /// Makes rank 0 listen now, and returns where. With port 0, pass the result to the others by
    /// any means.
    pub fn listen(&mut self) -> Result<SocketAddr> {
        let rank = self.rank();
        ensure!(rank == 0, FailedPrecondition, "only rank 0 listens, and this is rank {rank}");
        let listener = match self.settings.listener.take() {
            Some(listener) => listener,
            None => self.wait(|settings, waiter| coordinator::bind(settings, waiter))?,
        };
        let address = self.settings.listener.insert(listener).local_addr()?.as_socket();
        address.ok_or_else(|| {
            status!(FailedPrecondition, "this job meets on a local socket, which has no port")
        })
    }

    /// Waits for every rank, and returns the mesh of the whole job. Some ranks may still be making
    /// their links, so the first call on it should be a barrier, unless it is a
    /// [newcomer's](Mesh::is_newcomer).
    pub fn connect(mut self) -> Result<Mesh> {
        let rank = self.rank();
        let size = self.size();
        check_job_size(size)?;
        ensure!(rank < size, InvalidArgument, "rank {rank} is not in a job of {size}");
        let failed = format!("{} could not join its job", self.describe());
        let timeout = self.settings.timeout;
        let mesh = if size == 1 {
            Mesh::threads(1).map(|mut meshes| meshes.remove(0))
        } else {
            self.wait(join_job).and_then(|Joined { node, group, reception }| {
                Mesh::of_job(node, group, Some(reception), timeout, self.interrupt.clone())
            })
        };
        let mut mesh = mesh.context(|| failed)?;
        mesh.set_timeout(timeout);
        mesh.set_interrupt(self.interrupt);
        Ok(mesh)
    }

    /// Runs `work`, whose waits obey the time-out and the interrupt, and are reported.
    fn wait<T>(&mut self, work: impl FnOnce(&mut Settings, Waiter<'_>) -> Result<T>) -> Result<T> {
        let progress = Progress::new();
        let this_rank = self.describe();
        let end_file = self.settings.end_file.clone();
        let check = || {
            // The file's removal tells the launcher that this rank was never admitted.
            let has_ended =
                end_file.as_ref().is_some_and(|file| std::fs::remove_file(file).is_ok());
            ensure!(!has_ended, Cancelled, "the job has finished without this rank");
            if let Some(report) = &self.on_wait
                && let Some(awaited) = progress.due_report()
            {
                report(&format!("{this_rank} is waiting for {awaited}"));
            }
            self.interrupt.as_ref().map_or(Ok(()), |interrupt| interrupt())
        };
        let limit = WaitLimit { deadline: self.settings.timeout.into(), check: &check };
        work(&mut self.settings, Waiter { limit, progress: &progress })
    }

    fn describe(&self) -> String {
        let Settings { rank, size, origin, .. } = &self.settings;
        match origin {
            Some(variables) => format!("rank {rank} of {size} (from {variables})"),
            None => format!("rank {rank} of {size}"),
        }
    }
}

fn join_job(settings: &mut Settings, waiter: Waiter<'_>) -> Result<Joined> {
    if let Meeting::Pmi(fd) = settings.meeting {
        pmi::arrange(settings, fd, waiter)
            .context(|| "asking MPICH's process manager where to meet")?;
    }
    loop {
        match coordinator::meet(settings, waiter)? {
            Met::Founders(star) => {
                return roster::form(settings, &star, waiter).inspect_err(|cause| star.fail(cause));
            }
            Met::Members(invitation, own_address) => {
                if let Some(joined) = newcomer::apply(settings, invitation, own_address, waiter)? {
                    return Ok(joined);
                }
            }
        }
        waiter.limit.poll(&mut []).map_err(|failure| waiter.explain(failure))?;
    }
}

impl fmt::Debug for Join {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Join")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .field("meeting", &self.settings.meeting)
            .finish_non_exhaustive()
    }
}
