//! Matrix products in tiles over the pool.

use rondel_device::Pool;
use rondel_gemm::{Left, PANEL_COLUMNS, Product};
pub(crate) use rondel_gemm::{Matrix, MatrixMut, Right, Step};
use smallvec::SmallVec;

use crate::support::number::Real;

/// The multiply-adds that are worth a task: a few microseconds. Tuned on `train-digits`.
const TASK_WORK: usize = 1 << 19;
/// The elements of a tile, and of its rows of the left operand, that stay in the second cache.
const TILE_ELEMENTS: usize = 1 << 15;
const BAND_ELEMENTS: usize = 1 << 16;
/// A tile needs this many rows to pay for copying its columns of the right operand. Fewer will do
/// if that has at most [`SMALL_OPERAND`] elements, and so stays in the first cache.
const TILE_ROWS: usize = 96;
const SMALL_OPERAND: usize = 1 << 13;
/// Each thread may as well read all of a packed operand of up to this many elements.
const NEAR_OPERAND: usize = 1 << 19;
/// With fewer rows than this, a product takes as long as reading its right operand does.
const FEW_ROWS: usize = 8;
/// The weights that a thread reads in the time that another takes to join it.
const HEAD_START: usize = 1 << 15;

pub(crate) type Steps<'a, T> = SmallVec<[Step<'a, T>; 6]>;

/// A block of a product's output, with the row and the column at which it starts.
pub(crate) struct Tile<'a, T> {
    pub row: usize,
    pub column: usize,
    pub values: MatrixMut<'a, T>,
}

impl<T: Real> Tile<'_, T> {
    /// Computes it from its own rows of the left operand, and all the columns of the right one.
    pub fn write(&mut self, left: Left<T>, right: Right<T>, steps: &[Step<T>]) {
        let right = right.slice_columns(self.column..self.column + self.values.columns());
        let is_shifted = !steps.is_empty() && [self.row, self.column] != [0, 0];
        let steps = if is_shifted { &steps_at(steps, self.row, self.column) } else { steps };
        Product { left, right, steps }.write(&mut self.values);
    }
}

/// The steps for the block of a result that starts at a row and a column.
pub(crate) fn steps_at<'a, T: Copy>(
    steps: &[Step<'a, T>],
    row: usize,
    column: usize,
) -> Steps<'a, T> {
    steps.iter().map(|step| step.at(row, column)).collect()
}

/// Sets `output` to `a b` and applies the steps, in parallel if the product is large.
pub(crate) fn multiply_on<T: Real>(
    pool: &Pool,
    output: &mut [T],
    a: Matrix<T>,
    b: Right<T>,
    steps: &[Step<T>],
) {
    each_tile(pool, output, b, &|tile| {
        tile.write(a.slice_rows(tile.row..tile.row + tile.values.rows()).into(), b, steps);
    });
}

/// Cuts the output of a product with `right` into tiles, and computes them in parallel. How it is
/// cut changes none of its bits.
pub(crate) fn each_tile<T: Send>(
    pool: &Pool,
    output: &mut [T],
    right: Right<T>,
    compute: &(dyn Fn(&mut Tile<T>) + Sync),
) {
    if output.is_empty() {
        return;
    }
    let [k, n] = right.size();
    let m = output.len() / n;
    let [rows, columns] = tile_size([m, k, n], matches!(right, Right::Packed(_)), pool);
    let mut rest = MatrixMut::new(output, m, n);
    if rows >= m && columns >= n {
        return compute(&mut Tile { row: 0, column: 0, values: rest });
    }
    let mut tiles = Vec::with_capacity(m.div_ceil(rows) * n.div_ceil(columns));
    for row in (0..m).step_by(rows) {
        let mut band = rest.split_off_rows(rows);
        for column in (0..n).step_by(columns) {
            tiles.push(Tile { row, column, values: band.split_off_columns(columns) });
        }
    }
    pool.for_each_chunk(&mut tiles, 1, |_, tile| compute(&mut tile[0]));
}

/// The rows and the columns of tiles that fit the cache and keep the threads busy.
fn tile_size([m, k, n]: [usize; 3], is_packed: bool, pool: &Pool) -> [usize; 2] {
    // Narrow rows take as long as two vectors.
    let worthwhile = m.max(FEW_ROWS).saturating_mul(k).saturating_mul(n.max(32)) / TASK_WORK;
    if worthwhile < 2 && m * n <= TILE_ELEMENTS {
        return [m, n];
    }
    let panels = n.div_ceil(PANEL_COLUMNS);
    let [down, across] = if is_packed {
        // Each thread keeps to its own rows if there are enough, since the ops before and after
        // are cut by rows too. With few rows it keeps to its own weights, which then stay in its
        // cache from one call to the next.
        let threads = pool.threads();
        let wanted = worthwhile.min(if m < FEW_ROWS { threads } else { 8 * threads });
        let bands = m.div_ceil((BAND_ELEMENTS / k.max(1)).clamp(TILE_ROWS, 4 * TILE_ROWS));
        let bands = bands.max(wanted / panels).next_multiple_of(threads);
        let is_near = k * n <= NEAR_OPERAND || panels < 4 * threads;
        let down = bands.min(m / if is_near { TILE_ROWS / 4 } else { TILE_ROWS / 2 }).max(1);
        [down, wanted.div_ceil(down).clamp(1, panels)]
    } else {
        let threads = pool.threads().min(pool.spare() + 1);
        let wanted = if threads == 1 { 1 } else { worthwhile.min(2 * threads) };
        let tiles = wanted.max((m * n).div_ceil(TILE_ELEMENTS));
        let rows = if k * n <= SMALL_OPERAND { TILE_ROWS / 4 } else { TILE_ROWS };
        let across = tiles.div_ceil((m / rows).max(1)).min(panels);
        [tiles.div_ceil(across).min(m.div_ceil(TILE_ROWS / 4)), across]
    };
    // The kernel takes 6 rows at a time in a whole panel, and 8 in a narrower one. One or two
    // more cost it little.
    let rows = match m.div_ceil(down) {
        rows @ 200.. => rows.next_multiple_of(24),
        rows if n <= 48 => rows.next_multiple_of(8),
        rows if rows % 6 <= 2 && down <= 2 => rows,
        rows => rows.next_multiple_of(6),
    };
    // The caller takes the first tile, and has a head start on the threads that help.
    let head_start = if m < FEW_ROWS { HEAD_START / (k * PANEL_COLUMNS).max(1) } else { 0 };
    [rows, (panels + head_start).div_ceil(across) * PANEL_COLUMNS]
}
