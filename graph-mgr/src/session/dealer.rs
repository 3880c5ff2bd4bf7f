//! From the feeds of a call to those of each replica.

use std::ops::Range;

use rondel_rows::Batch;
use rondel_runtime::replicas::Shares;
use rondel_status::{Result, Status, ensure};
use rondel_tensor::{PartialShape, Tensor};

use crate::manager::{Feed, check_count};

pub(super) struct Dealer {
    replicas: usize,
    /// Those that this process feeds.
    local: Range<usize>,
    /// The step's own feeds, each with whether it has rows.
    feeds: Vec<(Feed, bool)>,
    /// The fetches that are averaged on the premise that they are scalars, each with the error for
    /// when it is not.
    scalars: Vec<(usize, Status)>,
}

impl Dealer {
    pub fn new(
        replicas: usize,
        local: Range<usize>,
        feeds: &[Feed],
        batch: &Batch,
        scalars: Vec<(usize, Status)>,
    ) -> Self {
        let is_batched = batch.inputs.iter().map(|input| input.is_batched);
        Self {
            replicas,
            // A process without devices still checks its feeds.
            local: if local.is_empty() { 0..1 } else { local },
            feeds: feeds.iter().cloned().zip(is_batched).collect(),
            scalars,
        }
    }

    /// The feeds of the replicated step.
    pub fn declare(&self) -> Vec<Feed> {
        let share = Shares::types().map(|dtype| Feed {
            name: "the share".into(),
            tensor: String::new(),
            dtype,
            shape: PartialShape::UNKNOWN,
        });
        let of_one = self.feeds.iter().map(|(feed, _)| feed).chain(&share);
        std::iter::repeat_n(of_one, self.replicas).flatten().cloned().collect()
    }

    pub fn own_rows(&self, batch_size: usize) -> Range<usize> {
        Shares::new(batch_size, self.replicas).rows_of_all(self.local.clone())
    }

    /// Values for the [declared](Self::declare) feeds. With a `batch_size`, the given ones hold only
    /// this process's [own rows](Self::own_rows).
    pub fn deal(&self, values: &[Tensor], batch_size: Option<usize>) -> Result<Vec<Tensor>> {
        check_count(values, self.feeds.len())?;
        let fed = self.count_rows(values)?;
        let held = batch_size.map_or(0..fed.unwrap_or(0), |size| self.own_rows(size));
        ensure!(
            fed.is_none_or(|fed| fed == held.len()),
            InvalidArgument,
            "this process's share is {} rows, but its feeds have {}",
            held.len(),
            fed.unwrap_or(0)
        );
        // Without rows, all replicas count alike.
        let rows = fed.map_or(self.replicas, |fed| batch_size.unwrap_or(fed));
        let shares = Shares::new(rows, self.replicas);

        let mut dealt = Vec::new();
        for replica in 0..self.replicas {
            // Nothing reads the feeds of another process's replica.
            let replica = if self.local.contains(&replica) { replica } else { self.local.start };
            for ((feed, is_batched), value) in self.feeds.iter().zip(values) {
                if *is_batched && value.rank() > 0 {
                    self.check_fixed_size(feed, rows)?;
                    dealt.push(shares.cut(value, held.start, replica)?);
                } else {
                    dealt.push(value.clone());
                }
            }
            dealt.extend(shares.describe(replica));
        }
        Ok(dealt)
    }

    pub fn check_fetches(&self, fetched: &[Tensor]) -> Result<()> {
        let has_axes = |index: usize| fetched.get(index).is_some_and(|value| value.rank() > 0);
        match self.scalars.iter().find(|(index, _)| has_axes(*index)) {
            Some((_, error)) => Err(error.clone()),
            None => Ok(()),
        }
    }

    fn count_rows(&self, values: &[Tensor]) -> Result<Option<usize>> {
        let batched = self.feeds.iter().zip(values).filter(|((_, is_batched), _)| *is_batched);
        let mut lengths =
            batched.filter_map(|((feed, _), value)| Some((&feed.name, *value.dims().first()?)));
        let Some((first, rows)) = lengths.next() else { return Ok(None) };
        for (name, other) in lengths {
            ensure!(
                other == rows,
                InvalidArgument,
                "the replicas share the rows of all feeds alike, but '{first}' has {rows} and \
                 '{name}' has {other}"
            );
        }
        Ok(Some(rows))
    }

    fn check_fixed_size(&self, feed: &Feed, rows: usize) -> Result<()> {
        let Some([Some(size), ..]) = feed.shape.dims() else { return Ok(()) };
        let needed = size.saturating_mul(self.replicas);
        ensure!(
            rows == needed,
            InvalidArgument,
            "the graph fixes the feed '{}' at {size} rows, so {} replicas need batches of {needed}, \
             not {rows}",
            feed.name,
            self.replicas
        );
        Ok(())
    }
}
