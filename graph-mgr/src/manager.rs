use std::collections::HashMap;
use std::sync::Arc;

use rondel_device::{DeviceName, Done};
use rondel_graph::GraphDef;
use rondel_kernel::Step;
use rondel_partition::Source;
use rondel_rendezvous::{Exchange, Key, Message, StepTable};
use rondel_runtime::{CompileOptions, Program, Runtime};
use rondel_status::{Result, Status, bail, ensure, status};
use rondel_sync::Mutex;
use rondel_tensor::Tensor;

use crate::StepOptions;

/// Placed graphs by handle, and their steps by id.
///
/// Feeds and fetches travel through the step's rendezvous, to `_Recv` and from `_Send` nodes. What
/// a step leaves there stays until [`clean_up`](Self::clean_up), so that peers can fetch it after
/// the step has returned.
pub struct GraphMgr {
    runtime: Runtime,
    graphs: Mutex<Graphs>,
    steps: StepTable<Tensor>,
}

#[derive(Default)]
struct Graphs {
    by_handle: HashMap<String, Arc<Program>>,
    registered: u64,
}

impl GraphMgr {
    /// A manager with no graphs.
    pub fn new(runtime: Runtime) -> Self {
        Self { runtime, graphs: Mutex::default(), steps: StepTable::new() }
    }

    /// The devices and ops.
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
        let program =
            self.runtime.compile(Source::new(graph)?.into_whole(self.runtime.ops())?, &options)?;

        let mut graphs = self.graphs.lock();
        graphs.registered += 1;
        let handle = format!("{:016x}", graphs.registered);
        graphs.by_handle.insert(handle.clone(), Arc::new(program));
        Ok(handle)
    }

    /// Runs a step, with this thread taking part, and returns the tensors that were sent under
    /// `fetches`.
    pub fn execute(
        &self,
        handle: &str,
        step_id: i64,
        feeds: Vec<(Key, Tensor)>,
        fetches: &[Key],
        options: &StepOptions,
    ) -> Result<Vec<Tensor>> {
        let (program, step) = self.begin(handle, step_id, feeds, options)?;
        program.executor().run(step.clone(), &[], options.run())?;
        fetch(&step, fetches)
    }

    /// Like [`execute`](Self::execute), but returns at once. `done` is called once, perhaps before
    /// that.
    pub fn execute_async(
        &self,
        handle: &str,
        step_id: i64,
        feeds: Vec<(Key, Tensor)>,
        fetches: Vec<Key>,
        options: &StepOptions,
        done: Done<Vec<Tensor>>,
    ) {
        let (program, step) = match self.begin(handle, step_id, feeds, options) {
            Ok(begun) => begun,
            Err(error) => return done(Err(error)),
        };
        program.executor().clone().start(
            step.clone(),
            &[],
            options.run(),
            Box::new(move |outcome| {
                let outcome = outcome.and_then(|_| fetch(&step, &fetches));
                drop((program, step)); // The graph's kernels were held until here, even if it was deregistered.
                done(outcome);
            }),
        );
    }

    /// The rendezvous of a step, which is made on first use.
    pub fn rendezvous(&self, step_id: i64) -> Arc<dyn Exchange<Tensor>> {
        self.runtime
            .remote()
            .map_or_else(|| self.steps.find_or_create(step_id) as _, |remote| remote.find(step_id))
    }

    /// Drops what a step has left, and fails what still waits in its rendezvous.
    pub fn clean_up(&self, step_id: i64) {
        match self.runtime.remote() {
            Some(remote) => remote.clean_up(step_id),
            None => self.steps.remove(step_id),
        }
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

    fn begin(
        &self,
        handle: &str,
        step_id: i64,
        feeds: Vec<(Key, Tensor)>,
        options: &StepOptions,
    ) -> Result<(Arc<Program>, Arc<Step>)> {
        let program =
            self.graphs.lock().by_handle.get(handle).cloned().ok_or_else(|| unknown(handle))?;
        let step = options.step(step_id, false).rendezvous(self.rendezvous(step_id)).build();
        feeds
            .into_iter()
            .try_for_each(|(key, value)| step.rendezvous().send(&key, Message::live(value)))?;
        Ok((program, step))
    }
}

/// TensorFlow's clients retry on this code.
fn unknown(handle: &str) -> Status {
    status!(Aborted, "Graph handle is not found: {handle}. Possibly, this worker just restarted.")
}

pub(crate) fn dead_fetch(what: impl std::fmt::Display) -> Status {
    status!(InvalidArgument, "The tensor returned for {what} was not valid.")
}

fn fetch(step: &Step, keys: &[Key]) -> Result<Vec<Tensor>> {
    let take = |key: &Key| match step.rendezvous().try_recv(key)? {
        Some(Message { value, is_dead: false }) => Ok(value),
        Some(_) => Err(dead_fetch(key)),
        None => bail!(InvalidArgument, "the step has ended, and no node sent {key}"),
    };
    keys.iter().map(take).collect()
}
