//! Timing the nodes of one step for its collector.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use rondel_sync::Mutex;
use rondel_tensor::Tensor;

use crate::collector::{Collector, NodeEvent};
use crate::flow::Task;
use crate::plan::Plan;
use crate::registers::Register;

pub(crate) struct Trace {
    collector: Arc<Collector>,
    step: i64,
    /// When each unfinished task began, by partition and task.
    started: Mutex<HashMap<(usize, Task), Instant>>,
}

impl Trace {
    pub fn new(collector: Arc<Collector>, step: i64) -> Self {
        Self { collector, step, started: Mutex::default() }
    }

    pub fn begin(&self, partition: usize, task: Task) {
        self.started.lock().insert((partition, task), Instant::now());
    }

    /// Records a task, unless that has been done.
    pub fn end(
        &self,
        plan: &Plan,
        partition: usize,
        task: Task,
        deferred: bool,
        outputs: &[Register],
    ) {
        let end = Instant::now();
        let Some(start) = self.started.lock().remove(&(partition, task)) else { return };
        let details = &plan.details[task.node as usize];
        self.collector.record(NodeEvent {
            step: self.step,
            device: plan.device.clone(),
            node: details.name.clone(),
            op: details.op.clone(),
            start,
            end,
            deferred,
            output_bytes: outputs.iter().flatten().map(Tensor::byte_len).sum(),
            bytes_in_use: plan.device.memory_stats().bytes_in_use,
        });
    }
}
