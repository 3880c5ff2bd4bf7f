//! Programs from elsewhere, installed on first use into `target/tools`, or into `RONDEL_TOOLS` if
//! that is set.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::conda;
use crate::shell::{Run, command, tools_folder};

/// What the scripts that use TensorFlow need.
pub const TENSORFLOW: &[&str] = &["tensorflow-cpu==2.22.*", "keras>=3,<4", "scikit-learn"];

/// A Python environment.
pub struct Venv(PathBuf);

impl Venv {
    /// The environment `name`, with `packages` in it.
    pub fn new(name: &str, packages: &[&str]) -> Result<Self> {
        Self::create(command("python3").args(["-m", "venv"]), name, packages)
    }

    /// An environment that also sees conda-forge's PyTorch, which, unlike PyPI's, brings no CUDA.
    pub fn with_torch(name: &str, packages: &[&str]) -> Result<Self> {
        let python = conda::prefix(conda::TORCH)?.join("bin/python");
        Self::create(command(python).args(["-m", "venv", "--system-site-packages"]), name, packages)
    }

    fn create(maker: &mut Command, name: &str, packages: &[&str]) -> Result<Self> {
        let venv = Self(tools_folder().join(name));
        let stamp = venv.0.join("packages.txt");
        let wanted = packages.join("\n");
        if std::fs::read_to_string(&stamp).ok().as_ref() != Some(&wanted) {
            maker.arg(&venv.0).run()?;
            venv.python()
                .args(["-m", "pip", "install", "--quiet", "--no-compile"])
                .args(packages)
                .run()?;
            std::fs::write(stamp, wanted)?;
        }
        Ok(venv)
    }

    /// An environment with PyTorch, whose `torchrun` sees what is installed later.
    pub fn with_torchrun() -> Result<Self> {
        let venv = Self::with_torch("torchrun", &["numpy"])?;
        let script = venv.bin().join("torchrun");
        std::fs::write(&script, "#!/bin/sh\nexec python -m torch.distributed.run \"$@\"\n")?;
        std::fs::set_permissions(script, std::fs::Permissions::from_mode(0o755))?;
        Ok(venv)
    }

    pub fn prefix(&self) -> &Path {
        &self.0
    }

    /// The folder of its programs.
    pub fn bin(&self) -> PathBuf {
        self.0.join("bin")
    }

    /// One of its programs.
    pub fn command(&self, program: &str) -> Command {
        prepared(command(self.bin().join(program)))
    }

    pub fn python(&self) -> Command {
        self.command("python")
    }
}

/// TensorFlow would otherwise look for a cloud's metadata server, and talk about it. Packages are
/// installed uncompiled, so Python must keep its bytecode, or each start would compile them again.
pub fn prepared(mut command: Command) -> Command {
    command
        .envs([("NO_GCE_CHECK", "true"), ("TF_CPP_MIN_LOG_LEVEL", "3")])
        .env_remove("PYTHONDONTWRITEBYTECODE");
    command
}
