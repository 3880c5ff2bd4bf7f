//! The members of one collective in this process, all present.

use std::fmt;
use std::sync::Arc;

use rondel_device::GlobalDeviceId;
use rondel_status::Status;

use crate::Member;
use crate::instance::Turn;
use crate::options::Options;
use crate::{Algorithm, Peer, Request};

/// This process's calls of one collective, known to match each other and those of any other
/// process.
pub struct Meeting {
    pub(crate) members: Vec<Member>,
    /// Every member by rank, if some are in other processes.
    pub(crate) peers: Option<Arc<[Peer]>>,
    pub(crate) options: Arc<Options>,
    pub(crate) source: Option<usize>,
    pub(crate) turn: Turn,
}

impl Meeting {
    /// This process's members, in rank order.
    pub fn members(&self) -> &[Member] {
        &self.members
    }

    /// What all the calls have in common.
    pub fn request(&self) -> &Request {
        &self.members[0].request
    }

    /// The algorithm that was asked for.
    pub fn algorithm(&self) -> Algorithm {
        self.options.algorithm
    }

    /// Every member by rank, if some are in other processes.
    pub fn peers(&self) -> Option<&[Peer]> {
        self.peers.as_deref()
    }

    /// The global id of every member, by rank.
    pub fn global_ids(&self) -> Vec<GlobalDeviceId> {
        match &self.peers {
            Some(peers) => peers.iter().map(|peer| peer.global_id).collect(),
            None => self.members.iter().map(|member| member.device.global_id()).collect(),
        }
    }

    /// The rank that sends a broadcast. Before the processes have agreed, it is known only where
    /// that rank is.
    pub fn source(&self) -> Option<usize> {
        self.source
    }

    /// The members, for a backend to finish. The next round under this key may start at once.
    pub fn into_members(self) -> Vec<Member> {
        self.members
    }

    /// Fails every member, in other processes too.
    pub fn fail(self, cause: &Status) {
        if let Some(cluster) = self.options.cluster.as_ref().filter(|_| self.peers.is_some()) {
            cluster.abort(self.request().key, cause);
        }
        for member in self.into_members() {
            member.finish(Err(cause.clone()));
        }
    }

    pub(crate) fn includes_tensorflow(&self) -> bool {
        self.peers.is_some()
            && self.options.cluster.as_ref().is_some_and(|cluster| cluster.includes_tensorflow())
    }
}

impl fmt::Debug for Meeting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.request(), self.request().key)
    }
}
