//! Passing on what the ranks write.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};

/// How long a stream must be silent after the job's end. A rank's children may hold it open for
/// ever.
const SILENCE: Duration = Duration::from_millis(100);
/// Longer lines are broken.
const MAX_LINE: usize = 1 << 20;

/// Copies whole lines, until the stream ends or falls silent after the job is `over`.
pub fn forward(mut from: impl Read + AsFd, mut to: impl Write, label: &str, over: &AtomicBool) {
    let mut chunk = [0; 8192];
    let mut line = Vec::new();
    let mut emit = |line: &mut Vec<u8>| {
        let end = if line.ends_with(b"\n") { "" } else { "\n" };
        to.write_all(&[label.as_bytes(), &std::mem::take(line), end.as_bytes()].concat()).is_ok()
    };
    loop {
        let was_over = over.load(Relaxed);
        let count = match rustix::event::poll(
            &mut [PollFd::new(&from, PollFlags::IN)],
            Timespec::try_from(SILENCE).ok().as_ref(),
        ) {
            Ok(0) if was_over => 0,
            Ok(0) | Err(_) => continue,
            Ok(_) => from.read(&mut chunk).unwrap_or(0),
        };
        for part in chunk[..count].split_inclusive(|&byte| byte == b'\n') {
            line.extend_from_slice(part);
            // If nobody reads our output any more, closing the pipe tells the rank so.
            if (line.ends_with(b"\n") || line.len() >= MAX_LINE) && !emit(&mut line) {
                return;
            }
        }
        if count == 0 {
            let _ = line.is_empty() || emit(&mut line);
            return;
        }
    }
}
