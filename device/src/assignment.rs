use std::collections::HashSet;
use std::fmt;

use rondel_status::{Result, bail, ensure};

/// A device's number in a computation that may cross processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct GlobalDeviceId(pub u32);

impl fmt::Display for GlobalDeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Which device runs each partition of each replica of a computation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceAssignment {
    partitions: usize,
    ids: Vec<GlobalDeviceId>,
}

impl DeviceAssignment {
    /// An assignment from distinct ids, given replica by replica.
    pub fn new(
        replicas: usize,
        partitions: usize,
        ids: impl IntoIterator<Item = GlobalDeviceId>,
    ) -> Result<Self> {
        let ids: Vec<_> = ids.into_iter().collect();
        let fits = !ids.is_empty() && replicas.checked_mul(partitions) == Some(ids.len());
        ensure!(
            fits,
            InvalidArgument,
            "{} devices do not fill {replicas} replicas of {partitions} partitions",
            ids.len()
        );
        ensure_distinct(&ids)?;
        Ok(Self { partitions, ids })
    }

    /// The number of replicas.
    pub fn replicas(&self) -> usize {
        self.ids.len() / self.partitions
    }

    /// The number of partitions in each replica.
    pub fn partitions(&self) -> usize {
        self.partitions
    }

    /// The device of one partition of one replica.
    pub fn get(&self, replica: usize, partition: usize) -> Option<GlobalDeviceId> {
        self.ids.chunks(self.partitions).nth(replica)?.get(partition).copied()
    }

    /// The replica and the partition that a device runs.
    pub fn position(&self, id: GlobalDeviceId) -> Option<(usize, usize)> {
        self.ids
            .iter()
            .position(|&other| other == id)
            .map(|index| (index / self.partitions, index % self.partitions))
    }

    /// All the ids, replica by replica.
    pub fn ids(&self) -> &[GlobalDeviceId] {
        &self.ids
    }
}

pub(crate) fn ensure_distinct(ids: &[GlobalDeviceId]) -> Result<()> {
    let mut seen = HashSet::new();
    match ids.iter().find(|&&id| !seen.insert(id)) {
        Some(id) => bail!(InvalidArgument, "the global device id {id} is given twice"),
        None => Ok(()),
    }
}
