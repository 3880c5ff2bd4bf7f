//! Processes, and the lists of them that groups are.

use std::net::SocketAddr;
use std::sync::Arc;

use rondel_status::{Status, status};
use serde::{Deserialize, Serialize};

use crate::fault::{Departure, Fault};

/// The most ranks that a group may have.
pub const MAX_RANKS: usize = 1 << 16;

/// Names one process for as long as its job runs. A process that is restarted gets a new name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u64);

impl NodeId {
    /// A process that was there when the job formed.
    pub fn founder(rank: usize) -> Self {
        Self(rank as u64)
    }

    /// A process that came later. Its `random` bits tell it from others that were given its rank.
    pub fn newcomer(rank: usize, random: u64) -> Self {
        let ranks = MAX_RANKS as u64;
        Self((random / ranks).max(1) * ranks + rank as u64)
    }

    /// The rank that its launcher gave it.
    pub fn rank_in_job(self) -> usize {
        (self.0 % MAX_RANKS as u64) as usize
    }
}

/// Names a group among those of its job. Only its low [`BITS`](Self::BITS) are used, and it is never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct GroupId(pub u64);

impl GroupId {
    /// The rest of a word is free for the driver's use.
    pub const BITS: u32 = 62;

    /// The group in which a job forms.
    pub const JOB: Self = Self(1);

    /// The name of a group that comes from this one. All who give the same `words` get the same.
    #[must_use]
    pub fn derive(self, words: impl IntoIterator<Item = u64>) -> Self {
        let mut hash = hmac_sha256::Hash::new();
        for word in [self.0].into_iter().chain(words) {
            hash.update(word.to_le_bytes());
        }
        let digest = u64::from_le_bytes(hash.finalize().as_chunks().0[0]);
        Self((digest >> (u64::BITS - Self::BITS)).max(Self::JOB.0 + 1))
    }
}

/// A process, and where it is. The machine uses only the id, and hands the rest to its driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// Which process it is.
    pub id: NodeId,
    /// Equal for processes on one host.
    pub host: u64,
    /// Equal for processes that share memory.
    pub memory_domain: u64,
    /// The name of its local socket, if it listens on one.
    pub local: Option<u64>,
    /// Its TCP listener, if it has one.
    pub tcp: Option<SocketAddr>,
}

impl Member {
    /// One with no address, such as a thread.
    pub fn new(id: NodeId) -> Self {
        Self { id, host: 0, memory_domain: 0, local: None, tcp: None }
    }
}

/// A group's members, by rank.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct View {
    /// Which group it is.
    pub id: GroupId,
    /// Its members.
    pub members: Arc<[Member]>,
}

impl View {
    /// The group in which a job forms.
    pub fn of_job(members: Arc<[Member]>) -> Self {
        Self { id: GroupId::JOB, members }
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// A process's rank, if it is a member.
    pub fn rank_of(&self, node: NodeId) -> Option<usize> {
        self.members.iter().position(|member| member.id == node)
    }

    /// How errors name a member.
    pub fn name(&self, rank: usize) -> String {
        match self.members[rank].id.rank_in_job() {
            in_job if in_job == rank => format!("rank {rank}"),
            in_job => format!("rank {rank} (#{in_job} in the job)"),
        }
    }

    /// The error for a member that has gone.
    pub fn gone(&self, rank: usize, departure: Departure) -> Status {
        let name = self.name(rank);
        match departure {
            Departure::Left => {
                status!(Unavailable, "{name} has left the group").with_cause(Fault::PeerLeft(rank))
            }
            Departure::Lost => {
                status!(Unavailable, "{name} is gone: its process ended, or its connection broke")
                    .with_cause(Fault::PeerLost(rank))
            }
            Departure::Silent(time) => status!(
                Unavailable,
                "{name} gave no sign of life for {time:?}: it is stopped, or its link is cut"
            )
            .with_cause(Fault::PeerSilent(rank)),
        }
    }
}

/// The ranks to which `rank` keeps links in a group of `size`: those a power of two away, in either
/// direction.
pub fn neighbours(rank: usize, size: usize) -> Vec<usize> {
    let distances = (0..usize::BITS).map(|bit| 1 << bit).take_while(|&distance| distance < size);
    let mut ranks =
        Vec::from_iter(distances.flat_map(|it| [(rank + it) % size, (rank + size - it) % size]));
    ranks.sort_unstable();
    ranks.dedup();
    ranks
}
