//! Saving and restoring a session's variables, in TensorFlow's bundle format.
//!
//! A SavedModel's own saver names its variables, so that TensorFlow finds them. A plain graph's go
//! under the names of their nodes, as with `tf.compat.v1.train.Saver`. What rondel adds has keys
//! that start with `_rondel/`.

mod by_name;
mod by_saver;
mod processes;
mod tables;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use rondel_formats::{Checkpoint, CheckpointWriter, Transaction};
use rondel_status::{Result, ResultExt, ensure};
use rondel_sync::Deadline;
use rondel_tensor::Tensor;

use super::Session;
use crate::StepOptions;

/// `int64[]`: the version of the entries below.
const VERSION_KEY: &str = "_rondel/version";
const VERSION: i64 = 1;
/// `uint64[]` for each stateful random node: how far it has drawn.
const RANDOM: &str = "_rondel/random/";
/// The caller's own tensors.
const NOTES: &str = "_rondel/notes/";

impl Session {
    /// Writes every variable and mutable table to a checkpoint that TensorFlow reads. A failure or
    /// a kill leaves the previous one whole, and others may read or write the same prefix
    /// meanwhile.
    ///
    /// No step should be running. In a job of several processes, all call this, and the first
    /// writes.
    pub fn save(&self, prefix: impl AsRef<Path>) -> Result<()> {
        self.save_with(prefix, &[], &StepOptions::default())
    }

    /// Like [`save`](Self::save), with tensors of the caller's, such as a position in the data,
    /// which [`restore`](Self::restore) gives back.
    ///
    /// The time-out of `options` bounds each wait for another process or another writer.
    pub fn save_with(
        &self,
        prefix: impl AsRef<Path>,
        notes: &[(&str, Tensor)],
        options: &StepOptions,
    ) -> Result<()> {
        let prefix = prefix.as_ref();
        self.write(prefix, notes, options).context(|| format!("saving {}", prefix.display()))
    }

    /// Fails if [`save`](Self::save) would, for its path, its permissions or an op that the
    /// model's saver needs. It writes nothing. In a job, all processes call this.
    pub fn check_save(&self, prefix: impl AsRef<Path>, options: &StepOptions) -> Result<()> {
        let prefix = prefix.as_ref();
        let wait = WriterWait::new(options);
        let check = || {
            if let Some(saver) = &self.saver {
                self.plan_saving(saver, options)?;
            }
            self.in_first_process(options, || Transaction::check(prefix, &|| wait.check()))
        };
        check().map(drop).context(|| format!("cannot save {}", prefix.display()))
    }

    /// Sets every variable from a checkpoint of rondel's or TensorFlow's, and returns the notes
    /// that it was saved with.
    ///
    /// `prefix` may also be one of the checkpoint's files, or a folder that names its latest
    /// checkpoint.
    pub fn restore(&self, prefix: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>> {
        self.restore_with(prefix, &StepOptions::default())
    }

    /// Like [`restore`](Self::restore). The time-out of `options` bounds each wait for another
    /// process.
    pub fn restore_with(
        &self,
        prefix: impl AsRef<Path>,
        options: &StepOptions,
    ) -> Result<BTreeMap<String, Tensor>> {
        let prefix = Checkpoint::locate(prefix);
        let checkpoint = Arc::new(self.open_everywhere(&prefix, options)?);
        self.read(&checkpoint, options).context(|| format!("restoring {}", prefix.display()))
    }

    /// The notes that a checkpoint was saved with. No variable is read.
    pub fn notes(prefix: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>> {
        read_under(&Checkpoint::open(Checkpoint::locate(prefix))?, NOTES)
    }

    fn write(&self, prefix: &Path, notes: &[(&str, Tensor)], options: &StepOptions) -> Result<()> {
        let wait = WriterWait::new(options);
        let keep_waiting = || wait.check();
        let transaction =
            self.in_first_process(options, || Transaction::begin(prefix, &keep_waiting))?;

        let mut writer = CheckpointWriter::new();
        if let Some(saver) = &self.saver {
            let scratch = transaction.as_ref().map(Transaction::scratch);
            self.add_by_saver(saver, scratch, &mut writer, options)?;
        }
        self.add_by_name(&mut writer, options)?;
        self.add_tables(&mut writer, options)?;
        writer.add(VERSION_KEY, VERSION.into())?;
        for (node, drawn) in self.random_positions(options)? {
            writer.add(&format!("{RANDOM}{node}"), drawn.into())?;
        }
        for (name, value) in notes {
            writer.add(&format!("{NOTES}{name}"), value.clone())?;
        }

        wait.restart();
        self.graphs.together(options, |_| match transaction {
            Some(transaction) => transaction.commit_as_latest(&writer),
            None => Ok(()),
        })
    }

    fn read(
        &self,
        checkpoint: &Arc<Checkpoint>,
        options: &StepOptions,
    ) -> Result<BTreeMap<String, Tensor>> {
        if checkpoint.contains(VERSION_KEY) {
            let version: i64 = checkpoint.read(VERSION_KEY)?.item()?;
            ensure!(
                version <= VERSION,
                FailedPrecondition,
                "a newer rondel wrote it, in version {version} of the format"
            );
        }
        let notes = read_under(checkpoint, NOTES)?;
        let mut positions = BTreeMap::new();
        for (node, drawn) in read_under(checkpoint, RANDOM)? {
            positions.insert(node, drawn.item()?);
        }

        if let Some(saver) = &self.saver {
            self.restore_by_saver(saver, checkpoint, options)?;
        }
        self.restore_by_name(checkpoint, options)?;
        self.restore_tables(checkpoint, options)?;
        self.random.rewind(positions);
        Ok(notes)
    }
}

/// The tensors whose keys begin with `start`, by the rest of their keys.
fn read_under(checkpoint: &Checkpoint, start: &str) -> Result<BTreeMap<String, Tensor>> {
    let mut tensors = BTreeMap::new();
    for (key, ..) in checkpoint.tensors() {
        if let Some(name) = key.strip_prefix(start) {
            tensors.insert(name.to_owned(), checkpoint.read(key)?);
        }
    }
    Ok(tensors)
}

/// A wait for another writer of the same folder. Its time-out counts from its first check.
struct WriterWait<'a> {
    options: &'a StepOptions,
    deadline: Cell<Option<Deadline>>,
}

impl<'a> WriterWait<'a> {
    fn new(options: &'a StepOptions) -> Self {
        Self { options, deadline: Cell::new(None) }
    }

    fn check(&self) -> Result<()> {
        self.options.check_cancelled()?;
        let deadline = self.deadline.get().unwrap_or_else(|| self.options.deadline());
        self.deadline.set(Some(deadline));
        ensure!(
            !deadline.has_passed(),
            DeadlineExceeded,
            "timed out waiting for another writer of the folder"
        );
        Ok(())
    }

    fn restart(&self) {
        self.deadline.set(None);
    }
}
