//! Where a random op's numbers come from.

use std::hash::{BuildHasher, RandomState as Entropy};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rondel_kernel::RandomState;

use super::philox::Philox;
use super::prelude::*;

/// The numbers of the algorithms that mean Philox here: itself, and "any".
pub(crate) const PHILOX: [i64; 2] = [1, 3];

/// Where a node's numbers come from.
#[derive(Debug)]
pub struct Source {
    seeding: Seeding,
    replica: usize,
}

#[derive(Debug)]
enum Seeding {
    /// Its attributes, and how many blocks earlier runs have set aside.
    Stateful(Philox, Arc<AtomicU64>),
    /// The seeds in an input.
    Seeds(usize),
    /// The key, the counter and the algorithm in inputs 1 to 3.
    Key,
    /// The state in the variable behind input 0, and the algorithm in input 1 if there is one.
    Generator { has_algorithm: bool },
}

impl Source {
    /// That of a node, whose signature shows how it is seeded.
    pub fn new(spec: &KernelSpec) -> Result<Self> {
        let replica = spec.node().replica().unwrap_or(0);
        Ok(Self { seeding: Seeding::new(spec, replica)?, replica })
    }

    /// The generator for one run, which may use `blocks` of it.
    pub fn take(&self, context: &Context, blocks: usize) -> Result<Philox> {
        Ok(self.seeding.take(context, blocks)?.for_replica(self.replica))
    }
}

impl Seeding {
    fn new(spec: &KernelSpec, replica: usize) -> Result<Self> {
        let node = spec.node();
        let inputs = &spec.node().signature().inputs;
        if !node.signature().stateful {
            return Ok(inputs
                .iter()
                .position(|input| input.name == "seed")
                .map_or(Self::Key, Self::Seeds));
        }
        if inputs.first().is_some_and(|input| input.name == "resource") {
            return Ok(Self::Generator { has_algorithm: inputs[1].name == "algorithm" });
        }
        let (key, stream) = match (spec.attr::<i64>("seed")?, spec.attr::<i64>("seed2")?) {
            (0, 0) => (Entropy::new().hash_one(0), Entropy::new().hash_one(1)),
            (seed, seed2) => (seed as u64, seed2 as u64),
        };
        let name = match replica {
            0 => node.name.clone(),
            _ => format!("{}/_replica_{replica}", node.name),
        };
        let drawn = spec.service::<RandomState>().map(|state| state.counter(&name));
        let drawn = drawn.unwrap_or_default();
        Ok(Self::Stateful(Philox { key, counter: u128::from(stream) << 64 }, drawn))
    }

    fn take(&self, context: &Context, blocks: usize) -> Result<Philox> {
        match self {
            Self::Stateful(start, drawn) => Ok(start.skip(drawn.fetch_add(blocks as u64, Relaxed))),
            Self::Seeds(input) => from_seeds(context.input(*input)),
            Self::Generator { has_algorithm } => {
                if *has_algorithm {
                    check_algorithm(context.input(1))?;
                }
                advance_generator(context, blocks as u64)
            }
            Self::Key => {
                check_algorithm(context.input(3))?;
                let &[low, high, ..] = context.input(2).as_slice::<u64>()? else {
                    bail!(InvalidArgument, "the counter must have two elements")
                };
                Ok(Philox {
                    key: context.input(1).item()?,
                    counter: u128::from(low) | u128::from(high) << 64,
                })
            }
        }
    }
}

pub(crate) fn check_algorithm(input: &Tensor) -> Result<()> {
    let algorithm = args::int(input, "the algorithm")?;
    ensure!(
        PHILOX.contains(&algorithm),
        Unimplemented,
        "only Philox is supported, not the algorithm {algorithm}"
    );
    Ok(())
}

pub(crate) fn from_seeds(seeds: &Tensor) -> Result<Philox> {
    args::per_axis(seeds, "the seed", 2).map(|seeds| Philox::from_seeds([seeds[0], seeds[1]]))
}

/// Moves on the generator in the variable behind input 0, and returns it as it was.
pub(crate) fn advance_generator(context: &Context, blocks: u64) -> Result<Philox> {
    let [mut state] = context.lock_variables([0])?;
    let [low, high, key, ..] = state.value_mut()?.as_mut_slice::<i64>()? else {
        bail!(InvalidArgument, "the generator's state must have three elements")
    };
    let counter = u128::from(*low as u64) | u128::from(*high as u64) << 64;
    let before = Philox { key: *key as u64, counter };
    let after = before.skip(blocks).counter;
    *low = after as i64;
    *high = (after >> 64) as i64;
    Ok(before)
}
