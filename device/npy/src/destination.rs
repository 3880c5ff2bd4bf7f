//! Files that are replaced whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Seek};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rondel_status::{Result, ResultExt, bail, ensure};

/// A path that has been found writable. Opening one early spares work whose result could not be
/// kept.
#[derive(Debug)]
pub struct Destination {
    /// As the caller named it.
    path: PathBuf,
    kind: Kind,
}

#[derive(Debug)]
enum Kind {
    /// A regular file, present or not, with links resolved so that a link stays a link.
    File(PathBuf),
    /// A pipe or a device, which cannot be replaced.
    Stream,
}

impl Destination {
    /// Checks that `path` can be written, and changes nothing.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let check = || {
            let destination = Self { path: path.into(), kind: Kind::of(path)? };
            let folder = destination.folder();
            let named = path.parent().filter(|_| !path.is_symlink()).unwrap_or(&folder);
            ensure!(folder.is_dir(), NotFound, "there is no folder {}", named.display());
            tempfile::tempfile_in(&folder).map_err(|error| io::Error::from(error.kind()))?;
            Ok(destination)
        };
        check().context(|| format!("cannot write {}", path.display()))
    }

    /// A folder for scratch files, on the same disk if there is one.
    pub fn folder(&self) -> PathBuf {
        match &self.kind {
            Kind::File(file) => file.parent().unwrap_or(file).into(),
            Kind::Stream => std::env::temp_dir(),
        }
    }

    /// Replaces the file by what `fill` writes. A failure leaves an earlier file as it was.
    pub fn write(&self, fill: impl FnOnce(&mut BufWriter<&File>) -> Result<()>) -> Result<()> {
        let write = || -> Result<()> {
            // Only a new file takes the mode that the umask gives. An old one may be private.
            let mode = if self.path.exists() { 0o600 } else { 0o666 };
            let mut draft = tempfile::Builder::new()
                .prefix(".writing-")
                .permissions(Permissions::from_mode(mode))
                .tempfile_in(self.folder())?;
            let mut writer = BufWriter::new(draft.as_file());
            fill(&mut writer)?;
            writer.into_inner().map_err(io::IntoInnerError::into_error)?;
            match &self.kind {
                Kind::File(file) => {
                    if let Ok(old) = fs::metadata(file) {
                        draft.as_file().set_permissions(old.permissions())?;
                    }
                    draft.as_file().sync_data()?;
                    draft.persist(file).map_err(|failure| failure.error)?;
                }
                Kind::Stream => {
                    draft.rewind()?;
                    io::copy(&mut draft, &mut File::create(&self.path)?)?;
                }
            }
            Ok(())
        };
        write().context(|| format!("writing {}", self.path.display()))
    }
}

impl Kind {
    fn of(path: &Path) -> Result<Self> {
        match fs::metadata(path) {
            Ok(found) if found.is_dir() => bail!(InvalidArgument, "it is a folder"),
            Ok(found) if found.is_file() => Ok(Self::File(fs::canonicalize(path)?)),
            Ok(_) => Ok(Self::Stream),
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
            Err(_) if path.as_os_str().as_encoded_bytes().ends_with(b"/") => {
                bail!(InvalidArgument, "it names a folder")
            }
            Err(_) => match fs::read_link(path) {
                Ok(target) => Self::of(&path.with_file_name(target)),
                Err(_) => Ok(Self::File(std::path::absolute(path)?)),
            },
        }
    }
}
