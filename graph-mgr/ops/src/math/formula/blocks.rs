//! A formula in one pass: all its instructions take a block of rows, while that is in the first
//! cache, before the next block is begun.

use smallvec::SmallVec;

use super::operator::{Binary, Operand};
use super::{Formula, Instruction, MAX_INSTRUCTIONS};
use crate::support::lanes::LANES;
use crate::support::prelude::*;
use crate::support::{even_piece, pieces_with_scratch};

/// The elements of a block. A reduction's short results need more rows to pay for their calls.
const BLOCK: usize = 1024;
const REDUCING_BLOCK: usize = 2048;

/// In which directions a value varies, when the output is taken as rows.
#[derive(Clone, Copy, PartialEq)]
struct Extent {
    down: bool,
    along: bool,
}

impl Extent {
    const SCALAR: Self = Self { down: false, along: false };
    const FULL: Self = Self { down: true, along: true };

    /// `None` if the tensor broadcasts to `shape` in some other way.
    fn of(tensor: &Tensor, shape: &Shape, len: usize) -> Option<Self> {
        let row = shape.last().copied().unwrap_or(1);
        match (tensor.len(), tensor.dims().last()) {
            (all, _) if all == len => Some(Self::FULL),
            (1, _) => Some(Self::SCALAR),
            (all, Some(&last)) if all == last => Some(Self { down: false, along: true }),
            (all, Some(1)) if all * row == len => Some(Self { down: true, along: false }),
            _ => None,
        }
    }

    fn union(self, other: Self) -> Self {
        Self { down: self.down || other.down, along: self.along || other.along }
    }

    fn is_flat_beside(self, result: Self) -> bool {
        self == result || self == Self::SCALAR
    }
}

/// A slot for each result but the last. One that is as large as the block overwrites an operand that
/// is needed no more, so that few slots take up the cache.
fn slots(formula: &Formula, extents: &[Extent]) -> SmallVec<[u8; MAX_INSTRUCTIONS]> {
    let first = extents.len() - formula.instructions.len();
    let mut slots = SmallVec::new();
    let mut count = 0;
    for (index, instruction) in formula.instructions[..extents.len() - first - 1].iter().enumerate()
    {
        let is_spent = |&&value: &&usize| {
            let is_full = [value, first + index].iter().all(|&it| extents[it] == Extent::FULL);
            value >= first && is_full && formula.last_uses[value] == Some(index)
        };
        match instruction.operands().iter().find(is_spent) {
            Some(value) => slots.push(slots[value - first]),
            None => {
                slots.push(count);
                count += 1;
            }
        }
    }
    slots
}

/// A formula whose values all have an [`Extent`].
pub(super) struct Blocks<'a> {
    formula: &'a Formula,
    extents: SmallVec<[Extent; 32]>,
    /// Where in the scratch memory each result but the last goes, counted in slots.
    slots: SmallVec<[u8; MAX_INSTRUCTIONS]>,
    shape: Shape,
    /// The length of a row, which is 1 if no value needs rows.
    row: usize,
    /// The elements of a block, in whole rows.
    block: usize,
    /// How many additions an element takes as long as.
    cost: usize,
}

impl<'a> Blocks<'a> {
    #[inline]
    pub fn new(formula: &'a Formula, context: &Context) -> Option<Self> {
        let is_used = |index: usize| formula.last_uses[index].is_some();
        let mut shape = Shape::SCALAR;
        for (index, input) in context.inputs().enumerate() {
            if is_used(index) && input.rank() > 0 && *input.shape() != shape {
                shape = args::broadcast(&shape, input.dims()).ok()?;
            }
        }
        let len = shape.checked_elements().ok().filter(|&len| len > 0)?;
        let mut extents = SmallVec::<[Extent; 32]>::new();
        let mut ranks = SmallVec::<[usize; 32]>::new();
        for (index, input) in context.inputs().enumerate() {
            extents.push(if is_used(index) {
                Extent::of(input, &shape, len)?
            } else {
                Extent::SCALAR
            });
            ranks.push(input.rank());
        }

        let mut block = BLOCK;
        let mut cost = 0;
        for instruction in &formula.instructions {
            let (extent, rank, work) = match *instruction {
                Instruction::Unary(unary, x) => (extents[x], ranks[x], unary.cost),
                Instruction::Binary(binary, [x, y]) => {
                    let fits =
                        ranks[x] >= 2 && ranks[y] == 1 && extents[x].along && extents[y].along;
                    if binary.is_bias && !fits {
                        return None;
                    }
                    (extents[x].union(extents[y]), ranks[x].max(ranks[y]), 1)
                }
                Instruction::Reduce { value, axis, .. } => {
                    let rank = ranks[value];
                    let is_last = rank > 0 && (axis == -1 || axis == rank as i64 - 1);
                    if !is_last || extents[value] != Extent::FULL {
                        return None;
                    }
                    block = REDUCING_BLOCK;
                    (Extent { down: true, along: false }, rank, 2)
                }
            };
            cost += if extent == Extent::FULL { work } else { 0 };
            extents.push(extent);
            ranks.push(rank);
        }

        let is_flat = extents.iter().all(|extent| extent.is_flat_beside(Extent::FULL));
        let row = if is_flat { 1 } else { *shape.last()? };
        if extents.last() != Some(&Extent::FULL) || !is_flat && row < LANES {
            return None;
        }
        let block = ((block / row).max(1) * row).min(len);
        let slots = slots(formula, &extents);
        Some(Self { formula, extents, slots, shape, row, block, cost })
    }

    pub fn compute(&self, context: &mut Context) -> Result<Tensor> {
        // An input that nothing else holds becomes the output.
        let donor = (0..context.input_count())
            .find(|&index| self.extents[index] == Extent::FULL && context.input(index).is_unique());
        let mut output = match donor {
            Some(index) => context.take_input(index).reshape(self.shape.clone())?,
            None => context.allocate(DType::F32, &self.shape)?,
        };
        let mut inputs = SmallVec::<[Option<&[f32]>; 8]>::new();
        for index in 0..context.input_count() {
            inputs.push(if donor == Some(index) {
                None
            } else {
                Some(context.input(index).as_slice()?)
            });
        }
        let piece = even_piece(context.pool(), output.len(), self.row.max(LANES), self.cost);
        let scratch =
            self.slot() * self.slots.iter().max().map_or(0, |&last| usize::from(last) + 1);
        let task =
            |start, piece: &mut _, scratch: &mut _| self.piece(&inputs, start, piece, scratch);
        pieces_with_scratch(context.device(), output.as_mut_slice()?, piece, scratch, &task)?;
        Ok(output)
    }

    /// Computes whole rows from the element `start` on. If an input is missing, `piece` holds it.
    fn piece(
        &self,
        inputs: &[Option<&[f32]>],
        start: usize,
        piece: &mut [f32],
        scratch: &mut [f32],
    ) {
        for (index, output) in piece.chunks_mut(self.block).enumerate() {
            let first_row = (start + index * self.block) / self.row;
            self.run(inputs, first_row, index == 0, output, scratch);
        }
    }

    /// The room for a value. The gap keeps the slots out of each other's sets in the cache.
    fn slot(&self) -> usize {
        self.block.next_multiple_of(LANES) + LANES
    }

    /// Computes a block that starts at `first_row`, with the slots in `scratch`. Results that are
    /// the same for all rows are kept from the `is_first` block.
    fn run(
        &self,
        inputs: &[Option<&[f32]>],
        first_row: usize,
        is_first: bool,
        output: &mut [f32],
        scratch: &mut [f32],
    ) {
        let rows = output.len() / self.row;
        for (index, instruction) in self.formula.instructions.iter().enumerate() {
            let extent = self.extents[inputs.len() + index];
            if !extent.down && !is_first {
                continue;
            }
            let len = self.width(extent) * if extent.down { rows } else { 1 };
            let own = self
                .slots
                .get(index)
                .map_or(scratch.len(), |&slot| usize::from(slot) * self.slot());
            let (before, rest) = scratch.split_at_mut(own);
            let (result, after, donor) = match rest.split_at_mut_checked(self.slot()) {
                Some((slot, after)) => (&mut slot[..len], &*after, Some(&*output)),
                None => (&mut *output, &[][..], None),
            };
            // It is `None` if the result still holds it.
            let operand = |value: usize| {
                let extent = self.extents[value];
                let stride = if extent.down { self.width(extent) } else { 0 };
                let values = match inputs.get(value) {
                    Some(Some(input)) => &input[first_row * stride..],
                    Some(None) => donor?,
                    None => match usize::from(self.slots[value - inputs.len()]) * self.slot() {
                        start if start < own => &before[start..],
                        start => &after[start.checked_sub(own + self.slot())?..],
                    },
                };
                Some(Operand { values, stride, varies_along: extent.along })
            };
            match *instruction {
                Instruction::Unary(unary, x) => (unary.apply)(result, operand(x).map(|x| x.values)),
                Instruction::Binary(binary, [x, y]) => {
                    self.binary(binary, extent, result, [(x, operand(x)), (y, operand(y))]);
                }
                Instruction::Reduce { reduction, value, .. } => {
                    let rows = operand(value).expect("a reduction overwrites nothing").values;
                    reduction.apply(result, rows, self.row);
                }
            }
        }
    }

    /// It takes the block as one row unless an operand needs the real ones.
    fn binary(
        &self,
        binary: Binary,
        extent: Extent,
        result: &mut [f32],
        operands: [(usize, Option<Operand>); 2],
    ) {
        if operands.iter().all(|&(value, _)| self.extents[value].is_flat_beside(extent)) {
            let flat = operands.map(|(value, operand)| {
                operand.map(|it| Operand { varies_along: self.extents[value] == extent, ..it })
            });
            (binary.apply)(result, result.len(), flat);
        } else {
            (binary.apply)(result, self.row, operands.map(|(_, operand)| operand));
        }
    }

    /// The elements that a value has for a row.
    fn width(&self, extent: Extent) -> usize {
        if extent.along { self.row } else { 1 }
    }
}
