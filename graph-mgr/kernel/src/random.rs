use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rondel_sync::Mutex;

/// A service that holds how far each stateful random node has drawn, so that a checkpoint can
/// resume the sequences.
#[derive(Debug, Default)]
pub struct RandomState(Mutex<BTreeMap<String, Arc<AtomicU64>>>);

impl RandomState {
    /// The counter of a node, which its kernel advances.
    pub fn counter(&self, node: &str) -> Arc<AtomicU64> {
        self.0.lock().entry(node.into()).or_default().clone()
    }

    /// Every counter's value, by node.
    pub fn positions(&self) -> BTreeMap<String, u64> {
        self.0.lock().iter().map(|(node, counter)| (node.clone(), counter.load(Relaxed))).collect()
    }

    /// Sets the counters to `positions`, and the others to zero.
    pub fn rewind(&self, positions: BTreeMap<String, u64>) {
        let mut counters = self.0.lock();
        for counter in counters.values() {
            counter.store(0, Relaxed);
        }
        for (node, drawn) in positions {
            counters.entry(node).or_default().store(drawn, Relaxed);
        }
    }
}
