//! The name of a clique.

use rondel_device::{DeviceAssignment, GlobalDeviceId};
use rondel_status::Result;
use std::fmt;
use std::sync::Arc;

/// A clique's global device ids, by rank.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CliqueKey(Arc<[GlobalDeviceId]>);

impl CliqueKey {
    /// A key of one or more distinct ids.
    pub fn new(ids: impl IntoIterator<Item = GlobalDeviceId>) -> Result<Self> {
        let ids: Vec<_> = ids.into_iter().collect();
        Ok(Self(DeviceAssignment::new(ids.len(), 1, ids)?.ids().into()))
    }

    /// The ids, by rank.
    pub fn ids(&self) -> &[GlobalDeviceId] {
        &self.0
    }

    /// The rank of a device.
    pub fn rank(&self, id: GlobalDeviceId) -> Option<usize> {
        self.0.iter().position(|&member| member == id)
    }
}

impl fmt::Display for CliqueKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the NCCL clique of devices {:?}",
            self.0.iter().map(|id| id.0).collect::<Vec<_>>()
        )
    }
}
