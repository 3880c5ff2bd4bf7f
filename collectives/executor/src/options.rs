//! What an executor is configured with.

use crate::{Cluster, Meeting};
use rondel_collective_call::Algorithm;
use std::sync::Arc;

/// Runs collectives on devices that have their own memory, by a library or by
/// [`Meeting::run_ring`].
pub trait Backend: Send + Sync + 'static {
    /// Takes on the meeting without blocking, or gives it back. One that no backend takes runs in
    /// host memory.
    fn take(&self, meeting: Meeting) -> Option<Meeting>;
}

#[derive(Clone, Default)]
pub(crate) struct Options {
    pub algorithm: Algorithm,
    pub backends: Vec<Arc<dyn Backend>>,
    pub cluster: Option<Arc<dyn Cluster>>,
}
