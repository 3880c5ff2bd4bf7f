//! What goes into a step beside its feeds, and what comes out.

use std::sync::Arc;

use rondel_tensor::Tensor;

use crate::collector::Collector;

/// The values of a step's `_Retval` nodes, by index. `None` is dead, or belongs to another process.
pub type Fetched = Vec<Option<Tensor>>;

/// The options of one step.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RunOptions {
    /// Records the timing and memory use of every kernel.
    pub collector: Option<Arc<Collector>>,
    /// Lets [`Executor::start`](crate::Executor::start) begin on the calling thread, if the graph
    /// has no loop and its last step kept the thread that began it for under 100 µs. That saves
    /// waking the pool. It never waits there, but a kernel may take long.
    pub start_here_if_short: bool,
}
