//! The product itself.
//!
//! The right operand is taken a *panel* at a time: up to [`DEPTH`] rows, a few vectors wide, copied
//! to the stack so that it is dense and stays in the cache. The left operand's rows pass over the
//! panel several at a time, and their *tile* of the output is summed in registers. The left operand
//! is read by single elements, so it is never copied.

use std::mem::MaybeUninit;

use rondel_simd::Simd;

use crate::vector::Vector;
use crate::{Matrix, MatrixMut};

/// The rows of a panel. Tuned on the products of ResNet50: `cargo xtask bench models`.
const DEPTH: usize = 256;
/// The most vectors in a row of a panel.
const WIDEST: usize = 4;
/// A right operand whose panel spans at most this many bytes stays in the first cache where it is.
const NEAR_BYTES: usize = 32 << 10;

/// A right operand of more bytes than this may not be in the second cache, so its panels are
/// fetched ahead.
const FAR_BYTES: usize = 256 << 10;
/// The bytes in a cache line.
const LINE: usize = 64;

/// Seals [`Float`](crate::Float), and has the kernels compiled once, in this crate.
pub trait Dispatch: Sized {
    fn multiply(
        simd: Simd,
        output: &mut MatrixMut<Self>,
        a: Matrix<Self>,
        b: Matrix<Self>,
        accumulate: bool,
    );
}

macro_rules! dispatch {
    ($($type:ty: $baseline:ty, $avx2:ident, $avx512:ident;)*) => {$(
        impl Dispatch for $type {
            fn multiply(simd: Simd, output: &mut MatrixMut<Self>, a: Matrix<Self>, b: Matrix<Self>, accumulate: bool) {
                assert_eq!([output.rows, a.columns, output.columns], [a.rows, b.rows, b.columns]);
                if a.rows == 0 || b.columns == 0 || a.columns == 0 && accumulate {
                    return;
                }
                if a.columns == 0 {
                    return (0..a.rows).for_each(|row| output.row(row).fill(0.0));
                }
                match simd.instruction_set() {
                    #[cfg(target_arch = "x86_64")]
                    // SAFETY: the sizes agree and are not zero, and `simd` proves that the
                    // processor has the instruction set.
                    rondel_simd::InstructionSet::Avx512 => unsafe {
                        with_avx512::<std::arch::x86_64::$avx512>(output, a, b, accumulate)
                    },
                    #[cfg(target_arch = "x86_64")]
                    // SAFETY: as above.
                    rondel_simd::InstructionSet::Avx2 => unsafe {
                        with_avx2::<std::arch::x86_64::$avx2>(output, a, b, accumulate)
                    },
                    // SAFETY: as above; arrays need no instruction set.
                    _ => unsafe { with_baseline::<$baseline>(output, a, b, accumulate) },
                }
            }
        }
    )*};
}

dispatch! {
    f32: [f32; 4], __m256, __m512;
    f64: [f64; 2], __m256d, __m512d;
}

/// Defines the product for an instruction set, given the rows of a tile for each width of a panel,
/// widest first. A tile's sums, a row of the panel and one factor must fit the registers.
macro_rules! level {
    ($(#[$feature:meta])? $name:ident: $widest:literal => $tallest:literal $(, $vectors:literal => $rows:literal)*) => {
        /// Requires `V`'s instruction set, and sizes that agree and are not zero.
        $(#[$feature])?
        unsafe fn $name<V: Vector>(output: &mut MatrixMut<V::Lane>, a: Matrix<V::Lane>, b: Matrix<V::Lane>, accumulate: bool) {
            /// Out of line, so that its loop has the registers to itself.
            #[inline(never)]
            $(#[$feature])?
            unsafe fn tiles<V: Vector, const ROWS: usize, const VECTORS: usize>(pass: &Pass<V>, first: usize, end: usize) {
                for (index, row) in (first..end).step_by(ROWS).enumerate() {
                    // SAFETY: passed on from the caller.
                    unsafe {
                        match if ROWS > 1 && VECTORS == $widest { pass.strip(index) } else { None } {
                            Some(strip) => pass.tile::<ROWS, VECTORS, true>(row, end, strip),
                            None => pass.tile::<ROWS, VECTORS, false>(row, end, (pass.panel, 0)),
                        }
                    }
                }
            }

            let mut room = [const { MaybeUninit::<V>::uninit() }; DEPTH * WIDEST];
            let width = $widest * V::LANES;
            let is_far = b.rows * b.columns * size_of::<V::Lane>() > FAR_BYTES;
            let panel_at = |step: usize, column: usize| {
                b.slice_rows(step.min(b.rows)..b.rows.min(step + DEPTH)).slice_columns(column..b.columns.min(column + width))
            };
            for step in (0..b.rows).step_by(DEPTH) {
                let a = a.slice_columns(step..b.rows.min(step + DEPTH));
                for column in (0..b.columns).step_by(width) {
                    let next = match column + width < b.columns {
                        true if is_far => panel_at(step, column + width),
                        false if is_far => panel_at(step + DEPTH, 0),
                        _ => Matrix::new(&[], 0, 0),
                    };
                    let b = panel_at(step, column);
                    // SAFETY: the instruction set is the caller's. `b` is a panel that is not
                    // empty, `a` has a column for each of its rows, and the output has `a`'s rows,
                    // with `b`'s columns from `column` on.
                    unsafe {
                        let (panel, panel_stride) = panel::<V>(b, a.rows <= $tallest, &mut room);
                        let pass = Pass::<V> {
                            a,
                            panel,
                            panel_stride,
                            output: output.start.add(column),
                            output_stride: output.stride,
                            columns: b.columns,
                            accumulate: accumulate || step > 0,
                            next,
                        };
                        match b.columns.div_ceil(V::LANES) {
                            $($vectors => tiles::<V, $rows, $vectors>(&pass, 0, a.rows),)*
                            _ => {
                                // One or two rows take less time alone than in a tile that repeats
                                // them.
                                let tiled = a.rows - if a.rows % $tallest <= 2 { a.rows % $tallest } else { 0 };
                                tiles::<V, $tallest, $widest>(&pass, 0, tiled);
                                tiles::<V, 1, $widest>(&pass, tiled, a.rows);
                            }
                        }
                    }
                }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
level!(#[target_feature(enable = "avx512f")] with_avx512: 4 => 6, 3 => 8, 2 => 8, 1 => 8);
#[cfg(target_arch = "x86_64")]
level!(#[target_feature(enable = "avx2,fma")] with_avx2: 2 => 6, 1 => 8);
#[cfg(target_arch = "aarch64")]
level!(with_baseline: 4 => 5, 3 => 6, 2 => 8, 1 => 8);
#[cfg(not(target_arch = "aarch64"))]
level!(with_baseline: 2 => 4, 1 => 8);

/// Where a panel's rows can be read as whole vectors, and their stride. It is copied to `room`
/// unless it can be read in place, and is either near or read only `once`.
///
/// Requires `V`'s instruction set, and a panel that is not empty and fits the room.
#[inline(always)]
unsafe fn panel<V: Vector>(
    b: Matrix<V::Lane>,
    once: bool,
    room: &mut [MaybeUninit<V>; DEPTH * WIDEST],
) -> (*const V::Lane, usize) {
    let [down, along] = b.strides;
    let vectors = b.columns.div_ceil(V::LANES);
    let lanes = V::LANES;
    let from = b.data.as_ptr();
    let to = room.as_mut_ptr().cast::<V>();
    if along == 1
        && b.columns == vectors * lanes
        && (once || b.rows * down * size_of::<V::Lane>() <= NEAR_BYTES)
    {
        return (from, down);
    }
    // SAFETY: each load takes only elements of `b`, along the axis whose stride is 1. Each store is
    // of one of `vectors` vectors in one of `DEPTH` rows: that is a multiple of the lanes, so the
    // rounding up stays within it.
    unsafe {
        if along == 1 {
            for row in 0..b.rows {
                for at in 0..vectors - 1 {
                    to.add(row * vectors + at).write(V::load(from.add(row * down + at * lanes)));
                }
                let last = (vectors - 1) * lanes;
                to.add(row * vectors + vectors - 1)
                    .write(V::load_first(from.add(row * down + last), b.columns - last));
            }
        } else {
            for (at, column) in (0..b.columns).step_by(lanes).enumerate() {
                for row in (0..b.rows).step_by(lanes) {
                    // Interleaving its halves, once for each bit of a lane's number, transposes a
                    // square.
                    let mut square = [V::splat(V::Lane::default()); 16];
                    for (lane, vector) in square[..lanes].iter_mut().enumerate() {
                        let column = (column + lane).min(b.columns - 1);
                        *vector =
                            V::load_first(from.add(column * along + row), lanes.min(b.rows - row));
                    }
                    for _ in 0..lanes.ilog2() {
                        let halves = square;
                        for pair in 0..lanes / 2 {
                            [square[2 * pair], square[2 * pair + 1]] =
                                halves[pair].interleave(halves[pair + lanes / 2]);
                        }
                    }
                    for (lane, &vector) in square[..lanes].iter().enumerate() {
                        to.add((row + lane) * vectors + at).write(vector);
                    }
                }
            }
        }
    }
    (to.cast(), vectors * lanes)
}

/// The rows of `a` passing over one panel.
struct Pass<'a, V: Vector> {
    a: Matrix<'a, V::Lane>,
    /// A row of whole vectors for each column of `a`.
    panel: *const V::Lane,
    panel_stride: usize,
    /// A row of `columns` elements for each row of `a`.
    output: *mut V::Lane,
    output_stride: usize,
    columns: usize,
    accumulate: bool,
    /// The next panel if it is to be fetched ahead, and otherwise empty.
    next: Matrix<'a, V::Lane>,
}

impl<V: Vector> Pass<'_, V> {
    /// The strip of the next panel, a cache line wide, that a tile fetches as it goes: its start
    /// and its stride in bytes.
    #[inline(always)]
    fn strip(&self, tile: usize) -> Option<(*const V::Lane, usize)> {
        let next = self.next;
        let size = size_of::<V::Lane>();
        if next.rows == 0 {
            return None;
        }
        let next = if next.strides[1] == 1 { next } else { next.transposed() };
        let across = (next.columns * size).div_ceil(LINE).max(1);
        let row = tile / across * (DEPTH / 2);
        let column = tile % across * (LINE / size);
        (row < next.rows).then(|| {
            (
                next.data.as_ptr().wrapping_add(row * next.strides[0] + column),
                next.strides[0] * size,
            )
        })
    }

    /// Computes the rows from `first` on, but none from `end` on. With `FETCH`, it also fetches a
    /// [strip](Self::strip).
    ///
    /// Requires `V`'s instruction set, `first < end <= a.rows`, and that `columns` reaches into the
    /// last of `VECTORS`.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // Constant ranges unroll, which keeps the arrays in registers.
    unsafe fn tile<const ROWS: usize, const VECTORS: usize, const FETCH: bool>(
        &self,
        first: usize,
        end: usize,
        (mut ahead, stride): (*const V::Lane, usize),
    ) {
        let [down, along] = self.a.strides;
        // SAFETY: a short tile reads its last row again and does not store the surplus, so all
        // accesses are to rows below `end`. Those to the panel and to the output stay within what
        // the fields promise.
        unsafe {
            let mut rows = [self.a.data.as_ptr(); ROWS];
            for row in 0..ROWS {
                rows[row] = rows[row].add((first + row).min(end - 1) * down);
            }
            let zero = V::splat(V::Lane::default());
            let mut sums = [[zero; VECTORS]; ROWS];
            let mut advance = 0;
            for step in 0..self.a.columns {
                if FETCH {
                    // A new line in every other step is the pace of memory.
                    fetch(ahead.cast());
                    ahead = ahead.wrapping_byte_add(advance);
                    advance ^= stride;
                }
                let mut b = [zero; VECTORS];
                for at in 0..VECTORS {
                    b[at] = V::load(self.panel.add(step * self.panel_stride + at * V::LANES));
                }
                for row in 0..ROWS {
                    let factor = V::splat(*rows[row].add(step * along));
                    for at in 0..VECTORS {
                        sums[row][at] = factor.mul_add(b[at], sums[row][at]);
                    }
                }
            }
            let last = self.columns - (VECTORS - 1) * V::LANES;
            // The compiler would not unroll a loop this long, and would then keep the sums in
            // memory.
            macro_rules! store {
                ($($row:literal)*) => {$(
                    if let Some(sums) = sums.get($row).filter(|_| first + $row < end) {
                        let to = self.output.add((first + $row) * self.output_stride);
                        for at in 0..VECTORS - 1 {
                            let to = to.add(at * V::LANES);
                            (if self.accumulate { sums[at].add(V::load(to)) } else { sums[at] }).store(to);
                        }
                        let to = to.add((VECTORS - 1) * V::LANES);
                        let sum = sums[VECTORS - 1];
                        match (last == V::LANES, self.accumulate) {
                            (true, false) => sum.store(to),
                            (true, true) => sum.add(V::load(to)).store(to),
                            (false, false) => sum.store_first(to, last),
                            (false, true) => sum.add(V::load_first(to, last)).store_first(to, last),
                        }
                    }
                )*};
            }
            const { assert!(ROWS <= 8) };
            store!(0 1 2 3 4 5 6 7);
        }
    }
}

#[inline(always)]
fn fetch(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every such processor has SSE, and a prefetch takes any address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
    }
}
