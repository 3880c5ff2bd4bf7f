//! `rondel launch`: starts the ranks of a job on this machine, and leaves none of them behind.
//!
//! Each rank leads a process group, so its own children end with it. Ranks are reaped only at the very end, so that
//! their ids cannot pass to other processes while we may still signal them.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Read, Write};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use rondel_status::{Result, ResultExt, status};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};

use crate::failure::{Failure, Outcome};

/// After a failure, the other ranks have this long to report it themselves, and as long again after `SIGTERM`.
const GRACE: Duration = Duration::from_millis(1500);
/// Failures this close together may be seen in either order.
const SIMULTANEOUS: Duration = Duration::from_millis(100);
const TICK: Duration = Duration::from_millis(20);
/// Longer lines are broken.
const MAX_LINE: usize = 1 << 20;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The number of ranks
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096))]
    ranks: u16,
    /// Let the other ranks run on after one has failed, so that they can form a smaller group
    #[arg(long)]
    keep_going: bool,
    /// Do not put the rank before each line of output
    #[arg(long)]
    no_labels: bool,
    /// The program that each rank runs, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

impl Args {
    /// A job whose output is passed on as it is.
    pub fn unlabelled(ranks: u16, command: Vec<OsString>) -> Self {
        Self { ranks, keep_going: false, no_labels: true, command }
    }
}

/// Runs the job. The exit status is that of the first rank to fail.
pub fn main(args: &Args) -> Outcome {
    let Some((rank, end)) = run(args)? else { return Ok(()) };
    let who = rank.map_or_else(|| "the job".into(), |rank| format!("rank {rank}"));
    Err(Failure::Job(format!("{who} {end}"), end.code()))
}

fn run(args: &Args) -> Result<Option<(Option<u16>, End)>> {
    let interrupt = Arc::new(AtomicUsize::new(0));
    for signal in [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT].map(Signal::as_raw) {
        signal_hook::flag::register_usize(signal, interrupt.clone(), signal as usize)?;
    }
    let (variables, over) = (variables(args.ranks)?, AtomicBool::new(false));
    thread::scope(|scope| {
        let (mut job, (report, ends)) = (Job { ranks: Vec::new(), over: &over }, mpsc::channel());
        for rank in 0..args.ranks {
            let mut child =
                start(&args.command, rank, &variables).context(|| format!("starting {}", args.command[0].display()))?;
            let (pid, streams) = (Pid::from_child(&child), child.stdout.take().zip(child.stderr.take()));
            job.ranks.push(child);
            let label = if args.no_labels { String::new() } else { format!("[{rank}] ") };
            let (label_too, report, over) = (label.clone(), report.clone(), &over);
            if let Some((stdout, stderr)) = streams {
                thread::Builder::new().spawn_scoped(scope, move || forward(stdout, io::stdout(), &label, over))?;
                thread::Builder::new().spawn_scoped(scope, move || forward(stderr, io::stderr(), &label_too, over))?;
            }
            thread::Builder::new().spawn_scoped(scope, move || report.send((rank, End::of(pid))))?;
        }
        Ok(job.supervise(&ends, &interrupt, args.keep_going))
    })
}

/// What every rank is told. `MASTER_ADDR` and `MASTER_PORT` serve other libraries: rondel's ranks meet on a local socket.
fn variables(ranks: u16) -> Result<Vec<(&'static str, String)>> {
    let random = || {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes).map_err(|error| status!(Unavailable, "no random numbers: {error}"))?;
        Result::<_>::Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
    };
    let mut variables = vec![
        ("WORLD_SIZE", ranks.to_string()),
        ("LOCAL_WORLD_SIZE", ranks.to_string()),
        ("MASTER_ADDR", "127.0.0.1".into()),
        ("RONDEL_JOB", random()?),
    ];
    if let Ok(address) = TcpListener::bind("127.0.0.1:0").and_then(|listener| listener.local_addr()) {
        variables.push(("MASTER_PORT", address.port().to_string()));
    }
    if std::env::var_os("RONDEL_TOKEN").is_none() {
        variables.push(("RONDEL_TOKEN", random()?));
    }
    Ok(variables)
}

#[allow(unsafe_code)]
fn start(words: &[OsString], rank: u16, variables: &[(&str, String)]) -> io::Result<Child> {
    let mut command = Command::new(&words[0]);
    command
        .args(&words[1..])
        .envs(variables.iter().cloned())
        .env("RANK", rank.to_string())
        .env("LOCAL_RANK", rank.to_string());
    // A process outside the terminal's own group would be stopped for reading it.
    let stdin = if rank == 0 && !io::stdin().is_terminal() { Stdio::inherit() } else { Stdio::null() };
    command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    #[cfg(target_os = "linux")]
    {
        let launcher = rustix::process::getpid();
        let end_with_launcher = move || {
            rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
            if rustix::process::getppid() == Some(launcher) { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
        };
        // SAFETY: between fork and exec, the closure makes two system calls, and neither locks nor allocates.
        unsafe { command.pre_exec(end_with_launcher) };
    }
    command.spawn()
}

/// Copies whole lines, until the stream ends or falls silent after the job is `over`.
fn forward(mut from: impl Read + AsFd, mut to: impl Write, label: &str, over: &AtomicBool) {
    let (mut chunk, mut line) = ([0; 8192], Vec::new());
    let mut emit = |line: &mut Vec<u8>| {
        let end = if line.ends_with(b"\n") { "" } else { "\n" };
        to.write_all(&[label.as_bytes(), &std::mem::take(line), end.as_bytes()].concat()).is_ok()
    };
    loop {
        let was_over = over.load(Relaxed);
        let count = match rustix::event::poll(
            &mut [PollFd::new(&from, PollFlags::IN)],
            Timespec::try_from(5 * TICK).ok().as_ref(),
        ) {
            Ok(0) if was_over => 0,
            Ok(0) | Err(_) => continue,
            Ok(_) => from.read(&mut chunk).unwrap_or(0),
        };
        for part in chunk[..count].split_inclusive(|&byte| byte == b'\n') {
            line.extend_from_slice(part);
            // If nobody reads our output any more, closing the pipe tells the rank so.
            if (line.ends_with(b"\n") || line.len() >= MAX_LINE) && !emit(&mut line) {
                return;
            }
        }
        if count == 0 {
            let _ = line.is_empty() || emit(&mut line);
            return;
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Exit(i32),
    Signal(i32),
}

impl End {
    /// Waits for a process to end, without reaping it.
    fn of(pid: Pid) -> Self {
        let wait = || rustix::process::waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
        let status = rustix::io::retry_on_intr(wait).ok().flatten();
        status
            .and_then(|status| status.terminating_signal().map(Self::Signal).or(status.exit_status().map(Self::Exit)))
            .unwrap_or(Self::Exit(1))
    }

    /// Whether this is how a Rust program ends on an error or a panic, as it does when a peer has gone.
    fn is_plain(self) -> bool {
        matches!(self, Self::Exit(1 | 101))
    }

    fn code(self) -> u8 {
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

struct Job<'a> {
    ranks: Vec<Child>,
    over: &'a AtomicBool,
}

impl Job<'_> {
    fn signal(&self, signal: Signal) {
        for rank in &self.ranks {
            let _ = rustix::process::kill_process_group(Pid::from_child(rank), signal);
        }
    }

    /// Waits for every rank. Returns the first failure, which has no rank if the launcher itself was signalled.
    fn supervise(
        &self,
        ends: &Receiver<(u16, End)>,
        interrupt: &AtomicUsize,
        keep_going: bool,
    ) -> Option<(Option<u16>, End)> {
        let (mut running, mut failure, mut failed_at, mut next) = (self.ranks.len(), None, Instant::now(), None);
        while running > 0 {
            if let Ok((rank, end)) = ends.recv_timeout(TICK) {
                running -= 1;
                match failure {
                    _ if end == End::Exit(0) => {}
                    None => {
                        (failure, failed_at) = (Some((Some(rank), end)), Instant::now());
                        next = (!keep_going).then_some((failed_at + GRACE, Signal::TERM));
                    }
                    // A rank's links close before its exit shows, so a survivor's exit can overtake it.
                    Some((_, first))
                        if End::is_plain(first) && !end.is_plain() && failed_at.elapsed() < SIMULTANEOUS =>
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
