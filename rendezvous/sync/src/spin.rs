use std::time::{Duration, Instant};

/// Polls between two readings of the clock; about a microsecond's worth.
const POLLS_PER_ROUND: u32 = 32;

/// Rounds before the spinner starts to offer its core, which the thread that it waits for may need.
const ROUNDS_BEFORE_YIELDING: u32 = 4;

/// Polls `ready` for about `budget`, and returns whether it came true. The caller sleeps if it did
/// not.
///
/// Waking a sleeping thread costs tens of microseconds, so a short spin first pays when the answer
/// is near. Under loom it polls once, which leaves the sleeping path to be checked.
#[inline]
pub fn spin_until(budget: Duration, mut ready: impl FnMut() -> bool) -> bool {
    if ready() {
        return true;
    }
    if cfg!(rondel_loom) {
        return false;
    }
    let mut start = None;
    for round in 0.. {
        for _ in 0..POLLS_PER_ROUND {
            std::hint::spin_loop();
            if ready() {
                return true;
            }
        }
        if start.get_or_insert_with(Instant::now).elapsed() >= budget {
            break;
        }
        if round >= ROUNDS_BEFORE_YIELDING {
            std::thread::yield_now();
        }
    }
    false
}
