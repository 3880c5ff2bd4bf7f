use std::fmt;
use std::sync::Arc;

use rondel_refmap::{Handle, RefMap};
use rondel_status::Result;
use rondel_sync::Deadline;

use crate::{Kernel, KernelSpec, Registry};

#[derive(PartialEq, Eq, Hash)]
struct Key {
    session: String,
    device: String,
    node: String,
    op: String,
}

/// Shares stateful kernels, by node name, among the graphs of a session. So a random op continues
/// its sequence whichever graph runs it.
#[derive(Debug, Default)]
pub struct KernelCache(RefMap<Key, Arc<dyn Kernel>>);

/// A kernel from a [`KernelCache`], which keeps it for as long as any of these lives.
pub struct SharedKernel(Handle<Key, Arc<dyn Kernel>>);

impl SharedKernel {
    /// The kernel.
    pub fn kernel(&self) -> &Arc<dyn Kernel> {
        &self.0
    }
}

impl KernelCache {
    /// The session's kernel for a node of this name, op and device, made now if none is held.
    pub fn hold(
        &self,
        session: &str,
        ops: &Registry,
        spec: &KernelSpec<'_>,
    ) -> Result<SharedKernel> {
        let device = spec.device().full_name().into();
        let node = spec.node();
        let key =
            Key { session: session.into(), device, node: node.name.clone(), op: node.op().into() };
        let create = |_: &Key| ops.create(spec).map(Arc::from);
        Ok(SharedKernel(self.0.try_get_or_create(key, Deadline::NEVER, create)?))
    }

    /// The number of kernels that are held.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether no kernel is held.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl fmt::Debug for SharedKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedKernel")
            .field("node", &Handle::key(&self.0).node)
            .finish_non_exhaustive()
    }
}
