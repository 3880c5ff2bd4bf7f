//! Free blocks, by size class.

use super::{ALIGN, Block};

/// The index and the size of the smallest class that holds `bytes`.
#[inline]
pub fn class_of(bytes: usize) -> (usize, usize) {
    let last = bytes.max(ALIGN) - 1;
    let shift = last.ilog2() as usize - 2;
    let quarters = last >> shift;
    (shift * 4 + quarters, (quarters + 1) << shift)
}

/// Whether a block could have come from a class.
pub fn has_a_class(block: &Block) -> bool {
    class_of(block.len).1 == block.len
}

#[derive(Default)]
pub struct FreeLists {
    by_class: Vec<Vec<Block>>,
    bytes: usize,
}

impl FreeLists {
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn take(&mut self, bytes: usize) -> Option<Block> {
        let block = self.by_class.get_mut(class_of(bytes).0)?.pop()?;
        self.bytes -= block.len;
        Some(block)
    }

    /// Keeps `block`. Lists that would exceed `capacity` hold sizes that are no longer asked for,
    /// so all their other blocks are returned; those in use refill them within a step.
    #[inline]
    pub fn keep(&mut self, block: Block, capacity: usize) -> Option<Self> {
        let stale = (self.bytes + block.len > capacity).then(|| std::mem::take(self));
        let (class, _) = class_of(block.len);
        if self.by_class.len() <= class {
            self.by_class.resize_with(class + 1, Vec::new);
        }
        self.bytes += block.len;
        self.by_class[class].push(block);
        stale
    }

    pub fn into_blocks(self) -> impl Iterator<Item = Block> {
        self.by_class.into_iter().flatten()
    }
}
