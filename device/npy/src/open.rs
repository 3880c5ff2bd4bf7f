//! Finding an array in a file, which may be an archive.

use crate::archive::Archive;
use crate::array::Array;
use crate::source::Source;
use rondel_status::{Result, ResultExt, bail};
use std::path::Path;

impl Array {
    /// Opens a `.npy` file, or an `.npz` file that holds one array. Content tells them apart.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_as(path.as_ref(), None)
    }

    /// Opens the array `name` of an `.npz` file.
    pub fn open_member(path: impl AsRef<Path>, name: &str) -> Result<Self> {
        Archive::open(&path)?.array(&path.as_ref().display(), name)
    }

    /// As [`open`](Self::open), but from an archive of several arrays it takes the one called
    /// `name`.
    pub fn open_preferring(path: impl AsRef<Path>, name: &str) -> Result<Self> {
        Self::open_as(path.as_ref(), Some(name))
    }

    fn open_as(path: &Path, preferred: Option<&str>) -> Result<Self> {
        let label = path.display();
        let source = Source::open(path).context(|| &label)?;
        if source.head(2).context(|| &label)? != b"PK" {
            return Self::new(label.to_string(), source);
        }
        let mut archive = Archive::new(source).context(|| &label)?;
        match (&archive.names()[..], preferred) {
            ([], _) => bail!(InvalidArgument, "{label}: the archive holds no arrays"),
            ([only], _) => archive.array(&label, only),
            (_, Some(name)) => archive.array(&label, name),
            (names, None) => {
                bail!(InvalidArgument, "{label}: name one of its arrays: {}", names.join(", "))
            }
        }
    }
}
