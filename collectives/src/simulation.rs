//! Runs the real algorithms without a network, to count what they cost at any scale.
//!
//! Each rank runs alone against a wire that notes its sends and receives. The notes are then
//! replayed together, over links as deep as the real ones.

use std::collections::{BTreeSet, HashMap, VecDeque};

use rondel_simd::ElementType;
use rondel_status::{Result, ensure};
use rondel_transport::{Mesh, Topology};

use crate::algorithms::{self, Scratch, Wire};
use crate::{Algorithm, ReduceOp};
use rondel_collective_call::Arithmetic;

/// The limit on ranks times bytes, which is about the work that a simulation does.
const MAX_WORK: usize = 1 << 40;
const MAX_BYTES: usize = 1 << 30;
const MAX_RANKS: usize = 4096;

/// What an all-reduce costs. Each figure is that of the rank or host for which it is largest.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cost {
    /// The algorithm that was chosen.
    pub method: String,
    /// The longest chain of messages in which each is sent after the one before has arrived.
    pub steps: usize,
    /// The bytes that a rank sends.
    pub bytes_per_rank: usize,
    /// The bytes that leave a host.
    pub bytes_per_host: usize,
    /// The connections that a rank holds, control links included.
    pub connections: usize,
}

#[derive(Clone, Copy)]
enum Event {
    Send { to: usize, len: usize },
    Recv { from: usize, len: usize },
    Release { from: usize },
}

pub(crate) struct Recorder<'a> {
    rank: usize,
    topology: &'a Topology,
    events: VecDeque<Event>,
    zeros: &'a [u8],
    received: Vec<usize>,
}

impl Wire for Recorder<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.received.len()
    }

    fn topology(&self) -> &Topology {
        self.topology
    }

    fn send(&mut self, to: usize, body: &[u8]) -> Result<()> {
        ensure!(
            body.len() <= self.zeros.len(),
            Internal,
            "a message of {} bytes does not fit a link",
            body.len()
        );
        self.events.push_back(Event::Send { to, len: body.len() });
        Ok(())
    }

    fn recv(&mut self, from: usize, len: usize) -> Result<()> {
        self.received[from] = len;
        self.events.push_back(Event::Recv { from, len });
        Ok(())
    }

    fn body(&self, from: usize) -> &[u8] {
        &self.zeros[..self.received[from]]
    }

    fn release(&mut self, from: usize) {
        self.events.push_back(Event::Release { from });
    }
}

/// Simulates an `f32` all-reduce of `bytes` among `hosts × ranks_per_host` ranks: up to 4,096 ranks
/// and 1 GiB.
///
/// ```
/// use rondel_collectives::{Algorithm, simulate_all_reduce};
///
/// assert_eq!(simulate_all_reduce(128, 8, 4, Algorithm::Auto)?.steps, 10);
/// # Ok::<(), rondel_collectives::Status>(())
/// ```
pub fn simulate_all_reduce(
    hosts: usize,
    ranks_per_host: usize,
    bytes: usize,
    algorithm: Algorithm,
) -> Result<Cost> {
    let size = hosts.saturating_mul(ranks_per_host);
    let within_limits =
        (1..=MAX_RANKS).contains(&size) && bytes <= MAX_BYTES && size * bytes <= MAX_WORK;
    ensure!(within_limits, InvalidArgument, "cannot simulate {size} ranks with {bytes} bytes each");
    let labels: Vec<_> = (0..size).map(|rank| rank / ranks_per_host).collect();
    let mut values = vec![0f32; bytes / 4];
    let mut scratch = Scratch::default();
    let values = bytemuck::cast_slice_mut(&mut values);
    let arithmetic = Arithmetic::new(ElementType::F32, ReduceOp::Sum, size);
    let cost = simulate(&labels, |wire| {
        algorithms::all_reduce(wire, &mut scratch.wide, algorithm, arithmetic, values)
    })?;
    let method = algorithms::choose(&Topology::new(labels), algorithm, values.len());
    Ok(Cost { method: format!("{method:?}").to_lowercase(), ..cost })
}

/// Fails if the ranks would deadlock, or disagree about a message. `hosts` holds a label below the
/// size for each rank.
pub(crate) fn simulate(
    hosts: &[usize],
    mut call: impl FnMut(&mut Recorder<'_>) -> Result<()>,
) -> Result<Cost> {
    let size = hosts.len();
    let topology = Topology::new(hosts.iter().copied());
    let zeros = vec![0u64; topology.max_message() / 8];
    let mut cost = Cost::default();
    let mut leaving = vec![0; size];
    let mut scripts = Vec::new();
    for rank in 0..size {
        let events = VecDeque::new();
        let zeros = bytemuck::cast_slice(&zeros);
        let mut recorder =
            Recorder { rank, topology: &topology, events, zeros, received: vec![0; size] };
        call(&mut recorder)?;
        let mut peers = BTreeSet::new();
        let mut sent = 0;
        for &event in &recorder.events {
            let (Event::Send { to: peer, .. }
            | Event::Recv { from: peer, .. }
            | Event::Release { from: peer }) = event;
            peers.insert(peer);
            if let Event::Send { len, .. } = event {
                sent += len;
                leaving[hosts[rank]] += if hosts[peer] == hosts[rank] { 0 } else { len };
            }
        }
        cost.bytes_per_rank = cost.bytes_per_rank.max(sent);
        cost.connections = cost.connections.max(peers.len() + topology.watched_by(rank).len());
        scripts.push(recorder.events);
    }
    Ok(Cost {
        steps: replay(scripts)?,
        bytes_per_host: leaving.into_iter().max().unwrap_or(0),
        ..cost
    })
}

fn replay(mut scripts: Vec<VecDeque<Event>>) -> Result<usize> {
    // Each message in a link has its length and the step in which it arrives.
    let mut links = HashMap::<(usize, usize), VecDeque<(usize, usize)>>::new();
    let mut clocks = vec![0; scripts.len()];
    let mut moved = true;
    while std::mem::take(&mut moved) {
        for (rank, script) in scripts.iter_mut().enumerate() {
            while let Some(&event) = script.front() {
                match event {
                    Event::Send { to, len } => match links.entry((rank, to)).or_default() {
                        link if link.len() == Mesh::DEPTH => break,
                        link => link.push_back((len, clocks[rank] + 1)),
                    },
                    Event::Recv { from, len } => {
                        let Some(&(sent, step)) =
                            links.get(&(from, rank)).and_then(VecDeque::front)
                        else {
                            break;
                        };
                        ensure!(
                            sent == len,
                            Internal,
                            "rank {from} sends {sent} bytes, but rank {rank} expects {len}"
                        );
                        clocks[rank] = step.max(clocks[rank]);
                    }
                    Event::Release { from } => {
                        links.entry((from, rank)).or_default().pop_front();
                    }
                }
                script.pop_front();
                moved = true;
            }
        }
    }
    ensure!(scripts.iter().all(VecDeque::is_empty), Internal, "the ranks deadlock");
    ensure!(links.values().all(VecDeque::is_empty), Internal, "a message is never received");
    Ok(clocks.into_iter().max().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn small_messages_take_logarithmic_steps_and_connections() {
        let cost = simulate_all_reduce(128, 8, 1024, Algorithm::Auto).unwrap();
        assert_eq!((cost.steps, cost.connections, cost.bytes_per_rank), (10, 10 + 19, 10 * 1024));
    }

    #[test]
    fn large_messages_cross_each_hosts_link_less_than_twice() {
        let cost = simulate_all_reduce(4, 8, 4 << 20, Algorithm::Auto).unwrap();
        assert_eq!(
            (cost.bytes_per_rank, cost.bytes_per_host),
            (2 * 31 * (4 << 20) / 32, 2 * 31 * (4 << 20) / 32)
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(48))]

        #[test]
        fn no_schedule_deadlocks(
            hosts in (1..24usize, 1..5usize).prop_flat_map(|(size, hosts)| vec(0..hosts.min(size), size)),
            words in (0..19u32).prop_flat_map(|bits| 0..1usize << bits),
            element in prop::sample::select(vec![ElementType::Bf16, ElementType::F64]),
            root: prop::sample::Index,
        ) {
            let size = hosts.len();
            let mut scratch = Scratch::default();
            let mut values = vec![0u64; words];
            let values = bytemuck::cast_slice_mut(&mut values);
            let arithmetic = Arithmetic::new(element, ReduceOp::Mean, size);
            for algorithm in [Algorithm::Auto, Algorithm::Ring, Algorithm::Reproducible] {
                simulate(&hosts, |wire| algorithms::all_reduce(wire, &mut scratch.wide, algorithm, arithmetic, values))?;
            }
            simulate(&hosts, |wire| algorithms::broadcast(wire, values, root.index(size)))?;
            let start = |rank: usize| 8 * words * rank * rank / size / size;
            let zeros = vec![0; 8 * words];
            simulate(&hosts, |wire| algorithms::all_gather(wire, &zeros[start(wire.rank)..start(wire.rank + 1)], values, &start))?;
        }
    }
}
