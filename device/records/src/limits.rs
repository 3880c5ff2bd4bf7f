//! How large things may be. Each limit is checked before memory is taken for what it limits.

use rondel_status::{Result, ensure};

pub(crate) struct Limit {
    what: &'static str,
    pub most: u64,
}

pub(crate) const TEXT: Limit = Limit { what: "bytes in a line, a row or a string", most: 1 << 28 };
pub(crate) const RECORD: Limit = Limit { what: "bytes in a record or a file", most: 1 << 30 };
pub(crate) const UNBATCHED: Limit = Limit { what: "bytes that are fed at once", most: 1 << 32 };
pub(crate) const SCRATCH: Limit = Limit { what: "bytes in a temporary file", most: 1 << 38 };
pub(crate) const COLUMNS: Limit = Limit { what: "columns", most: 1 << 20 };
pub(crate) const FILES: Limit = Limit { what: "files", most: 1 << 24 };
pub(crate) const FOLDERS: Limit = Limit { what: "nested folders", most: 32 };

impl Limit {
    pub fn check(&self, count: u64) -> Result<()> {
        ensure!(count <= self.most, ResourceExhausted, "the limit is {} {}", self.most, self.what);
        Ok(())
    }
}
