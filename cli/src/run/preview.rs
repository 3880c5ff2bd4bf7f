//! As much of a joined fetch as is printed: its first and last rows.

use std::fmt;

use rondel_status::Result;
use rondel_tensor::{DType, Shape, Tensor};

/// A tensor of more elements than this prints only [`EDGE`] rows at each end.
const PRINTED_WHOLE: usize = 64;
const EDGE: usize = 3;

pub struct Preview {
    shape: Shape,
    /// The array without rows from its middle, but with enough left that it prints the same.
    kept: Tensor,
}

impl Preview {
    pub fn new(dtype: DType, shape: Shape) -> Result<Self> {
        let width: usize = shape[1..].iter().product();
        let enough = (PRINTED_WHOLE / width.max(1)).max(2 * EDGE) + 1;
        let mut kept = shape.clone();
        kept[0] = shape[0].min(enough);
        Ok(Self { shape, kept: Tensor::zeros(dtype, kept)? })
    }

    /// Takes row `i` of `batch` as row `places[i]`.
    pub fn put(&mut self, places: &[usize], batch: &Tensor) -> Result<()> {
        let head = self.kept.dims()[0].saturating_sub(EDGE);
        let skipped = self.shape[0] - self.kept.dims()[0];
        for (row, &place) in places.iter().enumerate() {
            let slot = match place {
                _ if place < head => place,
                _ if place >= head + skipped => place - skipped,
                _ => continue,
            };
            if batch.dtype() == DType::String {
                copy_row(batch.as_strings()?, places.len(), row, self.kept.as_mut_strings()?, slot);
            } else {
                copy_row(batch.as_bytes()?, places.len(), row, self.kept.as_bytes_mut()?, slot);
            }
        }
        Ok(())
    }
}

fn copy_row<T: Clone>(from: &[T], rows: usize, row: usize, to: &mut [T], slot: usize) {
    let width = from.len() / rows;
    to[slot * width..][..width].clone_from_slice(&from[row * width..][..width]);
}

impl fmt::Display for Preview {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{} {:#}", self.kept.dtype(), self.shape, self.kept)
    }
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn a_preview_prints_as_the_whole_array(rows in 1..90usize, width in 0..20usize, is_text: bool) {
        let numbers = 0..(rows * width) as i32;
        let whole = if is_text {
            Tensor::from_strings([rows, width], numbers.map(|n| n.to_string().as_bytes().into()).collect())?
        } else {
            Tensor::from_slice([rows, width], &Vec::from_iter(numbers))?
        };
        let mut preview = Preview::new(whole.dtype(), whole.shape().clone())?;
        preview.put(&Vec::from_iter(0..rows), &whole)?;
        proptest::prop_assert_eq!(preview.to_string(), whole.to_string());
    }
}
