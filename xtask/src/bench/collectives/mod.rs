//! The collectives beside Open MPI, MPICH, Intel MPI and Gloo, by the method of
//! `tests/peers/README.md`.

mod peers;
mod plot;
mod turns;

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use self::peers::{Layout, Peer};
use self::turns::{Cores, Program};
use super::Args;
use crate::shell::{release_binary, target};

const SIZES: [(usize, &str); 6] = [
    (8, "8 B"),
    (1 << 10, "1 KiB"),
    (64 << 10, "64 KiB"),
    (1 << 20, "1 MiB"),
    (4 << 20, "4 MiB"),
    (16 << 20, "16 MiB"),
];

/// A figure for each size, unless no turn gave one.
type Figures = [Option<f64>; SIZES.len()];

pub const ALL_REDUCE: &[&str] = &["all-reduce"];
pub const OTHER_CALLS: &[&str] =
    &["broadcast", "reduce", "all-gather", "reduce-scatter", "all-to-all", "ping-pong"];

/// The turns that a round has. They are divided between two states of the cores.
const TURNS_IN_A_ROUND: usize = 4;

/// One call among some programs. Each of rondel's has a label and options.
struct Race {
    call: &'static str,
    layout: Layout,
    entries: &'static [(&'static str, &'static str)],
}

fn races(call: &'static str) -> Vec<Race> {
    let race = |layout, entries| Race { call, layout, entries };
    if !ALL_REDUCE.contains(&call) {
        return vec![race(Layout::SharedMemory, &[("", "--transport shm")])];
    }
    let in_memory = &[
        ("", "--transport shm"),
        (", group buffers", "--transport shm --group-buffers"),
        (", threads", "--transport thread"),
    ];
    vec![
        race(Layout::SharedMemory, in_memory),
        race(Layout::Tcp, &[(", TCP", "--transport tcp")]),
        race(Layout::FourRanks, &[(", 4 processes", "--transport shm --ranks 4")]),
    ]
}

/// Prints the times and the ratios as Markdown, and plots the ratios of an all-reduce.
pub fn main(args: &Args, calls: &[&'static str]) -> Result<()> {
    let rondel = release_binary()?;
    let mut speedups = Vec::new();
    for race in calls.iter().copied().flat_map(races) {
        speedups.extend(race.run(args, &rondel)?);
    }
    if args.no_peers {
        return Ok(());
    }
    print_header("Speed-up over the best peer", &["Geometric mean"]);
    for (label, ratios) in &speedups {
        println!(
            "| {label} | {} | {} |",
            cells(ratios, "×"),
            cells(&[geometric_mean(ratios)], "×")
        );
    }
    if calls == ALL_REDUCE {
        let path = target().join("collectives-speed.svg");
        std::fs::write(&path, plot::speedups(&speedups)?)?;
        println!("\nThe plot is {}", path.display());
    }
    println!();
    Ok(())
}

impl Race {
    /// Prints the times. Returns the speed-ups, with their labels.
    fn run(&self, args: &Args, rondel: &Path) -> Result<Vec<(String, Figures)>> {
        let mut peers = Vec::new();
        for &peer in self.layout.peers() {
            if !(args.no_peers || args.no_gloo && peer == Peer::Gloo) {
                let command = peer.command(self.layout, self.call)?;
                peers.push(Program::new(peer.name().into(), command, None));
            }
        }
        let entry = |&(label, options): &(&str, &str)| {
            let mut command = Command::new(rondel);
            command.args(["bench", self.call, "--json"]).args(options.split(' '));
            Program::new(format!("rondel{label}"), command, Some("--bytes"))
        };
        let mut ours = Vec::from_iter(self.entries.iter().map(entry));

        let states: &[_] = match self.layout {
            Layout::FourRanks => &[(None, "")],
            _ => &[(Some(Cores::Near), ", near"), (Some(Cores::Far), ", far")],
        };
        for _ in 0..TURNS_IN_A_ROUND * usize::from(args.rounds) {
            peers.iter_mut().chain(&mut ours).try_for_each(Program::take_turn)?;
        }

        let mut speedups = Vec::new();
        for &(cores, state) in states {
            if ours.iter().all(|program| program.times(cores).iter().all(Option::is_none)) {
                println!("No turn of {}{state}.\n", self.call);
                continue;
            }
            print_header(&format!("{}{state}, µs", self.call), &[]);
            for program in peers.iter().chain(&ours) {
                println!("| {} | {} |", program.label, cells(&program.times(cores), ""));
            }
            println!();
            for (program, (label, _)) in ours.iter().zip(self.entries) {
                speedups.push((
                    format!("{}{label}{state}", self.call),
                    speedup(program, &peers, cores),
                ));
            }
        }
        Ok(speedups)
    }
}

/// A size has none if any program had no turn in that state.
fn speedup(ours: &Program, peers: &[Program], cores: Option<Cores>) -> Figures {
    std::array::from_fn(|size| {
        let mut times = peers.iter().map(|peer| peer.times(cores)[size]);
        let best = times.try_fold(f64::INFINITY, |best, time| Some(best.min(time?)))?;
        Some(best / ours.times(cores)[size]?)
    })
}

fn geometric_mean(ratios: &Figures) -> Option<f64> {
    let sum: Option<f64> = ratios.iter().map(|ratio| ratio.map(f64::ln)).sum();
    Some((sum? / ratios.len() as f64).exp())
}

fn print_header(title: &str, more: &[&str]) {
    let columns = [&SIZES.map(|(_, label)| label), more].concat();
    println!("| {title} | {} |\n|---{}|", columns.join(" | "), "|--:".repeat(columns.len()));
}

fn cells(figures: &[Option<f64>], unit: &str) -> String {
    let cell = |figure: &Option<f64>| {
        let figure = (*figure)?;
        let decimals = (2.0 - figure.log10().floor()).clamp(0.0, 2.0) as usize;
        Some(format!("{figure:.decimals$}{unit}"))
    };
    Vec::from_iter(figures.iter().map(|figure| cell(figure).unwrap_or("–".into()))).join(" | ")
}
