//! The fetches that a run reports: the last step's, or with `--batch`, the rows of the last epoch
//! joined.

use rondel_status::Result;
use rondel_tensor::{DType, Tensor};

#[derive(Default)]
pub struct Results {
    last: Vec<Tensor>,
    /// The rows of this epoch's batches so far.
    rows: Vec<usize>,
    /// For each fetch, its value for each of those batches, as long as each had a row for each row
    /// that was fed.
    pieces: Vec<Option<Vec<Tensor>>>,
}

impl Results {
    pub fn start_epoch(&mut self) {
        self.rows.clear();
        self.pieces.clear();
    }

    pub fn record(&mut self, fetched: Vec<Tensor>, rows: Option<Vec<usize>>) {
        if let Some(rows) = rows {
            self.pieces.resize(fetched.len(), Some(Vec::new()));
            for (pieces, value) in self.pieces.iter_mut().zip(&fetched) {
                let has_rows = value.dims().first() == Some(&rows.len());
                pieces.take_if(|pieces| {
                    !has_rows
                        || pieces
                            .first()
                            .is_some_and(|first| first.dims()[1..] != value.dims()[1..])
                });
                pieces.iter_mut().for_each(|pieces| pieces.push(value.clone()));
            }
            self.rows.extend(rows);
        }
        self.last = fetched;
    }

    /// Drops the last step's tensors, so that the next can update the variables that they may be
    /// views of.
    pub fn release(&mut self) {
        self.last.clear();
    }

    pub fn finish(mut self) -> Result<Vec<Tensor>> {
        let mut order = Vec::from_iter(0..self.rows.len());
        order.sort_unstable_by_key(|&index| self.rows[index]);
        for (last, pieces) in self.last.iter_mut().zip(&self.pieces) {
            if let Some(pieces) = pieces {
                *last = join(pieces, &order)?;
            }
        }
        Ok(self.last)
    }
}

/// The rows of `pieces`, laid end to end and then taken in `order`.
fn join(pieces: &[Tensor], order: &[usize]) -> Result<Tensor> {
    fn pick<T: Clone>(pieces: Vec<&[T]>, order: &[usize]) -> Vec<T> {
        let width = pieces.iter().map(|piece| piece.len()).sum::<usize>() / order.len();
        let rows: Vec<&[T]> =
            pieces.into_iter().flat_map(|piece| piece.chunks(width.max(1))).collect();
        order.iter().filter_map(|&index| rows.get(index).copied()).collect::<Vec<_>>().concat()
    }
    let mut shape = pieces[0].shape().clone();
    shape[0] = order.len();
    match pieces[0].dtype() {
        DType::String => Tensor::from_strings(
            shape,
            pick(pieces.iter().map(Tensor::as_strings).collect::<Result<_>>()?, order),
        ),
        dtype => Tensor::from_bytes(
            dtype,
            shape,
            &pick(pieces.iter().map(Tensor::as_bytes).collect::<Result<_>>()?, order),
        ),
    }
}
