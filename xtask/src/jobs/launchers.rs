//! Jobs under the real launchers, on loopback.

use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::{Process, RIGHT, case};
use crate::conda;

/// Starts two jobs at once, which must not mix.
fn two_jobs(mut start: impl FnMut() -> Result<Process>) -> Result<()> {
    [start()?, start()?]
        .into_iter()
        .try_for_each(|job| job.expect(true, 3, &["of 3 joined, on 1 host", RIGHT]))
}

/// A port that is free, as is the next one.
fn free_port() -> Result<u16> {
    loop {
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        if port.checked_add(1).is_some_and(|next| TcpListener::bind(("127.0.0.1", next)).is_ok()) {
            return Ok(port);
        }
    }
}

pub fn mpi(program: &Path) -> Result<()> {
    let open_mpi = |options: &[&str]| {
        Process::start(
            conda::open_mpi()?.args(["--oversubscribe", "-n", "3"]).args(options).arg(program),
        )
    };
    case("two jobs under Open MPI", || two_jobs(|| open_mpi(&[])))?;
    case("Open MPI with MASTER_ADDR", || {
        open_mpi(&["-x", "MASTER_ADDR=127.0.0.1", "-x", "RONDEL_TRANSPORT=tcp"])?.expect(
            true,
            3,
            &["on 3 host", RIGHT],
        )
    })?;
    case("Open MPI prints the fix when it reports several hosts", || {
        open_mpi(&["env", "OMPI_COMM_WORLD_LOCAL_SIZE=1"])?.expect(false, 1, &["-x MASTER_ADDR"])
    })?;

    let mpiexec = conda::prefix(conda::MPICH)?.join("bin/mpiexec");
    let mpich = |options: &[&str]| {
        Process::start(Command::new(&mpiexec).args(options).args(["-n", "3"]).arg(program))
    };
    case("two jobs under MPICH", || two_jobs(|| mpich(&[])))?;
    case("MPICH passes an address through PMI", || {
        let two_hosts = [
            "-launcher",
            "fork",
            "-hosts",
            "127.0.0.1,127.0.0.2",
            "-localhost",
            "127.0.0.1",
            "-genv",
            "RONDEL_ADDR",
            "127.0.0.1",
        ];
        mpich(&two_hosts)?.expect(true, 3, &[RIGHT])
    })
}

pub fn torchrun(program: &Path) -> Result<()> {
    let torchrun = conda::prefix(conda::TORCH)?.join("bin/torchrun");
    let start = |options: String| {
        Process::start(
            Command::new(&torchrun)
                .args(["--no-python", "--master-addr=127.0.0.1"])
                .args(options.split(' '))
                .arg(program),
        )
    };
    case("two jobs under torchrun", || {
        two_jobs(|| start(format!("--nproc-per-node=3 --master-port={}", free_port()?)))
    })?;
    case("torchrun with two agents", || {
        let port = free_port()?;
        let agent = |node: usize| {
            start(format!("--nnodes=2 --nproc-per-node=2 --node-rank={node} --master-port={port}"))
        };
        [agent(0)?, agent(1)?]
            .into_iter()
            .try_for_each(|agent| agent.expect(true, 2, &["of 4 has the right sum"]))
    })
}
