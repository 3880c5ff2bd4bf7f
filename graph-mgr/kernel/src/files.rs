use std::path::{Component, Path, PathBuf};

use rondel_status::{Result, ResultExt, ensure};
use rondel_sync::Mutex;

/// A service that says in which folders a graph's ops may use files. By default there are none.
#[derive(Debug, Default)]
pub struct FileAccess(Mutex<Vec<Grant>>);

#[derive(Clone, Debug, PartialEq)]
struct Grant {
    folder: PathBuf,
    writable: bool,
}

/// Keeps a folder open to the graph until it is dropped.
#[derive(Debug)]
#[must_use]
pub struct Permit<'a>(&'a FileAccess, Grant);

impl FileAccess {
    /// Lets ops read below `folder` while the permit lives.
    pub fn permit_reading(&self, folder: &Path) -> Result<Permit<'_>> {
        self.permit(folder, false)
    }

    /// Lets ops read and write below `folder` while the permit lives.
    pub fn permit_writing(&self, folder: &Path) -> Result<Permit<'_>> {
        self.permit(folder, true)
    }

    /// Fails with `PermissionDenied` unless ops may read `path`.
    pub fn check_read(&self, path: &Path) -> Result<()> {
        self.check(path, false)
    }

    /// Fails with `PermissionDenied` unless ops may write `path`, which need not exist.
    pub fn check_write(&self, path: &Path) -> Result<()> {
        self.check(path, true)
    }

    fn permit(&self, folder: &Path, writable: bool) -> Result<Permit<'_>> {
        let grant = Grant { folder: resolve(folder)?, writable };
        self.0.lock().push(grant.clone());
        Ok(Permit(self, grant))
    }

    fn check(&self, path: &Path, writes: bool) -> Result<()> {
        let resolved = resolve(path)?;
        let allowed = self
            .0
            .lock()
            .iter()
            .any(|grant| resolved.starts_with(&grant.folder) && (grant.writable || !writes));
        let verb = if writes { "write" } else { "read" };
        ensure!(
            allowed,
            PermissionDenied,
            "the graph may not {verb} {}, which lies outside the folders that it was given; add one with \
             --files, or with `allow_files` in a program",
            path.display()
        );
        Ok(())
    }
}

impl Permit<'_> {
    /// Leaves the folder open for good.
    pub fn keep(self) {
        self.0.0.lock().push(self.1.clone());
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        let mut grants = self.0.0.lock();
        if let Some(position) = grants.iter().position(|grant| *grant == self.1) {
            grants.swap_remove(position);
        }
    }
}

/// Where a path leads, with the links in its existing part followed.
fn resolve(path: &Path) -> Result<PathBuf> {
    let mut resolved = PathBuf::new();
    for part in
        std::path::absolute(Path::new(".").join(path)).context(|| path.display())?.components()
    {
        match part {
            Component::ParentDir => _ = resolved.pop(),
            part => resolved.push(part),
        }
        if resolved.is_symlink() {
            resolved = resolved.canonicalize().context(|| path.display())?;
        }
    }
    Ok(resolved)
}
