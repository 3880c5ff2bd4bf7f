//! A table's keys or values, in rows of equal width.

use std::borrow::Cow;

use rondel_ops::support::prelude::*;
use rondel_tensor::ByteString;

/// Rows of a tensor, or of a table.
#[derive(Clone)]
pub struct Column<'a> {
    /// In bytes or in strings.
    width: usize,
    cells: Cells<'a>,
}

#[derive(Clone)]
enum Cells<'a> {
    Bytes(Cow<'a, [u8]>),
    Strings(Cow<'a, [ByteString]>),
}

impl<'a> Column<'a> {
    /// No rows of `width` elements.
    pub fn empty(dtype: DType, width: usize) -> Self {
        match dtype.size() {
            Some(size) => Self { width: width * size, cells: Cells::Bytes(Cow::default()) },
            None => Self { width, cells: Cells::Strings(Cow::default()) },
        }
    }

    pub fn of(tensor: &'a Tensor, width: usize) -> Result<Self> {
        Ok(match tensor.dtype().size() {
            Some(size) => {
                Self { width: width * size, cells: Cells::Bytes(tensor.as_bytes()?.into()) }
            }
            None => Self { width, cells: Cells::Strings(tensor.as_strings()?.into()) },
        })
    }

    /// Bytes that are equal for equal rows.
    #[inline]
    pub fn identity(&self, row: usize) -> Cow<'_, [u8]> {
        let range = row * self.width..(row + 1) * self.width;
        match &self.cells {
            Cells::Bytes(bytes) => bytes[range].into(),
            Cells::Strings(strings) if self.width == 1 => (*strings[row]).into(),
            Cells::Strings(strings) => {
                let with_length = |it: &ByteString| [&it.len().to_le_bytes()[..], it].concat();
                strings[range].iter().flat_map(with_length).collect()
            }
        }
    }

    /// Appends a row of a column of the same type and width.
    #[inline]
    pub fn push(&mut self, from: &Column, row: usize) {
        let range = row * self.width..(row + 1) * self.width;
        match (&mut self.cells, &from.cells) {
            (Cells::Bytes(to), Cells::Bytes(from)) => to.to_mut().extend_from_slice(&from[range]),
            (Cells::Strings(to), Cells::Strings(from)) => {
                to.to_mut().extend_from_slice(&from[range])
            }
            _ => unreachable!("the table has checked the types"),
        }
    }

    /// Moves the last row to the place of another.
    pub fn swap_remove(&mut self, row: usize) {
        fn remove<T>(cells: &mut Vec<T>, row: usize, width: usize) {
            for cell in (row * width..(row + 1) * width).rev() {
                cells.swap_remove(cell);
            }
        }
        match &mut self.cells {
            Cells::Bytes(bytes) => remove(bytes.to_mut(), row, self.width),
            Cells::Strings(strings) => remove(strings.to_mut(), row, self.width),
        }
    }

    pub fn into_tensor(self, context: &Context, dtype: DType, shape: Shape) -> Result<Tensor> {
        match self.cells {
            Cells::Bytes(bytes) => {
                Tensor::from_bytes_in(context.device().allocator(), dtype, shape, &bytes)
            }
            Cells::Strings(strings) => Tensor::from_strings(shape, strings.into_owned()),
        }
    }
}
