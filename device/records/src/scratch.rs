//! Parsed values, in memory while they are few, and else in nameless files.

use std::io::{BufWriter, IntoInnerError, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rondel_status::{Result, ResultExt};
use rondel_tensor::ByteString;
use tempfile::{SpooledData, SpooledTempFile};

use crate::feed::{Sizes, Strings};
use crate::limits;

const IN_MEMORY_BYTES: usize = 256 << 10;

pub(crate) struct ScratchWriter {
    file: BufWriter<SpooledTempFile>,
    len: u64,
}

pub(crate) struct Scratch(SpooledData);

impl ScratchWriter {
    pub fn new() -> Self {
        Self { file: BufWriter::new(SpooledTempFile::new(IN_MEMORY_BYTES)), len: 0 }
    }

    /// Returns the length so far.
    pub fn append(&mut self, bytes: &[u8]) -> Result<u64> {
        self.len += bytes.len() as u64;
        limits::SCRATCH.check(self.len)?;
        self.file.write_all(bytes).context(in_temporary_folder)?;
        Ok(self.len)
    }

    pub fn finish(self) -> Result<Scratch> {
        let file = self.file.into_inner().map_err(IntoInnerError::into_error);
        Ok(Scratch(file.context(in_temporary_folder)?.into_inner()))
    }
}

pub(crate) fn in_temporary_folder() -> String {
    format!("a temporary file in {}, which TMPDIR chooses", std::env::temp_dir().display())
}

impl Scratch {
    pub fn read_at(&self, offset: u64, target: &mut [u8]) -> Result<()> {
        match &self.0 {
            SpooledData::InMemory(bytes) => {
                target.copy_from_slice(&bytes.get_ref()[offset as usize..][..target.len()]);
            }
            SpooledData::OnDisk(file) => file.read_exact_at(target, offset)?,
        }
        Ok(())
    }
}

pub(crate) struct ScratchStrings {
    pub text: Scratch,
    /// Where each string starts in `text`, and then where the last one ends.
    pub offsets: Scratch,
    pub sizes: Sizes,
}

impl Strings for ScratchStrings {
    fn sizes(&self) -> Sizes {
        self.sizes
    }

    fn read(&self, range: Range<usize>, strings: &mut Vec<ByteString>) -> Result<()> {
        let mut offsets = vec![[0; 8]; range.len() + 1];
        self.offsets.read_at(range.start as u64 * 8, offsets.as_flattened_mut())?;
        let offsets = Vec::from_iter(offsets.into_iter().map(u64::from_ne_bytes));
        let start = offsets[0];
        let mut text = vec![0; (offsets[range.len()] - start) as usize];
        self.text.read_at(start, &mut text)?;
        for pair in offsets.windows(2) {
            strings.push(text[(pair[0] - start) as usize..(pair[1] - start) as usize].into());
        }
        Ok(())
    }
}
