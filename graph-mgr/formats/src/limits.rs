//! What a file may declare. Each limit is checked before anything is allocated for it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use rondel_status::{Result, ensure};

/// The most bytes in a graph file, which is protobuf's own limit: 2 GiB. Checkpoints have none.
pub const MAX_FILE_BYTES: u64 = 2 << 30;

/// The deepest that messages may nest.
pub const MAX_DEPTH: usize = 100;

/// The most bytes that the tensors of one file may gain, in sum, by repeating their last value: 1
/// GiB.
pub const MAX_EXPANDED_BYTES: usize = 1 << 30;

/// The most items in one list attribute.
pub const MAX_LIST_ITEMS: usize = 1 << 20;

/// The most bytes in the name of a tensor in a checkpoint.
pub const MAX_NAME_BYTES: usize = 4096;

/// What is left of [`MAX_EXPANDED_BYTES`].
pub(crate) struct Budget(usize);

impl Default for Budget {
    fn default() -> Self {
        Self(MAX_EXPANDED_BYTES)
    }
}

impl Budget {
    pub(crate) fn spend(&mut self, bytes: usize) -> Result<()> {
        ensure!(
            bytes <= self.0,
            ResourceExhausted,
            "{bytes} bytes are declared but not stored; the limit on those is {MAX_EXPANDED_BYTES} bytes a file"
        );
        self.0 -= bytes;
        Ok(())
    }
}

pub(crate) fn check_depth(depth: usize) -> Result<()> {
    ensure!(
        depth <= MAX_DEPTH,
        InvalidArgument,
        "messages nest deeper than the limit of {MAX_DEPTH}"
    );
    Ok(())
}

/// The contents of a file, within [`MAX_FILE_BYTES`].
pub(crate) fn read_file(path: &Path) -> Result<Vec<u8>> {
    read_to_end(&File::open(path)?)
}

/// Like [`read_file`], for a file that is open.
pub(crate) fn read_to_end(file: &File) -> Result<Vec<u8>> {
    let check = |len: u64| {
        ensure!(
            len <= MAX_FILE_BYTES,
            ResourceExhausted,
            "the file exceeds the limit of {MAX_FILE_BYTES} bytes"
        );
        Ok(())
    };
    let len = file.metadata()?.len();
    check(len)?;
    let mut bytes = Vec::with_capacity(len as usize + 1);
    // A pipe has no length beforehand.
    check(file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64)?;
    Ok(bytes)
}
