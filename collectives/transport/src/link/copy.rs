//! Copies whose source or target is not in this core's cache.
//!
//! The C library copies a few kilobytes and more with a string instruction. On lines that another core
//! holds, that takes up to twice as long as a loop of vector moves (`rondel bench broadcast`).

use std::hint::black_box;

use rondel_simd::vectorize;

const LINE: usize = 64;

/// Below this size, the C library uses vector moves itself.
const LOOP_BYTES: usize = 2 << 10;

/// A buffer of this size has left the caches by the time that it is full (`rondel bench all-gather`).
const UNCACHED_BYTES: usize = 16 << 20;

/// Copies the next `piece` of a buffer of `whole_len` bytes to its place, usually out of a link.
///
/// # Panics
/// If the lengths differ.
#[inline]
pub fn copy_piece(target: &mut [u8], piece: &[u8], whole_len: usize) {
    if whole_len < UNCACHED_BYTES { copy(target, piece) } else { stream(target, piece) }
}

#[inline]
pub fn copy(target: &mut [u8], source: &[u8]) {
    if source.len() < LOOP_BYTES {
        target.copy_from_slice(source);
    } else {
        // Otherwise the compiler would turn the loop back into that call.
        copy_lines(target, source, |_| black_box(()));
    }
}

/// Copies within this core's cache, and meanwhile fetches as much of `wanted` into it. The copy then
/// costs little, since the fetch takes longer.
pub fn copy_and_prefetch(target: &mut [u8], source: &[u8], wanted: &[u8]) {
    copy_lines(target, source, |line| {
        if let Some(byte) = wanted.get(line * LINE) {
            prefetch(byte);
        }
    });
}

#[inline(never)]
fn copy_lines(target: &mut [u8], source: &[u8], before_line: impl Fn(usize)) {
    let (lines, source_lines) = copy_edges(target, source);
    vectorize(
        #[inline(always)]
        || {
            for (index, (line, source)) in lines.iter_mut().zip(source_lines).enumerate() {
                before_line(index);
                *line = *source;
            }
        },
    );
}

/// Copies to memory, past the caches. The stores are complete before any later one.
#[cfg(target_arch = "x86_64")]
pub fn stream(target: &mut [u8], source: &[u8]) {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    let (lines, source_lines) = copy_edges(target, source);
    for (line, source) in lines.iter_mut().zip(source_lines) {
        let quarters: [__m128i; 4] = bytemuck::cast(*source);
        for (index, quarter) in quarters.into_iter().enumerate() {
            // SAFETY: the address is aligned and inside `line`, and the fence comes before any other
            // use of that.
            unsafe { _mm_stream_si128(line.as_mut_ptr().cast::<__m128i>().add(index), quarter) };
        }
    }
    // SAFETY: every x86-64 processor has SSE.
    unsafe { _mm_sfence() };
}

#[cfg(not(target_arch = "x86_64"))]
pub fn stream(target: &mut [u8], source: &[u8]) {
    copy(target, source);
}

/// Copies what lies around the whole lines of `target`, and returns those with their sources.
#[inline(always)]
fn copy_edges<'a>(
    target: &'a mut [u8],
    source: &'a [u8],
) -> (&'a mut [[u8; LINE]], &'a [[u8; LINE]]) {
    assert_eq!(target.len(), source.len());
    let skipped = (target.as_ptr().addr().wrapping_neg() % LINE).min(target.len());
    let (head, target) = target.split_at_mut(skipped);
    let (lines, tail) = target.as_chunks_mut();
    let (source_lines, source_tail) = source[skipped..].as_chunks();
    head.copy_from_slice(&source[..skipped]);
    tail.copy_from_slice(source_tail);
    (lines, source_lines)
}

#[inline(always)]
fn prefetch(byte: &u8) {
    cfg_select! {
        // SAFETY: every x86-64 processor has SSE.
        target_arch = "x86_64" => unsafe {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T1>(std::ptr::from_ref(byte).cast());
        },
        _ => _ = black_box(byte),
    }
}

#[cfg(all(test, not(rondel_loom)))]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::link::Stores;

    proptest! {
        #[test]
        fn every_way_copies_the_same_bytes(len in 0..40_000usize, skip in 0..LINE, wanted in 0..40_000usize) {
            let source = Vec::from_iter((0..len).map(|index| (index % 251) as u8));
            let check = |way: &dyn Fn(&mut [u8], &[u8])| {
                let mut target = vec![255; skip + len + 1];
                way(&mut target[skip..][..len], &source);
                assert!(target == [&vec![255; skip][..], &source, &[255]].concat());
            };
            check(&copy);
            check(&stream);
            check(&|target, source| copy_and_prefetch(target, source, &vec![0; wanted]));
            check(&|target, source| Stores::default().overwrite(target, source));
        }
    }
}
