//! All-reduce beside Open MPI, MPICH and Gloo, by the method of `tests/peers/README.md`.

use std::fmt::Write;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use super::{Args, median, number, plot, records};
use crate::conda;
use crate::shell::{Run, release_binary, root, target};

pub const SIZES: [(usize, &str); 6] = [
    (8, "8 B"),
    (1 << 10, "1 KiB"),
    (64 << 10, "64 KiB"),
    (1 << 20, "1 MiB"),
    (16 << 20, "16 MiB"),
    (128 << 20, "128 MiB"),
];

/// A figure for each size.
pub type Figures = [f64; SIZES.len()];

/// A label and a command.
type Program = (&'static str, Command);

struct Entry {
    label: &'static str,
    options: &'static str,
    /// The geometric mean that it should reach, and the first size that counts.
    target: (f64, usize),
}

/// Each race's title, and the ways in which rondel runs it.
const RACES: [(&str, &[Entry]); 3] = [
    (
        "2 ranks, shared memory",
        &[
            Entry { label: "2 processes", options: "--transport shm", target: (1.5, 0) },
            Entry { label: "2 processes, group buffers", options: "--transport shm --group-buffers", target: (2.5, 2) },
            Entry { label: "2 threads", options: "--transport thread", target: (2.5, 2) },
        ],
    ),
    ("2 ranks, TCP", &[Entry { label: "2 processes, TCP", options: "--transport tcp", target: (1.2, 0) }]),
    (
        "4 ranks, shared memory",
        &[Entry { label: "4 processes", options: "--transport shm --ranks 4", target: (1.5, 0) }],
    ),
];

/// Builds the peer's program against an MPI, with the system's compiler.
fn compile(package: &str, wrapper_variable: &str) -> Result<PathBuf> {
    let prefix = conda::prefix(package)?;
    let (source, program) = (root().join("tests/peers/mpi_allreduce.c"), prefix.join("mpi_allreduce"));
    Command::new(prefix.join("bin/mpicc"))
        .env(wrapper_variable, "cc")
        .args(["-O2", &format!("-Wl,-rpath,{}", prefix.join("lib").display())])
        .arg(source)
        .arg("-o")
        .arg(&program)
        .run()?;
    Ok(program)
}

/// The peers of each race.
fn peers(with_gloo: bool) -> Result<[Vec<Program>; 3]> {
    let (open_mpi_program, mpich_program) = (compile(conda::OPEN_MPI, "OMPI_CC")?, compile(conda::MPICH, "MPICH_CC")?);
    let open_mpi = |options: &str| -> Result<_> {
        let mut command = conda::open_mpi()?;
        command.args(["--mca", "pml", "ob1"]).args(options.split(' ')).arg(&open_mpi_program);
        Ok(("Open MPI", command))
    };
    let mut mpich = Command::new(conda::prefix(conda::MPICH)?.join("bin/mpiexec"));
    mpich.args(["-bind-to", "core", "-n", "2"]).arg(mpich_program);
    let mut over_tcp = vec![open_mpi("--mca btl self,tcp --mca btl_tcp_if_include lo -n 2")?];
    if with_gloo {
        let mut gloo = Command::new(conda::prefix(conda::TORCH)?.join("bin/python"));
        gloo.arg(root().join("tests/peers/torch_allreduce.py")).args(["gloo", "2"]);
        over_tcp.push(("Gloo", gloo));
    }
    // MPICH's ranks spin, so it is not run with more of them than cores.
    Ok([
        vec![open_mpi("--mca btl self,sm -n 2")?, ("MPICH", mpich)],
        over_tcp,
        vec![open_mpi("--mca btl self,sm --oversubscribe -n 4")?],
    ])
}

fn measure(command: &mut Command) -> Result<Figures> {
    let times =
        records(&command.read()?).iter().map(|record| number(record, "median_us")).collect::<Result<Vec<_>>>()?;
    times.try_into().ok().with_context(|| format!("{command:?} did not give a figure for each size"))
}

fn cells(figures: Figures, unit: &str) -> String {
    let decimals = |figure: f64| (2.0 - figure.log10().floor()).clamp(0.0, 2.0) as usize;
    figures.map(|figure| format!("{figure:.0$}{unit}", decimals(figure))).join(" | ")
}

/// Prints the times and the ratios as Markdown, and plots the ratios.
pub fn main(args: &Args) -> Result<()> {
    let (rondel, peers) = (release_binary()?, if args.no_peers { Default::default() } else { peers(!args.no_gloo)? });
    let median = |figure: &dyn Fn(usize, usize) -> f64| -> Figures {
        std::array::from_fn(|size| median((0..args.rounds.into()).map(|round| figure(round, size))).unwrap_or(f64::NAN))
    };
    let (sizes, header) = (SIZES.map(|(bytes, _)| bytes.to_string()), SIZES.map(|(_, label)| label).join(" | "));
    let mut speedups = Vec::new();
    let mut summary = format!(
        "| Speed-up over the best peer | {header} | Geometric mean | Target |\n|---{}|\n",
        "|--:".repeat(SIZES.len() + 2)
    );
    for ((title, ours), mut peers) in RACES.into_iter().zip(peers) {
        peers.iter_mut().for_each(|(_, command)| _ = command.args(&sizes));
        let peer_count = peers.len();
        let mut programs = peers;
        for Entry { label, options, .. } in ours {
            let mut command = Command::new(&rondel);
            command.args(["bench", "all-reduce", "--json", "--bytes", &sizes.join(",")]).args(options.split(' '));
            programs.push((label, command));
        }
        let round = |_| programs.iter_mut().map(|(_, command)| measure(command)).collect::<Result<Vec<_>>>();
        let times = (0..args.rounds).map(round).collect::<Result<Vec<_>>>()?;

        println!("| {title}, µs | {header} |\n|---{}|", "|--:".repeat(SIZES.len()));
        for (index, (label, _)) in programs.iter().enumerate() {
            let owner = if index < peer_count { "" } else { "rondel, " };
            println!("| {owner}{label} | {} |", cells(median(&|round, size| times[round][index][size]), ""));
        }
        println!();
        for (index, &Entry { label, target: (target, first), .. }) in
            (peer_count..).zip(ours).filter(|_| peer_count > 0)
        {
            let best = |round: usize, size: usize| {
                times[round][..peer_count].iter().map(|peer| peer[size]).fold(f64::MAX, f64::min)
            };
            let ratios = median(&|round, size| best(round, size) / times[round][index][size]);
            let mean =
                (ratios[first..].iter().map(|ratio| ratio.ln()).sum::<f64>() / (SIZES.len() - first) as f64).exp();
            let from = if first == 0 { String::new() } else { format!(" from {}", SIZES[first].1) };
            writeln!(summary, "| {label} | {} | {mean:.2}×{from} | {target}× |", cells(ratios, "×"))?;
            speedups.push((label, ratios));
        }
    }
    if speedups.is_empty() {
        return Ok(());
    }
    let path = target().join("collectives-speed.svg");
    std::fs::write(&path, plot::speedups(&speedups)?)?;
    println!("{summary}\nThe plot is {}", path.display());
    Ok(())
}
