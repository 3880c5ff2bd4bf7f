//! What a rank knows before it joins.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use rondel_status::{Result, Status, bail};
use socket2::Socket;

use crate::handshake::Credentials;
use crate::limits::{DEFAULT_HEARTBEAT_TIMEOUT, DEFAULT_TIMEOUT};
use crate::meeting::{Endpoint, PeerAddress, Reception, port_of_job, split_port};
use crate::sys;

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
pub enum Meeting {
    /// At `host:port`.
    Tcp(String),
    /// On a local socket named after the job.
    Local,
    /// Wherever rank 0 says through MPICH's process manager, on this descriptor.
    Pmi(i32),
}

pub struct Settings {
    pub rank: usize,
    pub size: usize,
    pub meeting: Meeting,
    /// Rank 0's socket, if it is listening already.
    pub listener: Option<Socket>,
    /// The job's name, which may be empty.
    pub job: String,
    /// The secret that peers must prove to know, which may be empty.
    pub token: Vec<u8>,
    pub transport: Transport,
    /// The `host` or `host:port` at which peers are told to reach this rank.
    pub advertise: Option<String>,
    /// Whether the launcher says that all ranks share a host.
    pub one_host: bool,
    /// The environment variables that gave the rank, the size and the address, for messages.
    pub origin: Option<String>,
    pub timeout: Duration,
    pub heartbeat_timeout: Duration,
    /// The launcher that has restarted this rank makes this file if the job finishes.
    pub end_file: Option<PathBuf>,
}

impl Settings {
    pub fn new(rank: usize, size: usize, meeting: Meeting) -> Self {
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
            origin: None,
            timeout: DEFAULT_TIMEOUT,
            heartbeat_timeout: DEFAULT_HEARTBEAT_TIMEOUT,
            end_file: None,
        }
    }

    pub fn endpoint(&self) -> Result<Endpoint> {
        let tcp =
            |host: &str, port| Endpoint::Tcp { host: host.into(), port, one_host: self.one_host };
        let Meeting::Tcp(address) = &self.meeting else {
            let local = sys::local_address(self.credentials().job);
            return Ok(
                local.map_or_else(|| tcp("127.0.0.1", port_of_job(&self.job)), Endpoint::Local)
            );
        };
        match split_port(address) {
            (host, Some(port)) if !host.is_empty() => Ok(tcp(host, port)),
            _ => bail!(
                InvalidArgument,
                "the coordinator's address {address:?} is not of the form host:port"
            ),
        }
    }

    pub fn reception(&self, run: u64, address: PeerAddress) -> Reception {
        // Rank 0 may have been given port 0, or a listener in place of an address.
        let endpoint = match (self.endpoint(), address.meeting_port) {
            (Ok(Endpoint::Tcp { host, one_host, .. }), Some(port)) => {
                Endpoint::Tcp { host, port, one_host }
            }
            (Ok(endpoint), _) => endpoint,
            (Err(_), port) => {
                let host = address.reached.to_string();
                Endpoint::Tcp { host, port: port.unwrap_or(0), one_host: self.one_host }
            }
        };
        let allows_tcp = self.transport != Transport::Shm;
        Reception { endpoint, credentials: self.credentials(), run, address, allows_tcp }
    }

    pub fn credentials(&self) -> Credentials {
        Credentials { job: sys::digest(self.job.as_bytes()), token: self.token.clone() }
    }
}
