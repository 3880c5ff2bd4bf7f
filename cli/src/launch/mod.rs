//! `rondel launch`: starts the ranks of a job on this machine, and leaves none of them behind.

mod output;
mod ranks;
mod restarts;

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::mpsc;
use std::thread;

use rondel_status::{Result, ResultExt, status};
use rustix::process::Pid;

use self::output::forward;
use self::ranks::{Cause, End, Event, Ranks};
use self::restarts::Restarts;
use crate::failure::{Failure, Outcome};
use crate::signals::{self, Signal};

/// What a restarted rank is told as well.
const RESTART_COUNT: &str = "RONDEL_RESTART_COUNT";
const END_FILE: &str = "RONDEL_END_FILE";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The number of ranks
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096))]
    ranks: u16,
    /// Let the other ranks run on after one has failed, so that they can regroup
    #[arg(long)]
    keep_going: bool,
    /// Start a rank that fails again, up to N times each. A running job admits it when it next regroups
    #[arg(long, value_name = "N", default_value_t = 0)]
    restarts: u16,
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
        Self { ranks, keep_going: false, restarts: 0, no_labels: true, command }
    }
}

/// Runs the job. The exit status is that of the first rank to fail.
pub fn main(args: &Args) -> Outcome {
    let (who, end) = match run(args)? {
        None => return Ok(()),
        Some(Cause::Rank { rank, end, .. }) => (format!("rank {rank}"), end),
        Some(Cause::Signal(signal)) => ("the job".into(), End::Signal(signal.as_raw())),
    };
    Err(Failure::Job(format!("{who} {end}"), end.code()))
}

fn run(args: &Args) -> Result<Option<Cause>> {
    let (report, events) = mpsc::channel();
    let report_signal = report.clone();
    signals::watch(&[&signals::ENDING[..], &[Signal::QUIT]].concat(), move |signal| {
        _ = report_signal.send(Event::Signalled(signal));
    })?;
    let job = random()?;
    let variables = variables(args.ranks, &job)?;
    let starting = || format!("starting {}", args.command[0].display());
    let over = &AtomicBool::new(false);
    let report = &report;
    thread::scope(|scope| {
        let attend = |rank, child: &mut Child| {
            let pid = Pid::from_child(child);
            let stdout = child.stdout.take().expect("it is piped");
            let stderr = child.stderr.take().expect("it is piped");
            let label = move || if args.no_labels { String::new() } else { format!("[{rank}] ") };
            let thread = thread::Builder::new;
            thread().spawn_scoped(scope, move || forward(stdout, io::stdout(), &label(), over))?;
            thread().spawn_scoped(scope, move || forward(stderr, io::stderr(), &label(), over))?;
            thread().spawn_scoped(scope, move || {
                report.send(Event::Ended { rank, end: End::of(pid) })
            })?;
            Ok(())
        };
        let restart = |rank, count: u16, end_file, child: &mut Child| {
            let mut command = command(&args.command, rank, &variables);
            command.env(RESTART_COUNT, count.to_string()).env(END_FILE, end_file);
            let mut old = std::mem::replace(child, command.spawn().context(starting)?);
            old.wait()?;
            attend(rank, child)
        };

        let restarts = Restarts::new(args.restarts, args.ranks, &job);
        let mut ranks = Ranks { children: Vec::new(), restarts, restart: &restart, over };
        // A fork copies the mappings of every thread so far, so all ranks start before any of those.
        for rank in 0..args.ranks {
            ranks
                .children
                .push(command(&args.command, rank, &variables).spawn().context(starting)?);
        }
        for (rank, child) in (0..).zip(&mut ranks.children) {
            attend(rank, child)?;
        }
        ranks.supervise(&events, args.keep_going)
    })
}

/// What every rank is told. `MASTER_ADDR` and `MASTER_PORT` serve other libraries: rondel's ranks
/// meet on a local socket.
fn variables(ranks: u16, job: &str) -> Result<Vec<(&'static str, String)>> {
    let mut variables = vec![
        ("WORLD_SIZE", ranks.to_string()),
        ("LOCAL_WORLD_SIZE", ranks.to_string()),
        ("MASTER_ADDR", "127.0.0.1".into()),
        ("RONDEL_JOB", job.into()),
    ];
    if let Ok(address) = TcpListener::bind("127.0.0.1:0").and_then(|listener| listener.local_addr())
    {
        variables.push(("MASTER_PORT", address.port().to_string()));
    }
    if std::env::var_os("RONDEL_TOKEN").is_none() {
        variables.push(("RONDEL_TOKEN", random()?));
    }
    Ok(variables)
}

fn random() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)
        .map_err(|error| status!(Unavailable, "no random numbers: {error}"))?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}

/// What starts a rank for the first time.
#[allow(unsafe_code)]
fn command(words: &[OsString], rank: u16, variables: &[(&str, String)]) -> Command {
    let mut command = Command::new(&words[0]);
    command
        .args(&words[1..])
        .env_remove(RESTART_COUNT)
        .env_remove(END_FILE)
        .envs(variables.iter().cloned())
        .env("RANK", rank.to_string())
        .env("LOCAL_RANK", rank.to_string());
    // A process outside the terminal's own group would be stopped for reading it.
    let stdin =
        if rank == 0 && !io::stdin().is_terminal() { Stdio::inherit() } else { Stdio::null() };
    command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    #[cfg(target_os = "linux")]
    {
        let launcher = rustix::process::getpid();
        let end_with_launcher = move || {
            rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
            if rustix::process::getppid() == Some(launcher) {
                Ok(())
            } else {
                Err(io::ErrorKind::Interrupted.into())
            }
        };
        // SAFETY: between fork and exec, the closure makes two system calls, and neither locks nor
        // allocates.
        unsafe { command.pre_exec(end_with_launcher) };
    }
    command
}
