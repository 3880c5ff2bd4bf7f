//! Feeds and fetches by name.

mod builder;
mod callable;
mod checkpoint;
mod dealer;
mod plan;
mod replicas;
mod request;
mod setup;
mod signatures;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

pub use builder::{SessionBuilder, cpus_named_by};
pub use callable::{Callable, RunningStep};
use replicas::Feeding;
use request::{Names, OwnedNames};
use rondel_formats::{Asset, Saver, SignatureDef};
use rondel_graph::GraphDef;
use rondel_kernel::{FileAccess, RandomState};
use rondel_ops::OpenCheckpoints;
use rondel_partition::{Partition, Source};
use rondel_refmap::{Handle, RefMap};
use rondel_runtime::replicas::Assignment;
use rondel_runtime::{CompileOptions, Runtime};
use rondel_status::Result;
use rondel_sync::{Deadline, Mutex};
use rondel_tensor::{DType, Tensor};
pub use signatures::Translation;

use crate::manager::GraphMgr;
use crate::options::StepOptions;

/// A graph on devices. Any number of threads may run steps at once.
///
/// Each combination of feeds, fetches and targets is pruned, placed and planned once. Parts of the
/// graph that no step needs may hold ops that rondel lacks.
pub struct Session {
    graphs: Arc<GraphMgr>,
    source: Source,
    options: CompileOptions,
    /// Present if there are several replicas.
    assignment: Option<Assignment>,
    /// By tensor, whether it has rows.
    declared_rows: BTreeMap<String, bool>,
    files: Arc<FileAccess>,
    random: Arc<RandomState>,
    checkpoints: Arc<OpenCheckpoints>,
    signatures: BTreeMap<String, SignatureDef>,
    saver: Option<Saver>,
    assets: Vec<Asset>,
    callables: RefMap<OwnedNames, Callable>,
    /// Keeps every entry of `callables` alive.
    kept: Mutex<Vec<Handle<OwnedNames, Callable>>>,
}

impl Session {
    /// Loads a GraphDef or a SavedModel, on as many CPU devices as it names. A SavedModel's variables are restored.
    pub fn load(path: impl AsRef<std::path::Path>) -> Result<Self> {
        Self::builder().load(path)
    }

    /// Starts from the defaults of [`load`](Self::load).
    pub fn builder() -> SessionBuilder {
        SessionBuilder::default()
    }

    /// The devices and ops.
    pub fn runtime(&self) -> &Runtime {
        self.graphs.runtime()
    }

    /// The graph.
    pub fn graph(&self) -> &GraphDef {
        self.source.graph()
    }

    /// Runs one step: gives the `feeds` their values, runs the `targets`, and returns the
    /// `fetches`.
    ///
    /// A tensor is named `node` or `node:output`.
    pub fn run(
        &self,
        feeds: &[(&str, Tensor)],
        fetches: &[&str],
        targets: &[&str],
    ) -> Result<Vec<Tensor>> {
        self.run_with(feeds, fetches, targets, &StepOptions::default())
    }

    /// Like [`run`](Self::run), with a time-out, a cancellation token or a collector.
    pub fn run_with(
        &self,
        feeds: &[(&str, Tensor)],
        fetches: &[&str],
        targets: &[&str],
        options: &StepOptions,
    ) -> Result<Vec<Tensor>> {
        let (types, values) = types_and_values(feeds);
        self.prepare_for(&types, &values, fetches, targets)?.call_with(&values, options)
    }

    /// Like [`run`](Self::run), but the step runs on the runtime's own threads, and can be awaited
    /// under any executor. Dropping the future cancels it.
    ///
    /// A combination's first call plans it on the thread that polls. [`prepare`](Self::prepare)
    /// does that ahead of time.
    pub async fn run_async(
        &self,
        feeds: &[(&str, Tensor)],
        fetches: &[&str],
        targets: &[&str],
    ) -> Result<Vec<Tensor>> {
        let (types, values) = types_and_values(feeds);
        let step = self.prepare_for(&types, &values, fetches, targets)?;
        step.call_async(&values, &StepOptions::default()).await
    }

    /// Plans a combination of feeds, fetches and targets, so that its steps look up no names.
    pub fn prepare(
        &self,
        feeds: &[(&str, DType)],
        fetches: &[&str],
        targets: &[&str],
    ) -> Result<Callable> {
        self.prepare_for(feeds, &[], fetches, targets)
    }

    /// Like [`prepare`](Self::prepare), for values of the same ranks as `examples`. That tells
    /// replicas which feeds are scalars, where placeholders do not.
    pub fn prepare_for(
        &self,
        feeds: &[(&str, DType)],
        examples: &[Tensor],
        fetches: &[&str],
        targets: &[&str],
    ) -> Result<Callable> {
        let examples = if self.assignment.is_some() { examples } else { &[] };
        let ranks = Vec::from_iter(examples.iter().map(Tensor::rank));
        let names = Names { feeds, ranks: &ranks, fetches, targets };
        if let Some(known) = self.callables.get(&names) {
            return Ok(Callable::clone(&known));
        }
        let plan = |_: &_| {
            let feeding = Feeding::Batch(&ranks);
            self.plan_feeding(&self.source, names.request(), feeding, &StepOptions::default())
        };
        let planned =
            self.callables.try_get_or_create(names.into_owned(), Deadline::NEVER, plan)?;
        self.kept.lock().push(planned.clone());
        Ok(Callable::clone(&planned))
    }

    /// The partitions that a combination would run, for inspection. It makes no kernels.
    pub fn partitions(
        &self,
        feeds: &[(&str, DType)],
        fetches: &[&str],
        targets: &[&str],
    ) -> Result<Vec<Partition>> {
        let request = Names { feeds, ranks: &[], fetches, targets }.request();
        let step = self.extract(&self.source, &request, Feeding::Batch(&[]))?;
        self.runtime().partition(step.nodes, &step.options)
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session")
            .field("nodes", &self.graph().nodes.len())
            .field("signatures", &self.signatures.keys())
            .finish_non_exhaustive()
    }
}

/// Named values as [`Session::prepare`] and [`Callable::call`] take them.
fn types_and_values<'a>(named: &[(&'a str, Tensor)]) -> (Vec<(&'a str, DType)>, Vec<Tensor>) {
    named.iter().map(|(name, value)| ((*name, value.dtype()), value.clone())).unzip()
}
