//! Choosing how to overwrite memory that another core has read.
//!
//! A line that the other core has read can be overwritten in two ways. A *cached* store first takes
//! the line back. A *streaming* store sends it to memory, from where the other core then reads it.
//! Between cores that share a cache, the first is faster. Between chiplets or sockets it is five
//! times slower, and a virtual machine's cores move from one state to the other as it runs. So now and
//! then a copy tries both, and the faster is used. The bytes are the same either way.

use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::{Duration, Instant};

use super::copy::{copy, stream};

/// Below this size, the wait for memory costs more than streaming saves.
const STREAMED_BYTES: usize = 4 << 10;

/// The most that each way copies in a trial.
const TRIAL_BYTES: usize = 8 << 10;

/// One copy in this many is a trial.
const TRIAL_EVERY: u32 = 8;

/// Streaming also slows the reader, so it must be this much faster for the writer.
const WORTH_STREAMING: f32 = 1.5;

/// The most that one trial counts for, since an interrupt can spoil it.
const MAX_RATIO: f32 = 4.0;

/// The weight of the latest trial.
const WEIGHT: f32 = 0.25;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Cached,
    Streaming,
}

/// Overwrites memory that another core has read, with the kind of store that has lately been faster.
#[derive(Debug, Default)]
pub struct Stores {
    /// A moving average of the time of cached stores over that of streaming ones.
    ratio: f32,
    copies_until_trial: u32,
}

impl Stores {
    /// Copies `source` to `target`. The stores are complete before any later one.
    #[inline]
    pub fn overwrite(&mut self, target: &mut [u8], source: &[u8]) {
        if source.len() < STREAMED_BYTES || !cfg!(target_arch = "x86_64") {
            return target.copy_from_slice(source);
        }
        let done = match self.copies_until_trial.checked_sub(1) {
            Some(left) => {
                self.copies_until_trial = left;
                0
            }
            None => self.hold_trial(target, source),
        };
        copy_as(self.kind(), &mut target[done..], &source[done..]);
    }

    /// Copies the first bytes in both ways. Returns how many.
    #[cold]
    fn hold_trial(&mut self, target: &mut [u8], source: &[u8]) -> usize {
        let len = TRIAL_BYTES.min(source.len() / 2);
        let mut time = |kind, offset: usize| -> Duration {
            let start = Instant::now();
            copy_as(kind, &mut target[offset..][..len], &source[offset..][..len]);
            fence(SeqCst);
            start.elapsed()
        };
        // The cached stores come second, since the processor prefetches beyond them.
        let streaming = time(Kind::Streaming, 0);
        let cached = time(Kind::Cached, len);
        self.note(cached.div_duration_f32(streaming));
        2 * len
    }

    fn note(&mut self, ratio: f32) {
        self.ratio += WEIGHT * (ratio.min(MAX_RATIO) - self.ratio);
        self.copies_until_trial = TRIAL_EVERY - 1;
    }

    fn kind(&self) -> Kind {
        if self.ratio > WORTH_STREAMING { Kind::Streaming } else { Kind::Cached }
    }
}

fn copy_as(kind: Kind, target: &mut [u8], source: &[u8]) {
    match kind {
        Kind::Cached => copy(target, source),
        Kind::Streaming => stream(target, source),
    }
}

#[cfg(all(test, not(rondel_loom)))]
mod tests {
    use super::*;

    #[test]
    fn the_choice_follows_the_cores_but_no_single_odd_trial() {
        let mut stores = Stores::default();
        let mut after = |ratios: &[f32]| {
            for &ratio in ratios {
                stores.note(ratio);
            }
            stores.kind()
        };
        assert_eq!(after(&[0.6; 20]), Kind::Cached);
        assert_eq!(after(&[f32::INFINITY]), Kind::Cached);
        assert_eq!(after(&[3.0; 3]), Kind::Streaming);
        assert_eq!(after(&[0.0, f32::NAN]), Kind::Streaming);
        assert_eq!(after(&[0.6; 5]), Kind::Cached);
    }
}
