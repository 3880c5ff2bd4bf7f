//! What the leader of a cluster's collectives knows: who is in each group, and what each instance
//! is.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};

use rondel_device::DeviceName;
use rondel_status::{Result, ensure, status};
use rondel_sync::Mutex;
use rondel_tensor::DType;
use tokio::sync::watch;

use crate::proto::*;

/// The most groups, and the most instances, that a leader remembers.
const MAX_KEYS: usize = 1 << 20;

/// `CompleteInstanceRequest::kind` of a broadcast.
pub const BROADCAST: i32 = 1;

#[derive(Default)]
pub struct Leader {
    groups: Mutex<HashMap<i32, watch::Sender<Group>>>,
    instances: Mutex<HashMap<(i32, i32), watch::Sender<Instance>>>,
    seed: RandomState,
}

struct Group {
    size: i32,
    /// In rank order.
    members: BTreeMap<DeviceName, DeviceAttributes>,
}

struct Instance {
    first: CompleteInstanceRequest,
    source: Option<i32>,
}

fn entry<K: std::hash::Hash + Eq, V>(
    table: &Mutex<HashMap<K, watch::Sender<V>>>,
    key: K,
    new: impl FnOnce() -> V,
) -> Result<watch::Sender<V>> {
    let mut table = table.lock();
    ensure!(
        table.len() < MAX_KEYS || table.contains_key(&key),
        ResourceExhausted,
        "there are over {MAX_KEYS} keys of collectives"
    );
    Ok(table.entry(key).or_insert_with(|| watch::Sender::new(new())).clone())
}

impl Leader {
    /// Masters that share a graph key must count their steps from the same id, which has 57 bits.
    pub fn step_sequence(&self, request: GetStepSequenceRequest) -> GetStepSequenceResponse {
        let start = |graph_key| StepSequence {
            graph_key,
            next_step: (self.seed.hash_one(graph_key) >> 7) as i64,
        };
        GetStepSequenceResponse { sequences: request.graph_keys.into_iter().map(start).collect() }
    }

    /// Answers once all members have asked. A member that has restarted takes its own place.
    pub async fn complete_group(
        &self,
        request: CompleteGroupRequest,
    ) -> Result<CompleteGroupResponse> {
        let CompleteGroupRequest { group: key, size, device_type, device } = request;
        let device =
            device.ok_or_else(|| status!(InvalidArgument, "the request names no device"))?;
        let name: DeviceName = device.name.parse()?;
        ensure!(
            size > 0 && name.is_full(),
            InvalidArgument,
            "'{name}' cannot be in a group of {size}"
        );
        let group = entry(&self.groups, key, || Group { size, members: BTreeMap::new() })?;
        let mut admitted = Ok(());
        group.send_modify(|group| admitted = group.admit(name, size, device));
        admitted.map_err(|error| error.context(format_args!("group {key}")))?;

        let mut changes = group.subscribe();
        let group = changes
            .wait_for(|group| group.members.len() == size as usize)
            .await
            .expect("the sender is held");
        let tasks =
            Vec::from_iter(group.members.keys()).chunk_by(|a, b| a.same_task(b)).count() as i32;
        Ok(CompleteGroupResponse {
            group: key,
            size,
            device_type,
            tasks,
            members: group.members.values().cloned().collect(),
        })
    }

    /// Checks a call against the first under its key. A broadcast is answered once its sender has
    /// asked.
    pub async fn complete_instance(
        &self,
        request: CompleteInstanceRequest,
    ) -> Result<CompleteInstanceResponse> {
        let group = request.group;
        let key = request.instance;
        let name = request.device.parse::<DeviceName>()?;
        let members = self.groups.lock().get(&group).cloned();
        let rank = members
            .and_then(|group| group.borrow().members.keys().position(|member| *member == name));
        let rank = rank.ok_or_else(|| {
            status!(FailedPrecondition, "{name} is not in group {group}. Did its leader restart?")
        })?;

        let instance = entry(&self.instances, (group, key), || Instance {
            first: request.clone(),
            source: None,
        })?;
        let first = instance.borrow().first.clone();
        let theirs = describe(&first);
        let ours = describe(&request);
        ensure!(
            theirs == ours,
            InvalidArgument,
            "instance {key} of group {group}: the calls differ: {} called {theirs}, but {name} called {ours}",
            first.device
        );
        if request.kind != BROADCAST {
            return Ok(CompleteInstanceResponse { instance: key, source_rank: -1 });
        }
        if request.is_source {
            instance.send_modify(|instance| _ = instance.source.get_or_insert(rank as i32));
        }
        let mut changes = instance.subscribe();
        let source = changes
            .wait_for(|instance| instance.source.is_some())
            .await
            .ok()
            .and_then(|instance| instance.source);
        let is_alone = !request.is_source || source == Some(rank as i32);
        ensure!(
            is_alone,
            InvalidArgument,
            "instance {key} of group {group}: a broadcast needs exactly one sender"
        );
        Ok(CompleteInstanceResponse { instance: key, source_rank: source.unwrap_or(-1) })
    }
}

impl Group {
    fn admit(&mut self, name: DeviceName, size: i32, device: DeviceAttributes) -> Result<()> {
        let ours = self.size;
        ensure!(
            size == ours,
            InvalidArgument,
            "{name} says that it has {size} members, but others said {ours}"
        );
        let has_room = self.members.len() < size as usize || self.members.contains_key(&name);
        ensure!(
            has_room,
            InvalidArgument,
            "it has its {size} members, and {name} is not among them"
        );
        self.members.insert(name, device);
        Ok(())
    }
}

/// All that the members' calls must have in common.
pub fn describe(call: &CompleteInstanceRequest) -> String {
    let kinds =
        ["all-reduce", "broadcast", "all-gather", "permute", "all-to-all", "reduce-scatter"];
    let dims = Vec::from_iter(call.shape.iter().flat_map(|shape| &shape.dims).map(|dim| dim.size));
    format!(
        "{}({}{dims:?})",
        kinds.get(call.kind as usize).unwrap_or(&"collective"),
        DType::from_number(call.dtype)
    )
}
