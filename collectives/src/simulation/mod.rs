//! Runs the real algorithms without a network, to count what they cost at any scale.
//!
//! Each rank runs alone against a wire that notes its sends and receives. The notes are then
//! replayed together, over links as deep as the real ones.

use std::collections::{BTreeSet, HashMap, VecDeque};

use rondel_collective_call::{Algorithm, Arithmetic, Kind, ReduceOp};
use rondel_simd::ElementType;
use rondel_status::{Result, bail, ensure};
use rondel_transport::{Mesh, Topology};

use crate::algorithms::{self, Method, Reduction, Scratch, Wire};

/// The limit on ranks times bytes, which is about the work that a simulation does.
const MAX_WORK: usize = 1 << 40;
const MAX_BYTES: usize = 1 << 30;
const MAX_RANKS: usize = 4096;

/// What a call costs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cost {
    /// The algorithm that was chosen.
    pub method: String,
    /// The longest chain of messages in which each is sent after the one before has arrived.
    pub steps: usize,
    /// The most messages between hosts in such a chain.
    pub crossings: usize,
    /// The most bytes that a rank sends.
    pub bytes_per_rank: usize,
    /// The most bytes that leave a host.
    pub bytes_per_host: usize,
    /// The bytes that leave all hosts together.
    pub bytes_between_hosts: usize,
    /// The most connections that a rank holds, control links included.
    pub connections: usize,
}

/// A call to simulate, on `f32` unless it is told otherwise.
///
/// ```
/// use rondel_collectives::{Kind, Simulation};
///
/// let hosts = Vec::from_iter((0..1024).map(|rank| rank / 8));
/// let cost = Simulation::new(Kind::AllReduce, 4).run(&hosts)?;
/// assert_eq!((cost.steps, cost.crossings), (10, 7));
/// # Ok::<(), rondel_collectives::Status>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Simulation {
    /// One of the collectives with even parts, or the barrier.
    pub kind: Kind,
    /// The size of its largest buffer, up to 1 GiB. It is rounded down to whole elements and parts.
    pub bytes: usize,
    /// The type of the elements.
    pub element: ElementType,
    /// How a reduction is computed.
    pub algorithm: Algorithm,
    /// The root, if it has one.
    pub root: usize,
}

#[derive(Clone, Copy)]
enum Event {
    Send { to: usize, len: usize },
    Recv { from: usize, len: usize },
    Release { from: usize },
}

struct Recorder<'a> {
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

impl Simulation {
    /// A call with the default algorithm, and rank 0 as any root.
    pub fn new(kind: Kind, bytes: usize) -> Self {
        Self { kind, bytes, element: ElementType::F32, algorithm: Algorithm::Auto, root: 0 }
    }

    /// What it costs among up to 4,096 ranks. `hosts` has a number below their count for each.
    pub fn run(self, hosts: &[usize]) -> Result<Cost> {
        let Self { kind, bytes, element, algorithm, root } = self;
        let size = hosts.len();
        let within_limits = size <= MAX_RANKS && bytes <= MAX_BYTES && size * bytes <= MAX_WORK;
        ensure!(
            within_limits,
            InvalidArgument,
            "cannot simulate {size} ranks with {bytes} bytes each"
        );
        ensure!(
            root < size && hosts.iter().all(|&host| host < size),
            InvalidArgument,
            "the root and the hosts must be below {size}"
        );

        let has_parts = !matches!(kind, Kind::AllReduce | Kind::Reduce | Kind::Broadcast);
        let parts = if has_parts { size } else { 1 };
        let part = bytes / parts / element.size() * element.size();
        let whole = part * parts;
        let input = vec![0u64; whole.div_ceil(8)];
        let input = &bytemuck::cast_slice(&input)[..whole];
        let mut output = vec![0u64; whole.div_ceil(8)];
        let output = &mut bytemuck::cast_slice_mut(&mut output)[..whole];
        let scratch = &mut Scratch::default();
        let arithmetic = Arithmetic::new(element, ReduceOp::Mean, size);
        let reduction = Reduction { arithmetic, algorithm };

        let cost = simulate(hosts, |wire| match kind {
            Kind::Barrier => algorithms::barrier(wire),
            Kind::AllReduce => algorithms::all_reduce(wire, scratch, reduction, output),
            Kind::Reduce => algorithms::reduce(wire, scratch, reduction, output, root),
            Kind::Broadcast => algorithms::broadcast(wire, output, root),
            Kind::AllGather => algorithms::all_gather(wire, &input[..part], output, |it| it * part),
            Kind::ReduceScatter => {
                algorithms::reduce_scatter(wire, scratch, reduction, input, &mut output[..part])
            }
            Kind::AllToAll => algorithms::all_to_all(wire, input, output),
            Kind::Gather => algorithms::gather(wire, scratch, &input[..part], output, root),
            Kind::Scatter => algorithms::scatter(wire, scratch, input, &mut output[..part], root),
            _ => bail!(InvalidArgument, "{kind:?} cannot be simulated"),
        })?;
        let topology = Topology::new(hosts.iter().copied());
        let method = match algorithms::choose(&topology, kind, algorithm, whole) {
            Method::Relay(route) => format!("{route:?}"),
            method => format!("{method:?}"),
        };
        Ok(Cost { method: method.to_lowercase(), ..cost })
    }
}

/// Fails if the ranks would deadlock, or disagree about a message. `hosts` holds a label below the
/// size for each rank.
fn simulate(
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
    let Clock { steps, crossings } = replay(scripts, hosts)?;
    let bytes_per_host = leaving.iter().copied().max().unwrap_or(0);
    Ok(Cost { steps, crossings, bytes_per_host, bytes_between_hosts: leaving.iter().sum(), ..cost })
}

/// The longest chains of messages that lead to an event.
#[derive(Clone, Copy, Default)]
struct Clock {
    steps: usize,
    crossings: usize,
}

impl Clock {
    fn after(self, crosses: bool) -> Self {
        Self { steps: self.steps + 1, crossings: self.crossings + usize::from(crosses) }
    }

    fn max(self, other: Self) -> Self {
        Self { steps: self.steps.max(other.steps), crossings: self.crossings.max(other.crossings) }
    }
}

fn replay(mut scripts: Vec<VecDeque<Event>>, hosts: &[usize]) -> Result<Clock> {
    // Each message in a link has its length, and the clock at which it arrives.
    let mut links = HashMap::<(usize, usize), VecDeque<(usize, Clock)>>::new();
    let mut clocks = vec![Clock::default(); scripts.len()];
    let mut moved = true;
    while std::mem::take(&mut moved) {
        for (rank, script) in scripts.iter_mut().enumerate() {
            while let Some(&event) = script.front() {
                match event {
                    Event::Send { to, len } => match links.entry((rank, to)).or_default() {
                        link if link.len() == Mesh::DEPTH => break,
                        link => link.push_back((len, clocks[rank].after(hosts[rank] != hosts[to]))),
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
    Ok(clocks.into_iter().fold(Clock::default(), Clock::max))
}

#[cfg(test)]
mod tests;
