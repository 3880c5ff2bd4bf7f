//! Shared memory and local sockets on Linux. Neither has a name in the file system, so a kill
//! leaves nothing behind.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, FallocateFlags, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::net::{RecvFlags, SendFlags};
use rustix::process::{Resource, geteuid, getrlimit};
use socket2::{SockAddr, Socket};

pub const SEND_FLAGS: SendFlags = SendFlags::NOSIGNAL;
pub const RECV_FLAGS: RecvFlags = RecvFlags::CMSG_CLOEXEC;

/// An address that only this host, in this network namespace, can reach.
pub fn local_address(name: u64) -> Option<SockAddr> {
    SockAddr::unix(format!("\0rondel-{}-{name:016x}", geteuid().as_raw())).ok()
}

/// Whether this user is at the other end of a local socket.
pub fn is_same_user(socket: &Socket) -> bool {
    rustix::net::sockopt::socket_peercred(socket).is_ok_and(|peer| peer.uid == geteuid())
}

/// The process that made the other end of a local socket.
pub fn peer_process(socket: impl AsFd) -> Option<i32> {
    rustix::net::sockopt::socket_peercred(socket).ok().map(|peer| peer.pid.as_raw_nonzero().get())
}

/// The first core that this thread may run on, and how many there are.
pub fn affinity() -> (usize, usize) {
    let Ok(set) = rustix::thread::sched_getaffinity(None) else { return (0, 0) };
    (
        (0..rustix::thread::CpuSet::MAX_CPU).find(|&cpu| set.is_set(cpu)).unwrap_or(0),
        set.count() as usize,
    )
}

/// The core that this thread is on, counted from 1, or 0 if that is unknown.
#[inline]
pub fn current_core() -> u64 {
    cfg_select! {
        target_arch = "x86_64" => rustix::thread::sched_getcpu() as u64 + 1,
        _ => 0,
    }
}

/// Makes a file in memory whose pages all exist and which cannot shrink, so that touching a mapping
/// of it never faults.
pub fn create_memory(len: usize) -> io::Result<OwnedFd> {
    // Growing a file past this limit would raise a fatal signal.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len as u64) {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let file = fs::memfd_create("rondel", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
    // A signal undoes the call that it interrupts, so each call must be short.
    const STEP: usize = 256 << 10;
    for start in (0..len).step_by(STEP) {
        let reserve = || {
            fs::fallocate(
                &file,
                FallocateFlags::empty(),
                start as u64,
                STEP.min(len - start) as u64,
            )
        };
        rustix::io::retry_on_intr(reserve)?;
    }
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// The length of a file from [`create_memory`]; `None` for any other file.
pub fn memory_len(file: &OwnedFd) -> Option<usize> {
    fs::fcntl_get_seals(file).ok().filter(|seals| seals.contains(SealFlags::SHRINK))?;
    fs::fstat(file).ok()?.st_size.try_into().ok()
}

/// Frees the pages of a file from [`create_memory`], even if others still map it.
pub fn discard_memory(file: &OwnedFd, len: usize) {
    let _ =
        fs::fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, len as u64);
}

/// Opens another process's descriptor for reading, if that is allowed and it is the file with this
/// inode.
pub fn open_memory_of(process: u64, fd: u64, inode: u64) -> Option<OwnedFd> {
    // In another PID namespace the number means some other process, so look before and after
    // opening.
    let path = format!("/proc/{process}/fd/{fd}");
    fs::readlink(&path, Vec::new())
        .ok()
        .filter(|target| target.as_bytes().starts_with(b"/memfd:rondel"))?;
    let file =
        fs::open(&path, OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty()).ok()?;
    (fs::fstat(&file).ok()?.st_ino == inode).then_some(file)
}

/// Asks for huge pages, and for all pages at once.
pub fn back_with_pages(map: &memmap2::MmapMut) {
    let _ = map.advise(memmap2::Advice::HugePage);
    let _ = map.advise(memmap2::Advice::PopulateWrite);
}
