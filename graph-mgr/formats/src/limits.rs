//! What a file may declare. Each limit is checked before anything is allocated for it.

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
