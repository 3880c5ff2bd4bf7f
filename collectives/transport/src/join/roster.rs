//! The rounds in which a job's ranks learn about each other.
//!
//! 1. Each names a local socket that it listens on.
//! 2. Each probes those sockets. The lowest rank that it reaches stands for its *host*.
//! 3. If any link needs TCP, each listens on the address that reached the coordinator, and tells
//!    the others.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use rondel_status::{Result, ResultExt, bail};
use socket2::{SockAddr, Socket};

use super::coordinator::{self, Star};
use super::door::{self, Door};
use super::handshake::{self, Credentials, Patience};
use super::{Join, Transport};
use crate::node::Node;
use crate::sys;

/// What is known about one rank of the job.
#[derive(Clone, Debug)]
pub struct Member {
    /// The lowest rank on the same host.
    pub host: u64,
    /// The lowest rank that shares memory with this one.
    pub island: usize,
    /// Whether it shares its cores with more ranks than there are cores.
    pub crowded: bool,
    pub local: Option<SockAddr>,
    pub tcp: Option<SocketAddr>,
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

pub fn form(join: &mut Join, patience: Patience<'_>) -> Result<Node> {
    let star = Star::form(join, patience)?;
    let rank = join.rank;
    let size = join.size;

    let name = sys::random()?;
    let local = sys::local_address(name).and_then(|address| door::listen(&address).ok());
    let [high, low] = pack(star.own_address());
    let names = star.all_gather([name, high, low])?;
    let address_of = |rank: usize| sys::local_address(names[rank][0]);

    let reaches = |&other: &usize| {
        address_of(other).is_some_and(|address| handshake::connect(&address, patience).is_ok())
    };
    let host = (0..rank).find(reaches).unwrap_or(rank);
    let shares = local.is_some() && join.transport != Transport::Tcp;
    let (first_core, cores) = sys::affinity();
    let places =
        star.all_gather([host, first_core, cores, shares.into()].map(|word| word as u64))?;

    let mut islands = std::collections::HashMap::new();
    let mut island = |rank: usize| {
        if places[rank][3] == 1 { *islands.entry(places[rank][0]).or_insert(rank) } else { rank }
    };
    let mut members: Vec<_> = (0..size)
        .map(|rank| Member {
            host: places[rank][0],
            island: island(rank),
            crowded: false,
            local: address_of(rank),
            tcp: None,
        })
        .collect();
    // This is the lesser of the affinity and the cgroup's quota.
    let usable = std::thread::available_parallelism().map_or(1, usize::from);
    members[rank].crowded =
        places.iter().filter(|place| place[..3] == places[rank][..3]).count() > usable;

    let mut listeners: Vec<_> = local.filter(|_| shares).into_iter().collect();
    if let Some(apart) = members.iter().position(|member| member.island != members[rank].island) {
        if join.transport == Transport::Shm {
            bail!(
                FailedPrecondition,
                "the transport shm was asked for, but rank {apart} shares no memory with this rank"
            );
        }
        // A rank that came over loopback is on rank 0's host, which other hosts know by rank 0's
        // address.
        let reached = if star.own_address().is_loopback() {
            unpack(names[0][1], names[0][2])
        } else {
            star.own_address()
        };
        let (listener, address) = listen(join, reached, star.port(), patience)?;
        listeners.push(listener);
        let [high, low] = pack(address.ip());
        for (member, [high, low, port]) in
            members.iter_mut().zip(star.all_gather([high, low, address.port().into()])?)
        {
            member.tcp = Some(SocketAddr::new(unpack(high, low), port as u16));
        }
    }
    // Rank 0's random name tells this run from any other of the same job.
    let credentials = Credentials { job: names[0][0], token: join.token.clone() };
    Node::process(rank, members, Door::new(listeners, credentials, rank, size)?)
}

fn listen(
    join: &Join,
    reached: IpAddr,
    avoid: Option<u16>,
    patience: Patience<'_>,
) -> Result<(Socket, SocketAddr)> {
    let mut address = match join.advertise.as_deref().map(coordinator::split_port) {
        Some((host, port)) => coordinator::retry(patience, &format!("the name {host}"), || {
            coordinator::resolve(host, port.unwrap_or(0))
        })?[0],
        None => SocketAddr::new(reached, 0),
    };
    let listen = || -> Result<(Socket, Option<u16>)> {
        let listener =
            coordinator::listen_at(address).context(|| format!("listening on {address}"))?;
        let port = listener.local_addr()?.as_socket().map(|address| address.port());
        Ok((listener, port))
    };
    let mut found = listen()?;
    // The job's next join needs the coordinator's port again.
    if address.port() == 0 && found.1 == avoid {
        found = listen()?;
    }
    address.set_port(found.1.unwrap_or(0));
    Ok((found.0, address))
}
