//! How a job's devices are dealt to its processes.

use std::ops::Range;

/// One process's place in a job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Share {
    rank: usize,
    size: usize,
    neighbours: Vec<usize>,
}

impl Share {
    /// That of `rank` among `size` processes, each on a host of its own.
    pub fn new(rank: usize, size: usize) -> Self {
        Self { rank, size: size.max(1), neighbours: Vec::new() }
    }

    /// Names the ranks that are on this one's host.
    #[must_use]
    pub fn on_a_host_with(self, ranks: impl IntoIterator<Item = usize>) -> Self {
        Self { neighbours: ranks.into_iter().collect(), ..self }
    }

    /// This process's block of `count` devices. Lower ranks get the longer blocks, and the highest
    /// may get none.
    pub fn block(&self, count: usize) -> Range<usize> {
        self.block_of(self.rank, count)
    }

    pub(crate) fn earlier_on_this_host(&self, count: usize) -> usize {
        let earlier = self.neighbours.iter().filter(|&&rank| rank < self.rank);
        earlier.map(|&rank| self.block_of(rank, count).len()).sum()
    }

    fn block_of(&self, rank: usize, count: usize) -> Range<usize> {
        let start = |rank: usize| rank * (count / self.size) + rank.min(count % self.size);
        start(rank)..start(rank + 1)
    }
}
