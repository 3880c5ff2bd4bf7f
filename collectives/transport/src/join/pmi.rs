//! The little of PMI-1, MPICH's line protocol, that it takes to agree on a meeting place.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rondel_status::{Result, ensure, status};

use super::coordinator;
use super::settings::{Meeting, Settings};
use super::waiting::Waiter;
use crate::meeting::{host_and_port, split_port};
use crate::sys::{self, Socket, Watch};

const MAX_LINE: usize = 4096;

struct Manager<'a> {
    socket: Arc<Socket>,
    waiter: Waiter<'a>,
}

impl Manager<'_> {
    /// Sends a command, and returns the value of `field` in the reply.
    fn ask(&self, command: &str, field: &str) -> Result<String> {
        self.waiter.expect(format_args!("the process manager's reply to `{command}`"));
        let failed = |failure| self.waiter.explain(failure);
        self.waiter
            .limit
            .write(&self.socket, format!("cmd={command}\n").as_bytes(), None)
            .map_err(failed)?;
        let mut line = Vec::new();
        while line.last() != Some(&b'\n') && line.len() < MAX_LINE {
            // The socket blocks, and is not ours to change.
            let mut watch = [Watch::read(&self.socket)];
            while !watch[0].signalled {
                self.waiter.limit.poll(&mut watch).map_err(failed)?;
            }
            let mut byte = [0];
            self.waiter.limit.read(&self.socket, &mut byte).map_err(failed)?;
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

fn open(fd: i32) -> Result<Arc<Socket>> {
    ensure!(fd >= 0, InvalidArgument, "PMI_FD={fd} is not a descriptor");
    // SAFETY: the launcher leaves this descriptor open for the life of the process. It is only
    // duplicated, which fails cleanly if it is closed.
    let inherited = unsafe { BorrowedFd::borrow_raw(fd) };
    let socket = Socket::new(|| Ok(inherited.try_clone_to_owned()?.into()))?;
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
pub fn arrange(settings: &mut Settings, fd: i32, waiter: Waiter<'_>) -> Result<()> {
    let manager = Manager { socket: open(fd)?, waiter };
    let once = "the manager serves one join; set MASTER_ADDR for more";
    manager
        .ask("init pmi_version=1 pmi_subversion=1", "cmd")
        .map_err(|status| status.context(once))?;
    let space = manager.ask("get_my_kvsname", "kvsname")?;
    if settings.rank == 0 {
        let host = match &settings.advertise {
            Some(address) => split_port(address).0.to_owned(),
            None => rustix::system::uname().nodename().to_string_lossy().into_owned(),
        };
        settings.meeting = Meeting::Tcp(host_and_port(&host, 0));
        let listener = match settings.listener.take() {
            Some(listener) => listener,
            None => coordinator::bind(settings, waiter)?,
        };
        let port = listener.local_addr()?.as_socket().map_or(0, |address| address.port());
        settings.listener = Some(listener);
        let address = host_and_port(&host, port);
        manager.ask(&format!("put kvsname={space} key=rondel value={address}"), "cmd")?;
    }
    manager.ask("barrier_in", "cmd")?;
    let address = manager.ask(&format!("get kvsname={space} key=rondel"), "value")?;
    settings.meeting = Meeting::Tcp(address);
    settings.job += &space;
    manager.ask("finalize", "cmd").map(drop)
}
