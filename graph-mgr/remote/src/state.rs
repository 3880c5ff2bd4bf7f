//! What one process holds of each step, with no I/O.

use rondel_collective_executor::ProcessCall;
use rondel_rendezvous::{Exchange, Key, Rendezvous, StepState};
use rondel_status::Status;
use rondel_sync::CancelToken;
use rondel_tensor::Tensor;

use crate::deadlock::Reports;
use crate::parts::{Address, Part, Parts};

/// Lists of tensors by [sender and name](signal_key).
pub type Signals = Rendezvous<Vec<Tensor>>;

pub fn signal_key(from: usize, name: &str) -> Key {
    Key::new("", from as u64, "", name)
}

/// One step in this process.
#[derive(Default)]
pub struct JobStep {
    pub tensors: Rendezvous<Tensor>,
    pub signals: Signals,
    /// Only [`fail`](Self::fail) cancels it.
    pub failure: CancelToken,
    pub parts: Parts<Address, Part>,
    /// The calls that wait for their [turn](crate::sequencer).
    pub calls: Parts<(), ProcessCall>,
    /// What those give.
    pub outputs: Parts<(), Tensor>,
    pub reports: Reports,
}

impl StepState for JobStep {
    fn fail(&self, cause: Status) {
        // The token goes first, so that the step's error is the cause and not that of a kernel
        // which it ended.
        if self.failure.cancel(cause.clone()) {
            self.tensors.abort(cause.clone());
            self.signals.abort(cause.clone());
            self.parts.fail(&cause);
            self.calls.fail(&cause);
            self.outputs.fail(&cause);
        }
    }

    fn is_unused(&self) -> bool {
        self.tensors.is_unused()
            && self.signals.is_unused()
            && self.parts.is_empty()
            && self.outputs.is_empty()
    }
}
