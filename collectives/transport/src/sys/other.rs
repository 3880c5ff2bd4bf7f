//! Systems other than Linux have no shared memory here: their processes use TCP.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::net::{RecvFlags, SendFlags};
use socket2::{SockAddr, Socket};

pub const SEND_FLAGS: SendFlags = SendFlags::empty();
pub const RECV_FLAGS: RecvFlags = RecvFlags::empty();

pub fn local_address(_: u64) -> Option<SockAddr> {
    None
}

pub fn is_same_user(_: &Socket) -> bool {
    false
}

pub fn peer_process(_: impl AsFd) -> Option<i32> {
    None
}

pub fn affinity() -> (usize, usize) {
    (0, 0)
}

pub fn current_core() -> u64 {
    0
}

pub fn create_memory(_: usize) -> io::Result<OwnedFd> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn memory_len(_: &OwnedFd) -> Option<usize> {
    None
}

pub fn discard_memory(_: &OwnedFd, _: usize) {}

pub fn open_memory_of(_: u64, _: u64, _: u64) -> Option<OwnedFd> {
    None
}

pub fn back_with_pages(_: &memmap2::MmapMut) {}
