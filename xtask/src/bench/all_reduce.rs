//! All-reduce beside Open MPI, MPICH and Gloo, by the method of `tests/peers/README.md`.

use std::fmt::Write;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use super::{Args, idle, median, number, plot, records};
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
    /// The index of the first size that counts in its geometric mean.
    first_size: usize,
}

/// Each race's title, and the ways in which rondel runs it.
const RACES: [(&str, &[Entry]); 3] = [
    (
        "2 ranks, shared memory",
        &[
            Entry { label: "2 processes", options: "--transport shm", first_size: 0 },
            Entry {
                label: "2 processes, group buffers",
                options: "--transport shm --group-buffers",
                first_size: 2,
            },
            Entry { label: "2 threads", options: "--transport thread", first_size: 2 },
        ],
    ),
    (
        "2 ranks, TCP",
        &[Entry { label: "2 processes, TCP", options: "--transport tcp", first_size: 0 }],
    ),
    (
        "4 ranks, shared memory",
        &[Entry { label: "4 processes", options: "--transport shm --ranks 4", first_size: 0 }],
    ),
];

/// Builds the peer's program against an MPI, with the system's compiler.
fn compile(package: &str, wrapper_variable: &str) -> Result<PathBuf> {
    let prefix = conda::prefix(package)?;
    let source = root().join("tests/peers/mpi_allreduce.c");
    let program = prefix.join("mpi_allreduce");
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
    let open_mpi_program = compile(conda::OPEN_MPI, "OMPI_CC")?;
    let mpich_program = compile(conda::MPICH, "MPICH_CC")?;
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
        over_tcp.insert(0, ("Gloo", gloo));
    }
    // MPICH's ranks spin, so it is not run with more of them than cores.
    Ok([
        vec![("MPICH", mpich), open_mpi("--mca btl self,sm -n 2")?],
        over_tcp,
        vec![open_mpi("--mca btl self,sm --oversubscribe -n 4")?],
    ])
}

/// Runs a program on some of the sizes. MPI's and Gloo's take a list, and rondel takes each after
/// `--bytes`.
fn measure((_, template): &Program, sizes: Range<usize>, flag: Option<&str>) -> Result<Vec<f64>> {
    let mut command = Command::new(template.get_program());
    command.args(template.get_args());
    for (bytes, _) in &SIZES[sizes.clone()] {
        _ = command.args(flag).arg(bytes.to_string());
    }
    let output = idle::undisturbed(|| command.read())?;
    let times = records(&output)
        .iter()
        .map(|record| number(record, "median_us"))
        .collect::<Result<Vec<_>>>()?;
    ensure!(times.len() == sizes.len(), "{command:?} did not give a figure for each size");
    Ok(times)
}

/// Lets the programs take turns. Returns, for each size and round, each program's time.
fn race(
    programs: &[Program],
    peer_count: usize,
    plan: &[(Range<usize>, usize)],
) -> Result<Vec<Vec<Vec<f64>>>> {
    let mut times = vec![Vec::new(); SIZES.len()];
    for sizes in plan.iter().flat_map(|(sizes, rounds)| std::iter::repeat_n(sizes, *rounds)) {
        let run = |(index, program)| {
            measure(program, sizes.clone(), (index >= peer_count).then_some("--bytes"))
        };
        let round = programs.iter().enumerate().map(run).collect::<Result<Vec<_>>>()?;
        for size in sizes.clone() {
            times[size].push(round.iter().map(|figures| figures[size - sizes.start]).collect());
        }
    }
    Ok(times)
}

fn cells(figures: Figures, unit: &str) -> String {
    let decimals = |figure: f64| (2.0 - figure.log10().floor()).clamp(0.0, 2.0) as usize;
    figures.map(|figure| format!("{figure:.0$}{unit}", decimals(figure))).join(" | ")
}

/// Prints the times and the ratios as Markdown, and plots the ratios.
pub fn main(args: &Args) -> Result<()> {
    let rondel = release_binary()?;
    let peers = if args.no_peers { Default::default() } else { peers(!args.no_gloo)? };
    let rounds = usize::from(args.rounds);
    let header = SIZES.map(|(_, label)| label).join(" | ");
    let mut speedups = Vec::new();
    let mut summary = format!(
        "| Speed-up over the best peer | {header} | Geometric mean |\n|---{}|\n",
        "|--:".repeat(SIZES.len() + 1)
    );
    for (number, ((title, ours), mut programs)) in RACES.into_iter().zip(peers).enumerate() {
        let peer_count = programs.len();
        for Entry { label, options, .. } in ours {
            let mut command = Command::new(&rondel);
            command.args(["bench", "all-reduce", "--json"]).args(options.split(' '));
            programs.push((label, command));
        }
        // Small messages in shared memory cost a few cache misses, whose price a virtual machine
        // changes by the second. So they get more and shorter turns.
        let plan = if number == 0 {
            vec![(0..4, 5 * rounds), (4..SIZES.len(), rounds)]
        } else {
            vec![(0..SIZES.len(), rounds)]
        };
        let times = race(&programs, peer_count, &plan)?;
        let median = |figure: &dyn Fn(&[f64]) -> f64| -> Figures {
            std::array::from_fn(|size| {
                median(times[size].iter().map(|round| figure(round))).unwrap_or(f64::NAN)
            })
        };

        println!("| {title}, µs | {header} |\n|---{}|", "|--:".repeat(SIZES.len()));
        for (index, (label, _)) in programs.iter().enumerate() {
            let owner = if index < peer_count { "" } else { "rondel, " };
            println!("| {owner}{label} | {} |", cells(median(&|round| round[index]), ""));
        }
        println!();
        for (index, &Entry { label, first_size: first, .. }) in
            (peer_count..).zip(ours).filter(|_| peer_count > 0)
        {
            let ratios = median(&|round| {
                round[..peer_count].iter().copied().fold(f64::MAX, f64::min) / round[index]
            });
            let mean = (ratios[first..].iter().map(|ratio| ratio.ln()).sum::<f64>()
                / (SIZES.len() - first) as f64)
                .exp();
            let from = if first == 0 { String::new() } else { format!(" from {}", SIZES[first].1) };
            writeln!(summary, "| {label} | {} | {mean:.2}×{from} |", cells(ratios, "×"))?;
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
