//! The meeting's address: connecting to it, and listening at it.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use socket2::SockAddr;

use super::address::{host_and_port, listen_at, resolve};
use crate::acceptor;
use crate::handshake::{self, Failure, WaitLimit};
use crate::sys::Socket;

/// The limit on one attempt to connect, so that an address that drops packets does not hide the
/// next one.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub enum Endpoint {
    Local(SockAddr),
    Tcp {
        host: String,
        port: u16,
        /// Whether the launcher says that all ranks share a host.
        one_host: bool,
    },
}

impl Endpoint {
    pub fn port(&self) -> Option<u16> {
        match self {
            Self::Local(_) => None,
            Self::Tcp { port, .. } => Some(*port),
        }
    }

    /// Tries each of the endpoint's addresses once.
    pub fn connect(&self, limit: WaitLimit<'_>) -> Result<Arc<Socket>, Failure> {
        let addresses = match self {
            Self::Local(address) => vec![address.clone()],
            Self::Tcp { host, port, .. } => {
                resolve(host, *port)?.into_iter().map(Into::into).collect()
            }
        };
        let mut last_error = io::ErrorKind::NotFound.into();
        for address in &addresses {
            let deadline = limit.deadline.min(CONNECT_TIMEOUT.into());
            last_error = match handshake::connect(address, WaitLimit { deadline, ..limit }) {
                Err(Failure::TimedOut) => io::ErrorKind::TimedOut.into(),
                Err(Failure::Io(error)) => error,
                outcome => return outcome,
            };
        }
        Err(Failure::Io(last_error))
    }

    /// The addresses at which to [listen](Self::listen).
    pub fn look_up(&self) -> io::Result<Vec<SocketAddr>> {
        let Self::Tcp { host, port, one_host } = self else { return Ok(Vec::new()) };
        let mut addresses = resolve(host, *port)?;
        // Many systems map their own name to a loopback address, which other hosts do not see.
        if !(*one_host || host == "localhost" || host.parse::<IpAddr>().is_ok()) {
            addresses.retain(|address| !address.ip().is_loopback());
        }
        Ok(addresses)
    }

    pub fn listen(&self, addresses: &[SocketAddr]) -> io::Result<socket2::Socket> {
        match self {
            Self::Local(address) => acceptor::listen(address),
            Self::Tcp { port, .. } => listen_at(addresses, *port),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(_) => f.write_str("this job's local socket"),
            Self::Tcp { host, port, .. } => f.write_str(&host_and_port(host, *port)),
        }
    }
}
