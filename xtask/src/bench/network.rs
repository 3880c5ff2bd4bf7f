//! Calls between two hosts of two ranks, on a link that is shaped to 1 Gbit/s.

use anyhow::{Context, Result};

use super::{idle, number, records};
use crate::jobs::Network;
use crate::shell::release_binary;

const BYTES: usize = 32 << 20;
const BITS_PER_SECOND: f64 = 1e9;

/// Each call, with the most that must cross in one direction, as a multiple of its buffer.
const LEAST: [(&str, f64); 5] = [
    ("all-reduce", 1.0),
    ("broadcast", 1.0),
    ("reduce", 1.0),
    ("all-gather", 0.5),
    ("reduce-scatter", 0.5),
];

pub fn main() -> Result<()> {
    if !rustix::process::geteuid().is_root() {
        println!("Not root, so the calls across network namespaces are left out.");
        return Ok(());
    }
    let rondel = release_binary()?;
    let network = Network::new(&rondel, 2)?;
    network.shape(BITS_PER_SECOND)?;
    println!(
        "| 32 MiB, 2 hosts of 2 ranks, 1 Gbit/s | Time | Over the wire's time |\n|---|--:|--:|"
    );
    for (call, least) in LEAST {
        let arguments = format!("bench {call} --json --bytes {BYTES}");
        let said = idle::undisturbed(|| network.run(&[0, 1, 0, 1], &arguments))?;
        let seconds = number(records(&said).first().context("no figure")?, "median_us")? / 1e6;
        let wire = least * 8.0 * BYTES as f64 / BITS_PER_SECOND;
        println!("| {call} | {:.0} ms | {:.2}× |", 1e3 * seconds, seconds / wire);
    }
    println!();
    Ok(())
}
