//! Matrix products on strided slices: the `gemm` crate for floats, in tiles over the pool.
#![allow(unsafe_code)]

use rondel_device::Pool;

use crate::support::number::Number;
use crate::support::pieces;

/// The multiply-adds that are worth a task: about forty microseconds.
const TASK_WORK: usize = 1 << 22;
/// Each tile reads all of the right operand, so it needs enough rows to pay for that.
const TILE_ROWS: usize = 128;

/// A matrix within a slice.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a, T> {
    pub data: &'a [T],
    pub rows: usize,
    pub columns: usize,
    /// From one row to the next, and from one column to the next.
    pub strides: [usize; 2],
}

impl<'a, T> Matrix<'a, T> {
    /// A row-major matrix.
    pub fn new(data: &'a [T], rows: usize, columns: usize) -> Self {
        Self { data, rows, columns, strides: [columns, 1] }
    }

    pub fn transposed_if(self, transpose: bool) -> Self {
        let Self { data, rows, columns, strides: [down, along] } = self;
        if transpose { Self { data, rows: columns, columns: rows, strides: [along, down] } } else { self }
    }

    /// Whether the last element of a matrix that is not empty lies within its slice.
    fn fits(&self) -> bool {
        let [down, along] = self.strides;
        (self.rows - 1).saturating_mul(down).saturating_add((self.columns - 1).saturating_mul(along)) < self.data.len()
    }
}

/// Sets `output` to `a b`, or adds that to it, on this thread. The output's rows are `stride` apart.
pub(crate) fn multiply<T: Number>(output: &mut [T], stride: usize, a: Matrix<T>, b: Matrix<T>, accumulate: bool) {
    let (m, k, n) = (a.rows, a.columns, b.columns);
    if m == 0 || n == 0 {
        return;
    }
    let output_fits = stride >= n && Matrix { strides: [stride, 1], ..Matrix::new(output, m, n) }.fits();
    assert!(k == b.rows && output_fits && (k == 0 || a.fits() && b.fits()));
    if k == 0 || !T::DTYPE.is_float() {
        for (i, row) in output.chunks_mut(stride).take(m).enumerate() {
            if !accumulate {
                row[..n].fill(T::ZERO);
            }
            for step in 0..k {
                let factor = a.data[i * a.strides[0] + step * a.strides[1]];
                let b_row = b.data[step * b.strides[0]..].iter().step_by(b.strides[1].max(1));
                row[..n].iter_mut().zip(b_row).for_each(|(sum, &b)| *sum = sum.plus(factor.times(b)));
            }
        }
        return;
    }
    let [[a_down, a_along], [b_down, b_along]] = [a, b].map(|matrix| matrix.strides.map(|stride| stride as isize));
    // SAFETY: the assertion keeps all three matrices inside their slices, and the output's rows apart. The output is
    // borrowed exclusively, and `T` is `f32` or `f64`, which the library supports.
    unsafe {
        #[rustfmt::skip]
        gemm::gemm(
            m, n, k,
            output.as_mut_ptr(), 1, stride as isize, accumulate,
            a.data.as_ptr(), a_along, a_down,
            b.data.as_ptr(), b_along, b_down,
            T::ONE, T::ONE, false, false, false, gemm::Parallelism::None,
        );
    }
}

/// As [`multiply`] into a dense output, in parallel if the product is large. `finish` sees each tile and its start.
pub(crate) fn multiply_on<T: Number>(
    pool: &Pool,
    output: &mut [T],
    a: Matrix<T>,
    b: Matrix<T>,
    finish: &(dyn Fn(usize, &mut [T]) + Sync),
) {
    let (m, k, n) = (a.rows, a.columns, b.columns);
    let tiles = (m / TILE_ROWS.max(TASK_WORK / k.saturating_mul(n).max(1))).max(1);
    pieces(pool, output, m.div_ceil(tiles) * n, &|start, tile| {
        let data = a.data.get(start / n * a.strides[0]..).unwrap_or_default();
        multiply(tile, n, Matrix { data, rows: tile.len() / n, ..a }, b, false);
        finish(start, tile);
    });
}
