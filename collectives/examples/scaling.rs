//! Prints how each call's steps, bytes and connections grow, for hosts of eight ranks, as a Markdown
//! table.

use rondel_collectives::{Kind, Result, Simulation};

const CALLS: [(&str, Kind); 8] = [
    ("All-reduce", Kind::AllReduce),
    ("Broadcast", Kind::Broadcast),
    ("Reduce", Kind::Reduce),
    ("All-gather", Kind::AllGather),
    ("Reduce-scatter", Kind::ReduceScatter),
    ("Gather", Kind::Gather),
    ("Scatter", Kind::Scatter),
    ("All-to-all", Kind::AllToAll),
];

fn main() -> Result<()> {
    println!(
        "| Call | Buffer | Ranks | Method | Steps | Crossings | Leaving a host | Connections |"
    );
    println!("|---|--:|--:|---|--:|--:|--:|--:|");
    for (name, kind) in CALLS {
        for (label, bytes) in [("4 KiB", 4 << 10), ("16 MiB", 16 << 20)] {
            for size in [32, 1024] {
                let hosts = Vec::from_iter((0..size).map(|rank| rank / 8));
                let cost = Simulation::new(kind, bytes).run(&hosts)?;
                let leaving = cost.bytes_per_host as f64 / bytes as f64;
                println!(
                    "| {name} | {label} | {size} | {} | {} | {} | {leaving:.2}× | {} |",
                    cost.method, cost.steps, cost.crossings, cost.connections
                );
            }
        }
    }
    Ok(())
}
