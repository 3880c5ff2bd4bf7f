//! Watching the ranks, and ending them.
//!
//! Each rank leads a process group, so its own children end with it. Ranks are reaped only when they
//! are replaced or at the very end, so that their ids cannot pass to other processes while we may still signal them.

use std::fmt;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::Child;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use rondel_status::Result;
use rustix::process::{Pid, WaitId, WaitIdOptions};

use super::restarts::Restarts;
use crate::signals::{self, Signal};

/// After a failure, the other ranks have this long to report it themselves, and as long again after
/// `SIGTERM`.
const GRACE: Duration = Duration::from_millis(1500);
/// After the launcher has passed on a signal, the ranks have this long to finish a step and save.
const TIME_TO_SAVE: Duration = Duration::from_secs(600);
/// Failures this close together may be seen in either order.
const SIMULTANEOUS: Duration = Duration::from_millis(100);

/// How a process ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Exit(i32),
    Signal(i32),
}

impl End {
    /// Waits for a process to end, without reaping it.
    pub fn of(pid: Pid) -> Self {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let wait = || rustix::process::waitid(WaitId::Pid(pid), options);
        let Ok(Some(status)) = rustix::io::retry_on_intr(wait) else { return Self::Exit(1) };
        match status.terminating_signal() {
            Some(signal) => Self::Signal(signal),
            None => Self::Exit(status.exit_status().unwrap_or(1)),
        }
    }

    /// Whether this is how a Rust program ends on an error or a panic, as it does when a peer has
    /// gone.
    fn is_plain(self) -> bool {
        matches!(self, Self::Exit(1 | 101))
    }

    pub fn code(self) -> u8 {
        match self {
            Self::Exit(code) => code as u8,
            Self::Signal(signal) => signals::exit_status(signal),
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

pub enum Event {
    Ended {
        rank: u16,
        end: End,
    },
    /// The launcher itself got a signal.
    Signalled(Signal),
}

/// The first thing that went wrong.
pub enum Cause {
    Rank { rank: u16, end: End, seen_at: Instant },
    Signal(Signal),
}

/// A signal that the ranks get unless they end first.
#[derive(Clone, Copy)]
struct Escalation {
    signal: Signal,
    due: Instant,
}

impl Escalation {
    fn after(delay: Duration, signal: Signal) -> Self {
        Self { signal, due: Instant::now() + delay }
    }
}

pub struct Ranks<'a> {
    pub children: Vec<Child>,
    pub restarts: Restarts,
    /// Replaces a rank's process, given the rank, the number of this restart and its end file.
    pub restart: &'a dyn Fn(u16, u16, PathBuf, &mut Child) -> Result<()>,
    /// Set once no rank is left.
    pub over: &'a AtomicBool,
}

impl Ranks<'_> {
    fn signal(&self, signal: Signal) {
        for child in &self.children {
            _ = rustix::process::kill_process_group(Pid::from_child(child), signal);
        }
    }

    /// Starts a rank that has failed again, if it may be. Returns whether it did.
    fn try_restart(&mut self, rank: u16, end: End) -> Result<bool> {
        let Some(count) = self.restarts.grant(rank) else { return Ok(false) };
        let limit = self.restarts.limit;
        _ = writeln!(io::stderr(), "rank {rank} {end}: restart {count} of {limit}");
        let child = &mut self.children[usize::from(rank)];
        _ = rustix::process::kill_process_group(Pid::from_child(child), Signal::KILL);
        (self.restart)(rank, count, self.restarts.end_file(rank), child).map(|()| true)
    }

    /// Waits for every rank. The first signal to the launcher is passed on, and a second kills.
    pub fn supervise(
        &mut self,
        events: &Receiver<Event>,
        keep_going: bool,
    ) -> Result<Option<Cause>> {
        let mut running = self.children.len();
        let mut cause = None;
        let mut escalation: Option<Escalation> = None;
        let mut was_signalled = false;
        while running > 0 {
            let patience =
                escalation.map_or(Duration::MAX, |next| next.due.duration_since(Instant::now()));
            match events.recv_timeout(patience) {
                Ok(Event::Ended { end: End::Exit(0), .. }) => {
                    running -= 1;
                    self.restarts.finish();
                }
                Ok(Event::Ended { rank, .. }) if self.restarts.came_too_late(rank) => running -= 1,
                Ok(Event::Ended { rank, end }) => {
                    let is_job_ending = escalation.is_some();
                    if !is_job_ending && self.try_restart(rank, end)? {
                        continue;
                    }
                    running -= 1;
                    if cause.is_none() && !keep_going {
                        escalation = Some(Escalation::after(GRACE, Signal::TERM));
                    }
                    if cause.as_ref().is_none_or(|cause| was_overtaken(end, cause)) {
                        cause = Some(Cause::Rank { rank, end, seen_at: Instant::now() });
                    }
                }
                Ok(Event::Signalled(_)) if was_signalled => self.signal(Signal::KILL),
                Ok(Event::Signalled(signal)) => {
                    was_signalled = true;
                    cause.get_or_insert(Cause::Signal(signal));
                    self.signal(signal);
                    escalation.get_or_insert(Escalation::after(TIME_TO_SAVE, Signal::KILL));
                }
                Err(_) => {
                    self.signal(escalation.map_or(Signal::KILL, |due| due.signal));
                    escalation = Some(Escalation::after(GRACE, Signal::KILL));
                }
            }
        }
        Ok(cause)
    }
}

/// A rank's links close before its exit shows, so the exit of a survivor can be seen first.
fn was_overtaken(late: End, by: &Cause) -> bool {
    match by {
        Cause::Rank { end, seen_at, .. } => {
            end.is_plain() && !late.is_plain() && seen_at.elapsed() < SIMULTANEOUS
        }
        Cause::Signal(_) => false,
    }
}

impl Drop for Ranks<'_> {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        for child in &mut self.children {
            _ = child.kill().and_then(|()| child.wait());
        }
        self.over.store(true, Relaxed);
    }
}
