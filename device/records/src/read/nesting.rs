//! The shape of nested lists, as it shows while they are read.

use rondel_status::{Result, ensure};
use rondel_tensor::Shape;

#[derive(Default)]
pub(super) struct Nesting {
    /// The length of the lists at each depth, once one has ended.
    lengths: Vec<Option<usize>>,
    /// The depth of the elements, once there was one.
    rank: Option<usize>,
    /// How many values have ended at depth 1.
    pub rows: usize,
    /// Whether the outermost value has ended.
    pub is_whole: bool,
}

impl Nesting {
    pub fn element(&mut self, depth: usize) -> Result<()> {
        let rank = *self.rank.get_or_insert(depth);
        self.end(depth, rank == depth && self.lengths.len() <= depth)
    }

    pub fn list(&mut self, depth: usize, len: usize) -> Result<()> {
        self.end(depth, self.rank.is_none_or(|rank| depth < rank))?;
        self.lengths.resize(self.lengths.len().max(depth + 1), None);
        let earlier = *self.lengths[depth].get_or_insert(len);
        ensure!(
            len == earlier,
            InvalidArgument,
            "a list has {len} items, but earlier ones have {earlier}; pad them to one length"
        );
        Ok(())
    }

    fn end(&mut self, depth: usize, is_even: bool) -> Result<()> {
        ensure!(!self.is_whole, InvalidArgument, "it is given twice");
        ensure!(is_even, InvalidArgument, "lists and single values stand side by side");
        self.rows += usize::from(depth == 1);
        self.is_whole = depth == 0;
        Ok(())
    }

    pub fn shape(&self) -> Shape {
        self.lengths.iter().flatten().copied().collect()
    }
}
