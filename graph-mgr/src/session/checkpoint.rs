//! Saving and restoring a session's variables, in TensorFlow's bundle format.
//!
//! A SavedModel's own saver names its variables, so that TensorFlow finds them. A plain graph's go
//! under the names of their nodes, as with `tf.compat.v1.train.Saver`. What rondel adds has keys
//! that start with `_rondel/`.

use std::collections::BTreeMap;
use std::path::Path;

use rondel_formats::{Checkpoint, CheckpointWriter, Saver};
use rondel_graph::{GraphBuilder, GraphDef, NodeDef, did_you_mean};
use rondel_kernel::Step;
use rondel_partition::{Source, Target};
use rondel_rendezvous::{Key, Message};
use rondel_status::{Result, ResultExt, ensure};
use rondel_sync::{Deadline, oneshot};
use rondel_tensor::{DType, PartialShape, Tensor};

use super::builder::path_tensor;
use super::{Callable, Session};
use crate::StepOptions;

/// `int64[]`: the version of the entries below.
const VERSION: (&str, i64) = ("_rondel/version", 1);
/// `string[n]`: the variables that had no value.
const UNINITIALISED: &str = "_rondel/uninitialised";
/// `uint64[]` for each stateful random node: how far it has drawn.
const RANDOM: &str = "_rondel/random/";
/// The caller's own tensors.
const NOTES: &str = "_rondel/notes/";

impl Session {
    /// Writes every variable to a checkpoint that TensorFlow reads. A failure or a kill leaves the
    /// previous one whole.
    ///
    /// No step should be running. In a job of several processes, all call this, and the first
    /// writes.
    pub fn save(&self, prefix: impl AsRef<Path>) -> Result<()> {
        self.save_with(prefix, &[])
    }

    /// Like [`save`](Self::save), with tensors of the caller's, such as a position in the data,
    /// which [`restore`](Self::restore) gives back.
    pub fn save_with(&self, prefix: impl AsRef<Path>, notes: &[(&str, Tensor)]) -> Result<()> {
        let prefix = prefix.as_ref();
        let mut writer = CheckpointWriter::new();
        let mut save = || {
            let _scratch = match &self.saver {
                Some(saver) => Some(self.add_by_saver(saver, prefix, &mut writer)?),
                None => self.add_by_name(&mut writer).map(|()| None)?,
            };
            writer.add(VERSION.0, VERSION.1.into())?;
            for (node, drawn) in self.random_positions()? {
                writer.add(&format!("{RANDOM}{node}"), drawn.into())?;
            }
            notes.iter().try_for_each(|(name, value)| {
                writer.add(&format!("{NOTES}{name}"), value.clone())
            })?;
            let writes = self.runtime.local(&self.runtime.targets()[0]).is_some();
            self.runtime.together(|| if writes { writer.write(prefix) } else { Ok(()) })
        };
        save().context(|| format!("saving {}", prefix.display()))
    }

    /// Sets every variable from a checkpoint of rondel's or TensorFlow's, and returns the notes
    /// that it was saved with.
    ///
    /// `prefix` may also be one of the checkpoint's files, or a folder that names its latest
    /// checkpoint.
    pub fn restore(&self, prefix: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>> {
        let prefix = Checkpoint::locate(prefix);
        let checkpoint = self.runtime.together(|| Checkpoint::open(&prefix))?;
        let restore = || {
            let version = if checkpoint.contains(VERSION.0) {
                checkpoint.read(VERSION.0)?.item()?
            } else {
                VERSION.1
            };
            ensure!(
                version <= VERSION.1,
                FailedPrecondition,
                "a newer rondel wrote it, in version {version} of the format"
            );
            match &self.saver {
                Some(saver) => {
                    let _permit = self.files.permit_reading(prefix.parent().unwrap_or(&prefix))?;
                    self.run_saver(saver, &prefix, &saver.restore_op)?;
                }
                None => self.restore_by_name(&checkpoint)?,
            }
            let under = |start: &'static str| {
                let keys = checkpoint
                    .tensors()
                    .filter_map(move |(key, ..)| Some((key, key.strip_prefix(start)?)));
                keys.map(|(key, name)| Ok((name.to_owned(), checkpoint.read(key)?)))
                    .collect::<Result<BTreeMap<_, _>>>()
            };
            self.random.rewind(
                under(RANDOM)?
                    .into_iter()
                    .map(|(node, drawn)| Ok((node, drawn.item()?)))
                    .collect::<Result<_>>()?,
            );
            under(NOTES)
        };
        restore().context(|| format!("restoring {}", prefix.display()))
    }

    /// How far each random node has drawn. The process with the first device learns that of the
    /// others' nodes too.
    fn random_positions(&self) -> Result<BTreeMap<String, u64>> {
        let runtime = &self.runtime;
        let mut positions = self.random.positions();
        if runtime.remote().is_none() {
            return Ok(positions);
        }
        let id = runtime.next_step_id();
        let first = &runtime.targets()[0];
        let key = |from: &Target| {
            Key::new(from.full_name(), from.incarnation(), first.full_name(), RANDOM)
        };
        runtime.run_step(id, Step::builder(id), |step| {
            let (here, elsewhere): (Vec<_>, Vec<_>) =
                runtime.targets().iter().partition(|to| runtime.local(to).is_some());
            if runtime.local(first).is_none() {
                let lines = Vec::from_iter(
                    positions
                        .iter()
                        .map(|(node, drawn)| format!("{drawn} {node}").as_bytes().into()),
                );
                let lines = Message::live(Tensor::from_strings([lines.len()], lines)?);
                return here
                    .into_iter()
                    .try_for_each(|device| step.rendezvous().send(&key(device), lines.clone()));
            }
            for device in elsewhere {
                let (promise, mut lines) = oneshot();
                step.rendezvous().recv_then(&key(device), Box::new(|lines| promise.set(lines)));
                let lines =
                    lines.wait(Deadline::NEVER).expect("a rendezvous runs each callback")?.value;
                for (drawn, node) in lines
                    .as_strings()?
                    .iter()
                    .filter_map(|line| str::from_utf8(line).ok()?.split_once(' '))
                {
                    // After a restore every process has every counter, but only a node's own
                    // advances it.
                    let known = positions.entry(node.into()).or_default();
                    *known = drawn.parse().unwrap_or(0).max(*known);
                }
            }
            Ok(())
        })?;
        Ok(positions)
    }

    /// Has the saver write into a scratch folder beside `prefix`, which must live until `writer`
    /// has copied from it.
    fn add_by_saver(
        &self,
        saver: &Saver,
        prefix: &Path,
        writer: &mut CheckpointWriter,
    ) -> Result<tempfile::TempDir> {
        let folder = prefix
            .parent()
            .filter(|folder| !folder.as_os_str().is_empty())
            .unwrap_or(Path::new("."));
        std::fs::create_dir_all(folder)?;
        let scratch = tempfile::Builder::new().prefix(".saving-").tempdir_in(folder)?;
        let _permit = self.files.permit_writing(scratch.path())?;
        let written = scratch.path().join("variables");
        self.run_saver(saver, &written, &saver.save_tensor)?;
        if self.runtime.local(&self.runtime.targets()[0]).is_some() {
            writer.merge(Checkpoint::open(written)?)?;
        }
        Ok(scratch)
    }

    pub(super) fn run_saver(&self, saver: &Saver, prefix: &Path, target: &str) -> Result<()> {
        let mut feeds = self.asset_feeds();
        feeds.push((&saver.filename_tensor, path_tensor(prefix)));
        self.run_once(feeds, target)
    }

    pub(super) fn asset_feeds(&self) -> Vec<(&str, Tensor)> {
        self.assets.iter().map(|(name, path)| (&**name, path.clone())).collect()
    }

    /// Runs a target without keeping its plan.
    pub(super) fn run_once(&self, feeds: Vec<(&str, Tensor)>, target: &str) -> Result<()> {
        self.run_in(&self.source, feeds, &[], &[target]).map(drop)
    }

    fn run_in(
        &self,
        source: &Source,
        feeds: Vec<(&str, Tensor)>,
        fetches: &[&str],
        targets: &[&str],
    ) -> Result<Vec<Tensor>> {
        let (types, values): (Vec<_>, Vec<_>) =
            feeds.into_iter().map(|(name, value)| ((name, value.dtype()), value)).unzip();
        Callable::new(&self.runtime, source, &self.options, &types, fetches, targets)?.call(&values)
    }

    fn variables(&self) -> Vec<&NodeDef> {
        self.graph()
            .nodes
            .iter()
            .filter(|node| matches!(&*node.op, "VarHandleOp" | "VariableV2" | "Variable"))
            .collect()
    }

    /// A graph of just the variables' nodes, which find the same state as the session's, for others
    /// to be added to.
    fn variable_graph(&self) -> GraphBuilder {
        let mut graph = GraphDef::default();
        graph.nodes.extend(self.variables().into_iter().cloned());
        graph.nodes.iter_mut().for_each(|node| node.inputs.clear());
        graph.into()
    }

    fn add_by_name(&self, writer: &mut CheckpointWriter) -> Result<()> {
        let variables = self.variables();
        let mut builder = self.variable_graph();
        // The read of a variable that has no value is dead.
        let mut read = |node: &&NodeDef| {
            let [check, read] = if node.op == "VarHandleOp" {
                ["VarIsInitializedOp", "ReadVariableOp"]
            } else {
                ["IsVariableInitialized", "Identity"]
            };
            let dtype = node.attrs.get::<DType>("dtype")?;
            let is_set = builder.op(check).input(&node.name).attr("dtype", dtype).finish();
            let branches = builder.apply("Switch", &[&is_set, &is_set]);
            let if_set = builder.op("Identity").input(branches.output(1)).finish();
            Ok(builder
                .op(read)
                .input(&node.name)
                .input(format!("^{if_set}"))
                .attr("dtype", dtype)
                .finish())
        };
        let reads = variables.iter().map(&mut read).collect::<Result<Vec<_>>>()?;
        let source = Source::new(builder.finish())?;
        let reads = Vec::from_iter(reads.iter().map(|read| &**read));
        let step = Callable::new(&self.runtime, &source, &self.options, &[], &reads, &[])?;

        let mut names = Vec::new();
        for (variable, value) in
            variables.iter().zip(step.step(&[], &StepOptions::default(), Ok)?)
        {
            match value {
                Some(value) => writer.add(&variable.name, value)?,
                None => names.push(variable.name.as_bytes().into()),
            }
        }
        writer.add(UNINITIALISED, Tensor::from_strings([names.len()], names)?)
    }

    /// Reads and checks every value before it sets any.
    fn restore_by_name(&self, checkpoint: &Checkpoint) -> Result<()> {
        let unset = checkpoint
            .contains(UNINITIALISED)
            .then(|| checkpoint.read(UNINITIALISED))
            .transpose()?;
        let unset = unset.as_ref().map(Tensor::as_strings).transpose()?.unwrap_or_default();
        let mut builder = self.variable_graph();
        let mut assignments = Vec::new();
        for node in self
            .variables()
            .into_iter()
            .filter(|node| unset.iter().all(|name| **name != *node.name.as_bytes()))
        {
            let name = &node.name;
            let hint = || did_you_mean(name, checkpoint.tensors().map(|(key, ..)| key));
            ensure!(
                checkpoint.contains(name),
                NotFound,
                "it lacks the variable '{name}'{}",
                hint()
            );
            let value = checkpoint.read(name)?;
            let dtype = node.attrs.get::<DType>("dtype")?;
            let shape: PartialShape = node.attrs.optional("shape")?.unwrap_or_default();
            let fits = value.dtype() == dtype && shape.admits(value.dims());
            ensure!(
                fits,
                InvalidArgument,
                "its '{name}' is {}{}, but the variable is {dtype}{shape}",
                value.dtype(),
                value.shape()
            );

            let feed = builder.placeholder("value", dtype, PartialShape::UNKNOWN);
            let assign = builder
                .op(if node.op == "VarHandleOp" { "AssignVariableOp" } else { "Assign" })
                .inputs([name, &*feed]);
            assignments.push((assign.attr("validate_shape", false).finish(), feed, value));
        }
        let feeds = assignments.iter().map(|(_, feed, value)| (&**feed, value.clone())).collect();
        let targets: Vec<&str> = assignments.iter().map(|(assign, ..)| &**assign).collect();
        self.run_in(&Source::new(builder.finish())?, feeds, &[], &targets).map(drop)
    }
}
