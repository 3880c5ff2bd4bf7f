//! Registered graphs, and their steps.

mod by_key;
mod by_position;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

pub(crate) use by_position::{Feed, GraphHandle, check_count};
use rondel_device::DeviceName;
use rondel_graph::{GraphDef, NodeDef};
use rondel_kernel::Step;
use rondel_partition::Source;
use rondel_rendezvous::{Exchange, RendezvousMgr, StepTable};
use rondel_runtime::{CompileOptions, Program, Runtime};
use rondel_status::{Result, Status, ensure, status};
use rondel_sync::Mutex;
use rondel_tensor::Tensor;

use crate::options::StepOptions;

/// Placed graphs by handle, and their steps by id.
///
/// Feeds and fetches travel through the step's rendezvous, to `_Recv` and from `_Send` nodes. What
/// a step leaves there stays until [`clean_up`](Self::clean_up), so that peers can fetch it after
/// the step has returned.
///
/// A [`Session`](crate::Session) registers its graphs with a manager too, but keeps handles that
/// take their feeds by position.
pub struct GraphMgr {
    runtime: Runtime,
    graphs: Mutex<Graphs>,
    /// The runtime's remote manager, or else a table of this one's own.
    steps: Arc<dyn RendezvousMgr<Tensor>>,
}

#[derive(Default)]
struct Graphs {
    by_handle: HashMap<String, Arc<Program>>,
    /// How many there have been.
    registered: u64,
}

impl GraphMgr {
    /// A manager with no graphs.
    pub fn new(runtime: Runtime) -> Self {
        let steps = runtime.remote().cloned().unwrap_or_else(|| Arc::new(StepTable::new()));
        Self { runtime, graphs: Mutex::default(), steps }
    }

    /// The devices and ops.
    #[inline]
    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    /// Validates, partitions and plans a graph in which every node names a device in full. Every
    /// node will run.
    ///
    /// It returns a handle of 16 hex digits. The graphs of one `session` share their stateful
    /// kernels by node name.
    pub fn register(
        &self,
        session: &str,
        graph: GraphDef,
        options: &CompileOptions,
    ) -> Result<String> {
        for node in &graph.nodes {
            let is_full = node.device.parse::<DeviceName>().is_ok_and(|name| name.is_full());
            ensure!(
                is_full,
                InvalidArgument,
                "Missing device name in: {} (it has {:?})",
                node.name,
                node.device
            );
        }
        let mut options = options.clone();
        options.session = session.into();
        let nodes = Source::new(graph)?.into_whole(self.runtime.ops())?;
        self.register_nodes(nodes, &options).map(|(handle, _)| handle)
    }

    /// The rendezvous of a step, which is made on first use.
    pub fn rendezvous(&self, step_id: i64) -> Arc<dyn Exchange<Tensor>> {
        self.steps.open(step_id)
    }

    /// Drops what a step has left, and fails what still waits in its rendezvous.
    pub fn clean_up(&self, step_id: i64) {
        self.steps.clean_up(step_id);
    }

    /// Forgets a graph. Its running steps finish.
    pub fn deregister(&self, handle: &str) -> Result<()> {
        let removed = self.graphs.lock().by_handle.remove(handle);
        removed.map(drop).ok_or_else(|| unknown(handle))
    }

    /// Forgets every graph. Running steps finish.
    pub fn deregister_all(&self) {
        let _dropped_after_the_lock = std::mem::take(&mut self.graphs.lock().by_handle);
    }

    /// Does `work` as a step of every process. If it fails in one, it fails in all.
    pub(crate) fn together<T>(
        &self,
        options: &StepOptions,
        work: impl FnOnce(&Step) -> Result<T>,
    ) -> Result<T> {
        let id = self.runtime.next_step_id();
        options.step(id, false).run(self.steps.clone(), id, |step| work(&step))
    }

    fn register_nodes(
        &self,
        nodes: Vec<NodeDef>,
        options: &CompileOptions,
    ) -> Result<(String, Arc<Program>)> {
        let program = Arc::new(self.runtime.compile(nodes, options)?);
        let mut graphs = self.graphs.lock();
        graphs.registered += 1;
        let handle = format!("{:016x}", graphs.registered);
        graphs.by_handle.insert(handle.clone(), program.clone());
        Ok((handle, program))
    }

    fn find(&self, handle: &str) -> Result<Arc<Program>> {
        self.graphs.lock().by_handle.get(handle).cloned().ok_or_else(|| unknown(handle))
    }
}

impl fmt::Debug for GraphMgr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let handles = Vec::from_iter(self.graphs.lock().by_handle.keys().cloned());
        f.debug_struct("GraphMgr").field("graphs", &handles).finish_non_exhaustive()
    }
}

/// TensorFlow's clients retry on this code.
fn unknown(handle: &str) -> Status {
    status!(Aborted, "Graph handle is not found: {handle}. Possibly, this worker just restarted.")
}

fn dead_fetch(what: impl fmt::Display) -> Status {
    status!(InvalidArgument, "The tensor returned for {what} was not valid.")
}
