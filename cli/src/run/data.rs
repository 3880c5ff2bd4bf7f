//! The feeds of each step: whole files, or batches of their rows.

use rondel_npy::Array;
use rondel_status::{Result, ResultExt, ensure};
use rondel_tensor::{DType, Tensor};

use super::Args;

pub struct Data {
    names: Vec<String>,
    /// The values of the current step. Those of sliced feeds are replaced as the run goes.
    values: Vec<Tensor>,
    /// The position of each sliced feed, with its file.
    sliced: Vec<(usize, Array)>,
    batches: Option<Batches>,
}

/// Which rows each step gets. It depends only on the step's position, so that a restored run can go
/// on from any.
pub struct Batches {
    rows: usize,
    size: usize,
    per_epoch: u64,
    shuffle: Option<u64>,
    /// An epoch, and its order of rows.
    order: Option<(u64, Vec<usize>)>,
}

impl Data {
    pub fn open(args: &Args) -> Result<Self> {
        let mut values = Vec::new();
        let mut sliced = Vec::new();
        for (index, (name, file)) in args.feed.iter().enumerate() {
            let array =
                Array::open_preferring(file, name).context(|| format!("the feed '{name}'"))?;
            if args.batch.is_some() && array.shape().rank() > 0 {
                values.push(array.rows(0..0)?);
                sliced.push((index, array));
            } else {
                values.push(array.read().context(|| format!("the feed '{name}'"))?);
            }
        }
        let names: Vec<String> = args.feed.iter().map(|(name, _)| name.clone()).collect();
        let Some(size) = args.batch.map(|size| size as usize) else {
            return Ok(Self { names, values, sliced, batches: None });
        };

        ensure!(
            !sliced.is_empty(),
            InvalidArgument,
            "--batch needs a feed with rows, but all are scalars"
        );
        let first = &names[sliced[0].0];
        let rows = sliced[0].1.shape()[0];
        for (index, array) in &sliced {
            let name = &names[*index];
            let other = array.shape()[0];
            ensure!(
                other == rows,
                InvalidArgument,
                "--batch slices all feeds alike, but '{first}' has {rows} rows and '{name}' has {other}"
            );
        }
        let per_epoch = if args.drop_remainder { rows / size } else { rows.div_ceil(size) } as u64;
        ensure!(
            per_epoch > 0,
            InvalidArgument,
            "the {rows} rows of '{first}' make no batch of {size}"
        );
        Ok(Self {
            names,
            values,
            sliced,
            batches: Some(Batches { rows, size, per_epoch, shuffle: args.shuffle, order: None }),
        })
    }

    pub fn types(&self) -> Vec<(&str, DType)> {
        self.names.iter().zip(&self.values).map(|(name, value)| (&**name, value.dtype())).collect()
    }

    /// Appends values that every step gets.
    pub fn add_constants(&mut self, values: Vec<Tensor>) {
        self.values.extend(values);
    }

    pub fn steps_per_epoch(&self) -> u64 {
        self.batches.as_ref().map_or(1, |batches| batches.per_epoch)
    }

    /// Text that is equal for two runs exactly if their steps get the same rows.
    pub fn layout(&self) -> String {
        self.batches.as_ref().map_or_else(
            String::new,
            |Batches { rows, size, per_epoch, shuffle, .. }| {
                format!(
                    "{rows} rows, {per_epoch} batches of {size}, seed {}",
                    shuffle.map_or("none".into(), |seed| seed.to_string())
                )
            },
        )
    }

    /// The feeds of the step at `position`, and which rows they hold if they are a batch.
    pub fn at(&mut self, position: u64) -> Result<(&[Tensor], Option<Vec<usize>>)> {
        let rows = self.batches.as_mut().map(|batches| batches.rows_at(position));
        for (index, array) in &self.sliced {
            let rows = rows.as_deref().unwrap_or_default();
            self.values[*index] =
                array.take(rows).context(|| format!("the feed '{}'", self.names[*index]))?;
        }
        Ok((&self.values, rows))
    }
}

impl Batches {
    fn rows_at(&mut self, position: u64) -> Vec<usize> {
        let epoch = position / self.per_epoch;
        let start = (position % self.per_epoch) as usize * self.size;
        let range = start..self.rows.min(start + self.size);
        let Some(seed) = self.shuffle else { return range.collect() };
        self.order.take_if(|order| order.0 != epoch);
        self.order.get_or_insert_with(|| (epoch, shuffled(self.rows, seed, epoch))).1[range]
            .to_vec()
    }
}

/// Fisher and Yates on SplitMix64. Checkpoints rely on this order, so it never changes.
fn shuffled(rows: usize, seed: u64, epoch: u64) -> Vec<usize> {
    let mix = |x: u64| {
        let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ (x >> 31)
    };
    let mut order = Vec::from_iter(0..rows);
    let mut state = mix(mix(seed) ^ epoch);
    for last in (1..rows).rev() {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        order.swap(last, ((u128::from(mix(state)) * (last as u128 + 1)) >> 64) as usize);
    }
    order
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// A restored run resumes in this order, so no release may change it.
    #[test]
    fn the_shuffled_order_is_fixed() {
        assert_eq!(
            [0, 1].map(|epoch| shuffled(6, 1, epoch)),
            [[4, 2, 3, 5, 0, 1], [2, 4, 1, 3, 5, 0]]
        );
    }

    proptest! {
        #[test]
        fn each_epoch_visits_each_row_once_from_any_start(rows in 1..50usize, size in 1..9usize, shuffle: Option<u64>, epoch in 0..5u64) {
            let new = || Batches { rows, size, per_epoch: rows.div_ceil(size) as u64, shuffle, order: None };
            let mut unbroken = new();
            let per_epoch = new().per_epoch;
            let all: Vec<_> = (0..(epoch + 1) * per_epoch).map(|position| unbroken.rows_at(position)).collect();
            let resumed: Vec<_> = (epoch * per_epoch..(epoch + 1) * per_epoch).map(|position| new().rows_at(position)).collect();
            prop_assert!(all.ends_with(&resumed));
            let mut visited = resumed.concat();
            visited.sort_unstable();
            prop_assert_eq!(visited, Vec::from_iter(0..rows));
        }
    }
}
