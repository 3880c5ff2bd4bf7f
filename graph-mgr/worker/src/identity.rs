//! A process's devices, as the other tasks see them.

use crate::proto::*;
use rondel_device::{Client, DeviceName, Pool};
use rondel_kernel::FileAccess;
use rondel_status::{Result, status};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

/// Tells our devices from TensorFlow's.
pub const DESCRIPTION: &str = "rondel";

/// What TensorFlow's CPU devices report, whatever the machine.
const MEMORY_LIMIT: i64 = 256 << 20;

/// A process's devices apart from their names, which a session may change.
pub struct Identity {
    /// By the index of a CPU device.
    pub incarnations: Vec<u64>,
    pub pool: Pool,
    pub files: Arc<FileAccess>,
    pub memory_limit: Option<usize>,
}

impl Identity {
    pub fn new(
        cpus: usize,
        pool: Pool,
        files: Arc<FileAccess>,
        memory_limit: Option<usize>,
    ) -> Self {
        let seed = RandomState::new();
        Self {
            incarnations: (0..cpus.min(Client::MAX_DEVICES + 1))
                .map(|index| seed.hash_one(index) | 1)
                .collect(),
            pool,
            files,
            memory_limit,
        }
    }

    pub fn incarnation(&self, device: &DeviceName) -> Result<u64> {
        let index = device.index.filter(|_| device.kind.as_deref() == Some("CPU"));
        let found = index.and_then(|index| self.incarnations.get(index as usize));
        found.copied().ok_or_else(|| status!(InvalidArgument, "this task has no device {device}"))
    }

    pub fn attributes(&self, device: &DeviceName) -> Result<DeviceAttributes> {
        Ok(DeviceAttributes {
            name: device.to_string(),
            device_type: "CPU".into(),
            memory_limit: MEMORY_LIMIT,
            incarnation: self.incarnation(device)?,
            description: DESCRIPTION.into(),
        })
    }
}
