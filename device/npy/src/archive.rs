//! `.npz` files: zip archives of `.npy` files.

use std::fmt::{self, Display};
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use rondel_status::{Result, ResultExt, Status, ensure, status};
use zip::result::ZipError;
use zip::{CompressionMethod, ZipArchive};

use crate::Array;
use crate::source::MAX_INFLATED_BYTES;
use crate::source::Source;

const READ_BYTES: usize = 256 << 10;

/// An open `.npz` file.
pub struct Archive {
    zip: ZipArchive<Source>,
    source: Source,
}

impl Archive {
    /// Reads the list of its arrays.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Source::open(path.as_ref()).and_then(Self::new).context(|| path.as_ref().display())
    }

    pub(crate) fn new(source: Source) -> Result<Self> {
        ensure!(source.head(2)? == b"PK", InvalidArgument, "this is not an .npz file");
        Ok(Self { zip: ZipArchive::new(source.clone()).map_err(zip_error)?, source })
    }

    /// The names that `numpy.load` gives its arrays, in the file's order.
    pub fn names(&self) -> Vec<String> {
        let names = self.zip.file_names().flatten().filter(|name| !name.starts_with("__MACOSX/"));
        names.filter_map(|name| Some(name.strip_suffix(".npy")?.to_owned())).collect()
    }

    /// Opens the array `name`. Its errors call the file `archive`.
    pub fn array(&mut self, archive: &dyn Display, name: &str) -> Result<Array> {
        let Some(index) = self.zip.index_for_name(&format!("{name}.npy")) else {
            return Err(status!(
                NotFound,
                "{archive}: no array is called '{name}'; it has: {}",
                self.names().join(", ")
            ));
        };
        let label = format!("{archive}: the array '{name}'");
        let source = self.member(index).context(|| &label)?;
        Array::new(label, source)
    }

    /// Verifies a member's checksum. A stored one is then read in place, and any other from memory.
    fn member(&mut self, index: usize) -> Result<Source> {
        let member = self.zip.by_index(index).map_err(zip_error)?;
        let size = member.size();
        if member.compression() == CompressionMethod::Stored
            && let Some(start) = member.data_start()
        {
            verify(member, size, &mut io::sink())?;
            return self.source.window(start, size);
        }
        ensure!(
            size <= MAX_INFLATED_BYTES,
            ResourceExhausted,
            "{size} bytes exceed the limit of {MAX_INFLATED_BYTES} for a compressed array; \
             save it with numpy.save or numpy.savez"
        );
        let mut bytes = Vec::new();
        verify(member, size, &mut bytes)?;
        Ok(Source::memory(bytes))
    }
}

impl fmt::Debug for Archive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Archive").field(&self.names()).finish()
    }
}

/// Copies a member of `size` bytes. Reading past its end makes the library compare checksums.
fn verify(member: impl Read, size: u64, sink: &mut impl Write) -> Result<()> {
    let mut member = BufReader::with_capacity(READ_BYTES, member.take(size.saturating_add(1)));
    let copied = io::copy(&mut member, sink).map_err(|error| zip_error(error.into()))?;
    ensure!(
        copied == size,
        DataLoss,
        "the archive is damaged: the array's size is not as declared"
    );
    Ok(())
}

fn zip_error(error: ZipError) -> Status {
    match error {
        ZipError::Io(error) if error.kind() == io::ErrorKind::OutOfMemory => error.into(),
        ZipError::UnsupportedArchive(why) => {
            status!(Unimplemented, "the archive cannot be read: {why}")
        }
        ZipError::Io(error) => status!(DataLoss, "the archive is damaged or truncated: {error}"),
        error => status!(DataLoss, "the archive is damaged or truncated: {error}"),
    }
}
