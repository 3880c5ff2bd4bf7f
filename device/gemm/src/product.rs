//! The product itself.
//!
//! The left operand's rows pass over a panel of the right one several at a time, and their tile of
//! the output is summed in registers. Meanwhile the next panel is fetched.

use std::mem::MaybeUninit;
use std::ops::Range;

use rondel_simd::Simd;

use crate::tile::{LINE, Step, Strip, TALLEST, Tile, fetch, tiled, unrolled};
use crate::vector::Vector;
use crate::{Float, Left, Matrix, MatrixMut, Right, panel};

/// The most rows in a panel. A deeper one would save little, and take more stack.
const DEPTH: usize = 384;
/// A panel of this many rows takes few pages of the stack.
const SHALLOW: usize = 32;
/// The most vectors in a row of a panel.
const WIDEST: usize = 4;
/// A right operand whose panel spans at most this many bytes stays in the first cache where it is.
const NEAR_BYTES: usize = 32 << 10;
/// A matrix of more bytes than this may not be in the second cache, so its panels are fetched
/// ahead.
const FAR_BYTES: usize = 256 << 10;

/// A product, and what is done to it.
#[derive(Clone, Copy, Debug)]
pub struct Product<'a, T> {
    /// The left operand.
    pub left: Left<'a, T>,
    /// The right operand.
    pub right: Right<'a, T>,
    /// They are applied in order.
    pub steps: &'a [Step<'a, T>],
}

impl<T: Float> Product<'_, T> {
    /// Sets `output` to the result. Panics unless the sizes agree and the steps cover it.
    #[inline]
    pub fn write(&self, output: &mut MatrixMut<T>) {
        T::product(Simd::best(), self, output, false);
    }
}

/// Requires `V`'s instruction set.
pub(crate) unsafe fn compute<V: Vector>(
    product: &Product<V::Lane>,
    output: &mut MatrixMut<V::Lane>,
    accumulate: bool,
) {
    let Product { left, right, steps } = product;
    let [inner, columns] = right.size();
    assert_eq!([output.rows, left.columns(), output.columns], [left.rows, inner, columns]);
    assert!(steps.iter().all(|step| step.covers(output)));
    if left.rows == 0 {
        return;
    }
    // Each page of a stack frame is touched on entry, which a small product would notice.
    // SAFETY: the instruction set is the caller's, all was checked, and each room fits its panels.
    unsafe {
        match right {
            Right::Packed(_) => by_panels::<V, 0>(product, output, accumulate),
            _ if inner <= SHALLOW => {
                by_panels::<V, { SHALLOW * WIDEST }>(product, output, accumulate)
            }
            _ => by_panels::<V, { DEPTH * WIDEST }>(product, output, accumulate),
        }
    }
}

/// Requires `V`'s instruction set, a product with rows that [`compute`] has checked, and that a
/// panel that is not packed fits `ROOM` vectors.
#[inline(never)]
unsafe fn by_panels<V: Vector, const ROOM: usize>(
    product: &Product<V::Lane>,
    output: &mut MatrixMut<V::Lane>,
    accumulate: bool,
) {
    let Product { left, right, steps } = product;
    let [inner, columns] = right.size();
    let mut room = [const { MaybeUninit::<V>::uninit() }; ROOM];
    // Without an inner size there is still one panel, so that the output is written.
    let layers = inner.div_ceil(DEPTH).max(1);
    let depth = if layers == 1 { inner } else { inner.div_ceil(layers) };
    for column in (0..columns).step_by(V::PANEL) {
        for layer in 0..layers {
            let rows = layer * depth..inner.min((layer + 1) * depth);
            let strip = Strip {
                output: output.start,
                stride: output.stride,
                column,
                columns: V::PANEL.min(columns - column),
                accumulate: accumulate || layer > 0,
                steps: if layer + 1 == layers { steps } else { &[] },
            };
            // SAFETY: the instruction set is the caller's. The sizes agree, the strip has columns,
            // and the panel's rows, which fit the room, are among the operand's.
            unsafe {
                let panel = Panel::new::<V>(right, rows, &strip, left.rows, room.as_mut_ptr());
                Pass::<V> { left, panel, strip }.run();
            }
        }
    }
}

/// Rows of the right operand that can be read as whole vectors.
struct Panel<'a, T> {
    start: *const T,
    stride: usize,
    rows: Range<usize>,
    next: Next<'a, T>,
}

/// The panel that is fetched meanwhile.
enum Next<'a, T> {
    Nothing,
    /// It follows in memory. Each tile takes `pace` bytes of it for each row of this panel.
    Packed {
        start: *const T,
        pace: usize,
    },
    /// Each tile takes a band of it that is one line wide.
    Strided(Matrix<'a, T>),
}

/// The lines that one tile fetches.
#[derive(Clone, Copy)]
struct Ahead<T> {
    address: *const T,
    advance: usize,
    /// The bits of `advance` that flip after each use.
    flip: usize,
}

impl<'a, T: Copy> Panel<'a, T> {
    /// Copies it to `room` unless it can be read in place, and is either near or read only once.
    ///
    /// Requires `V`'s instruction set, and a panel that lies in the operand and fits the room.
    #[inline(always)]
    unsafe fn new<V: Vector<Lane = T>>(
        right: &Right<'a, T>,
        rows: Range<usize>,
        strip: &Strip<T>,
        passing: usize,
        room: *mut MaybeUninit<V>,
    ) -> Self {
        let [inner, columns] = right.size();
        let end = strip.column + strip.columns;
        let stride = strip.columns.next_multiple_of(V::LANES);
        match *right {
            Right::Packed(packed) => {
                let data = &packed.data[strip.column * inner + rows.start * stride..];
                let next = match &data[rows.len() * stride..] {
                    [] => Next::Nothing,
                    rest => {
                        // One or two rows that are left over make no tile.
                        let pace =
                            (stride * size_of::<T>()).div_ceil(((passing + 3) / TALLEST).max(1));
                        Next::Packed { start: rest.as_ptr(), pace: pace.min(LINE) }
                    }
                };
                Self { start: data.as_ptr(), stride, rows, next }
            }
            Right::Matrix(matrix) => {
                let block = |rows, columns| matrix.slice_rows(rows).slice_columns(columns);
                let next = if inner * columns * size_of::<T>() <= FAR_BYTES {
                    Next::Nothing
                } else if rows.end < inner {
                    Next::Strided(block(rows.end..inner.min(rows.end + DEPTH), strip.column..end))
                } else {
                    Next::Strided(block(0..rows.len(), end..columns.min(end + V::PANEL)))
                };
                let panel = block(rows.clone(), strip.column..end);
                let [down, along] = panel.strides;
                let is_near = rows.len() * down * size_of::<T>() <= NEAR_BYTES;
                if along == 1 && strip.columns == stride && (is_near || passing <= TALLEST) {
                    return Self { start: panel.data.as_ptr(), stride: down, rows, next };
                }
                // SAFETY: passed on from the caller.
                unsafe { panel::copy::<V>(panel, room.cast()) };
                Self { start: room.cast(), stride, rows, next }
            }
        }
    }

    #[inline(always)]
    fn ahead(&self, tile: usize) -> Option<Ahead<T>> {
        match self.next {
            Next::Nothing => None,
            Next::Packed { start, pace } => {
                let address = start.wrapping_byte_add(tile * self.rows.len() * pace);
                Some(Ahead { address, advance: pace, flip: 0 })
            }
            Next::Strided(next) => {
                let next = if next.strides[1] == 1 { next } else { next.transposed() };
                let across = (next.columns * size_of::<T>()).div_ceil(LINE).max(1);
                // A new line in every other step is the pace of memory.
                let row = tile / across * self.rows.len().div_ceil(2);
                let start = next.data.as_ptr().wrapping_add(row * next.strides[0]);
                let address = start.wrapping_byte_add(tile % across * LINE);
                let flip = next.strides[0] * size_of::<T>();
                (row < next.rows && next.columns > 0).then_some(Ahead { address, advance: 0, flip })
            }
        }
    }
}

/// The left operand's rows passing over one panel.
///
/// Every method requires `V`'s instruction set, a left operand with a column for each row of the
/// panel, and a strip with its rows.
struct Pass<'a, V: Vector> {
    left: &'a Left<'a, V::Lane>,
    panel: Panel<'a, V::Lane>,
    strip: Strip<'a, V::Lane>,
}

#[allow(unsafe_op_in_unsafe_fn)] // Each method passes on what it requires, or reads within that.
impl<V: Vector> Pass<'_, V> {
    #[inline(always)]
    unsafe fn run(&self) {
        match self.strip.columns.div_ceil(V::LANES) {
            1 => self.all::<8, 1>(),
            _ if const { V::WIDEST == 2 } => self.all::<TALLEST, 2>(),
            2 => self.all::<8, 2>(),
            3 => self.all::<8, 3>(),
            _ => self.all::<TALLEST, 4>(),
        }
    }

    #[inline(always)]
    unsafe fn all<const ROWS: usize, const VECTORS: usize>(&self) {
        let rows = self.left.rows;
        let tiled = if VECTORS == 1 && rows > 1 { rows } else { tiled(rows, ROWS) };
        if tiled > 0 {
            self.tiles::<ROWS, VECTORS>(0..tiled);
        }
        if tiled < rows {
            self.tiles::<1, VECTORS>(tiled..rows);
        }
    }

    #[inline(always)]
    unsafe fn tiles<const ROWS: usize, const VECTORS: usize>(&self, rows: Range<usize>) {
        V::enter(
            #[inline(always)]
            || {
                let end = rows.end;
                for (index, first) in rows.step_by(ROWS).enumerate() {
                    let tile = Tile::<V, ROWS, VECTORS>::new(first, end);
                    if const { ROWS == TALLEST }
                        && let Some(ahead) = self.panel.ahead(index)
                    {
                        self.sum(tile, Some(ahead));
                    } else {
                        self.sum(tile, None);
                    }
                }
            },
        );
    }

    #[inline(always)]
    unsafe fn sum<const ROWS: usize, const VECTORS: usize>(
        &self,
        mut tile: Tile<V, ROWS, VECTORS>,
        mut ahead: Option<Ahead<V::Lane>>,
    ) {
        let left = self.left;
        tile.fetch(&self.strip);
        let mut rows = [left.data.as_ptr(); ROWS];
        unrolled!(index in ROWS => { rows[index] = rows[index].wrapping_add(left.start(tile.row(index))) });
        let mut panel = self.panel.start;
        let mut remaining = self.panel.rows.len();
        let (mut run, mut skipped) = match self.panel.rows.start {
            start if start < left.run_len || remaining == 0 => (0, start),
            start => (start / left.run_len, start % left.run_len),
        };
        while remaining > 0 {
            let len = remaining.min(left.run_len - skipped);
            let mut offset = left.runs[run] + skipped * left.along;
            for _ in 0..len {
                if let Some(Ahead { address, advance, flip }) = &mut ahead {
                    fetch(*address);
                    *address = address.wrapping_byte_add(*advance);
                    *advance ^= *flip;
                }
                let vectors = Tile::<V, ROWS, VECTORS>::load_whole(panel);
                unrolled!(index in ROWS => {
                    let factor = V::splat(*rows[index].add(offset));
                    let sums = &mut tile.sums[index];
                    unrolled!(at in VECTORS => { sums[at] = factor.mul_add(vectors[at], sums[at]) });
                });
                offset += left.along;
                panel = panel.wrapping_add(self.panel.stride);
            }
            remaining -= len;
            run += 1;
            skipped = 0;
        }
        tile.finish(&self.strip);
    }
}
