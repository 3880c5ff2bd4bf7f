//! The right operand of a product, which is read a *panel* at a time: some rows, each a few whole
//! vectors wide.

use std::ops::Range;

use rondel_simd::Simd;

use crate::vector::Vector;
use crate::{Float, Matrix};

/// The panels of every instruction set begin at each multiple of this many columns.
pub const PANEL_COLUMNS: usize = 64;
/// The most lanes in a vector.
const LANES: usize = 16;

/// The right operand of a product.
#[derive(Clone, Copy, Debug)]
pub enum Right<'a, T> {
    /// Each call copies its panels, unless they can be read where they are.
    Matrix(Matrix<'a, T>),
    /// Nothing is copied, and memory is read in order.
    Packed(Packed<'a, T>),
}

impl<T> Right<'_, T> {
    /// The numbers of rows and of columns.
    pub fn size(&self) -> [usize; 2] {
        match self {
            Self::Matrix(matrix) => [matrix.rows, matrix.columns],
            Self::Packed(packed) => [packed.rows, packed.columns],
        }
    }

    /// Some of the columns. Panics unless it has them, and, if it is packed, unless they are cut at
    /// multiples of [`PANEL_COLUMNS`] or at the end.
    pub fn slice_columns(self, columns: Range<usize>) -> Self {
        match self {
            Self::Matrix(matrix) => Self::Matrix(matrix.slice_columns(columns)),
            Self::Packed(packed) => {
                let is_seam = |at: usize| at.is_multiple_of(PANEL_COLUMNS) && at <= packed.columns;
                assert!(is_seam(columns.start));
                assert!(is_seam(columns.end) || columns.end == packed.columns);
                let data = &packed.data[columns.start * packed.rows..];
                Self::Packed(Packed::new(data, packed.rows, columns.len()))
            }
        }
    }
}

/// A matrix whose panels follow each other in memory, in a layout that suits this processor alone.
#[derive(Clone, Copy, Debug)]
pub struct Packed<'a, T> {
    pub(crate) data: &'a [T],
    rows: usize,
    columns: usize,
}

impl<'a, T> Packed<'a, T> {
    /// How many elements a matrix takes when it is packed.
    pub fn room(rows: usize, columns: usize) -> usize {
        rows.saturating_mul(columns.div_ceil(LANES).saturating_mul(LANES))
    }

    /// What [`pack`](Self::pack) wrote to `data`. Panics if that is too short.
    pub fn new(data: &'a [T], rows: usize, columns: usize) -> Self {
        assert!(Self::room(rows, columns) <= data.len());
        Self { data, rows, columns }
    }
}

impl<T: Float> Packed<'_, T> {
    /// Writes a matrix's panels to `data`, which should be aligned to 64 bytes. Panics if that has
    /// no [room](Self::room). Blocks of [`PANEL_COLUMNS`] may be packed apart, one after the other.
    pub fn pack(matrix: Matrix<T>, data: &mut [T]) {
        T::pack(Simd::best(), matrix, data);
    }
}

/// Requires `V`'s instruction set.
pub(crate) unsafe fn pack<V: Vector>(matrix: Matrix<V::Lane>, packed: &mut [V::Lane]) {
    assert!(Packed::<V::Lane>::room(matrix.rows, matrix.columns) <= packed.len());
    for column in (0..matrix.columns).step_by(V::PANEL) {
        let panel = matrix.slice_columns(column..matrix.columns.min(column + V::PANEL));
        // SAFETY: the panel has columns, and there is room for them and for all those before them.
        unsafe { copy::<V>(panel, packed.as_mut_ptr().add(column * matrix.rows)) };
    }
}

/// Copies a panel to dense rows of whole vectors.
///
/// Requires `V`'s instruction set, a panel with columns, and room for those rows.
pub(crate) unsafe fn copy<V: Vector>(panel: Matrix<V::Lane>, to: *mut V::Lane) {
    let [down, along] = panel.strides;
    let stride = panel.columns.next_multiple_of(V::LANES);
    let last = stride - V::LANES;
    let from = panel.data.as_ptr();
    // SAFETY: each load takes only elements of the panel, along the axis whose stride is 1. Each
    // store is of a vector in one of its rows.
    unsafe {
        V::enter(
            #[inline(always)]
            || {
                if along != 1 {
                    return transpose::<V>(panel.transposed(), to, stride);
                }
                for row in 0..panel.rows {
                    let from = from.add(row * down);
                    let to = to.add(row * stride);
                    for at in (0..last).step_by(V::LANES) {
                        V::load(from.add(at)).store(to.add(at));
                    }
                    V::load_first(from.add(last), panel.columns - last).store(to.add(last));
                }
            },
        );
    }
}

/// Writes each column of a row-major matrix as a row of whole vectors, a square at a time.
///
/// Requires what [`copy`] does of the transposed matrix.
#[inline(always)]
unsafe fn transpose<V: Vector>(matrix: Matrix<V::Lane>, to: *mut V::Lane, stride: usize) {
    let lanes = V::LANES;
    for first in (0..matrix.rows).step_by(lanes) {
        for column in (0..matrix.columns).step_by(lanes) {
            let count = lanes.min(matrix.columns - column);
            // SAFETY: a short square reads the last row again, and stores only `count` vectors.
            unsafe {
                let mut square = [V::splat(V::Lane::default()); LANES];
                for (lane, vector) in square[..lanes].iter_mut().enumerate() {
                    let start = (first + lane).min(matrix.rows - 1) * matrix.strides[0];
                    *vector = V::load_first(matrix.data.as_ptr().add(start + column), count);
                }
                // Interleaving its halves, once for each bit of a lane's number, transposes it.
                for _ in 0..lanes.ilog2() {
                    let halves = square;
                    for pair in 0..lanes / 2 {
                        [square[2 * pair], square[2 * pair + 1]] =
                            halves[pair].interleave(halves[pair + lanes / 2]);
                    }
                }
                for (lane, vector) in square[..lanes].iter().enumerate() {
                    if lane < count {
                        vector.store(to.add((column + lane) * stride + first));
                    }
                }
            }
        }
    }
}
