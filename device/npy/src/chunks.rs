//! Arrays that can be walked through without being held whole.

use std::ops::Range;

use rondel_status::{Result, ensure};
use rondel_tensor::{ByteString, DType, Shape, Tensor};

/// About how much of an array in a file is in memory at a time.
const CHUNK_BYTES: usize = 4 << 20;

/// An array that gives its rows in order, some at a time.
pub trait Chunks {
    /// The type of the elements.
    fn dtype(&self) -> DType;

    /// The shape of the whole array.
    fn shape(&self) -> &Shape;

    /// The most memory that an element takes when it is read.
    fn element_bytes(&self) -> usize;

    /// A range of the first axis.
    fn rows(&self, range: Range<usize>) -> Result<Tensor>;

    /// The whole array, which is the only way to read a scalar.
    fn whole(&self) -> Result<Tensor>;

    /// How many rows to read at a time: at least one.
    fn chunk_rows(&self) -> usize {
        let width: usize = self.shape().iter().skip(1).product();
        let row_bytes = width.saturating_mul(self.element_bytes());
        CHUNK_BYTES.checked_div(row_bytes).unwrap_or(usize::MAX).max(1)
    }

    /// Calls `visit` with consecutive ranges of rows that cover the array, or once with a scalar.
    fn for_each_chunk(&self, visit: &mut dyn FnMut(&Tensor) -> Result<()>) -> Result<()> {
        let Some(&rows) = self.shape().first() else { return visit(&self.whole()?) };
        let step = self.chunk_rows();
        for start in (0..rows).step_by(step) {
            visit(&self.rows(start..rows.min(start.saturating_add(step)))?)?;
        }
        Ok(())
    }
}

impl Chunks for Tensor {
    fn dtype(&self) -> DType {
        Tensor::dtype(self)
    }

    fn shape(&self) -> &Shape {
        Tensor::shape(self)
    }

    fn element_bytes(&self) -> usize {
        self.dtype().size().unwrap_or(size_of::<ByteString>())
    }

    fn rows(&self, range: Range<usize>) -> Result<Tensor> {
        ensure!(self.rank() > 0, InvalidArgument, "a scalar has no rows");
        let mut shape = self.shape().clone();
        shape[0] = range.len();
        self.view(range.start * shape[1..].iter().product::<usize>(), shape)
    }

    fn whole(&self) -> Result<Tensor> {
        Ok(self.clone())
    }

    fn for_each_chunk(&self, visit: &mut dyn FnMut(&Tensor) -> Result<()>) -> Result<()> {
        visit(self)
    }
}
