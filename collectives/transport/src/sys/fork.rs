//! What a child that is forked without `exec` inherits: nothing that works.
//!
//! Peers learn of a process's death when its sockets close, and a child's copies would keep them
//! open. So the child replaces its copies at once. It also has none of its parent's threads, and may
//! find their locks taken. So what it inherits asks [`Generation::is_inherited`], and stays still.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

type OpenSockets = MutexGuard<'static, BTreeSet<RawFd>>;

static OPEN_SOCKETS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
static FORKS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// The thread that forks holds the lock meanwhile, so that the child's set is exact.
    static DURING_FORK: Cell<Option<OpenSockets>> = const { Cell::new(None) };
}

/// Tells the process that made something from its children. That costs no system call.
#[derive(Clone, Copy, Debug)]
pub struct Generation(u32);

impl Generation {
    pub fn current() -> Self {
        watch_for_forks();
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub fn is_inherited(self) -> bool {
        FORKS.load(Relaxed) != self.0
    }
}

/// A socket that no child keeps open.
#[derive(Debug)]
pub struct Socket(ManuallyDrop<socket2::Socket>);

impl Socket {
    /// No fork comes between `make`, which must not block, and the socket's being known.
    pub fn new(make: impl FnOnce() -> io::Result<socket2::Socket>) -> io::Result<Arc<Self>> {
        watch_for_forks();
        let mut open = open_sockets();
        let socket = make()?;
        open.insert(socket.as_raw_fd());
        Ok(Arc::new(Self(ManuallyDrop::new(socket))))
    }
}

impl Deref for Socket {
    type Target = socket2::Socket;

    fn deref(&self) -> &socket2::Socket {
        &self.0
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let mut open = open_sockets();
        open.remove(&self.0.as_raw_fd());
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}

fn open_sockets() -> OpenSockets {
    OPEN_SOCKETS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn watch_for_forks() {
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers last as long as the program, and the child's neither allocates nor waits.
    HANDLERS.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
    });
}

extern "C" fn before_fork() {
    _ = DURING_FORK.try_with(|held| held.set(Some(open_sockets())));
}

extern "C" fn in_parent() {
    _ = DURING_FORK.try_with(Cell::take);
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    let Ok(Some(open)) = DURING_FORK.try_with(Cell::take) else { return };
    // SAFETY: these calls are safe in a child. Each descriptor stays open, on a socket that leads
    // nowhere, so its owner may still use and close it.
    unsafe {
        let nowhere = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM, 0);
        for &descriptor in open.iter() {
            libc::dup2(nowhere, descriptor);
            libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
        }
        libc::close(nowhere);
    }
}
