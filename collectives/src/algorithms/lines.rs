//! Writes to memory that another core has in its cache.
//!
//! A store takes its line from the other core only when its turn comes, so stores wait for one line
//! after another. A prefetch for writing takes many at once
//! (`rondel bench all-reduce --group-buffers`, and `--transport thread`).

use super::pieces::LINE;

/// How far ahead of the stores their lines are claimed.
pub const AHEAD: usize = 1 << 10;

/// Starts to take the lines of `bytes` into this core's cache, for writing.
#[inline(always)]
pub fn claim(bytes: &[u8]) {
    for byte in bytes.iter().step_by(LINE) {
        claim_line(byte);
    }
}

#[inline(always)]
fn claim_line(byte: &u8) {
    cfg_select! {
        // SAFETY: a prefetch changes no memory, and processors that lack this one ignore it.
        target_arch = "x86_64" => unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) byte, options(readonly, nostack, preserves_flags));
        },
        _ => _ = byte,
    }
}
