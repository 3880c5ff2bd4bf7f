//! The rounds in which a job's ranks learn about each other.
//!
//! 1. Each names a local socket that it listens on, and its heartbeat time-out.
//! 2. Each probes those sockets. The lowest rank that it reaches stands for its *host*.
//! 3. If any link needs TCP, each listens on the address that reached the coordinator, and tells
//!    the others.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use rondel_status::{Result, ResultExt, ensure};
use socket2::Socket;

use super::address::{listen_at, resolve, split_port};
use super::coordinator::Star;
use super::settings::{Settings, Transport};
use super::waiting::Waiter;
use crate::acceptor::{self, Acceptor};
use crate::handshake::{self, Credentials};
use crate::limits::MIN_HEARTBEAT_TIMEOUT;
use crate::node::Node;
use crate::sys;
use crate::topology::Member;

/// What a rank says in the second round.
struct Placement {
    /// The lowest rank on its host.
    host: u64,
    /// The first core that it may run on, and how many it may use.
    cores: [u64; 2],
    shares_memory: bool,
}

fn pack(ip: IpAddr) -> [u64; 2] {
    let bits = match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits(),
        IpAddr::V6(ip) => ip.to_bits(),
    };
    [(bits >> 64) as u64, bits as u64]
}

fn unpack(high: u64, low: u64) -> IpAddr {
    Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(low)).to_canonical()
}

pub fn form(settings: &mut Settings, waiter: Waiter<'_>) -> Result<Node> {
    let star = Star::form(settings, waiter)?;
    let rank = settings.rank;

    let name = sys::random()?;
    let local = sys::local_address(name).and_then(|address| acceptor::listen(&address).ok());
    let [high, low] = pack(star.own_address());
    let own_timeout = settings.heartbeat_timeout.as_millis().try_into().unwrap_or(u64::MAX);
    let names = star.all_gather([name, high, low, own_timeout])?;
    let [first_name, first_high, first_low, _] = names[0];
    let longest_timeout = names.iter().map(|&[.., timeout]| timeout).max().unwrap_or(own_timeout);
    let heartbeat_timeout = Duration::from_millis(longest_timeout).max(MIN_HEARTBEAT_TIMEOUT);
    let local_addresses = Vec::from_iter(names.iter().map(|&[name, ..]| sys::local_address(name)));

    let is_reachable = |&other: &usize| {
        let address = local_addresses[other].as_ref();
        address.is_some_and(|address| handshake::connect(address, waiter.limit).is_ok())
    };
    let host = (0..rank).find(is_reachable).unwrap_or(rank);
    let shares_memory = local.is_some() && settings.transport != Transport::Tcp;
    let (first_core, cores) = sys::affinity();
    let words = [host, first_core, cores, shares_memory.into()].map(|word| word as u64);
    let placement = |[host, first_core, cores, shares]: [u64; 4]| Placement {
        host,
        cores: [first_core, cores],
        shares_memory: shares == 1,
    };
    let placements = Vec::from_iter(star.all_gather(words)?.into_iter().map(placement));

    let mut domains = HashMap::new();
    let mut members = Vec::new();
    for (rank, (placement, local)) in placements.iter().zip(local_addresses).enumerate() {
        let host = placement.host;
        let memory_domain =
            if placement.shares_memory { *domains.entry(host).or_insert(rank) } else { rank };
        members.push(Member { host, memory_domain, oversubscribed: false, local, tcp: None });
    }
    members[rank].oversubscribed = is_oversubscribed(&placements, rank);

    let mut listeners = Vec::from_iter(local.filter(|_| shares_memory));
    let domain = members[rank].memory_domain;
    if let Some(apart) = members.iter().position(|member| member.memory_domain != domain) {
        ensure!(
            settings.transport != Transport::Shm,
            FailedPrecondition,
            "the transport shm was asked for, but rank {apart} shares no memory with this rank"
        );
        // A rank that came over loopback is on rank 0's host, which other hosts know by rank 0's
        // address.
        let reached = match star.own_address() {
            own if own.is_loopback() => unpack(first_high, first_low),
            own => own,
        };
        let (listener, address) = listen(settings, reached, star.port(), waiter)?;
        listeners.push(listener);
        let [high, low] = pack(address.ip());
        let addresses = star.all_gather([high, low, address.port().into()])?;
        for (member, [high, low, port]) in members.iter_mut().zip(addresses) {
            member.tcp = Some(SocketAddr::new(unpack(high, low), port as u16));
        }
    }
    // Rank 0's random name tells this run from any other of the same job.
    let credentials = Credentials { job: first_name, token: settings.token.clone() };
    let acceptor = Acceptor::new(listeners, credentials, rank, settings.size)?;
    Node::process(rank, members, acceptor, heartbeat_timeout)
}

/// Whether more ranks run on this rank's cores than there are cores.
fn is_oversubscribed(placements: &[Placement], rank: usize) -> bool {
    let own = &placements[rank];
    let sharers =
        placements.iter().filter(|other| other.host == own.host && other.cores == own.cores);
    // This is the lesser of the affinity and the cgroup's quota.
    sharers.count() > std::thread::available_parallelism().map_or(1, usize::from)
}

/// Makes this rank's TCP listener, and gives the address to tell its peers.
fn listen(
    settings: &Settings,
    reached: IpAddr,
    coordinators_port: Option<u16>,
    waiter: Waiter<'_>,
) -> Result<(Socket, SocketAddr)> {
    let mut address = match settings.advertise.as_deref().map(split_port) {
        Some((host, port)) => {
            let look_up = || Ok(resolve(host, port.unwrap_or(0))?);
            waiter.retry(format_args!("the name {host}"), look_up)?[0]
        }
        None => SocketAddr::new(reached, 0),
    };
    let listen =
        || listen_at(&[address], address.port()).context(|| format!("listening on {address}"));
    let port_of = |listener: &Socket| Some(listener.local_addr().ok()?.as_socket()?.port());
    let mut listener = listen()?;
    // The job's next join needs the coordinator's port again.
    if address.port() == 0 && port_of(&listener) == coordinators_port {
        listener = listen()?;
    }
    address.set_port(port_of(&listener).unwrap_or(0));
    Ok((listener, address))
}
