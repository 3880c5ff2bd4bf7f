//! What is known of a tensor before any step has run.

use rondel_tensor::{DType, Tensor};

/// Constants with more elements than this are not shapes, axes or paddings.
const MAX_ENTRIES: usize = 64;

/// Where the rows of a batch are in a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rows {
    /// The tensor does not depend on the batch.
    Independent,
    /// It depends on the batch, but has no axis for its rows, like a loss or a gradient.
    Reduced,
    /// An op on the way has no rule, or lacked a fact that its rule needs.
    Unknown,
    /// An op on the way drops, repeats or reorders rows.
    Mixed,
    /// This axis holds the rows in order, each in an equal share of it.
    Along(usize),
}

impl Rows {
    /// For a tensor whose elements come from two others, with their axes aligned.
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Along(ours), Self::Along(theirs)) if ours != theirs => Self::Mixed,
            _ => self.max(other),
        }
    }
}

/// An element of a small tensor of integers, such as a shape.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Entry {
    Number(i64),
    /// The number of rows in the batch.
    RowCount,
    /// One more than that: the length of a ragged tensor's row splits.
    SplitCount,
    Unknown,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Facts {
    pub rows: Rows,
    /// A list of tensors counts as the stack of its elements.
    pub rank: Option<usize>,
    pub entries: Option<Vec<Entry>>,
    /// Whether it is the row splits of a ragged tensor that has the rows of the batch.
    pub splits_rows: bool,
}

impl Facts {
    pub fn new(rows: Rows, rank: Option<usize>) -> Self {
        let entries = (rank == Some(0)).then(|| vec![Entry::Unknown]);
        Self { rows, rank, entries, splits_rows: false }
    }

    pub fn row_splits() -> Self {
        Self { splits_rows: true, ..Self::new(Rows::Unknown, Some(1)) }
    }

    pub fn of_constant(value: &Tensor) -> Self {
        let facts = Self::new(Rows::Independent, Some(value.rank()));
        let numbers = match value.dtype() {
            _ if value.len() > MAX_ENTRIES => None,
            DType::I64 => value.as_slice::<i64>().ok().map(<[i64]>::to_vec),
            DType::I32 => {
                value.as_slice::<i32>().ok().map(|all| all.iter().map(|&n| n.into()).collect())
            }
            _ => None,
        };
        facts.with_entries(numbers.map(|numbers| numbers.into_iter().map(Entry::Number).collect()))
    }

    pub fn with_entries(mut self, entries: Option<Vec<Entry>>) -> Self {
        if entries.as_ref().is_some_and(|entries| entries.len() <= MAX_ENTRIES) {
            self.entries = entries;
        }
        self
    }

    /// The elements, if all are known.
    pub fn numbers(&self) -> Option<Vec<i64>> {
        let number = |entry: &Entry| match entry {
            Entry::Number(number) => Some(*number),
            _ => None,
        };
        self.entries.as_ref()?.iter().map(number).collect()
    }

    pub fn number(&self) -> Option<i64> {
        self.numbers()?.first().copied()
    }

    /// An axis of this tensor, which counts from the end if it is negative.
    pub fn axis(&self, axis: i64) -> Option<usize> {
        usize::try_from(axis).ok().or_else(|| self.rank?.checked_add_signed(axis as isize))
    }

    /// A tensor of the same shape, with other values.
    pub fn alike(&self) -> Self {
        let entries = self.entries.as_ref().map(|entries| vec![Entry::Unknown; entries.len()]);
        Self::new(self.rows, self.rank).with_entries(entries)
    }

    /// A tensor that is computed from this one, and whose shape does not follow the batch.
    pub fn summary(&self, rank: Option<usize>) -> Self {
        Self::new(self.rows.min(Rows::Reduced), rank)
    }

    /// The tensor with `count` new axes before `axis`.
    pub fn insert(&self, axis: usize, count: usize) -> Self {
        let rows = match self.rows {
            Rows::Along(rows) if rows >= axis => Rows::Along(rows + count),
            rows => rows,
        };
        Self::new(rows, self.rank.map(|rank| rank + count))
    }

    /// The tensor without `axis`.
    pub fn remove(&self, axis: usize) -> Self {
        let rows = match self.rows {
            Rows::Along(rows) if rows == axis => Rows::Reduced,
            Rows::Along(rows) if rows > axis => Rows::Along(rows - 1),
            rows => rows,
        };
        Self::new(rows, self.rank.and_then(|rank| rank.checked_sub(1)))
    }

    /// The tensor after `axis` has been cut, extended or reordered.
    pub fn rearrange(&self, axis: usize) -> Self {
        Self::new(if self.rows == Rows::Along(axis) { Rows::Mixed } else { self.rows }, self.rank)
    }

    /// A tensor that is either this one or `other`, as after a conditional or in a loop.
    pub fn or(&self, other: &Self) -> Self {
        if self == other {
            return self.clone();
        }
        let rows = match [self.rows, other.rows] {
            both if both.contains(&Rows::Mixed) => Rows::Mixed,
            both if both.contains(&Rows::Unknown) => Rows::Unknown,
            [ours, theirs] => ours.and(theirs),
        };
        let rank = match (self.rank, other.rank) {
            (Some(ours), Some(theirs)) if ours != theirs => None,
            // A list that is still empty has no rank.
            (ours, theirs) => ours.or(theirs),
        };
        Self::new(rows, rank)
    }
}
