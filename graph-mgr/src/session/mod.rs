//! Feeds and fetches by name.

mod builder;
mod callable;
mod checkpoint;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use builder::SessionBuilder;
pub use callable::Callable;
use rondel_formats::{Saver, SignatureDef};
use rondel_functions::{CompileOptions, Runtime};
use rondel_graph::{GraphDef, did_you_mean};
use rondel_kernel::{FileAccess, RandomState};
use rondel_partition::{Partition, Request, Source};
use rondel_refmap::{Handle, RefMap};
use rondel_status::{Result, ensure, status};
use rondel_sync::{Deadline, Mutex};
use rondel_tensor::{DType, Tensor};

use crate::StepOptions;

/// A graph on devices. Any number of threads may run steps at once.
///
/// Each combination of feeds, fetches and targets is pruned, placed and planned once. Parts of the graph that no step
/// needs may hold ops that rondel lacks.
pub struct Session {
    runtime: Runtime,
    source: Source,
    options: CompileOptions,
    files: Arc<FileAccess>,
    random: Arc<RandomState>,
    signatures: BTreeMap<String, SignatureDef>,
    saver: Option<Saver>,
    /// The paths that a SavedModel's saver and initialiser are fed.
    assets: Vec<(String, Tensor)>,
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

    /// A SavedModel's signatures, by name.
    pub fn signatures(&self) -> &BTreeMap<String, SignatureDef> {
        &self.signatures
    }

    /// Runs one step: gives the `feeds` their values, runs the `targets`, and returns the `fetches`.
    ///
    /// A tensor is named `node` or `node:output`.
    pub fn run(&self, feeds: &[(&str, Tensor)], fetches: &[&str], targets: &[&str]) -> Result<Vec<Tensor>> {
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
    pub fn prepare(&self, feeds: &[(&str, DType)], fetches: &[&str], targets: &[&str]) -> Result<Callable> {
        let mut key = String::with_capacity(128);
        let mut push = |kind: char, name: &str| key.extend([kind.encode_utf8(&mut [0; 4]), name, "\0"]);
        feeds.iter().for_each(|(name, dtype)| push(char::from(dtype.number() as u8), name));
        fetches.iter().for_each(|name| push('→', name));
        targets.iter().for_each(|name| push('↑', name));
        if let Some(known) = self.callables.get(&key) {
            return Ok(Callable::clone(&known));
        }
        let create = |_: &String| Callable::new(&self.runtime, &self.source, &self.options, feeds, fetches, targets);
        let created = self.callables.try_get_or_create(key, Deadline::NEVER, create)?;
        self.kept.lock().push(created.clone());
        Ok(Callable::clone(&created))
    }

    /// The partitions that a combination would run, for inspection. It makes no kernels.
    pub fn partitions(&self, feeds: &[(&str, DType)], fetches: &[&str], targets: &[&str]) -> Result<Vec<Partition>> {
        self.runtime
            .partition(self.source.extract(&request(feeds, fetches, targets), self.runtime.ops())?, &self.options)
    }

    /// The signature of this name. The error lists those that exist.
    pub fn signature(&self, name: &str) -> Result<&SignatureDef> {
        self.signatures
            .get(name)
            .ok_or_else(|| status!(NotFound, "the model has no signature '{name}'{}", choices(name, &self.signatures)))
    }

    /// Calls a SavedModel's signature with inputs by key, and returns all its outputs by key.
    pub fn call(&self, signature: &str, inputs: &[(&str, Tensor)]) -> Result<BTreeMap<String, Tensor>> {
        self.call_with(signature, inputs, &StepOptions::default())
    }

    /// Like [`call`](Self::call), with a time-out, a cancellation token or a collector.
    pub fn call_with(
        &self,
        signature: &str,
        inputs: &[(&str, Tensor)],
        options: &StepOptions,
    ) -> Result<BTreeMap<String, Tensor>> {
        let (keys, mut values): (Vec<_>, Vec<_>) =
            inputs.iter().map(|(key, value)| ((*key, value.dtype()), value.clone())).unzip();
        let outputs: Vec<&str> = self.signature(signature)?.outputs.keys().map(String::as_str).collect();
        let (feeds, defaults, fetches) = self.translate(signature, &keys, &outputs)?;
        values.extend(defaults);
        let fetched = self.prepare(&feeds, &fetches, &[])?.call_with(&values, options)?;
        Ok(outputs.into_iter().map(String::from).zip(fetched).collect())
    }

    /// Turns a signature's keys into the graph's names. Returns the feeds, the values of those that were added because
    /// they have a default, and the fetches.
    #[allow(clippy::type_complexity)]
    pub fn translate(
        &self,
        signature: &str,
        inputs: &[(&str, DType)],
        outputs: &[&str],
    ) -> Result<(Vec<(&str, DType)>, Vec<Tensor>, Vec<&str>)> {
        let definition = self.signature(signature)?;
        let tensor = |what: &str, key: &str| {
            let infos = if what == "input" { &definition.inputs } else { &definition.outputs };
            let missing =
                || status!(InvalidArgument, "the signature '{signature}' has no {what} '{key}'{}", choices(key, infos));
            let info = infos.get(key).ok_or_else(missing)?;
            ensure!(!info.name.is_empty(), Unimplemented, "the {what} '{key}' is a sparse or ragged tensor");
            Ok(&*info.name)
        };
        let mut feeds =
            inputs.iter().map(|&(key, dtype)| Ok((tensor("input", key)?, dtype))).collect::<Result<Vec<_>>>()?;
        let mut defaults = Vec::new();
        for (key, value) in definition.defaults.iter().filter(|(key, _)| inputs.iter().all(|input| input.0 != *key)) {
            feeds.push((tensor("input", key)?, value.dtype()));
            defaults.push(value.clone());
        }
        Ok((feeds, defaults, outputs.iter().map(|key| tensor("output", key)).collect::<Result<_>>()?))
    }
}

fn request(feeds: &[(&str, DType)], fetches: &[&str], targets: &[&str]) -> Request {
    let request = feeds.iter().fold(Request::new(), |request, (name, dtype)| request.feed(name, *dtype));
    let request = fetches.iter().fold(request, |request, name| request.fetch(name));
    targets.iter().fold(request, |request, name| request.target(name))
}

/// The nearest of the keys, or else all of them.
fn choices<V>(wrong: &str, known: &BTreeMap<String, V>) -> String {
    let names: Vec<&str> = known.keys().map(String::as_str).collect();
    match did_you_mean(wrong, names.iter().copied()) {
        _ if names.is_empty() => "; it has none".into(),
        hint if hint.is_empty() => format!("; it has '{}'", names.join("', '")),
        hint => hint,
    }
}
