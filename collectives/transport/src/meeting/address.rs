//! Addresses as text, names, and listening sockets.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use rondel_status::{Result, ResultExt};
use socket2::Socket;

use crate::{acceptor, sys};

/// Ports that are derived from a job's name. They lie below those that the system hands out.
const JOB_PORTS: std::ops::Range<u16> = 20_000..29_000;

pub fn port_of_job(job: &str) -> u16 {
    JOB_PORTS.start + (sys::digest(job.as_bytes()) % JOB_PORTS.len() as u64) as u16
}

/// Writes `host:port`, with brackets around an IPv6 address.
pub fn host_and_port(host: &str, port: u16) -> String {
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(ip) => SocketAddr::new(ip, port).to_string(),
        Err(_) => format!("{host}:{port}"),
    }
}

/// Splits `host`, `host:port`, `::1` or `[::1]:port`.
pub fn split_port(address: &str) -> (&str, Option<u16>) {
    if let Some((host, port)) = address.rsplit_once(':')
        && (!host.contains(':') || host.ends_with(']'))
        && let Ok(port) = port.parse()
    {
        return (host.trim_matches(['[', ']']), Some(port));
    }
    (address.trim_matches(['[', ']']), None)
}

/// Looks a name up, giving at least one address.
pub fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    let addresses: Vec<_> = (host, port).to_socket_addrs()?.collect();
    if addresses.is_empty() {
        return Err(io::Error::other("the name has no address"));
    }
    Ok(addresses)
}

/// Listens at the first of `addresses` that is this host's own. If none is, as behind address
/// translation, it listens on `port` of every interface.
pub fn listen_at(addresses: &[SocketAddr], port: u16) -> io::Result<Socket> {
    for &address in addresses {
        match acceptor::listen(&address.into()) {
            Err(error) if error.kind() != io::ErrorKind::AddrInUse => {}
            outcome => return outcome,
        }
    }
    let listen = |ip: IpAddr| acceptor::listen(&SocketAddr::new(ip, port).into());
    listen(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| listen(Ipv4Addr::UNSPECIFIED.into()))
}

/// Where a rank's peers are to reach it over TCP.
#[derive(Clone)]
pub struct PeerAddress {
    /// The `host` or `host:port` that the user has given.
    pub advertised: Option<String>,
    /// The address of this host that has reached the meeting.
    pub reached: IpAddr,
    /// The meeting's port, which the job may need again.
    pub meeting_port: Option<u16>,
}

impl PeerAddress {
    pub fn look_up(&self) -> io::Result<SocketAddr> {
        match self.advertised.as_deref().map(split_port) {
            Some((host, port)) => Ok(resolve(host, port.unwrap_or(0))?[0]),
            None => Ok(SocketAddr::new(self.reached, 0)),
        }
    }

    /// Makes a listener at what [`look_up`](Self::look_up) gave. Returns it with its whole address.
    pub fn listen(&self, mut address: SocketAddr) -> Result<(Socket, SocketAddr)> {
        let listen =
            || listen_at(&[address], address.port()).context(|| format!("listening on {address}"));
        let port_of = |listener: &Socket| Some(listener.local_addr().ok()?.as_socket()?.port());
        let mut listener = listen()?;
        if address.port() == 0 && port_of(&listener) == self.meeting_port {
            listener = listen()?;
        }
        address.set_port(port_of(&listener).unwrap_or(0));
        Ok((listener, address))
    }
}
