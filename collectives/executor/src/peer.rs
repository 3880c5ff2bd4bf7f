//! A member of a group, as other processes know it.

use rondel_device::{DeviceName, GlobalDeviceId};

/// A member of a group, in any process.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Peer {
    /// The device's name, which decides its rank.
    pub name: DeviceName,
    /// The device's id in the whole job.
    pub global_id: GlobalDeviceId,
    /// Any number that is equal for the devices of one process.
    pub process: usize,
}

impl Peer {
    /// A member.
    pub fn new(name: DeviceName, global_id: GlobalDeviceId, process: usize) -> Self {
        Self { name, global_id, process }
    }
}
