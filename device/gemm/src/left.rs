//! The left operand of a product, which is read by single elements and so is never copied.

use crate::Matrix;

/// A [`Matrix`], or the [windows](Self::windows) of a convolution. Each row is a series of *runs*
/// of equal length, and every element lies inside the slice, which the kernel relies on.
#[derive(Clone, Copy, Debug)]
pub struct Left<'a, T> {
    pub(crate) data: &'a [T],
    pub(crate) rows: usize,
    starts: Starts<'a>,
    /// From the start of a row to that of each of its runs.
    pub(crate) runs: &'a [usize],
    pub(crate) run_len: usize,
    /// From one element of a run to the next.
    pub(crate) along: usize,
}

#[derive(Clone, Copy, Debug)]
enum Starts<'a> {
    Every(usize),
    Listed(&'a [usize]),
}

impl<'a, T> Left<'a, T> {
    /// A row for each of `starts`, which holds `data[start + run..][..run_len]` for each of `runs`
    /// in turn. Panics unless `data` has all those.
    pub fn windows(data: &'a [T], starts: &'a [usize], runs: &'a [usize], run_len: usize) -> Self {
        if let (Some(start), Some(run)) = (starts.iter().max(), runs.iter().max()) {
            assert!(start.saturating_add(*run).saturating_add(run_len) <= data.len());
        }
        Self { data, rows: starts.len(), starts: Starts::Listed(starts), runs, run_len, along: 1 }
    }

    pub(crate) fn columns(&self) -> usize {
        self.runs.len().saturating_mul(self.run_len)
    }

    #[inline(always)]
    pub(crate) fn start(&self, row: usize) -> usize {
        match self.starts {
            Starts::Every(stride) => row * stride,
            Starts::Listed(starts) => starts[row],
        }
    }
}

impl<'a, T> From<Matrix<'a, T>> for Left<'a, T> {
    #[inline]
    fn from(matrix: Matrix<'a, T>) -> Self {
        let [down, along] = matrix.strides;
        Self {
            data: matrix.data,
            rows: matrix.rows,
            starts: Starts::Every(down),
            runs: &[0],
            run_len: matrix.columns,
            along,
        }
    }
}
