//! Where in a graph's loops a value belongs. The ids equal TensorFlow's, so that both can run parts
//! of one loop.

use std::fmt;

/// One iteration of one instance of a loop. The default, `0:0`, lies outside all loops.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FrameIter {
    /// The instance of the loop.
    pub frame: u64,
    /// The iteration, from zero.
    pub iteration: u64,
}

impl FrameIter {
    /// The first iteration of the loop `name`, entered from this iteration.
    pub fn enter(self, name: FrameName) -> Self {
        Self { frame: mix(self.frame, mix(self.iteration, name.0)), iteration: 0 }
    }
}

impl fmt::Display for FrameIter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.frame, self.iteration)
    }
}

/// The name of a loop, hashed once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameName(u64);

impl FrameName {
    /// Hashes `name` with MurmurHash64A and TensorFlow's seed.
    pub fn new(name: &str) -> Self {
        const SEED: u64 = 0xDE_CAFC_AFFE;
        const M: u64 = 0xc6a4_a793_5bd1_e995;
        let fold = |x: u64| x ^ (x >> 47);
        let (words, tail) = name.as_bytes().as_chunks();
        let mut hash = SEED ^ (name.len() as u64).wrapping_mul(M);
        for word in words {
            hash = (hash ^ fold(u64::from_le_bytes(*word).wrapping_mul(M)).wrapping_mul(M))
                .wrapping_mul(M);
        }
        if !tail.is_empty() {
            hash = (hash ^ tail.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)))
                .wrapping_mul(M);
        }
        Self(fold(fold(hash).wrapping_mul(M)))
    }
}

fn mix(a: u64, b: u64) -> u64 {
    a ^ b.wrapping_add(0x9e37_79b9_7f4a_7800).wrapping_add(a << 10).wrapping_add(a >> 4)
}
