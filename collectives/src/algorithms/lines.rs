//! Writes to memory that another core has in its cache.
//!
//! A store takes its line from the other core only when its turn comes, so stores wait for one line
//! after another. A prefetch for writing takes many at once
//! (`rondel bench all-reduce --group-buffers`, and `--transport thread`).

use rondel_simd::vectorize;

/// The size of a cache line, and a multiple of every element's.
pub const LINE: usize = 64;
/// How far ahead of the stores their lines are claimed.
pub const AHEAD: usize = 1 << 10;

/// Starts to take the lines of `bytes` into this core's cache, for writing.
#[inline(always)]
pub fn claim(bytes: &[u8]) {
    bytes.iter().step_by(LINE).for_each(claim_line);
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

/// Copies to a `target` that another core has just read.
pub fn copy(target: &mut [u8], source: &[u8]) {
    assert_eq!(target.len(), source.len());
    let (lines, rest) = target.as_chunks_mut::<LINE>();
    let (source_lines, source_rest) = source.as_chunks::<LINE>();
    vectorize(
        #[inline(always)]
        || {
            for (index, line) in source_lines.iter().enumerate() {
                if let Some([ahead, ..]) = lines.get(index + AHEAD / LINE) {
                    claim_line(ahead);
                }
                lines[index] = *line;
            }
        },
    );
    rest.copy_from_slice(source_rest);
}
