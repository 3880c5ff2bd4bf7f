//! Where the ranks of a job are, and what follows from that for a group.

use std::collections::HashMap;
use std::net::SocketAddr;

use socket2::SockAddr;

/// The memory for the messages that one rank has in flight on all its links, a slot deep.
const MESSAGE_BUDGET: usize = 512 << 10;
/// A message and the data that it is merged into fit in the second cache
/// (`rondel bench all-reduce`).
const LARGEST_MESSAGE: usize = 256 << 10;
const SMALLEST_MESSAGE: usize = 4 << 10;
/// No algorithm keeps more streams than this busy at once.
const BUSY_STREAMS: usize = 8;

/// What is known about one rank of the job.
#[derive(Clone, Debug)]
pub(crate) struct Member {
    /// The lowest rank on the same host.
    pub host: u64,
    /// The lowest rank that shares memory with this one.
    pub memory_domain: usize,
    /// Whether it shares its cores with more ranks than there are cores.
    pub oversubscribed: bool,
    /// Its local socket, where the system has those.
    pub local: Option<SockAddr>,
    /// Its TCP listener, if any link of the job needs TCP.
    pub tcp: Option<SocketAddr>,
}

/// The size of a message among ranks on these hosts.
pub(crate) fn max_message(hosts: impl Iterator<Item = usize>) -> usize {
    let mut counts = HashMap::<usize, usize>::new();
    for host in hosts {
        *counts.entry(host).or_default() += 1;
    }
    let size = counts.values().sum::<usize>();
    let fullest = counts.values().copied().max().unwrap_or(1);
    let links = fullest.max(size.min(BUSY_STREAMS + 1)).max(2) - 1;
    1 << (MESSAGE_BUDGET / links).clamp(SMALLEST_MESSAGE, LARGEST_MESSAGE).ilog2()
}

/// Which of a group's ranks share memory. Ranks that do are on one *host*; one that insists on TCP
/// is alone on its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    by_host: Vec<usize>,
    host_sizes: Vec<usize>,
    max_message: usize,
}

impl Topology {
    /// From any label of each rank's host, in rank order.
    pub fn new(hosts: impl IntoIterator<Item = usize>) -> Self {
        let hosts: Vec<_> = hosts.into_iter().collect();
        let mut by_host: Vec<_> = (0..hosts.len()).collect();
        by_host.sort_by_key(|&rank| hosts[rank]);
        let host_sizes = by_host.chunk_by(|&a, &b| hosts[a] == hosts[b]).map(<[_]>::len).collect();
        Self { by_host, host_sizes, max_message: max_message(hosts.into_iter()) }
    }

    /// All ranks, with each host's adjacent.
    #[inline]
    pub fn ranks_by_host(&self) -> &[usize] {
        &self.by_host
    }

    /// The number of ranks on each host, in that order.
    #[inline]
    pub fn host_sizes(&self) -> &[usize] {
        &self.host_sizes
    }

    /// The limit on a message's body, in bytes: a power of two.
    #[inline]
    pub fn max_message(&self) -> usize {
        self.max_message
    }

    /// The ranks to which `rank` keeps control links: those a power of two away, in either
    /// direction.
    pub fn watched_by(&self, rank: usize) -> Vec<usize> {
        let size = self.by_host.len();
        let distances =
            (0..usize::BITS).map(|bit| 1 << bit).take_while(|&distance| distance < size);
        let mut ranks: Vec<_> =
            distances.flat_map(|d| [(rank + d) % size, (rank + size - d) % size]).collect();
        ranks.sort_unstable();
        ranks.dedup();
        ranks
    }
}
