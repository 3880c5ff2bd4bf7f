//! The way back from a kernel that finishes later.

use std::fmt;
use std::sync::Arc;

use rondel_status::{Result, status};
use rondel_tensor::Tensor;
use smallvec::SmallVec;

/// The outputs of one run of a kernel. `None` is a dead tensor.
pub type Outputs = SmallVec<[Option<Tensor>; 1]>;

/// Takes the results of deferred kernels. Whoever runs kernels implements it.
pub trait Sink: Send + Sync {
    /// Called once for each [`Completion`], on any thread, perhaps before its kernel has returned.
    fn complete(self: Arc<Self>, token: u64, outcome: Result<Outputs>);
}

/// The duty to finish a deferred kernel. It must be met when the step is cancelled, too.
///
/// Dropping it unfinished fails the node, so a lost callback cannot hang a step.
#[must_use = "the node fails if this is dropped"]
pub struct Completion {
    sink: Option<Arc<dyn Sink>>,
    token: u64,
}

impl Completion {
    /// A completion that reports to `sink` under `token`.
    pub fn new(sink: Arc<dyn Sink>, token: u64) -> Self {
        Self { sink: Some(sink), token }
    }

    /// Finishes with any number of outputs. Only a [transfer](crate::Kernel::is_transfer) may give a
    /// dead one.
    pub fn finish(mut self, outcome: Result<Outputs>) {
        if let Some(sink) = self.sink.take() {
            sink.complete(self.token, outcome);
        }
    }

    /// Finishes a kernel that has one output.
    pub fn finish_with(self, outcome: Result<Tensor>) {
        self.finish(outcome.map(|tensor| Outputs::from_buf([Some(tensor)])));
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        if let Some(sink) = self.sink.take() {
            sink.complete(self.token, Err(status!(Internal, "the kernel dropped its completion")));
        }
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion").field("token", &self.token).finish_non_exhaustive()
    }
}
