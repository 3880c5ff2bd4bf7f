//! Where the ranks of a job are, and what follows from that for a group.

use crate::link::Pipe;

/// The memory for the messages that one rank has in flight on all its links, a slot deep.
const MESSAGE_BUDGET: usize = 512 << 10;
/// A message and the data that it is merged into fit in the second cache
/// (`rondel bench all-reduce`).
const LARGEST_MESSAGE: usize = 256 << 10;
const SMALLEST_MESSAGE: usize = 4 << 10;
/// No algorithm keeps more streams than this busy at once.
const BUSY_STREAMS: usize = 8;

/// The size of a message among ranks on these hosts.
fn max_message(host_sizes: &[usize]) -> usize {
    let size = host_sizes.iter().sum::<usize>();
    let fullest = host_sizes.iter().copied().max().unwrap_or(1);
    let links = fullest.max(size.min(BUSY_STREAMS + 1)).max(2) - 1;
    1 << (MESSAGE_BUDGET / links).clamp(SMALLEST_MESSAGE, LARGEST_MESSAGE).ilog2()
}

/// Which of a group's ranks share memory. Ranks that do are on one *host*; one that insists on TCP
/// is alone on its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    by_host: Vec<usize>,
    /// The inverse of that.
    positions: Vec<usize>,
    host_sizes: Vec<usize>,
    /// The position of each host's first rank, and then the group's size.
    host_starts: Vec<usize>,
    max_message: usize,
}

impl Topology {
    /// From any label of each rank's host, in rank order.
    pub fn new(hosts: impl IntoIterator<Item = usize>) -> Self {
        let hosts: Vec<_> = hosts.into_iter().collect();
        let mut by_host: Vec<_> = (0..hosts.len()).collect();
        by_host.sort_by_key(|&rank| hosts[rank]);
        let mut positions = vec![0; hosts.len()];
        for (position, &rank) in by_host.iter().enumerate() {
            positions[rank] = position;
        }
        let host_sizes: Vec<_> =
            by_host.chunk_by(|&a, &b| hosts[a] == hosts[b]).map(<[_]>::len).collect();
        let mut host_starts = vec![0];
        for (host, size) in host_sizes.iter().enumerate() {
            host_starts.push(host_starts[host] + size);
        }
        Self { max_message: max_message(&host_sizes), by_host, positions, host_sizes, host_starts }
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.by_host.len()
    }

    /// The number of hosts.
    #[inline]
    pub fn hosts(&self) -> usize {
        self.host_sizes.len()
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

    /// Where a rank is in [`ranks_by_host`](Self::ranks_by_host).
    #[inline]
    pub fn position(&self, rank: usize) -> usize {
        self.positions[rank]
    }

    /// The position of a host's first rank. For the number of hosts, it is the number of ranks.
    #[inline]
    pub fn host_start(&self, host: usize) -> usize {
        self.host_starts[host]
    }

    /// The best length for the messages into which `len` bytes are cut: a multiple of a cache line.
    #[inline]
    pub fn piece_len(&self, len: usize) -> usize {
        if self.hosts() == 1 {
            Pipe::piece_len(len).min(self.max_message)
        } else {
            self.max_message
        }
    }

    /// The limit on a message's body, in bytes: a power of two.
    #[inline]
    pub fn max_message(&self) -> usize {
        self.max_message
    }

    /// The ranks to which `rank` keeps control links.
    pub fn watched_by(&self, rank: usize) -> Vec<usize> {
        rondel_membership::neighbours(rank, self.size())
    }
}
