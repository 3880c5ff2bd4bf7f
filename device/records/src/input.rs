//! What is to be fed, and which shape values take for it.

use rondel_status::{Result, bail};
use rondel_tensor::{DType, PartialShape, Shape};

/// An input of a model, as the model declares it.
#[derive(Clone, Debug)]
pub struct Input {
    /// The name of its column, key or array.
    pub name: String,
    /// The type that values are converted to.
    pub dtype: DType,
    /// The shape that values take, if there is just one way for them to.
    pub shape: PartialShape,
}

/// How much a file says about the shape of its values.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Layout {
    /// It has rows, but perhaps flat ones.
    Rows,
    /// It has nested lists, which may also be a single row.
    Nested,
}

impl Input {
    /// An input with this name, type and shape.
    pub fn new(name: impl Into<String>, dtype: DType, shape: PartialShape) -> Self {
        Self { name: name.into(), dtype, shape }
    }

    /// The shape that values of the shape `found` take. The number of rows is not compared, since
    /// they may be fed in batches.
    pub(crate) fn fit(&self, found: &Shape, layout: Layout) -> Result<Shape> {
        let Some(declared) = self.shape.dims() else { return Ok(found.clone()) };
        if self.admits_rows(found) {
            return Ok(found.clone());
        }
        let mut candidates = Vec::new();
        if found.elements() == 1 {
            candidates.push(Shape::from(vec![1; declared.len()]));
        }
        if let Some((&rows, row)) = found.split_first() {
            candidates.extend(self.with_rows(rows, row, layout));
        }
        if layout == Layout::Nested {
            let mut single_row = found.clone();
            single_row.insert(0, 1);
            candidates.push(single_row);
        }
        candidates.retain(|shape| self.admits_rows(shape));
        candidates.dedup();
        match &candidates[..] {
            [only] => Ok(only.clone()),
            [] if declared.is_empty() && found.rank() == 1 => bail!(
                InvalidArgument,
                "there are {} values, but '{}' takes a scalar; batches of 1 give it one in each step",
                found[0],
                self.name
            ),
            [] => bail!(
                InvalidArgument,
                "the values have the shape {found}, but '{}' takes {}{}",
                self.name,
                self.dtype,
                self.shape
            ),
            [one, other, ..] => bail!(
                InvalidArgument,
                "values of the shape {found} could feed '{}' as {one} or as {other}; nest them so",
                self.name
            ),
        }
    }

    /// Whether `shape` is the declared one in all but its number of rows.
    pub(crate) fn admits_rows(&self, shape: &Shape) -> bool {
        let mut batch = shape.clone();
        if let (Some(rows), Some([Some(size), ..])) = (batch.first_mut(), self.shape.dims()) {
            *rows = *size;
        }
        self.shape.admits(&batch)
    }

    /// The declared shape with this many rows, if the elements of `row` fill one of them.
    fn with_rows(&self, rows: usize, row: &[usize], layout: Layout) -> Option<Shape> {
        let (_, declared) = self.shape.dims()?.split_first()?;
        let mut shape = Shape::from([rows]);
        shape.extend(declared.iter().map(|size| size.unwrap_or(1)));
        let is_flat = layout == Layout::Rows && row.len() == 1;
        let width: usize = row.iter().product();
        let is_filled = shape.checked_elements().ok()? == rows * width;
        (is_filled && (is_flat || width == 1)).then_some(shape)
    }
}
