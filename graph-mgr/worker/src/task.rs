//! This process as a member of one cluster.

use crate::Hosts;
use crate::collectives::{self, Collectives};
use crate::identity::Identity;
use crate::leader::Leader;
use crate::peers::Peers;
use crate::rendezvous::GrpcRendezvousMgr;
use crate::steps::Steps;
use rondel_device::{Client, DeviceName};
use rondel_graph_mgr::GraphMgr;
use rondel_runtime::Runtime;
use rondel_status::Result;
use rondel_sync::Mutex;
use std::sync::Arc;

/// This process under one name in one cluster: its own, or one that a session brought.
pub struct Task {
    pub peers: Arc<Peers>,
    pub graphs: GraphMgr,
    /// The hosts of the cluster.
    pub hosts: Vec<Hosts>,
}

/// What all of a process's [`Task`]s share.
#[derive(Clone)]
pub struct Common {
    pub identity: Arc<Identity>,
    pub steps: Arc<Steps>,
    pub leader: Arc<Leader>,
}

impl Task {
    pub fn new(common: Common, peers: Peers, leader: Option<DeviceName>) -> Result<Self> {
        let Common { identity, steps, leader: tables } = common;
        let peers = Arc::new(peers);
        peers.cluster.check()?;
        let mut client = Client::builder()
            .task(peers.task.job.as_deref().unwrap_or(""), peers.task.task.unwrap_or(0))
            .cpus(identity.incarnations.len())
            .pool(identity.pool.clone());
        if let Some(bytes) = identity.memory_limit {
            client = client.memory_limit(bytes);
        }
        let leader = (
            leader.or_else(|| peers.cluster.leader()).unwrap_or_else(|| peers.task.clone()),
            tables,
        );
        let runtime =
            Runtime::builder(client.build()?).service(identity.files.clone()).remote_rendezvous(
                Arc::new(GrpcRendezvousMgr { steps: steps.clone(), peers: peers.clone() }),
            );
        let shared = collectives::Shared {
            peers: peers.clone(),
            steps,
            identity,
            leader,
            known: Mutex::default(),
        };
        let runtime = runtime
            .collectives(|executor| executor.with_cluster(Arc::new(Collectives(Arc::new(shared)))));
        let hosts = peers.cluster.addresses().filter_map(Hosts::of).collect();
        Ok(Self { graphs: GraphMgr::new(runtime.build()?), hosts, peers })
    }
}
