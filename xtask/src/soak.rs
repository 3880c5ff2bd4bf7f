//! `cargo xtask soak`: real processes under faults for a long time.
//!
//! One job mixes graph steps with collectives, and supervises itself. The others are groups that must
//! survive kills, pauses and cut links, one for each kind of link. All run at once.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};

use crate::jobs::Network;
use crate::shell::{Run, cargo, command, target};

const RANKS: usize = 5;
const HOSTS: usize = 3;
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(2);

/// A group that is not whole again by then counts as hung.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Job {
    /// Steps, cancellations, outfeeds and collectives, in a rank that must not grow.
    Steps,
    /// A group that regroups, on shared memory.
    Shm,
    /// The same on TCP.
    Tcp,
    /// The same on three hosts. Needs root, iproute2 and nftables.
    Namespaces,
}

#[derive(clap::Args)]
pub struct Args {
    /// How long to go on.
    #[arg(long, default_value_t = 15.0)]
    minutes: f64,
    /// What to run [default: everything].
    jobs: Vec<Job>,
}

pub fn main(args: &Args) -> Result<()> {
    cargo(["build", "--workspace", "--example", "soak"]).run()?;
    let program = target().join("debug/examples/soak");
    let end = Instant::now() + Duration::try_from_secs_f64(args.minutes * 60.0)?;
    let run = |job| {
        let network =
            (job == Job::Namespaces).then(|| Network::new(&program, HOSTS)).transpose()?;
        match job {
            Job::Steps => command(&program).arg(args.minutes.to_string()).run(),
            _ => Group::start(job, network)?.soak(end),
        }
        .with_context(|| format!("{job:?}"))
    };
    let all = <Job as clap::ValueEnum>::value_variants();
    let jobs = if args.jobs.is_empty() { all } else { &args.jobs };
    thread::scope(|scope| {
        let report = |error: &anyhow::Error| eprintln!("{error:#}");
        let threads = Vec::from_iter(
            jobs.iter().map(|&job| scope.spawn(move || run(job).inspect_err(report))),
        );
        threads.into_iter().try_for_each(|thread| thread.join().expect("it does not panic"))
    })
}

fn below(limit: usize) -> usize {
    RandomState::new().hash_one(0) as usize % limit
}

fn up_to(time: Duration) -> Duration {
    time * below(1000) as u32 / 1000
}

/// Distinct ranks, in any order.
fn some_ranks(most: usize) -> Vec<usize> {
    let mut ranks = Vec::from_iter(0..RANKS);
    ranks.sort_by_cached_key(|_| below(usize::MAX));
    ranks.truncate(1 + below(most));
    ranks
}

struct Group<'a> {
    job: Job,
    network: Option<Network<'a>>,
    port: u16,
    ranks: Vec<Child>,
    say: mpsc::Sender<(u32, String)>,
    /// What the processes print, with their ids.
    lines: mpsc::Receiver<(u32, String)>,
    /// The group that has replaced each, as the first process said that went on.
    successors: HashMap<String, String>,
    /// The step that the group had reached when it was last whole.
    step: u64,
    left_out: usize,
}

impl<'a> Group<'a> {
    fn start(job: Job, network: Option<Network<'a>>) -> Result<Self> {
        let (say, lines) = mpsc::channel();
        // Below the ports that the system hands out, so that no connection takes it while it is free.
        let mut ports = std::iter::repeat_with(|| 20_000 + below(9000) as u16);
        let port = ports.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok());
        let mut group = Self {
            job,
            network,
            port: port.expect("the ports are endless"),
            ranks: Vec::new(),
            say,
            lines,
            successors: HashMap::new(),
            step: 0,
            left_out: 0,
        };
        for rank in 0..RANKS {
            let child = group.spawn(rank)?;
            group.ranks.push(child);
        }
        Ok(group)
    }

    fn spawn(&self, rank: usize) -> Result<Child> {
        let (mut command, address) = match &self.network {
            Some(network) => (network.on(rank % HOSTS), "10.0.0.1"),
            None => (Command::new(target().join("debug/examples/soak")), "127.0.0.1"),
        };
        command.arg("member").stdout(Stdio::piped()).envs([
            ("RANK", rank.to_string()),
            ("WORLD_SIZE", RANKS.to_string()),
            ("MASTER_ADDR", address.into()),
            ("MASTER_PORT", self.port.to_string()),
            ("RONDEL_TOKEN", format!("{} {:?}", std::process::id(), self.job)),
            ("RONDEL_TRANSPORT", if self.job == Job::Tcp { "tcp" } else { "auto" }.into()),
            ("RONDEL_HEARTBEAT_TIMEOUT", HEARTBEAT_TIMEOUT.as_secs().to_string()),
        ]);
        let mut child = command.spawn()?;
        let output = BufReader::new(child.stdout.take().context("no standard output")?);
        let (say, id) = (self.say.clone(), child.id());
        thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|it| say.send((id, it)))
        });
        Ok(child)
    }

    fn soak(mut self, end: Instant) -> Result<()> {
        let mut rounds = 0;
        self.await_whole()?;
        while Instant::now() < end {
            let fault = self.strike()?;
            self.await_whole().with_context(|| format!("after {fault}"))?;
            rounds += 1;
        }
        println!(
            "{:?}: {rounds} rounds of faults, {} regroups, {} ranks left out, {} steps. No two differed.",
            self.job,
            self.successors.len(),
            self.left_out,
            self.step
        );
        Ok(())
    }

    /// A group must survive each of these. Returns what it was.
    fn strike(&mut self) -> Result<String> {
        let minority = (RANKS - 1) / 2;
        let lasts = up_to(3 * HEARTBEAT_TIMEOUT);
        match (below(5), &self.network) {
            (0, Some(network)) => {
                let host = below(HOSTS);
                let is_two_way = below(2) == 0;
                network.cut_off(host, is_two_way)?;
                self.watch(lasts)?;
                self.network.iter().try_for_each(Network::heal)?;
                self.watch(HEARTBEAT_TIMEOUT)?;
                Ok(format!("a cut of host {host} for {lasts:?}"))
            }
            (1, _) => {
                let ranks = some_ranks(minority);
                ranks.iter().try_for_each(|&rank| self.signal(rank, Signal::STOP))?;
                self.watch(lasts)?;
                ranks.iter().try_for_each(|&rank| self.signal(rank, Signal::CONT))?;
                Ok(format!("a pause of {ranks:?} for {lasts:?}"))
            }
            _ => {
                // The later ones strike during the regroup.
                let ranks = some_ranks(RANKS - 1);
                for &rank in &ranks {
                    self.signal(rank, Signal::KILL)?;
                    self.watch(up_to(Duration::from_millis([3, 30, 400][below(3)])))?;
                }
                Ok(format!("kills of {ranks:?}"))
            }
        }
    }

    fn signal(&self, rank: usize, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.ranks[rank]), signal)?)
    }

    fn watch(&mut self, time: Duration) -> Result<()> {
        let end = Instant::now() + time;
        while Instant::now() < end {
            self.next_report(end - Instant::now().min(end))?;
        }
        Ok(())
    }

    /// Waits until every rank works in a group of all, which has kept its state.
    fn await_whole(&mut self) -> Result<()> {
        let end = Instant::now() + PATIENCE;
        // A process's first report may be from before the fault.
        let mut reports = HashMap::<u32, u32>::new();
        while !self.ranks.iter().all(|rank| reports.get(&rank.id()).is_some_and(|&count| count > 2))
        {
            ensure!(Instant::now() < end, "the group is not whole after {PATIENCE:?}");
            match self.next_report(PATIENCE)? {
                Some((process, RANKS, step)) => {
                    ensure!(step + 1000 > self.step, "the state of step {} was lost", self.step);
                    self.step = self.step.max(step);
                    *reports.entry(process).or_default() += 1;
                }
                Some(_) => reports.clear(),
                None => {}
            }
        }
        Ok(())
    }

    /// Restarts the ranks that have ended, and takes one line. If that says that a process is at work,
    /// it returns the process, its group's size and its step.
    fn next_report(&mut self, longest: Duration) -> Result<Option<(u32, usize, u64)>> {
        for rank in 0..RANKS {
            if let Some(status) = self.ranks[rank].try_wait()? {
                let was_killed = std::os::unix::process::ExitStatusExt::signal(&status) == Some(9);
                ensure!(was_killed || status.code() == Some(1), "rank {rank} ended with {status}");
                self.left_out += usize::from(!was_killed);
                self.ranks[rank] = self.spawn(rank)?;
            }
        }
        let Ok((process, line)) = self.lines.recv_timeout(longest.min(Duration::from_millis(50)))
        else {
            return Ok(None);
        };
        if let Some((size, step)) = line.strip_prefix("running ").and_then(|it| it.split_once(' '))
        {
            return Ok(Some((process, size.parse()?, step.parse()?)));
        }
        if let Some((old, new)) =
            line.strip_prefix("replaced ").and_then(|it| it.split_once(" by "))
        {
            let first = self.successors.entry(old.into()).or_insert_with(|| new.into());
            ensure!(first == new, "{old} was replaced by both {first} and {new}");
        } else if !line.starts_with("out: ") {
            bail!("a rank said {line:?}");
        }
        Ok(None)
    }
}

impl Drop for Group<'_> {
    fn drop(&mut self) {
        for rank in &mut self.ranks {
            _ = rank.kill().and_then(|()| rank.wait());
        }
    }
}
