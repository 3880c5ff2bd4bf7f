//! Sums a vector over all ranks and checks it. Start it under any launcher, or alone.
//!
//! ```text
//! cargo build --release --example all_reduce
//! rondel launch -n 4 -- target/release/examples/all_reduce [ROUNDS]
//! ```

use std::process::ExitCode;

use rondel_collectives::{Group, ReduceOp, Result};

fn sum(group: &mut Group, rounds: u64) -> Result<()> {
    let rank = group.rank();
    let size = group.size();
    println!("rank {rank} of {size} joined, on {} host(s)", group.hosts());
    for _ in 0..rounds {
        for len in [1, 1 << 20] {
            let mut values = vec![rank as f32; len];
            group.all_reduce(&mut values, ReduceOp::Sum)?;
            assert_eq!(values, vec![(0..size).sum::<usize>() as f32; len]);
        }
    }
    println!("rank {rank} of {size} has the right sum");
    Ok(())
}

fn main() -> ExitCode {
    let rounds =
        std::env::args().nth(1).map_or(1, |text| text.parse().expect("a number of rounds"));
    let result = Group::from_env().and_then(|mut group| {
        sum(&mut group, rounds).inspect_err(|_| {
            for call in group.recent_calls().iter().rev().take(3).rev() {
                eprintln!("{call}");
            }
        })
    });
    result.map_or_else(
        |error| {
            eprintln!("{error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
