//! What the writers of one folder share: a lock, and the removal of each other's litter.
//!
//! The lock is an `flock` on the file `.saving-lock`, which the kernel releases when its holder
//! dies. A holder removes the file before it lets go. So whoever gets the lock checks that the file
//! still has that name, and otherwise starts again.
//!
//! Each writer works in a [`Scratch`] folder, `.saving-XXXXXX`, and holds an `flock` on the file
//! `owner` inside it. It makes both under the folder's lock. So a holder of the folder's lock knows
//! that a scratch folder whose `owner` is missing or unlocked belongs to a writer that was killed.
//!
//! Some network file systems have no locks, or only locks that other hosts cannot see. Therefore a
//! scratch folder of another host, or on a file system without locks, must also be old.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata, Permissions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rondel_status::{Result, ResultExt, ensure};
use tempfile::TempDir;

/// How the names of all temporary files and folders start.
const TEMPORARY: &str = ".saving-";
const LOCK_FILE: &str = ".saving-lock";
const OWNER_FILE: &str = "owner";

/// A holder only renames a few files, so one that takes this long has been stopped.
const LOCK_TIMEOUT: Duration = Duration::from_secs(60);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// How long a scratch folder must lie unchanged if no lock can show that its writer is dead.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

/// The exclusive right to change which checkpoints a folder holds.
pub(super) struct FolderLock {
    folder: PathBuf,
    file: File,
    /// False on a file system without locks, where writers go on without one.
    is_enforced: bool,
}

impl FolderLock {
    /// Takes the lock. While another writer has it, an error from `keep_waiting` ends the wait.
    pub fn acquire(folder: &Path, keep_waiting: &dyn Fn() -> Result<()>) -> Result<Self> {
        let path = folder.join(LOCK_FILE);
        loop {
            let file = open_lock_file(&path)
                .context(|| format!("cannot write in the folder {}", folder.display()))?;
            let is_enforced = wait_for_lock(&file, keep_waiting)
                .context(|| format!("waiting for another writer's lock on {}", path.display()))?;
            if !is_enforced || is_at(&file, &path) {
                return Ok(Self { folder: folder.into(), file, is_enforced });
            }
            keep_waiting()?;
        }
    }

    /// Makes a scratch folder for a writer of the checkpoint with this name.
    pub fn create_scratch(&self, checkpoint: &OsStr) -> Result<Scratch> {
        let folder = tempfile::Builder::new()
            .prefix(TEMPORARY)
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(&self.folder)?;
        let mut owner = File::create_new(folder.path().join(OWNER_FILE))?;
        if self.is_enforced {
            owner.try_lock().map_err(io::Error::from)?;
        }
        owner.write_all(&[&boot_id(), &b"\0"[..], checkpoint.as_bytes()].concat())?;
        Ok(Scratch { _owner: owner, folder })
    }

    /// Removes the scratch folders of writers that were killed, as far as it may. Returns the names
    /// of the checkpoints that they were writing.
    pub fn remove_litter(&self) -> Vec<OsString> {
        let mut interrupted = Vec::new();
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let name = entry.file_name();
            if !name.as_bytes().starts_with(TEMPORARY.as_bytes()) || name == LOCK_FILE {
                continue;
            }
            let path = entry.path();
            let owner = Owner::read(&path);
            if self.is_abandoned(&path, owner.as_ref()) {
                _ = fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path));
                interrupted.extend(owner.map(|owner| owner.checkpoint));
            }
        }
        interrupted
    }

    fn is_abandoned(&self, scratch: &Path, owner: Option<&Owner>) -> bool {
        if owner.is_some_and(|owner| owner.holds_lock) {
            return false;
        }
        let is_local = owner.is_none_or(|owner| owner.boot_id == boot_id());
        (self.is_enforced && is_local) || !has_changed_lately(scratch)
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        _ = fs::remove_file(self.folder.join(LOCK_FILE));
        // Closing would not be enough: a child that was forked meanwhile shares the open file.
        _ = self.file.unlock();
    }
}

/// A folder that only one writer uses. Dropping it removes it.
#[derive(Debug)]
pub(super) struct Scratch {
    /// Holds the lock. It is closed first, since NFS cannot remove a folder with an open file.
    _owner: File,
    folder: TempDir,
}

impl Scratch {
    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

/// What the `owner` file of a scratch folder says about its writer.
struct Owner {
    boot_id: Vec<u8>,
    checkpoint: OsString,
    holds_lock: bool,
}

impl Owner {
    fn read(scratch: &Path) -> Option<Self> {
        let path = scratch.join(OWNER_FILE);
        let contents = fs::read(&path).ok()?;
        let separator = contents.iter().position(|&byte| byte == 0)?;
        let probe = File::open(&path).ok()?.try_lock_shared();
        Some(Self {
            boot_id: contents[..separator].to_vec(),
            checkpoint: OsStr::from_bytes(&contents[separator + 1..]).into(),
            holds_lock: matches!(probe, Err(TryLockError::WouldBlock)),
        })
    }
}

/// Names the running kernel, all of whose processes see each other's locks.
fn boot_id() -> Vec<u8> {
    fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

fn open_lock_file(path: &Path) -> io::Result<File> {
    match File::options().append(true).create(true).open(path) {
        // Another user's file can still be locked, except over NFS.
        Err(denied) if denied.kind() == ErrorKind::PermissionDenied => {
            File::open(path).map_err(|_| denied)
        }
        opened => opened,
    }
}

/// Locks `file`, and returns whether the file system has locks at all.
fn wait_for_lock(file: &File, keep_waiting: &dyn Fn() -> Result<()>) -> Result<bool> {
    let start = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(true),
            Err(TryLockError::Error(_)) => return Ok(false),
            Err(TryLockError::WouldBlock) => {}
        }
        keep_waiting()?;
        ensure!(
            start.elapsed() < LOCK_TIMEOUT,
            DeadlineExceeded,
            "it has been held for {LOCK_TIMEOUT:?}; is that process stopped?"
        );
        std::thread::sleep(LOCK_POLL_INTERVAL);
    }
}

/// Whether `path` still leads to this open file.
pub(super) fn is_at(file: &File, path: &Path) -> bool {
    let identity = |metadata: Metadata| (metadata.dev(), metadata.ino());
    match (file.metadata(), path.metadata()) {
        (Ok(open), Ok(named)) => identity(open) == identity(named),
        _ => false,
    }
}

fn has_changed_lately(scratch: &Path) -> bool {
    let is_recent = |path: &Path| {
        let modified = path.symlink_metadata().and_then(|metadata| metadata.modified());
        modified.is_ok_and(|time| time.elapsed().unwrap_or_default() < ABANDONED_AFTER)
    };
    let mut entries = fs::read_dir(scratch).into_iter().flatten().flatten();
    is_recent(scratch) || entries.any(|entry| is_recent(&entry.path()))
}
