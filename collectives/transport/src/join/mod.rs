//! Joining a job.

mod coordinator;
pub(crate) mod door;
pub(crate) mod handshake;
mod launchers;
#[cfg(all(test, not(rondel_loom)))]
mod mutation_tests;
#[allow(unsafe_code)]
mod pmi;
mod roster;
#[cfg(all(test, not(rondel_loom)))]
mod tests;

use std::net::{SocketAddr, TcpListener};
use std::str::FromStr;
use std::time::Duration;
use std::{fmt, io};

use rondel_status::{Result, ResultExt, Status, bail, ensure};
use socket2::Socket;

use self::handshake::{Credentials, Patience};
pub(crate) use self::roster::Member;
use crate::mesh::DEFAULT_TIMEOUT;
use crate::node::Node;
use crate::{Interrupt, Mesh, sys};

/// The most ranks that a job may have.
pub(crate) const MAX_RANKS: usize = 1 << 16;

/// What carries data between processes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory between ranks that turn out to share a host, and TCP between the others.
    #[default]
    Auto,
    /// As `Auto`, but a job that spans hosts is an error.
    Shm,
    /// TCP for all of this rank's links.
    Tcp,
}

impl FromStr for Transport {
    type Err = Status;

    fn from_str(name: &str) -> Result<Self> {
        match name.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "shm" => Ok(Self::Shm),
            "tcp" => Ok(Self::Tcp),
            _ => bail!(InvalidArgument, "{name:?} is not a transport; use auto, shm or tcp"),
        }
    }
}

/// Where rank 0 gathers the others.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Meeting {
    /// At `host:port`.
    Tcp(String),
    /// On a local socket named after the job.
    Local,
    /// Wherever rank 0 says through MPICH's process manager, on this descriptor.
    Pmi(i32),
}

/// One rank's way into a job. Rank 0 is the *coordinator*: it listens until all have come, and
/// tells each where the others are. After that it has no special role.
pub struct Join {
    rank: usize,
    size: usize,
    meeting: Meeting,
    listener: Option<Socket>,
    job: String,
    token: Vec<u8>,
    transport: Transport,
    advertise: Option<String>,
    /// Whether the launcher says that all ranks share a host.
    one_host: bool,
    timeout: Duration,
    interrupt: Option<Interrupt>,
}

impl Join {
    /// Joins as `rank` of `size` through the coordinator at `host:port`. No environment variable is
    /// read.
    pub fn new(rank: usize, size: usize, coordinator: impl Into<String>) -> Self {
        Self::at(rank, size, Meeting::Tcp(coordinator.into()))
    }

    fn at(rank: usize, size: usize, meeting: Meeting) -> Self {
        Self {
            rank,
            size,
            meeting,
            listener: None,
            job: String::new(),
            token: Vec::new(),
            transport: Transport::Auto,
            advertise: None,
            one_host: false,
            timeout: DEFAULT_TIMEOUT,
            interrupt: None,
        }
    }

    /// Reads what the launcher set, and the `RONDEL_*` variables. With no launcher, the job has one
    /// rank.
    pub fn from_env() -> Result<Self> {
        launchers::detect(&|name| {
            std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
        })
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Names the job. Ranks that give another name are turned away.
    #[must_use]
    pub fn job(mut self, name: impl Into<String>) -> Self {
        self.job = name.into();
        self
    }

    /// Sets a secret that every peer must prove to know. It is never sent. Data is not encrypted.
    #[must_use]
    pub fn token(mut self, secret: impl Into<Vec<u8>>) -> Self {
        self.token = secret.into();
        self
    }

    /// Overrides the choice of transport.
    #[must_use]
    pub fn transport(mut self, transport: Transport) -> Self {
        self.transport = transport;
        self
    }

    /// Tells peers to reach this rank at `host` or `host:port`, in place of the address that
    /// reached the coordinator.
    #[must_use]
    pub fn advertise(mut self, address: impl Into<String>) -> Self {
        self.advertise = Some(address.into());
        self
    }

    /// Limits the join, and each later call until that is changed. The default is ten minutes.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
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
        self.listener = Some(listener.into());
        self
    }

    /// Makes rank 0 listen now, and returns where. With port 0, pass the result to the others by
    /// any means.
    pub fn listen(&mut self) -> Result<SocketAddr> {
        ensure!(
            self.rank == 0,
            FailedPrecondition,
            "only rank 0 listens, and this is rank {}",
            self.rank
        );
        let listener = match self.listener.take() {
            Some(listener) => listener,
            None => coordinator::bind(
                self,
                Patience { deadline: self.timeout.into(), check: &self.check() },
            )?,
        };
        let address = self.listener.insert(listener).local_addr()?.as_socket();
        Ok(address.ok_or_else(|| {
            io::Error::other("this job meets on a local socket, which has no port")
        })?)
    }

    /// Waits for every rank, and returns the mesh of the whole job. Some ranks may still be making
    /// their links, so the first call on it should be a barrier.
    pub fn connect(mut self) -> Result<Mesh> {
        let rank = self.rank;
        let size = self.size;
        ensure!(
            (1..=MAX_RANKS).contains(&size),
            InvalidArgument,
            "a job has from 1 to {MAX_RANKS} ranks, not {size}"
        );
        ensure!(rank < size, InvalidArgument, "rank {rank} is not in a job of {size}");
        let check = self.check();
        let patience = Patience { deadline: self.timeout.into(), check: &check };
        let node = if size == 1 {
            Node::threads(1).map(|mut nodes| nodes.remove(0))
        } else {
            self.meet(patience)
        };
        node.and_then(|node| Mesh::of_job(node, self.timeout, self.interrupt))
            .context(|| format!("rank {rank} of {size} could not join its job"))
    }

    fn meet(&mut self, patience: Patience<'_>) -> Result<Node> {
        if let Meeting::Pmi(fd) = self.meeting {
            pmi::arrange(self, fd, patience)
                .context(|| "asking MPICH's process manager where to meet")?;
        }
        roster::form(self, patience)
    }

    fn check(&self) -> impl Fn() -> Result<()> + use<> {
        let interrupt = self.interrupt.clone();
        move || interrupt.as_ref().map_or(Ok(()), |interrupt| interrupt())
    }

    fn credentials(&self) -> Credentials {
        Credentials { job: sys::digest(self.job.as_bytes()), token: self.token.clone() }
    }
}

impl fmt::Debug for Join {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut join = f.debug_struct("Join");
        join.field("rank", &self.rank)
            .field("size", &self.size)
            .field("meeting", &self.meeting)
            .finish_non_exhaustive()
    }
}
