//! The programs of `cargo xtask soak`: a [`member`], and a job that supervises its own four ranks.
//!
//! In each round the ranks form a group, and run collectives beside graph steps. One is paused,
//! which must harm nobody. Then one is killed, which the others must report by its rank. Rank 1 is
//! never killed, and must not grow.
#![forbid(unsafe_code)]

mod member;
mod rank;
mod steps;

use std::hash::{BuildHasher, RandomState};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

const RANKS: usize = 4;
const SURVIVOR: usize = 1;

/// Any longer wait counts as a hang.
const PATIENCE: Duration = Duration::from_secs(120);

struct Rank {
    child: Child,
    lines: mpsc::Receiver<String>,
}

/// Resident KiB, threads and descriptors.
type Footprint = [usize; 3];

impl Rank {
    fn start(rank: usize) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["rank", &rank.to_string()]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let (sender, lines) = mpsc::channel();
        let output = BufReader::new(child.stdout.take().unwrap());
        std::thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Self { child, lines }
    }

    fn tell(&mut self, line: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    /// The rest of its next line, which must start with `word`.
    fn hear(&self, word: &str) -> String {
        let line = self
            .lines
            .recv_timeout(PATIENCE)
            .unwrap_or_else(|why| panic!("no rank said {word:?}: {why}"));
        line.strip_prefix(word)
            .unwrap_or_else(|| panic!("expected {word:?}, but a rank said {line:?}"))
            .trim()
            .into()
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    fn footprint(&self) -> Footprint {
        let folder = format!("/proc/{}", self.child.id());
        let status = std::fs::read_to_string(format!("{folder}/status")).unwrap();
        let field = |name| {
            status
                .lines()
                .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
        };
        [
            field("VmRSS:").unwrap(),
            field("Threads:").unwrap(),
            std::fs::read_dir(format!("{folder}/fd")).unwrap().count(),
        ]
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

fn below(limit: usize) -> usize {
    RandomState::new().hash_one(0) as usize % limit
}

fn round(ranks: &mut [Rank]) {
    let transport = ["shm", "tcp"][below(2)];
    ranks[0].tell(&format!("127.0.0.1:0 {transport}"));
    let address = ranks[0].hear("listening");
    for rank in &mut ranks[1..] {
        rank.tell(&format!("{address} {transport}"));
    }
    for rank in ranks.iter() {
        _ = rank.hear("running");
    }

    let paused = below(RANKS);
    let wait = || sleep(Duration::from_millis(below(400) as u64));
    ranks[paused].signal(Signal::STOP);
    wait();
    ranks[paused].signal(Signal::CONT);
    wait();

    let killed = (SURVIVOR + 1 + below(RANKS - 1)) % RANKS;
    ranks[killed] = Rank::start(killed);
    for rank in (0..RANKS).filter(|&rank| rank != killed) {
        let report = ranks[rank].hear("lost");
        assert!(
            report.starts_with(&format!("Some({killed})")),
            "rank {killed} was killed; rank {rank} lost {report}"
        );
    }
}

fn supervise(duration: Duration) {
    let start = Instant::now();
    let mut ranks = Vec::from_iter((0..RANKS).map(Rank::start));
    let mut samples = Vec::new();
    while start.elapsed() < duration || samples.len() < 12 {
        round(&mut ranks);
        samples.push(ranks[SURVIVOR].footprint());
    }
    ranks[SURVIVOR].tell("report");
    println!(
        "{} rounds in {:.0?}. Rank {SURVIVOR} checked {}.",
        samples.len(),
        start.elapsed(),
        ranks[SURVIVOR].hear("did")
    );

    let median = |samples: &[Footprint], column: usize| {
        let mut values = Vec::from_iter(samples.iter().map(|sample| sample[column]));
        *values.select_nth_unstable(samples.len() / 2).1
    };
    // The first third is the warm-up. Memory may move a little with the allocator's fragments.
    let (_, later) = samples.split_at(samples.len() / 3);
    let (middle, end) = later.split_at(later.len() / 2);
    for (column, (what, slack)) in
        [("resident KiB", 4096), ("threads", 0), ("descriptors", 0)].into_iter().enumerate()
    {
        let before = median(middle, column);
        let after = median(end, column);
        println!("{what}: {before} in the second third, {after} in the last");
        assert!(after <= before + slack, "{what} grew");
    }
}

/// A panic on any thread is a finding, even one that a kernel's caller would catch.
fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort()
    }));
}

fn main() {
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [word, rank] if word == "rank" => {
            abort_on_panic();
            rank::main(rank.parse().unwrap());
        }
        [word] if word == "member" => {
            abort_on_panic();
            println!("out: {}", member::main().unwrap_err());
            std::process::exit(1);
        }
        [minutes] => supervise(Duration::from_secs_f64(minutes.parse::<f64>().unwrap() * 60.0)),
        _ => panic!("usage: soak MINUTES"),
    }
}
