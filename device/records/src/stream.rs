//! A file's content from its start, as often as a reader needs it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use rondel_status::{Result, ResultExt};

use crate::limits;
use crate::scratch::in_temporary_folder;

const GZIP_MAGIC: &[u8] = b"\x1f\x8b\x08";

pub(crate) struct Stream(File);

impl Stream {
    /// What comes through a pipe is kept in a temporary file.
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        if file.metadata()?.is_file() { Ok(Self(file)) } else { Self::copy_of(file) }
    }

    pub fn copy_of(content: impl Read) -> Result<Self> {
        let mut copy = tempfile::tempfile().context(in_temporary_folder)?;
        limits::SCRATCH.check(io::copy(&mut content.take(limits::SCRATCH.most + 1), &mut copy)?)?;
        Ok(Self(copy))
    }

    pub fn len(&self) -> Result<u64> {
        Ok(self.0.metadata()?.len())
    }

    pub fn read_at(&self, offset: u64, target: &mut [u8]) -> Result<()> {
        Ok(self.0.read_exact_at(target, offset)?)
    }

    /// The bytes as they are stored.
    pub fn raw(&self) -> Result<&File> {
        (&self.0).rewind()?;
        Ok(&self.0)
    }

    /// The bytes, inflated if they are compressed with gzip.
    pub fn inflated(&self) -> Result<Box<dyn Read + '_>> {
        let is_gzip = head(self.raw()?, GZIP_MAGIC.len())? == GZIP_MAGIC;
        let raw = self.raw()?;
        Ok(if is_gzip { Box::new(MultiGzDecoder::new(raw)) } else { Box::new(raw) })
    }

    /// UTF-8, from UTF-16 if a byte order mark says so. Other bytes are passed on unchecked.
    pub fn text(&self) -> Result<Box<dyn BufRead + '_>> {
        let mut decoder = DecodeReaderBytesBuilder::new();
        let text = decoder.utf8_passthru(true).strip_bom(true).build(self.inflated()?);
        Ok(Box::new(BufReader::with_capacity(1 << 16, text)))
    }
}

/// Up to `len` bytes.
pub(crate) fn head(content: impl Read, len: usize) -> Result<Vec<u8>> {
    let mut head = Vec::new();
    content.take(len as u64).read_to_end(&mut head)?;
    Ok(head)
}
