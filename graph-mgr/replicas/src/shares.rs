//! Which rows of a batch each replica gets, and the feeds that tell it so.

use std::ops::Range;

use rondel_status::Result;
use rondel_tensor::{DType, Tensor};

/// A batch, dealt to replicas in blocks. Earlier replicas get the longer ones.
///
/// If there are fewer rows than replicas, the last replicas are *idle*. Many graphs cannot run on
/// no rows, so an idle replica runs on the batch's last row, and nothing that it computes counts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shares {
    rows: usize,
    replicas: usize,
}

/// The scalars that follow the step's own feeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ShareFeed {
    /// Whether the replica's results count.
    IsActive,
    /// Its fraction of the batch.
    Weight,
    /// The number of rows that it is fed.
    RowCount,
}

impl ShareFeed {
    pub const ALL: [Self; 3] = [Self::IsActive, Self::Weight, Self::RowCount];

    pub fn dtype(self) -> DType {
        match self {
            Self::IsActive => DType::Bool,
            Self::Weight => DType::F64,
            Self::RowCount => DType::I64,
        }
    }
}

impl Shares {
    /// The shares of `rows` among at least one replica.
    pub fn new(rows: usize, replicas: usize) -> Self {
        Self { rows, replicas: replicas.max(1) }
    }

    /// The rows that a replica is fed.
    pub fn rows(&self, replica: usize) -> Range<usize> {
        if replica >= self.rows {
            return self.rows.saturating_sub(1)..self.rows;
        }
        let (each, extra) = (self.rows / self.replicas, self.rows % self.replicas);
        let start = |replica: usize| replica * each + replica.min(extra);
        start(replica)..start(replica + 1)
    }

    /// The rows that some adjacent replicas are fed.
    pub fn rows_of_all(&self, replicas: Range<usize>) -> Range<usize> {
        if replicas.is_empty() {
            return 0..0;
        }
        self.rows(replicas.start).start..self.rows(replicas.end - 1).end
    }

    /// The types of the scalars in [`describe`](Self::describe).
    pub fn types() -> [DType; 3] {
        ShareFeed::ALL.map(ShareFeed::dtype)
    }

    /// The scalars that a replica is fed after the step's own feeds.
    pub fn describe(&self, replica: usize) -> [Tensor; 3] {
        let is_active = replica < self.rows.max(1);
        let count = self.rows(replica).len();
        let weight = match self.rows {
            _ if !is_active => 0.0,
            0 => 1.0,
            rows => count as f64 / rows as f64,
        };
        [is_active.into(), weight.into(), (count as i64).into()]
    }

    /// A replica's rows of `feed`, whose first row is row `first` of the batch.
    pub fn cut(&self, feed: &Tensor, first: usize, replica: usize) -> Result<Tensor> {
        let rows = self.rows(replica);
        let mut shape = feed.shape().clone();
        let row_len: usize = shape[1..].iter().product();
        shape[0] = rows.len();
        feed.view((rows.start - first) * row_len, shape)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn active_replicas_tile_the_batch_and_idle_ones_weigh_nothing(
            rows in 0..40usize,
            replicas in 1..9usize,
        ) {
            let shares = Shares::new(rows, replicas);
            let mut covered = Vec::new();
            let mut total_weight = 0.0;
            for replica in 0..replicas {
                let [is_active, weight, count] = shares.describe(replica);
                prop_assert_eq!(count.item::<i64>()? as usize, shares.rows(replica).len());
                prop_assert_eq!(shares.rows(replica).is_empty(), rows == 0);
                prop_assert_eq!(is_active.item::<bool>()?, weight.item::<f64>()? > 0.0);
                if is_active.item()? {
                    covered.extend(shares.rows(replica));
                }
                total_weight += weight.item::<f64>()?;
            }
            prop_assert_eq!(covered, Vec::from_iter(0..rows));
            prop_assert!((total_weight - 1.0).abs() < 1e-12);
            prop_assert_eq!(shares.rows_of_all(0..replicas), 0..rows);
        }
    }
}
