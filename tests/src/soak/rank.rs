//! One rank of the soak test. Each line on standard input starts a round.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rondel_collectives::{Algorithm, Group, Join, ReduceOp, Result, Transport};

use crate::steps::Steps;
use crate::{PATIENCE, RANKS, below};

const LENGTHS: [usize; 7] = [0, 1, 3, 257, 5_000, 40_001, 300_000];

/// Makes call number `turn`, and checks its result.
fn call(group: &mut Group, turn: usize) -> Result<()> {
    let len = LENGTHS[turn % LENGTHS.len()];
    let root = turn % RANKS;
    let me = group.rank();
    let values =
        |rank: usize| Vec::from_iter((0..len).map(|index| ((index + turn) % 1000 + rank) as f32));
    let sums = Vec::from_iter(
        values(0).iter().map(|value| value * RANKS as f32 + (RANKS * (RANKS - 1) / 2) as f32),
    );
    group.set_algorithm([Algorithm::Auto, Algorithm::Ring, Algorithm::Reproducible][turn % 3]);
    let mut mine = values(me);
    let expected = match turn % 5 {
        0 => group.all_reduce(&mut mine, ReduceOp::Sum).map(|()| sums)?,
        1 => group.broadcast(&mut mine, root).map(|()| values(root))?,
        2 => {
            mine = vec![0.0; len * RANKS];
            group.all_gather(&values(me), &mut mine)?;
            (0..RANKS).flat_map(values).collect()
        }
        3 => {
            mine = group.start_all_reduce(mine, ReduceOp::Max).wait()?;
            values(RANKS - 1)
        }
        _ => {
            let mut shared = group.alloc::<f32>(len)?;
            shared.copy_from_slice(&mine);
            group.all_reduce(&mut shared, ReduceOp::Sum)?;
            mine = shared.to_vec();
            sums
        }
    };
    assert!(mine == expected, "call {turn} gave rank {me} wrong values");
    Ok(())
}

pub fn main(rank: usize) {
    let steps = Steps::new();
    let mut calls = 0;
    for line in std::io::stdin().lines().map(std::result::Result::unwrap) {
        let Some((address, transport)) = line.split_once(' ') else {
            return println!("did {calls} collective calls, {}", steps.finish());
        };
        let transport = if transport == "tcp" { Transport::Tcp } else { Transport::Auto };
        let mut join = Join::new(rank, RANKS, address).transport(transport).timeout(PATIENCE);
        if rank == 0 {
            println!("listening {}", join.listen().unwrap());
        }
        let mut group = Group::join(join).unwrap();
        let is_over = AtomicBool::new(false);
        let error = std::thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| {
                    while !is_over.load(Relaxed) {
                        steps.act(below(20));
                    }
                });
            }
            let failure = (0..).find_map(|turn| {
                if turn == LENGTHS.len() {
                    println!("running");
                }
                calls += 1;
                call(&mut group, turn).err()
            });
            is_over.store(true, Relaxed);
            failure.expect("the range is endless")
        });
        let culprit = group.handle().culprit();
        drop(group);
        println!("lost {culprit:?}: {error}");
    }
}
