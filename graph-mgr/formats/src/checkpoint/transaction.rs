//! Replacing a checkpoint atomically, beside other writers and readers.
//!
//! A checkpoint is two files, and no system call renames two at once. But a shard's name includes
//! the number of shards, which the index states. That allows these rules:
//!
//! 1. New files are written in a scratch folder, and moved into place under the folder's lock.
//! 2. Renaming an index is the only commit, and every index is a new file.
//! 3. A shard is replaced or removed only while the current index does not name it. So to replace a
//!    checkpoint of one shard by another, we commit the new data as the first of *two* shards, link
//!    it to its usual name, and commit again.
//!
//! A kill at any point therefore leaves the old checkpoint or the new one, whole. Readers take no
//! lock: one that opens the index, opens the shards, and then still finds the same index in place,
//! holds the files of one checkpoint.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Component, Path, PathBuf};

use rondel_status::{Result, ResultExt, ensure};

use super::folder::{FolderLock, Scratch};
use super::latest::{self, CheckpointState};
use super::layout::{index_path, shard_count, shard_path};
use super::read::Checkpoint;
use super::write::{CheckpointWriter, encode_index};

/// One save of a checkpoint. Dropping it removes its temporary files.
///
/// [`CheckpointWriter::write`] is the short form. This one can also give up waiting for another
/// writer, lends out a scratch folder, and can keep the folder's `checkpoint` file current.
pub struct Transaction<'a> {
    folder: PathBuf,
    /// The last part of the prefix.
    name: OsString,
    scratch: Scratch,
    keep_waiting: &'a dyn Fn() -> Result<()>,
}

impl<'a> Transaction<'a> {
    /// Starts to save under `prefix`. It makes the folder if need be, and removes what killed
    /// writers left there.
    ///
    /// Writers of one folder take turns to rename their files. While this one waits for its turn,
    /// it calls `keep_waiting`, whose error ends the wait.
    pub fn begin(prefix: &Path, keep_waiting: &'a dyn Fn() -> Result<()>) -> Result<Self> {
        let (folder, name) = split(prefix);
        create_folder(folder)?;
        let scratch = create_scratch(folder, name, keep_waiting)?;
        Ok(Self { folder: folder.into(), name: name.into(), scratch, keep_waiting })
    }

    /// Fails if a save under `prefix` would, for its path or its permissions. It makes no folder and
    /// leaves no file.
    pub fn check(prefix: &Path, keep_waiting: &dyn Fn() -> Result<()>) -> Result<()> {
        let (folder, name) = split(prefix);
        let existing = nearest_existing(folder)?;
        let scratch = create_scratch(existing, name, keep_waiting)?;

        // The folders and files are tried out inside the scratch folder.
        let mut trial = scratch.path().join("trial");
        let missing = folder.strip_prefix(existing).unwrap_or(folder);
        trial.extend(missing.components().filter(|part| matches!(part, Component::Normal(_))));
        fs::create_dir_all(&trial).context(|| folder.display())?;
        for path in [index_path(prefix), shard_path(prefix, 0, 1), shard_path(prefix, 0, 2)] {
            ensure!(!path.is_dir(), InvalidArgument, "{} is a folder", path.display());
            let file_name = path.file_name().unwrap_or_default();
            File::create_new(trial.join(file_name)).context(|| path.display())?;
        }
        Ok(())
    }

    /// A folder beside the checkpoint, for the caller's own temporary files.
    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    /// Replaces the checkpoint by the tensors of `writer`. Its files keep their permissions.
    pub fn commit(self, writer: &CheckpointWriter) -> Result<()> {
        self.replace(writer, &mut || Ok(())).map(drop)
    }

    /// Like [`commit`](Self::commit). If the folder has TensorFlow's `checkpoint` file, that then
    /// names this checkpoint as the latest.
    pub fn commit_as_latest(self, writer: &CheckpointWriter) -> Result<()> {
        let _lock = self.replace(writer, &mut || Ok(()))?;
        let Some(mut state) = CheckpointState::read(&self.folder) else { return Ok(()) };
        state.set_latest(&self.name);
        let path = self.folder.join(latest::FILE_NAME);
        let staged = self.stage(latest::FILE_NAME, state.to_text()?.as_bytes())?;
        copy_permissions(&path, &staged);
        self.install(&staged, &path)
    }

    /// Writes and installs the files, and returns with the folder still locked. It calls
    /// `after_rename` after each change that a reader can see, so that a test can stop there.
    pub(super) fn replace(
        &self,
        writer: &CheckpointWriter,
        after_rename: &mut dyn FnMut() -> Result<()>,
    ) -> Result<FolderLock> {
        let prefix = self.folder.join(&self.name);
        let data = self.scratch().join("data");
        let entries = writer.write_data(&File::create_new(&data)?)?;
        let index = self.stage("index", &encode_index(1, &entries))?;
        let stage_interim = || -> Result<_> {
            Ok((self.second_name(&data)?, self.stage("interim-index", &encode_index(2, &entries))?))
        };
        // Making the second name may be slow, so it comes before the lock if its need is known.
        let interim = index_path(&prefix).exists().then(stage_interim).transpose()?;

        let lock = FolderLock::acquire(&self.folder, self.keep_waiting)?;
        let old_shards = Checkpoint::open(&prefix).ok().map(|old| old.shard_count());
        let old_data = shard_path(&prefix, 0, old_shards.unwrap_or(1));
        let mut renames = Vec::new();
        let mut add_commit = |data: PathBuf, index: PathBuf, shards: u32| {
            copy_permissions(&old_data, &data);
            copy_permissions(&index_path(&prefix), &index);
            renames.push((data, shard_path(&prefix, 0, shards)));
            renames.push((index, index_path(&prefix)));
        };
        if old_shards == Some(1) {
            let (data, index) = interim.map_or_else(stage_interim, Ok)?;
            add_commit(data, index, 2);
        }
        add_commit(data.clone(), index, 1);
        for (staged, path) in renames {
            self.install(&staged, &path)?;
            after_rename()?;
        }
        remove_stale_shards(&self.folder, &self.name, 1);
        Ok(lock)
    }

    /// Writes a file in the scratch folder, all the way to the disk.
    fn stage(&self, name: &str, contents: &[u8]) -> Result<PathBuf> {
        let path = self.scratch().join(name);
        let mut file = File::create_new(&path)?;
        file.write_all(contents)?;
        file.sync_data()?;
        Ok(path)
    }

    /// A hard link to the data, or a copy where the file system has no links.
    fn second_name(&self, data: &Path) -> Result<PathBuf> {
        let path = self.scratch().join("interim-data");
        if fs::hard_link(data, &path).is_err() {
            let mut copy = File::create_new(&path)?;
            io::copy(&mut File::open(data)?, &mut copy)?;
            copy.sync_data()?;
        }
        Ok(path)
    }

    fn install(&self, staged: &Path, path: &Path) -> Result<()> {
        fs::rename(staged, path).context(|| path.display())?;
        // This orders the renames on disk. Where a folder cannot be synced, other processes still
        // see them in order.
        _ = File::open(&self.folder).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

impl fmt::Debug for Transaction<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction")
            .field("folder", &self.folder)
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}

impl CheckpointWriter {
    /// Writes `prefix.index` and `prefix.data-00000-of-00001`, making their folder if need be.
    ///
    /// A failure, a full disk or a kill leaves either the earlier checkpoint with this prefix or
    /// the new one. Any number of writers and readers may use one prefix at once.
    pub fn write(&self, prefix: impl AsRef<Path>) -> Result<()> {
        let prefix = prefix.as_ref();
        Transaction::begin(prefix, &|| Ok(()))
            .and_then(|transaction| transaction.commit(self))
            .context(|| format!("saving {}", prefix.display()))
    }
}

/// The folder of a prefix, and how the names of its files start. That is empty for `folder/`.
fn split(prefix: &Path) -> (&Path, &OsStr) {
    let bytes = prefix.as_os_str().as_bytes();
    let Some(slash) = bytes.iter().rposition(|&byte| byte == b'/') else {
        return (Path::new("."), prefix.as_os_str());
    };
    (Path::new(OsStr::from_bytes(&bytes[..slash.max(1)])), OsStr::from_bytes(&bytes[slash + 1..]))
}

fn create_folder(folder: &Path) -> Result<()> {
    nearest_existing(folder)?;
    fs::create_dir_all(folder).context(|| format!("cannot make the folder {}", folder.display()))
}

/// `folder`, or the nearest folder above it that exists.
fn nearest_existing(folder: &Path) -> Result<&Path> {
    for ancestor in folder.ancestors().filter(|path| !path.as_os_str().is_empty()) {
        match ancestor.symlink_metadata() {
            Ok(_) => {
                let path = ancestor.display();
                ensure!(ancestor.is_dir(), InvalidArgument, "{path} is not a folder");
                return Ok(ancestor);
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {}
            Err(error) => return Err(error).context(|| ancestor.display()),
        }
    }
    Ok(Path::new("."))
}

/// Makes a scratch folder, after it has cleared away what killed writers left.
fn create_scratch(
    folder: &Path,
    name: &OsStr,
    keep_waiting: &dyn Fn() -> Result<()>,
) -> Result<Scratch> {
    let lock = FolderLock::acquire(folder, keep_waiting)?;
    for interrupted in lock.remove_litter() {
        if let Ok(checkpoint) = Checkpoint::open(folder.join(&interrupted)) {
            remove_stale_shards(folder, &interrupted, checkpoint.shard_count());
        }
    }
    lock.create_scratch(name)
}

/// Removes the shards of a checkpoint that its index, which states `shards` of them, does not name.
/// The checkpoint is whole without that, so a file that will not go is no failure.
fn remove_stale_shards(folder: &Path, name: &OsStr, shards: u32) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if shard_count(&entry.file_name(), name).is_some_and(|count| count != shards) {
            _ = fs::remove_file(entry.path());
        }
    }
}

/// Gives `new` the mode and group of `old`, if that exists, and as far as the system allows.
fn copy_permissions(old: &Path, new: &Path) {
    if let Ok(old) = old.metadata() {
        _ = chown(new, None, Some(old.gid()));
        _ = fs::set_permissions(new, old.permissions());
    }
}
