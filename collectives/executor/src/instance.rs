//! Where the calls under one key wait for each other.
//!
//! A *round* holds at most one call from each device, so a device's repeated calls fall into
//! successive rounds. Each waiting call's cancellation callback holds a handle to the instance,
//! which is thus gone when none waits or runs.

use std::collections::VecDeque;
use std::sync::Arc;

use rondel_device::Device;
use rondel_refmap::{Handle, RefMap};
use rondel_ring::Run;
use rondel_status::{Result, Status, ensure};
use rondel_sync::Mutex;
use rondel_sync::atomic::{AtomicU64, Ordering::Relaxed};
use smallvec::SmallVec;

use crate::options::Options;
use crate::{Key, Meeting, Member, Peer};

pub type InstanceHandle = Handle<Key, Instance>;

/// The devices that have used a group key, for as long as any of its collectives waits or runs.
pub struct Group {
    size: usize,
    devices: Mutex<SmallVec<[Arc<Device>; 4]>>,
}

impl Group {
    fn admit(&self, member: &Member) -> Result<()> {
        let device = &member.device;
        let size = self.size;
        let mut devices = self.devices.lock();
        ensure!(
            member.request.signature.size == size,
            InvalidArgument,
            "{device} says that the group has {} members, but {devices:?} said {size}",
            member.request.signature.size
        );
        if !devices.iter().any(|known| Arc::ptr_eq(known, device)) {
            ensure!(
                devices.len() < size,
                InvalidArgument,
                "{device} is not among the group's {size} members, {devices:?}"
            );
            devices.push(device.clone());
        }
        Ok(())
    }
}

struct Round {
    members: Vec<Member>,
    /// How many members are in this process.
    expected: usize,
    peers: Option<Arc<[Peer]>>,
}

#[derive(Default)]
struct State {
    rounds: VecDeque<Round>,
    /// Rounds that cross processes use the same routes, so they take turns.
    remote_round_runs: bool,
    rings: Vec<Run>,
}

pub struct Instance {
    group: Handle<i64, Group>,
    options: Arc<Options>,
    tickets: AtomicU64,
    state: Mutex<State>,
}

fn find(tables: &Tables, options: &Arc<Options>, member: &Member) -> Result<InstanceHandle> {
    let key = member.request.key;
    let size = member.request.signature.size;
    let create = |_: &Key| -> Result<Instance> {
        let group = |_: &i64| Group {
            size,
            devices: Mutex::new([member.device.clone()].into_iter().collect()),
        };
        let group = tables.groups.get_or_create(key.group, group)?;
        let options = options.clone();
        Ok(Instance { group, options, tickets: AtomicU64::new(0), state: Mutex::default() })
    };
    Ok(tables.instances.try_get_or_create(key, rondel_sync::Deadline::NEVER, create)?)
}

/// Adds a call, and runs its round if that completes it. `peers` is in rank order.
pub fn arrive(
    tables: &Tables,
    options: &Arc<Options>,
    mut member: Member,
    peers: Option<Arc<[Peer]>>,
) {
    let instance = match find(tables, options, &member) {
        Ok(instance) => instance,
        Err(status) => return member.finish(Err(status)),
    };
    let ticket = instance.tickets.fetch_add(1, Relaxed);
    let token = member.token.clone();
    let admitted =
        instance.group.admit(&member).map_err(|status| status.context(member.request.key));
    let handle = instance.clone();
    member.ticket = ticket;
    member.waiting = token.on_cancel(move |cause| cancel(&handle, ticket, &cause));

    let expected = peers.as_ref().map_or(member.request.signature.size, |peers| {
        let here =
            peers.iter().find(|peer| peer.name == *member.device.name()).map(|peer| peer.process);
        peers.iter().filter(|peer| Some(peer.process) == here).count()
    });
    let mut state = instance.state.lock();
    let lacks_device = |round: &Round| {
        !round.members.iter().any(|other| Arc::ptr_eq(&other.device, &member.device))
    };
    let index = state.rounds.iter().position(lacks_device).unwrap_or_else(|| {
        state.rounds.push_back(Round {
            members: Vec::with_capacity(expected.min(16)),
            expected,
            peers,
        });
        state.rounds.len() - 1
    });
    state.rounds[index].members.push(member);
    if let Err(status) = admitted {
        let round = state.rounds.remove(index);
        drop(state);
        return fail(round, &status);
    }
    match state.next_round() {
        Some(round) => {
            drop(state);
            meet(instance, round);
        }
        None => {
            drop(state);
            // A cancellation that came before the push found nothing to remove.
            if let Err(cause) = token.check() {
                cancel(&instance, ticket, &cause);
            }
        }
    }
}

impl State {
    fn next_round(&mut self) -> Option<Round> {
        let round = self.rounds.pop_front_if(|round| {
            round.members.len() >= round.expected && !self.remote_round_runs
        })?;
        self.remote_round_runs =
            round.peers.as_ref().is_some_and(|peers| peers.len() > round.expected);
        Some(round)
    }
}

fn meet(instance: InstanceHandle, round: Round) {
    let remote = round.peers.filter(|peers| peers.len() > round.expected);
    let options = instance.options.clone();
    Meeting::hold(
        round.members,
        remote.clone(),
        options,
        Turn { instance, remote: remote.is_some() },
    );
}

fn fail(round: Option<Round>, cause: &Status) {
    for member in round.into_iter().flat_map(|round| round.members) {
        member.finish(Err(cause.clone()));
    }
}

fn cancel(instance: &InstanceHandle, ticket: u64, cause: &Status) {
    let mut state = instance.state.lock();
    let index = state
        .rounds
        .iter()
        .position(|round| round.members.iter().any(|member| member.ticket == ticket));
    let Some(round) = index.and_then(|index| state.rounds.remove(index)) else { return };
    drop(state);
    if let Some(cluster) = instance
        .options
        .cluster
        .as_ref()
        .filter(|_| round.peers.as_ref().is_some_and(|peers| peers.len() > round.expected))
    {
        cluster.abort(*Handle::key(instance), cause);
    }
    fail(Some(round), cause);
}

/// Held while a round runs.
pub struct Turn {
    instance: InstanceHandle,
    remote: bool,
}

impl Turn {
    /// Notes a ring, so that it can be printed if it gets stuck.
    pub fn record(&self, ring: Run) {
        let mut state = self.instance.state.lock();
        state.rings.retain(|ring| !ring.is_finished());
        state.rings.push(ring);
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if self.remote {
            let mut state = self.instance.state.lock();
            state.remote_round_runs = false;
            let next = state.next_round();
            drop(state);
            if let Some(round) = next {
                meet(self.instance.clone(), round);
            }
        }
    }
}

impl Instance {
    pub fn waits_for(&self, key: Key) -> Option<String> {
        let known = self.group.devices.lock().clone();
        let state = self.state.lock();
        let rings: Vec<_> =
            state.rings.iter().filter(|ring| !ring.is_finished()).map(Run::to_string).collect();
        if !rings.is_empty() {
            return Some(format!("the ring of {key}: {}", rings.join("\n")));
        }
        if state.remote_round_runs {
            return Some(format!("the other processes of {key}"));
        }
        let Round { members, expected, .. } = state.rounds.front()?;
        let present: Vec<_> = members.iter().map(|member| &member.device).collect();
        let absent: Vec<_> = known
            .iter()
            .filter(|&device| !present.iter().any(|other| Arc::ptr_eq(device, other)))
            .collect();
        let missing = expected.saturating_sub(present.len());
        let whom =
            if absent.len() == missing { format!("{absent:?}") } else { format!("{missing} more") };
        Some(format!("{whom} to join {present:?} in {}, {key}", members.first()?.request))
    }
}

#[derive(Default)]
pub(crate) struct Tables {
    pub groups: RefMap<i64, Group>,
    pub instances: RefMap<Key, Instance>,
}
