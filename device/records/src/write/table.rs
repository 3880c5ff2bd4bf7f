//! Arrays side by side, a row at a time. A scalar is repeated in each row.

use rondel_npy::Chunks;
use rondel_status::{Result, ensure};
use rondel_tensor::{Shape, Tensor};

/// One row of one array.
pub(super) struct Block<'a> {
    /// The [parts](Tensor::parts) of some rows.
    pub chunk: &'a Tensor,
    /// The row's first element.
    pub start: usize,
    pub dims: &'a [usize],
}

/// The rows of a table of arrays that have these names and first sizes. Scalars alone make one row.
pub fn count_rows<'a>(arrays: impl IntoIterator<Item = (&'a str, Option<usize>)>) -> Result<usize> {
    let mut lengths = arrays.into_iter().filter_map(|(name, rows)| Some((name, rows?)));
    let Some((first, rows)) = lengths.next() else { return Ok(1) };
    for (name, other) in lengths {
        ensure!(
            other == rows,
            InvalidArgument,
            "'{first}' has {rows} rows and '{name}' has {other}, so they make no table; write a \
             .json or .npz file"
        );
    }
    Ok(rows)
}

/// The shape of the array's blocks.
pub(super) fn row_shape(array: &dyn Chunks) -> Shape {
    let mut shape = Shape::from_iter(array.shape().iter().skip(1).copied());
    shape.extend(array.dtype().is_complex().then_some(2));
    shape
}

pub(super) fn for_each_row(
    arrays: &[(&str, &dyn Chunks)],
    mut visit: impl FnMut(&[Block<'_>]) -> Result<()>,
) -> Result<()> {
    let lengths = arrays.iter().map(|&(name, array)| (name, array.shape().first().copied()));
    let rows = count_rows(lengths)?;
    let Some(step) = arrays.iter().map(|(_, array)| array.chunk_rows()).min() else {
        return Ok(());
    };
    let shapes = Vec::from_iter(arrays.iter().map(|&(_, array)| row_shape(array)));
    for first in (0..rows).step_by(step) {
        let range = first..rows.min(first.saturating_add(step));
        let mut chunks = Vec::new();
        let mut strides = Vec::new();
        for ((_, array), shape) in arrays.iter().zip(&shapes) {
            let is_scalar = array.shape().rank() == 0;
            chunks
                .push(if is_scalar { array.whole() } else { array.rows(range.clone()) }?.parts()?);
            strides.push(if is_scalar { 0 } else { shape.elements() });
        }
        let blocks =
            chunks.iter().zip(&shapes).map(|(chunk, dims)| Block { chunk, start: 0, dims });
        let mut blocks = Vec::from_iter(blocks);
        for _ in range {
            visit(&blocks)?;
            for (block, stride) in blocks.iter_mut().zip(&strides) {
                block.start += stride;
            }
        }
    }
    Ok(())
}
