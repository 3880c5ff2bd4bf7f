//! `rondel launch`: starts the ranks of a job on this machine, and leaves none of them behind.

mod output;
mod ranks;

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
use crate::failure::{Failure, Outcome};
use crate::signals::{self, Signal};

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
    let variables = variables(args.ranks)?;
    let over = &AtomicBool::new(false);
    thread::scope(|scope| {
        let mut ranks = Ranks { children: Vec::new(), over };
        // A fork copies the mappings of every thread so far, so all ranks start before any of those.
        for rank in 0..args.ranks {
            let child = start(&args.command, rank, &variables);
            ranks
                .children
                .push(child.context(|| format!("starting {}", args.command[0].display()))?);
        }
        for (rank, child) in (0..).zip(&mut ranks.children) {
            let pid = Pid::from_child(child);
            let stdout = child.stdout.take().expect("it is piped");
            let stderr = child.stderr.take().expect("it is piped");
            let label = move || if args.no_labels { String::new() } else { format!("[{rank}] ") };
            let report = &report;
            thread::Builder::new()
                .spawn_scoped(scope, move || forward(stdout, io::stdout(), &label(), over))?;
            thread::Builder::new()
                .spawn_scoped(scope, move || forward(stderr, io::stderr(), &label(), over))?;
            thread::Builder::new().spawn_scoped(scope, move || {
                report.send(Event::Ended { rank, end: End::of(pid) })
            })?;
        }
        Ok(ranks.supervise(&events, args.keep_going))
    })
}

/// What every rank is told. `MASTER_ADDR` and `MASTER_PORT` serve other libraries: rondel's ranks
/// meet on a local socket.
fn variables(ranks: u16) -> Result<Vec<(&'static str, String)>> {
    let random = || {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes)
            .map_err(|error| status!(Unavailable, "no random numbers: {error}"))?;
        Result::<_>::Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
    };
    let mut variables = vec![
        ("WORLD_SIZE", ranks.to_string()),
        ("LOCAL_WORLD_SIZE", ranks.to_string()),
        ("MASTER_ADDR", "127.0.0.1".into()),
        ("RONDEL_JOB", random()?),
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

#[allow(unsafe_code)]
fn start(words: &[OsString], rank: u16, variables: &[(&str, String)]) -> io::Result<Child> {
    let mut command = Command::new(&words[0]);
    command
        .args(&words[1..])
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
    command.spawn()
}
