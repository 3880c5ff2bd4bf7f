//! Joining a job that is running.

use std::net::IpAddr;

use rondel_membership::{Member, NodeId};
use rondel_status::{Result, ensure};

use super::roster::{Joined, is_on_this_host, listen_for_peers};
use super::settings::{Settings, Transport};
use super::waiting::Waiter;
use crate::acceptor::{self, Acceptor};
use crate::handshake::Credentials;
use crate::meeting::{Invitation, PeerAddress};
use crate::node::{Identity, Node};
use crate::sys;

/// Waits to be admitted. `None` means that the sponsor cannot do that any more: it has gone, or its
/// group has.
pub fn apply(
    settings: &Settings,
    invitation: Invitation,
    own_address: IpAddr,
    waiter: Waiter<'_>,
) -> Result<Option<Joined>> {
    let Invitation { run, heartbeat_timeout, sponsor, members, meeting_host } = invitation;
    let id = NodeId::newcomer(settings.rank, sys::random()?);
    let address = PeerAddress {
        advertised: settings.advertise.clone(),
        reached: if own_address.is_loopback() { meeting_host } else { own_address },
        meeting_port: settings.endpoint()?.port(),
    };

    // Newcomers on a host that has no member cannot find each other yet. Those that have one user and
    // one address can share memory.
    let neighbour = members.iter().find(|member| is_on_this_host(member.local, waiter));
    let advertised = address.look_up().map(|address| address.ip()).ok();
    let user = rustix::process::geteuid();
    let new_host = sys::digest(format!("{} {advertised:?} {user:?}", address.reached).as_bytes());

    let name = sys::random()?;
    let local = sys::local_address(name).filter(|_| settings.transport != Transport::Tcp);
    let mut listeners = Vec::from_iter(local.and_then(|address| acceptor::listen(&address).ok()));
    let shares_memory = !listeners.is_empty();
    let mut member = Member {
        id,
        host: neighbour.map_or(new_host, |neighbour| neighbour.host),
        memory_domain: match neighbour {
            _ if !shares_memory => id.0,
            Some(neighbour) => neighbour.memory_domain,
            None => new_host,
        },
        local: shares_memory.then_some(name),
        tcp: None,
    };

    let is_apart = members.iter().any(|other| other.memory_domain != member.memory_domain);
    ensure!(
        !is_apart || settings.transport != Transport::Shm,
        FailedPrecondition,
        "the transport shm was asked for, but the job has ranks that share no memory with this one"
    );
    ensure!(
        !is_apart || sponsor.tcp.is_some(),
        FailedPrecondition,
        "the job's ranks use only shared memory, and this one shares none with them"
    );
    if sponsor.tcp.is_some() && settings.transport != Transport::Shm {
        let (listener, tcp) = listen_for_peers(&address, waiter)?;
        listeners.push(listener);
        member.tcp = Some(tcp);
    }

    let on_this_host = members.iter().filter(|other| other.host == member.host).count() + 1;
    let identity = Identity {
        member,
        is_oversubscribed: on_this_host
            > std::thread::available_parallelism().map_or(1, usize::from),
        shares_buffers: shares_memory,
        heartbeat_timeout,
    };
    let credentials = Credentials { job: run, token: settings.token.clone() };
    let node =
        Node::process(identity, Acceptor::new(listeners, credentials, id.0, members.len())?)?;

    waiter.expect("the running job to regroup, which admits it");
    let group = node.shared.apply(sponsor, waiter.limit).map_err(|it| waiter.explain(it))?;
    let reception = settings.reception(run, address);
    Ok(group.map(|group| Joined { node, group, reception }))
}
