//! Matrix products of any [`Number`], in tiles over the pool.

use rondel_device::Pool;
pub(crate) use rondel_gemm::{Matrix, MatrixMut};

use crate::support::number::Number;

/// The multiply-adds that are worth a task: about fifteen microseconds. Tuned on `train-digits`.
const TASK_WORK: usize = 1 << 19;
/// The elements of a tile that stay in the second cache until it is finished.
const TILE_ELEMENTS: usize = 1 << 15;
/// Each tile copies its columns of the right operand, so it needs enough rows to pay for that.
/// Fewer will do if the operand has at most [`SMALL_OPERAND`] elements, and so stays in the first
/// cache.
const TILE_ROWS: usize = 96;
const SMALL_OPERAND: usize = 1 << 13;
/// Tiles start at multiples of this many columns, which fill the widest registers.
const TILE_COLUMNS: usize = 64;

/// Sets `output` to `a b`, in parallel if the product is large. While they are in the cache,
/// `finish` sees all its elements, in whole rows or in parts of one, with the index of the first.
pub(crate) fn multiply_on<T: Number>(
    pool: &Pool,
    output: &mut [T],
    a: Matrix<T>,
    b: Matrix<T>,
    finish: &(dyn Fn(usize, &mut [T]) + Sync),
) {
    let m = a.rows();
    let k = a.columns();
    let n = b.columns();
    if m == 0 || n == 0 {
        return;
    }
    let compute = |&mut (row, column, ref mut tile): &mut (usize, usize, MatrixMut<T>)| {
        let a = a.slice_rows(row..row + tile.rows());
        let b = b.slice_columns(column..column + tile.columns());
        T::multiply(tile, a, b, false);
        match tile.as_dense() {
            Some(rows) => finish(row * n, rows),
            None => (0..tile.rows()).for_each(|at| finish((row + at) * n + column, tile.row(at))),
        }
    };
    let [rows, columns] = tile_size(m, k, n, pool);
    let mut rest = MatrixMut::new(output, m, n);
    if rows >= m && columns >= n {
        return compute(&mut (0, 0, rest));
    }
    let mut tiles = Vec::new();
    for row in (0..m).step_by(rows) {
        let mut band = rest.split_off_rows(rows);
        tiles.extend(
            (0..n).step_by(columns).map(|column| (row, column, band.split_off_columns(columns))),
        );
    }
    pool.for_each_chunk(&mut tiles, 1, |_, tile| compute(&mut tile[0]));
}

/// Tiles that fit the cache, and two or more for each free thread. How a product is cut changes
/// none of its bits.
fn tile_size(m: usize, k: usize, n: usize, pool: &Pool) -> [usize; 2] {
    // A few rows take as long as reading the right operand does, and narrow ones as long as two
    // vectors.
    let worthwhile = m.max(8).saturating_mul(k).saturating_mul(n.max(32)) / TASK_WORK;
    if worthwhile < 2 && m * n <= TILE_ELEMENTS {
        return [m, n];
    }
    let threads = pool.threads().min(pool.spare() + 1);
    let wanted = if threads == 1 { 1 } else { worthwhile.min(2 * threads) };
    let tiles = wanted.max((m * n).div_ceil(TILE_ELEMENTS));
    let rows = if k * n <= SMALL_OPERAND { TILE_ROWS / 4 } else { TILE_ROWS };
    let across = tiles.div_ceil((m / rows).max(1)).min(n.div_ceil(TILE_COLUMNS));
    let down = tiles.div_ceil(across).min(m.div_ceil(TILE_ROWS / 4));
    [m.div_ceil(down).next_multiple_of(6), n.div_ceil(across).next_multiple_of(TILE_COLUMNS)]
}
