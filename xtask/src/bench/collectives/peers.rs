//! Installing the peers, and the commands that start them.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::conda;
use crate::shell::{Run, root};
use crate::tools::Venv;

/// Keeps the launchers of MPICH and Intel MPI on loopback.
const HYDRA: [&str; 6] = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    OpenMpi,
    Mpich,
    IntelMpi,
    Gloo,
}

/// Who takes part in a race, and how they are linked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    SharedMemory,
    Tcp,
    FourRanks,
}

impl Layout {
    pub fn peers(self) -> &'static [Peer] {
        match self {
            // Intel's is for x86-64 alone.
            Self::SharedMemory if cfg!(target_arch = "x86_64") => {
                &[Peer::OpenMpi, Peer::Mpich, Peer::IntelMpi]
            }
            Self::SharedMemory => &[Peer::OpenMpi, Peer::Mpich],
            Self::Tcp => &[Peer::OpenMpi, Peer::Gloo],
            // The other two spin, so they are not run with more ranks than cores.
            Self::FourRanks => &[Peer::OpenMpi],
        }
    }
}

impl Peer {
    pub fn name(self) -> &'static str {
        match self {
            Self::OpenMpi => "Open MPI",
            Self::Mpich => "MPICH",
            Self::IntelMpi => "Intel MPI",
            Self::Gloo => "Gloo",
        }
    }

    /// The command that times `call` on the sizes that are added to it.
    pub fn command(self, layout: Layout, call: &str) -> Result<Command> {
        let (mut command, program) = match self {
            Self::OpenMpi => {
                let options = match layout {
                    Layout::SharedMemory => "--mca btl self,sm -n 2",
                    Layout::Tcp => "--mca btl self,tcp --mca btl_tcp_if_include lo -n 2",
                    Layout::FourRanks => "--mca btl self,sm --oversubscribe -n 4",
                };
                let mut command = conda::open_mpi()?;
                command
                    .args(["--mca", "pml", "ob1", "--mca", "osc", "sm"])
                    .args(options.split(' '));
                (command, compile(&conda::prefix(conda::OPEN_MPI)?)?)
            }
            Self::Mpich => {
                let prefix = conda::prefix(conda::MPICH)?;
                let mut command = Command::new(prefix.join("bin/mpiexec"));
                command.args(HYDRA).args(["-bind-to", "core", "-n", "2"]);
                (command, compile(&prefix)?)
            }
            Self::IntelMpi => {
                let venv = Venv::new("intel-mpi", &["impi-rt", "impi-devel"])?;
                let mut command = venv.command("mpiexec");
                command.env("I_MPI_ROOT", venv.prefix()).env("I_MPI_FABRICS", "shm");
                command.env("LD_LIBRARY_PATH", venv.prefix().join("lib"));
                command.args(HYDRA).args(["-n", "2"]);
                (command, compile(venv.prefix())?)
            }
            Self::Gloo => {
                let mut command = Command::new(conda::prefix(conda::TORCH)?.join("bin/python"));
                command.arg(root().join("tests/peers/torch_allreduce.py")).args(["gloo", "2"]);
                return Ok(command);
            }
        };
        command.arg(program).arg(call);
        Ok(command)
    }
}

/// Builds the peers' program against the MPI in `prefix`, with the system's compiler.
fn compile(prefix: &Path) -> Result<PathBuf> {
    let program = prefix.join("mpi_collectives");
    Command::new(prefix.join("bin/mpicc"))
        .envs([("OMPI_CC", "cc"), ("MPICH_CC", "cc")])
        .env("I_MPI_ROOT", prefix)
        .args(["-O2", &format!("-Wl,-rpath,{}", prefix.join("lib").display())])
        .arg(root().join("tests/peers/mpi_collectives.c"))
        .arg("-o")
        .arg(&program)
        .run()?;
    Ok(program)
}
