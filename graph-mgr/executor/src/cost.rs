//! How long kernels take, which decides where they run. All costs are in nanoseconds.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

/// The work that is worth handing to a spinning thread. Tuned on `train-digits` and `ping-pong-1k`.
pub const LONG: u32 = 3_000;

/// From here on, a single kernel is worth running away from its partition, whose cache it leaves
/// behind.
const OFFLOAD: u32 = 40_000;

/// What a node counts for on top of its kernel.
pub const NODE_OVERHEAD: u32 = 10;

/// Transfers are not timed, since that would count the wake-ups that they cause as work to share.
const UNTIMED: u32 = 30;

/// A kernel counts as long until it has run.
const UNMEASURED: u32 = u32::MAX;

/// The last measured time of a node's kernel. It only steers scheduling, so any value is safe, and
/// loom need not see it.
pub struct Cost(AtomicU32);

impl Cost {
    pub fn unmeasured() -> Self {
        Self(AtomicU32::new(UNMEASURED))
    }

    pub fn untimed() -> Self {
        Self(AtomicU32::new(UNTIMED))
    }

    #[inline(always)]
    pub fn get(&self) -> u32 {
        self.0.load(Relaxed)
    }

    pub fn is_worth_offloading(&self) -> bool {
        (OFFLOAD..UNMEASURED).contains(&self.get())
    }

    /// Steps on other threads read this cache line, so only a real change is written.
    pub fn update(&self, measured: Duration) {
        let cost = nanoseconds(measured);
        if self.get().abs_diff(cost) > cost / 4 + 100 {
            self.0.store(cost, Relaxed);
        }
    }
}

#[cfg(not(rondel_loom))]
fn nanoseconds(measured: Duration) -> u32 {
    measured.as_nanos().min(u128::from(UNMEASURED - 1)) as u32
}

/// loom needs a schedule that repeats, so there a model says what kernels take.
#[cfg(rondel_loom)]
fn nanoseconds(_: Duration) -> u32 {
    if MODEL_HAS_LONG_KERNELS.get() { OFFLOAD } else { UNTIMED }
}

#[cfg(rondel_loom)]
std::thread_local! {
    /// All the threads of a model run on the thread of its test.
    pub static MODEL_HAS_LONG_KERNELS: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}
