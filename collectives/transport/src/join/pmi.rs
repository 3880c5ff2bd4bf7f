//! The little of PMI-1, MPICH's line protocol, that it takes to agree on a meeting place.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rondel_status::{Result, ensure, status};
use socket2::Socket;

use super::handshake::Patience;
use super::{Join, Meeting, coordinator, launchers};
use crate::sys::{self, Watch};

const MAX_LINE: usize = 4096;

struct Manager<'a> {
    socket: Arc<Socket>,
    patience: Patience<'a>,
}

impl Manager<'_> {
    /// Sends a command, and returns the value of `field` in the reply.
    fn ask(&self, command: &str, field: &str) -> Result<String> {
        let failed = |failure| coordinator::explain(failure, format!("the reply to `{command}`"));
        self.patience
            .write(&self.socket, format!("cmd={command}\n").as_bytes(), None)
            .map_err(failed)?;
        let mut line = Vec::new();
        while line.last() != Some(&b'\n') && line.len() < MAX_LINE {
            // The socket blocks, and is not ours to change.
            let mut watch = [Watch::read(&self.socket)];
            while !watch[0].signalled {
                self.patience.poll(&mut watch).map_err(failed)?;
            }
            let mut byte = [0];
            self.patience.read(&self.socket, &mut byte).map_err(failed)?;
            line.extend(byte);
        }
        let line = String::from_utf8_lossy(&line);
        let get = |key| {
            line.split_whitespace().find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
        };
        let value = get(field).filter(|_| get("rc").is_none_or(|code| code == "0"));
        value
            .map(str::to_owned)
            .ok_or_else(|| status!(Unavailable, "`{command}` got the reply `{}`", line.trim()))
    }
}

fn open(fd: i32) -> Result<Socket> {
    ensure!(fd >= 0, InvalidArgument, "PMI_FD={fd} is not a descriptor");
    // SAFETY: the launcher leaves this descriptor open for the life of the process. It is only
    // duplicated, which fails cleanly if it is closed.
    let socket = Socket::from(unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned()?);
    ensure!(socket.local_addr().is_ok(), InvalidArgument, "PMI_FD={fd} is not a socket");
    Ok(socket)
}

/// A name for a job on one host: its manager's process id. That leaves PMI unused, for later joins
/// or for MPI itself.
pub fn local_job(fd: i32) -> Option<String> {
    sys::peer_process(open(fd).ok()?)
        .filter(|&manager| manager > 0)
        .map(|manager| format!("pmi-{manager}"))
}

/// Replaces [`Meeting::Pmi`] by a real place.
pub fn arrange(join: &mut Join, fd: i32, patience: Patience<'_>) -> Result<()> {
    let manager = Manager { socket: Arc::new(open(fd)?), patience };
    let once = "the manager serves one join; set MASTER_ADDR for more";
    manager
        .ask("init pmi_version=1 pmi_subversion=1", "cmd")
        .map_err(|status| status.context(once))?;
    let space = manager.ask("get_my_kvsname", "kvsname")?;
    if join.rank == 0 {
        let own_name = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        let host = join
            .advertise
            .as_deref()
            .map_or_else(own_name, |address| coordinator::split_port(address).0.to_owned());
        join.meeting = Meeting::Tcp(launchers::address(&host, 0));
        let address = launchers::address(&host, join.listen()?.port());
        manager.ask(&format!("put kvsname={space} key=rondel value={address}"), "cmd")?;
    }
    manager.ask("barrier_in", "cmd")?;
    join.meeting = Meeting::Tcp(manager.ask(&format!("get kvsname={space} key=rondel"), "value")?);
    join.job += &space;
    manager.ask("finalize", "cmd").map(drop)
}
