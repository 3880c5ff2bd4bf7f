//! Watching the ranks, and ending them.
//!
//! Each rank leads a process group, so its own children end with it. Ranks are reaped only at the
//! very end, so that their ids cannot pass to other processes while we may still signal them.

use std::fmt;
use std::process::Child;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};

/// After a failure, the other ranks have this long to report it themselves, and as long again after
/// `SIGTERM`.
const GRACE: Duration = Duration::from_millis(1500);
/// Failures this close together may be seen in either order.
const SIMULTANEOUS: Duration = Duration::from_millis(100);
const TICK: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Exit(i32),
    Signal(i32),
}

impl End {
    /// Waits for a process to end, without reaping it.
    pub fn of(pid: Pid) -> Self {
        let wait = || {
            rustix::process::waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT)
        };
        let status = rustix::io::retry_on_intr(wait).ok().flatten();
        status
            .and_then(|status| {
                status
                    .terminating_signal()
                    .map(Self::Signal)
                    .or(status.exit_status().map(Self::Exit))
            })
            .unwrap_or(Self::Exit(1))
    }

    /// Whether this is how a Rust program ends on an error or a panic, as it does when a peer has
    /// gone.
    fn is_plain(self) -> bool {
        matches!(self, Self::Exit(1 | 101))
    }

    pub fn code(self) -> u8 {
        match self {
            Self::Exit(code) => code as u8,
            Self::Signal(signal) => (128 + signal) as u8,
        }
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exit(code) => write!(f, "exited with status {code}"),
            Self::Signal(signal) => write!(f, "was ended by signal {signal}"),
        }
    }
}

pub struct Job<'a> {
    pub ranks: Vec<Child>,
    /// Set once no rank is left.
    pub over: &'a AtomicBool,
}

impl Job<'_> {
    fn signal(&self, signal: Signal) {
        for rank in &self.ranks {
            let _ = rustix::process::kill_process_group(Pid::from_child(rank), signal);
        }
    }

    /// Waits for every rank. Returns the first failure, which has no rank if the launcher itself
    /// was signalled.
    pub fn supervise(
        &self,
        ends: &Receiver<(u16, End)>,
        interrupt: &AtomicUsize,
        keep_going: bool,
    ) -> Option<(Option<u16>, End)> {
        let mut running = self.ranks.len();
        let mut failure = None;
        let mut failed_at = Instant::now();
        let mut next = None;
        while running > 0 {
            if let Ok((rank, end)) = ends.recv_timeout(TICK) {
                running -= 1;
                match failure {
                    _ if end == End::Exit(0) => {}
                    None => {
                        (failure, failed_at) = (Some((Some(rank), end)), Instant::now());
                        next = (!keep_going).then_some((failed_at + GRACE, Signal::TERM));
                    }
                    // A rank's links close before its exit shows, so a survivor's exit can overtake
                    // it.
                    Some((_, first))
                        if End::is_plain(first)
                            && !end.is_plain()
                            && failed_at.elapsed() < SIMULTANEOUS =>
                    {
                        failure = Some((Some(rank), end));
                    }
                    Some(_) => {}
                }
            }
            if let Some(signal) = Signal::from_named_raw(interrupt.swap(0, Relaxed) as i32) {
                failure.get_or_insert((None, End::Signal(signal.as_raw())));
                next = Some((Instant::now(), signal));
            }
            if let Some((_, signal)) = next.take_if(|&mut (when, _)| when <= Instant::now()) {
                self.signal(signal);
                next = Some((Instant::now() + GRACE, Signal::KILL));
            }
        }
        failure
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        for rank in &mut self.ranks {
            let _ = rank.kill().and_then(|()| rank.wait());
        }
        self.over.store(true, Relaxed);
    }
}
