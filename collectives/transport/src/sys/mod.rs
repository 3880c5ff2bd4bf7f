//! Waiting on descriptors, and what differs between systems.

#[allow(unsafe_code)]
mod fork;
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "other.rs")]
mod platform;

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

pub use fork::{Generation, Socket};
pub use platform::*;
use rondel_sync::Deadline;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage,
};
use socket2::{Domain, Type};

/// A socket to wait on, and what [`poll`] found.
pub struct Watch {
    socket: Arc<Socket>,
    flags: PollFlags,
    pub signalled: bool,
}

impl Watch {
    pub fn new(socket: &Arc<Socket>, read: bool, write: bool) -> Self {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, read);
        flags.set(PollFlags::OUT, write);
        Self { socket: socket.clone(), flags, signalled: false }
    }

    pub fn read(socket: &Arc<Socket>) -> Self {
        Self::new(socket, true, false)
    }
}

/// Sleeps until a socket is ready, a signal comes or the deadline passes. Callers check their
/// condition in a loop.
pub fn poll(watches: &mut [Watch], deadline: Deadline) {
    let mut fds: Vec<_> =
        watches.iter().map(|watch| PollFd::new(&*watch.socket, watch.flags)).collect();
    let timeout = deadline
        .remaining()
        .and_then(|left| Timespec::try_from(left.min(Duration::from_secs(3600))).ok());
    if rustix::event::poll(&mut fds, timeout.as_ref())
        .is_err_and(|error| error != rustix::io::Errno::INTR)
    {
        // The kernel is short of memory. Do not spin on it.
        std::thread::sleep(Duration::from_millis(1));
    }
    let found: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
    for (watch, found) in watches.iter_mut().zip(found) {
        watch.signalled = found;
    }
}

/// Ends another thread's [`poll`].
pub struct Waker {
    reader: Arc<Socket>,
    writer: socket2::Socket,
}

impl Waker {
    pub fn new() -> io::Result<Arc<Self>> {
        let (reader, writer) = socket2::Socket::pair(Domain::UNIX, Type::STREAM, None)?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        Ok(Arc::new(Self { reader: Socket::new(|| Ok(reader))?, writer }))
    }

    pub fn wake(&self) {
        notify(&self.writer);
    }

    pub fn watch(&self) -> Watch {
        Watch::read(&self.reader)
    }

    pub fn reset(&self) {
        drain_notifications(&self.reader);
    }
}

/// Makes the other end readable. A full or closed socket needs no further notice.
pub fn notify(socket: &socket2::Socket) {
    let _ = send(socket, &[IoSlice::new(&[0])], None);
}

/// Takes what [`notify`] wrote. Returns whether the other end is still there.
pub fn drain_notifications(socket: &Socket) -> bool {
    recv(socket, &mut [0; 64]).is_ok()
}

/// Writes what fits, which may be nothing, and passes `fd` along with the first byte.
pub fn send(
    socket: &socket2::Socket,
    parts: &[IoSlice<'_>],
    fd: Option<BorrowedFd<'_>>,
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if fd.is_some() {
        control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
    }
    or_nothing(rustix::net::sendmsg(socket, parts, &mut control, SEND_FLAGS))
}

/// Reads what is there, which may be nothing. The end of the stream is an error.
pub fn recv(socket: &Socket, buffer: &mut [u8]) -> io::Result<usize> {
    match rustix::net::recv(socket, buffer, rustix::net::RecvFlags::empty()) {
        Ok((0, _)) => Err(closed()),
        result => or_nothing(result.map(|(count, _)| count)),
    }
}

/// As [`recv`], and takes a descriptor that came along.
pub fn recv_with_fd(
    socket: &Socket,
    buffer: &mut [u8],
    fd: &mut Option<OwnedFd>,
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let result =
        rustix::net::recvmsg(socket, &mut [IoSliceMut::new(buffer)], &mut control, RECV_FLAGS);
    if let Some(RecvAncillaryMessage::ScmRights(mut fds)) = control.drain().next() {
        *fd = fds.next();
    }
    match result.map(|message| message.bytes) {
        Ok(0) => Err(closed()),
        result => or_nothing(result),
    }
}

fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionReset, "the connection was closed")
}

fn or_nothing(result: rustix::io::Result<usize>) -> io::Result<usize> {
    match result {
        Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => Ok(0),
        result => Ok(result?),
    }
}

/// Unpredictable bits.
pub fn random() -> io::Result<u64> {
    getrandom::u64().map_err(|error| io::Error::other(format!("no random numbers: {error}")))
}

/// A stable 64-bit digest.
pub fn digest(bytes: &[u8]) -> u64 {
    bytemuck::pod_read_unaligned::<u64>(&hmac_sha256::Hash::hash(bytes)[..8]).to_le()
}
