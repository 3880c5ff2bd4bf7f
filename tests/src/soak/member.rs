//! One member of a group that goes on whatever happens to it. `cargo xtask soak` supervises it.
//!
//! Its state is a digest of all results so far, which the members compare at every step. It prints
//! each group that replaces another, so that the supervisor can compare those across all processes.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use rondel_collectives::{Group, ReduceOp, Result};

const LENGTHS: [usize; 5] = [1, 3, 257, 5_000, 40_001];

/// The number of steps, and the digest.
type State = [u64; 2];

/// Returns when somebody waits to be admitted.
fn work(group: &mut Group, state: &mut State) -> Result<()> {
    let mut received = *state;
    group.broadcast(&mut received, 0)?;
    *state = received;
    let (rank, size) = (group.rank(), group.size());
    for turn in 0.. {
        let [step, digest] = *state;
        let mut values = group.alloc::<u64>(LENGTHS[step as usize % LENGTHS.len()])?;
        values.fill(step + rank as u64);
        group.all_reduce(&mut values, ReduceOp::Sum)?;
        let sum: u64 = (0..size as u64).map(|rank| step + rank).sum();
        assert!(values.iter().all(|&value| value == sum), "step {step} has a wrong sum");
        *state = [step + 1, BuildHasherDefault::<DefaultHasher>::new().hash_one((digest, sum))];

        let mut before = [0; 2];
        group.send_recv(state, (rank + 1) % size, &mut before, (rank + size - 1) % size)?;
        assert_eq!(before, *state, "two members differ");
        if turn % 20 == 0 {
            println!("running {size} {step}");
        }
        if group.newcomers()? > 0 {
            break;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

pub fn main() -> Result<()> {
    let mut group = Group::from_env()?;
    let mut state = [0; 2];
    // The same members may form several groups in turn.
    let mut groups_of = HashMap::<_, u32>::new();
    loop {
        _ = work(&mut group, &mut state);
        let before = group.members();
        let count = *groups_of.entry(before.clone()).and_modify(|count| *count += 1).or_default();
        group.regroup()?;
        println!("replaced {before:?} {count} by {:?}", group.members());
    }
}
