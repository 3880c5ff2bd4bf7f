//! Keeps other programs' work out of the figures.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

/// The share of one core that other programs may use during a turn.
const TOLERATED: f64 = 0.1;
/// The kernel counts in ticks of 10 ms, and each of the counts may be off by one.
const TICK: f64 = 0.01;
const SLACK: f64 = 3.0 * TICK;
const PAUSE: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_secs(600);

/// Runs `turn`, and runs it again if anything but our own children was busy meanwhile. Only Linux
/// can tell.
pub fn undisturbed<T>(mut turn: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let (result, false) = watch(&mut turn) {
            return result;
        }
        eprintln!("Another program was busy, so that turn does not count.");
        while watch(|| std::thread::sleep(PAUSE)).1 {
            ensure!(start.elapsed() < PATIENCE, "the machine has been busy for {PATIENCE:?}");
        }
        ensure!(start.elapsed() < PATIENCE, "every turn for {PATIENCE:?} was disturbed");
    }
}

/// Also returns whether others were busy.
fn watch<T>(work: impl FnOnce() -> T) -> (T, bool) {
    let start = Instant::now();
    let before = others_seconds();
    let result = work();
    let used = others_seconds().zip(before).map_or(0.0, |(after, before)| after - before);
    (result, used > TOLERATED * start.elapsed().as_secs_f64() + SLACK)
}

/// The processor time of all programs so far, less that of our children that have ended.
fn others_seconds() -> Option<f64> {
    let sum = |text: &str, first: usize, count: usize| {
        text.split_whitespace()
            .skip(first)
            .take(count)
            .map(|ticks| ticks.parse::<f64>().ok())
            .sum::<Option<f64>>()
    };
    let [all, ours] = ["/proc/stat", "/proc/self/stat"].map(std::fs::read_to_string);
    // The fields are user, nice and system; and, after the program's name, cutime and cstime.
    Some((sum(&all.ok()?, 1, 3)? - sum(ours.ok()?.rsplit_once(')')?.1, 13, 2)?) * TICK)
}
