//! Views of slices as matrices. Every element of a view lies inside its slice, which the kernels
//! rely on.

use std::marker::PhantomData;
use std::ops::Range;

/// A matrix within a slice.
#[derive(Debug)]
pub struct Matrix<'a, T> {
    pub(crate) data: &'a [T],
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    /// From one row to the next, and from one column to the next. One of them is 1.
    pub(crate) strides: [usize; 2],
}

impl<T> Clone for Matrix<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Matrix<'_, T> {}

impl<'a, T> Matrix<'a, T> {
    /// The row-major matrix at the start of `data`. Panics if that is too short.
    #[inline]
    pub fn new(data: &'a [T], rows: usize, columns: usize) -> Self {
        assert!(rows.saturating_mul(columns) <= data.len());
        Self { data, rows, columns, strides: [columns, 1] }
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of columns.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// An element. Panics if there is none.
    #[inline]
    pub fn get(&self, row: usize, column: usize) -> &'a T {
        assert!(row < self.rows && column < self.columns);
        &self.data[row * self.strides[0] + column * self.strides[1]]
    }

    /// The same elements with rows and columns exchanged.
    #[inline]
    pub fn transposed(self) -> Self {
        Self {
            data: self.data,
            rows: self.columns,
            columns: self.rows,
            strides: [self.strides[1], self.strides[0]],
        }
    }

    /// Some of the rows. Panics unless it has them.
    #[inline]
    pub fn slice_rows(self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows);
        // Only an empty matrix can start beyond its slice.
        Self {
            data: self.data.get(rows.start * self.strides[0]..).unwrap_or_default(),
            rows: rows.len(),
            ..self
        }
    }

    /// Some of the columns. Panics unless it has them.
    #[inline]
    pub fn slice_columns(self, columns: Range<usize>) -> Self {
        self.transposed().slice_rows(columns).transposed()
    }
}

/// A row-major matrix, or a block of one, that is borrowed exclusively. Unlike a slice, it also
/// splits by columns.
#[derive(Debug)]
pub struct MatrixMut<'a, T> {
    pub(crate) start: *mut T,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    /// From one row to the next. It is at least `columns`, so rows do not overlap.
    pub(crate) stride: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it stands for an exclusive borrow of its elements.
unsafe impl<T: Send> Send for MatrixMut<'_, T> {}

impl<'a, T> MatrixMut<'a, T> {
    /// The row-major matrix at the start of `data`. Panics if that is too short.
    #[inline]
    pub fn new(data: &'a mut [T], rows: usize, columns: usize) -> Self {
        assert!(rows.saturating_mul(columns) <= data.len());
        Self { start: data.as_mut_ptr(), rows, columns, stride: columns, borrow: PhantomData }
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of columns.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// Removes the first `count` rows, or as many as there are, and returns them.
    #[inline]
    pub fn split_off_rows(&mut self, count: usize) -> Self {
        let first = Self { rows: count.min(self.rows), ..*self };
        self.start = self.start.wrapping_add(first.rows * self.stride);
        self.rows -= first.rows;
        first
    }

    /// Removes the first `count` columns, or as many as there are, and returns them.
    #[inline]
    pub fn split_off_columns(&mut self, count: usize) -> Self {
        let first = Self { columns: count.min(self.columns), ..*self };
        self.start = self.start.wrapping_add(first.columns);
        self.columns -= first.columns;
        first
    }

    /// A row. Panics if there is none.
    #[inline]
    pub fn row(&mut self, index: usize) -> &mut [T] {
        assert!(index < self.rows);
        // SAFETY: the row lies inside the original slice, and splitting has given it to this block
        // alone.
        unsafe {
            std::slice::from_raw_parts_mut(
                self.start.wrapping_add(index * self.stride),
                self.columns,
            )
        }
    }

    /// All the elements, unless there are gaps between the rows.
    #[inline]
    pub fn as_dense(&mut self) -> Option<&mut [T]> {
        // SAFETY: without gaps, these are exactly the block's rows.
        (self.stride == self.columns).then(|| unsafe {
            std::slice::from_raw_parts_mut(self.start, self.rows * self.columns)
        })
    }
}
