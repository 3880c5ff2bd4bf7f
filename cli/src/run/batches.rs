//! Which rows each step gets. That depends only on the step's position, so that a restored run can
//! go on from any.

pub struct Batches {
    pub rows: usize,
    pub size: usize,
    pub per_epoch: u64,
    shuffle: Option<u64>,
    order: Option<Order>,
}

/// The shuffled rows of one epoch.
struct Order {
    epoch: u64,
    rows: Vec<usize>,
}

/// The epoch in which a run ends. The run may end before the epoch does.
pub struct LastEpoch {
    /// The position of its first step.
    pub start: u64,
    /// How many rows its steps get.
    pub row_count: usize,
    /// Those rows in ascending order, unless they are simply the first of the files.
    scattered: Option<Vec<usize>>,
}

impl Batches {
    pub fn new(rows: usize, size: usize, drop_remainder: bool, shuffle: Option<u64>) -> Self {
        let per_epoch = if drop_remainder { rows / size } else { rows.div_ceil(size) } as u64;
        Self { rows, size, per_epoch, shuffle, order: None }
    }

    pub fn rows_at(&mut self, position: u64) -> Vec<usize> {
        let epoch = position / self.per_epoch;
        let start = (position % self.per_epoch) as usize * self.size;
        let range = start..self.rows.min(start + self.size);
        let Some(seed) = self.shuffle else { return range.collect() };
        self.order.take_if(|order| order.epoch != epoch);
        let new_order = || Order { epoch, rows: shuffled(self.rows, seed, epoch) };
        self.order.get_or_insert_with(new_order).rows[range].to_vec()
    }

    /// Whether every step gets the files as they are.
    pub fn are_whole_files(&self) -> bool {
        self.size >= self.rows && self.shuffle.is_none()
    }

    /// The last epoch of a run that ends before the position `end`.
    pub fn last_epoch(&self, end: u64) -> LastEpoch {
        let epoch = end.saturating_sub(1) / self.per_epoch;
        let start = epoch * self.per_epoch;
        let row_count = self.rows.min((end - start) as usize * self.size);
        let scattered = self.shuffle.filter(|_| row_count < self.rows).map(|seed| {
            let mut rows = shuffled(self.rows, seed, epoch);
            rows.truncate(row_count);
            rows.sort_unstable();
            rows
        });
        LastEpoch { start, row_count, scattered }
    }

    /// Text that is equal for two runs exactly if their steps get the same positions of their files.
    /// Checkpoints keep it.
    pub fn describe(&self) -> String {
        let seed = self.shuffle.map_or("none".into(), |seed| seed.to_string());
        format!("{} rows, {} batches of {}, seed {seed}", self.rows, self.per_epoch, self.size)
    }
}

impl LastEpoch {
    /// Where these rows of the files stand among all the rows of this epoch.
    pub fn places(&self, rows: &[usize]) -> Vec<usize> {
        let Some(all) = &self.scattered else { return rows.to_vec() };
        rows.iter().map(|row| all.partition_point(|other| other < row)).collect()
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
        fn each_epoch_visits_each_row_once_from_any_start(
            rows in 1..50usize,
            size in 1..9usize,
            shuffle: Option<u64>,
            epoch in 0..5u64,
        ) {
            let new = || Batches::new(rows, size, false, shuffle);
            let per_epoch = new().per_epoch;
            let positions = epoch * per_epoch..(epoch + 1) * per_epoch;
            let mut unbroken = new();
            let all = Vec::from_iter((0..positions.end).map(|position| unbroken.rows_at(position)));
            let resumed = Vec::from_iter(positions.map(|position| new().rows_at(position)));
            prop_assert!(all.ends_with(&resumed));
            let mut visited = resumed.concat();
            visited.sort_unstable();
            prop_assert_eq!(visited, Vec::from_iter(0..rows));
        }

        #[test]
        fn the_rows_of_a_last_epoch_get_consecutive_places_in_the_files_order(
            rows in 9..50usize,
            size in 1..9usize,
            drop_remainder: bool,
            shuffle: Option<u64>,
            end in 1..30u64,
        ) {
            let mut batches = Batches::new(rows, size, drop_remainder, shuffle);
            let epoch = batches.last_epoch(end);
            let mut visited = Vec::from_iter((epoch.start..end).flat_map(|at| batches.rows_at(at)));
            visited.sort_unstable();
            prop_assert_eq!(epoch.places(&visited), Vec::from_iter(0..epoch.row_count));
        }
    }
}
