use std::sync::Arc;
use std::time::Duration;

use rondel_rendezvous::Exchange;
use rondel_runtime::Runtime;
use rondel_status::Result;
use rondel_tensor::Tensor;

use crate::Context;
use crate::steps::Creator;

/// What happens to an input that is on another device than its op.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PlacementPolicy {
    /// It is an error.
    Explicit,
    /// It is copied, with a warning through the `log` crate.
    Warn,
    /// It is copied.
    #[default]
    Silent,
    /// It is copied if it holds `int32`s, as shapes and indices do, and is otherwise an error.
    SilentForInt32,
}

/// When a call returns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// After the op has run.
    #[default]
    Sync,
    /// At once, with pending handles. Each device runs its ops in order on a thread of its own.
    Async,
}

/// The options of a [`Context`].
#[derive(Default)]
#[must_use]
pub struct ContextBuilder {
    pub(crate) runtime: Option<Runtime>,
    pub(crate) cpus: Option<usize>,
    pub(crate) policy: PlacementPolicy,
    pub(crate) mode: Mode,
    pub(crate) ops_as_functions: bool,
    pub(crate) reuse_rendezvous: bool,
    pub(crate) creator: Option<Creator>,
    pub(crate) timeout: Option<Duration>,
}

impl ContextBuilder {
    /// The number of CPU devices. The default is one.
    pub fn cpus(mut self, count: usize) -> Self {
        self.cpus = Some(count);
        self
    }

    /// Runs on a runtime of one's own, for other devices, more ops or remote devices. It replaces
    /// [`cpus`](Self::cpus).
    pub fn runtime(mut self, runtime: Runtime) -> Self {
        self.runtime = Some(runtime);
        self
    }

    /// Sets the placement policy.
    pub fn placement_policy(mut self, policy: PlacementPolicy) -> Self {
        self.policy = policy;
        self
    }

    /// Sets the mode.
    pub fn mode(mut self, mode: Mode) -> Self {
        self.mode = mode;
        self
    }

    /// Runs each op as a function of one node.
    pub fn ops_as_functions(mut self, enable: bool) -> Self {
        self.ops_as_functions = enable;
        self
    }

    /// Makes functions use the [global rendezvous](Context::global_rendezvous), not one for each
    /// call.
    pub fn reuse_rendezvous_for_functions(mut self, enable: bool) -> Self {
        self.reuse_rendezvous = enable;
        self
    }

    /// Makes the rendezvous of each function call, given its step id. It comes before the runtime's
    /// remote rendezvous and the context's own table.
    pub fn rendezvous_creator(
        mut self,
        create: impl Fn(i64) -> Arc<dyn Exchange<Tensor>> + Send + Sync + 'static,
    ) -> Self {
        self.creator = Some(Box::new(create));
        self
    }

    /// Bounds each op, function, read and [`sync`](Context::sync). By default they may take any
    /// time.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// The context.
    pub fn build(self) -> Result<Context> {
        Context::build(self)
    }
}
