use std::sync::Arc;
use std::time::Instant;

use rondel_device::Device;
use rondel_sync::Mutex;

/// One run of one kernel.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodeEvent {
    /// The step's id.
    pub step: i64,
    /// The device.
    pub device: Arc<Device>,
    /// The node's name.
    pub node: Arc<str>,
    /// The node's op.
    pub op: Arc<str>,
    /// When the kernel was called.
    pub start: Instant,
    /// When its outputs were there.
    pub end: Instant,
    /// Whether it waited for others in between, without holding a thread.
    pub deferred: bool,
    /// The bytes in its outputs.
    pub output_bytes: usize,
    /// The bytes in use on the device at the end.
    pub bytes_in_use: usize,
}

/// Gathers the [`NodeEvent`]s of the steps that it is given to. They run as they would without it.
#[derive(Debug, Default)]
pub struct Collector(Mutex<Collected>);

#[derive(Debug, Default)]
struct Collected {
    events: Vec<NodeEvent>,
    dropped: usize,
}

impl Collector {
    /// The most events that a collector holds. It counts the rest.
    pub const MAX_EVENTS: usize = 1 << 20;

    /// An empty collector.
    pub fn new() -> Self {
        Self::default()
    }

    /// Removes the events so far, in the order in which they ended.
    pub fn take(&self) -> Vec<NodeEvent> {
        std::mem::take(&mut self.0.lock().events)
    }

    /// How many events did not fit.
    pub fn dropped(&self) -> usize {
        self.0.lock().dropped
    }

    pub(crate) fn record(&self, event: NodeEvent) {
        let mut collected = self.0.lock();
        if collected.events.len() < Self::MAX_EVENTS {
            collected.events.push(event);
        } else {
            collected.dropped += 1;
        }
    }
}
