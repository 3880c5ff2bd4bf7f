//! Programs from conda-forge, installed beside the other [tools](crate::tools).

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{Run, tools_folder};

pub const OPEN_MPI: &str = "openmpi=5";
pub const MPICH: &str = "mpich";
pub const TORCH: &str = "pytorch-cpu=2.14";

/// The prefix that holds `package`, or several with spaces between them, which is installed on
/// first use.
pub fn prefix(package: &str) -> Result<PathBuf> {
    let prefix = tools_folder().join(package.replace(['=', ' '], "-"));
    let marker = prefix.join("installed");
    if !marker.exists() {
        let works = |tool: &&str| Command::new(tool).arg("--version").output().is_ok();
        let tool = ["micromamba", "mamba", "conda"].into_iter().find(works);
        let tool = tool.with_context(|| {
            format!("installing {package} needs micromamba, mamba or conda on the PATH")
        })?;
        if prefix.exists() {
            std::fs::remove_dir_all(&prefix)?;
        }
        Command::new(tool)
            .args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"])
            .args(package.split(' '))
            .arg("--prefix")
            .arg(&prefix)
            .run()?;
        std::fs::write(marker, package)?;
    }
    Ok(prefix)
}

/// Open MPI's launcher, which also works for root, as in a container.
pub fn open_mpi() -> Result<Command> {
    let mut command = Command::new(prefix(OPEN_MPI)?.join("bin/mpirun"));
    command.arg("--allow-run-as-root");
    Ok(command)
}
