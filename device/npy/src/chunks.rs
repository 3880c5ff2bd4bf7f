//! Arrays that can be walked through without being held whole.

use std::ops::Range;

use rondel_status::Result;
use rondel_tensor::{DType, Shape, Tensor};

/// About how much of an array in a file is in memory at a time.
const CHUNK_BYTES: usize = 4 << 20;

/// An array that gives its rows in order, some at a time.
pub trait Chunks {
    /// The type of the elements.
    fn dtype(&self) -> DType;

    /// The shape of the whole array.
    fn shape(&self) -> &Shape;

    /// Calls `visit` with consecutive ranges of rows that cover the array, or once with a scalar.
    fn for_each_chunk(&self, visit: &mut dyn FnMut(&Tensor) -> Result<()>) -> Result<()>;
}

impl Chunks for Tensor {
    fn dtype(&self) -> DType {
        Tensor::dtype(self)
    }

    fn shape(&self) -> &Shape {
        Tensor::shape(self)
    }

    fn for_each_chunk(&self, visit: &mut dyn FnMut(&Tensor) -> Result<()>) -> Result<()> {
        visit(self)
    }
}

/// The chunks of an array of at least one axis, whose elements take `element_bytes` each.
pub(crate) fn ranges(shape: &Shape, element_bytes: usize) -> impl Iterator<Item = Range<usize>> {
    let rows = shape[0];
    let row_bytes = (shape.elements() / rows.max(1)).saturating_mul(element_bytes);
    let step = CHUNK_BYTES.checked_div(row_bytes).unwrap_or(rows).max(1);
    (0..rows).step_by(step).map(move |start| start..rows.min(start.saturating_add(step)))
}
