//! Prints how an all-reduce's steps, bytes and connections grow, for hosts of eight ranks, as a
//! Markdown table.

use rondel_collectives::{Algorithm, Result, simulate_all_reduce};

fn main() -> Result<()> {
    println!(
        "| Message | Ranks | Method | Steps | Sent by a rank | Leaving a host | Connections |"
    );
    println!("|---|--:|---|--:|--:|--:|--:|");
    for (label, bytes) in [("1 KiB", 1 << 10), ("1 MiB", 1 << 20), ("64 MiB", 64 << 20)] {
        for hosts in [1, 4, 16, 128] {
            let cost = simulate_all_reduce(hosts, 8, bytes, Algorithm::Auto)?;
            let [rank, host] =
                [cost.bytes_per_rank, cost.bytes_per_host].map(|sent| sent as f64 / bytes as f64);
            println!(
                "| {label} | {} | {} | {} | {rank:.2}× | {host:.2}× | {} |",
                8 * hosts,
                cost.method,
                cost.steps,
                cost.connections
            );
        }
    }
    Ok(())
}
