//! Which builds of NCCL can be used.

use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use rondel_status::{Result, ensure};

/// Earlier ones keep a non-blocking call's job in its thread's storage, so that aborting it from
/// another thread, as a clique does, is not safe.
pub(crate) const OLDEST_VERSION: u32 = 2_27_00;

/// A build of NCCL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Release {
    /// As `ncclGetVersion` gives it: 22703 is 2.27.3.
    pub version: u32,
    /// The major version of CUDA that it was built for, if it says.
    pub cuda: Option<u32>,
}

impl Release {
    /// Fails unless it can run under a driver for this major version of CUDA.
    pub(crate) fn check(self, driver: u32) -> Result<()> {
        ensure!(self.version >= OLDEST_VERSION, FailedPrecondition, "{self} is older than 2.27");
        ensure!(
            self.cuda.is_none_or(|cuda| cuda <= driver),
            FailedPrecondition,
            "{self} cannot run under a driver for CUDA {driver}"
        );
        Ok(())
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let version = self.version;
        write!(f, "NCCL {}.{}.{}", version / 10000, version / 100 % 100, version % 100)?;
        self.cuda.map_or(Ok(()), |cuda| write!(f, " for CUDA {cuda}"))
    }
}

/// No function tells the version of CUDA, but the library holds it in a string that is meant to be
/// found, such as `NCCL version 2.27.3+cuda12.9`.
pub(crate) fn cuda_version_in(library: &Path) -> Option<u32> {
    let mut file = BufReader::new(File::open(library).ok()?);
    let mut string = Vec::new();
    while file.read_until(0, &mut string).ok()? > 0 {
        if let Some(version) = string.strip_prefix(b"NCCL version ")
            && let Some((_, cuda)) = String::from_utf8_lossy(version).split_once("+cuda")
        {
            return cuda.split('.').next()?.parse().ok();
        }
        string.clear();
    }
    None
}
