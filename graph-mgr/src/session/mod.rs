//! Feeds and fetches by name.

mod builder;
mod callable;
mod checkpoint;
mod setup;
mod signatures;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use builder::{SessionBuilder, cpus_named_by};
pub use callable::Callable;
use rondel_formats::{Asset, Saver, SignatureDef};
use rondel_graph::GraphDef;
use rondel_kernel::{FileAccess, RandomState};
use rondel_ops::OpenCheckpoints;
use rondel_partition::{Partition, Request, Source};
use rondel_refmap::{Handle, RefMap};
use rondel_runtime::{CompileOptions, Runtime};
use rondel_status::Result;
use rondel_sync::{Deadline, Mutex};
use rondel_tensor::{DType, Tensor};
pub use signatures::Translation;

use crate::StepOptions;

/// A graph on devices. Any number of threads may run steps at once.
///
/// Each combination of feeds, fetches and targets is pruned, placed and planned once. Parts of the
/// graph that no step needs may hold ops that rondel lacks.
pub struct Session {
    runtime: Runtime,
    source: Source,
    options: CompileOptions,
    files: Arc<FileAccess>,
    random: Arc<RandomState>,
    checkpoints: Arc<OpenCheckpoints>,
    signatures: BTreeMap<String, SignatureDef>,
    saver: Option<Saver>,
    assets: Vec<Asset>,
    callables: RefMap<String, Callable>,
    /// Keeps every entry of `callables` alive.
    kept: Mutex<Vec<Handle<String, Callable>>>,
}

impl Session {
    /// Loads a GraphDef or a SavedModel on one CPU device. A SavedModel's variables are restored.
    pub fn load(path: impl AsRef<std::path::Path>) -> Result<Self> {
        Self::builder().load(path)
    }

    /// Starts from one CPU device, with the optimiser on.
    pub fn builder() -> SessionBuilder {
        SessionBuilder::default()
    }

    /// The devices and ops.
    pub fn runtime(&self) -> &Runtime {
        &self.runtime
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
        let (types, values): (Vec<_>, Vec<_>) =
            feeds.iter().map(|(name, value)| ((*name, value.dtype()), value.clone())).unzip();
        self.prepare(&types, fetches, targets)?.call_with(&values, options)
    }

    /// Plans a combination of feeds, fetches and targets, so that its steps look up no names.
    pub fn prepare(
        &self,
        feeds: &[(&str, DType)],
        fetches: &[&str],
        targets: &[&str],
    ) -> Result<Callable> {
        let mut key = String::with_capacity(128);
        let mut push =
            |kind: char, name: &str| key.extend([kind.encode_utf8(&mut [0; 4]), name, "\0"]);
        feeds.iter().for_each(|(name, dtype)| push(char::from(dtype.number() as u8), name));
        fetches.iter().for_each(|name| push('→', name));
        targets.iter().for_each(|name| push('↑', name));
        if let Some(known) = self.callables.get(&key) {
            return Ok(Callable::clone(&known));
        }
        let create = |_: &String| {
            self.plan(&self.source, request(feeds, fetches, targets), &StepOptions::default())
        };
        let created = self.callables.try_get_or_create(key, Deadline::NEVER, create)?;
        self.kept.lock().push(created.clone());
        Ok(Callable::clone(&created))
    }

    /// The partitions that a combination would run, for inspection. It makes no kernels.
    pub fn partitions(
        &self,
        feeds: &[(&str, DType)],
        fetches: &[&str],
        targets: &[&str],
    ) -> Result<Vec<Partition>> {
        self.runtime.partition(
            self.source.extract(&request(feeds, fetches, targets), self.runtime.ops())?,
            &self.options,
        )
    }

    /// Does `work` in every process. If it fails in one, it fails in all.
    fn together<T>(&self, options: &StepOptions, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.runtime.remote().is_none() {
            return work();
        }
        let id = self.runtime.next_step_id();
        self.runtime.run_step(id, options.step(id, false), |_| work())
    }
}

fn request(feeds: &[(&str, DType)], fetches: &[&str], targets: &[&str]) -> Request {
    let request =
        feeds.iter().fold(Request::new(), |request, (name, dtype)| request.feed(name, *dtype));
    let request = fetches.iter().fold(request, |request, name| request.fetch(name));
    targets.iter().fold(request, |request, name| request.target(name))
}
