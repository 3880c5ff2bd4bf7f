//! The rounds in which a job's ranks learn about each other.
//!
//! 1. Each names a local socket that it listens on, and its heartbeat time-out.
//! 2. Each probes those sockets. The lowest rank that it reaches stands for its *host*.
//! 3. If any link needs TCP, each listens on the address that reached the coordinator, and tells
//!    the others.
//! 4. Each says that it is ready.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use rondel_membership::{Member, NodeId, View};
use rondel_status::{Result, ensure};
use socket2::Socket;

use super::settings::{Settings, Transport};
use super::star::Star;
use super::waiting::Waiter;
use crate::acceptor::{self, Acceptor};
use crate::handshake::{self, Credentials};
use crate::limits::MIN_HEARTBEAT_TIMEOUT;
use crate::meeting::{PeerAddress, Reception};
use crate::node::{Group, Identity, Node};
use crate::sys;

/// A process that is in its job.
pub struct Joined {
    pub node: Node,
    pub group: Arc<Group>,
    pub reception: Reception,
}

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

pub fn form(settings: &Settings, star: &Star<'_>, waiter: Waiter<'_>) -> Result<Joined> {
    let rank = settings.rank;

    let name = sys::random()?;
    let local = sys::local_address(name).and_then(|address| acceptor::listen(&address).ok());
    let [high, low] = pack(star.own_address());
    let own_timeout = settings.heartbeat_timeout.as_millis().try_into().unwrap_or(u64::MAX);
    let names = star.all_gather([name, high, low, own_timeout])?;
    // Rank 0's random name tells this run from any other of the same job.
    let [run, first_high, first_low, _] = names[0];
    let longest_timeout = names.iter().map(|&[.., timeout]| timeout).max().unwrap_or(own_timeout);
    let heartbeat_timeout = Duration::from_millis(longest_timeout).max(MIN_HEARTBEAT_TIMEOUT);

    let host =
        (0..rank).find(|&other| is_on_this_host(Some(names[other][0]), waiter)).unwrap_or(rank);
    let shares_memory = local.is_some() && settings.transport != Transport::Tcp;
    let (first_core, cores) = sys::affinity();
    let words = [host, first_core, cores, shares_memory.into()].map(|word| word as u64);
    let placement = |[host, first_core, cores, shares]: [u64; 4]| Placement {
        host,
        cores: [first_core, cores],
        shares_memory: shares == 1,
    };
    let placements = Vec::from_iter(star.all_gather(words)?.into_iter().map(placement));
    let mut members = members(&placements, names.iter().map(|&[name, ..]| name));

    let address = PeerAddress {
        advertised: settings.advertise.clone(),
        // A rank that came over loopback is on rank 0's host, which other hosts know by rank 0's
        // address.
        reached: match star.own_address() {
            own if own.is_loopback() => unpack(first_high, first_low),
            own => own,
        },
        meeting_port: star.port(),
    };
    let mut listeners = Vec::from_iter(local.filter(|_| shares_memory));
    let domain = members[rank].memory_domain;
    if let Some(apart) = members.iter().position(|member| member.memory_domain != domain) {
        ensure!(
            settings.transport != Transport::Shm,
            FailedPrecondition,
            "the transport shm was asked for, but rank {apart} shares no memory with rank {rank}"
        );
        let (listener, tcp) = listen_for_peers(&address, waiter)?;
        listeners.push(listener);
        let [high, low] = pack(tcp.ip());
        let addresses = star.all_gather([high, low, tcp.port().into()])?;
        for (member, [high, low, port]) in members.iter_mut().zip(addresses) {
            member.tcp = Some(SocketAddr::new(unpack(high, low), port as u16));
        }
    }

    let identity = Identity {
        member: members[rank],
        is_oversubscribed: is_oversubscribed(&placements, rank),
        shares_buffers: members.iter().filter(|member| member.memory_domain == domain).count() > 1,
        heartbeat_timeout,
    };
    let credentials = Credentials { job: run, token: settings.token.clone() };
    let acceptor = Acceptor::new(listeners, credentials, identity.member.id.0, settings.size)?;
    let node = Node::process(identity, acceptor)?;
    let group = node.shared.enter(View::of_job(members.into()))?;
    let reception = settings.reception(run, address);
    star.all_gather([0])?;
    Ok(Joined { node, group, reception })
}

/// The ranks, with the names of their local sockets and as yet no TCP address.
fn members(placements: &[Placement], names: impl Iterator<Item = u64>) -> Vec<Member> {
    let mut domains = HashMap::new();
    let member = |(rank, (placement, name)): (usize, (&Placement, u64))| {
        let Placement { host, shares_memory, .. } = *placement;
        let domain = if shares_memory { *domains.entry(host).or_insert(rank) } else { rank };
        Member {
            id: NodeId::founder(rank),
            host,
            memory_domain: domain as u64,
            local: shares_memory.then_some(name),
            tcp: None,
        }
    };
    placements.iter().zip(names).enumerate().map(member).collect()
}

/// Whether this process reaches the local socket of that name.
pub fn is_on_this_host(name: Option<u64>, waiter: Waiter<'_>) -> bool {
    let address = name.and_then(sys::local_address);
    address.is_some_and(|address| handshake::connect(&address, waiter.limit).is_ok())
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
pub fn listen_for_peers(address: &PeerAddress, waiter: Waiter<'_>) -> Result<(Socket, SocketAddr)> {
    let name = address.advertised.as_deref().unwrap_or_default();
    address.listen(waiter.retry(format_args!("the name {name}"), || Ok(address.look_up()?))?)
}
