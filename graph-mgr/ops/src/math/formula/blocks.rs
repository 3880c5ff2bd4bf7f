//! A formula in one pass: all its instructions take a block of rows, while that is in the first
//! cache, before the next block is begun.

use smallvec::SmallVec;

use super::operator::Operand;
use super::{Formula, Instruction};
use crate::support::lanes::LANES;
use crate::support::prelude::*;
use crate::support::{pieces_with_scratch, rows_piece};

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

/// A formula whose values all have an [`Extent`].
pub(super) struct Blocks<'a> {
    formula: &'a Formula,
    extents: SmallVec<[Extent; 32]>,
    shape: Shape,
    /// The length of a row, which is 1 if no value needs rows.
    row: usize,
    /// The elements of a block, in whole rows.
    block: usize,
    /// How many additions an element takes as long as.
    cost: usize,
}

impl<'a> Blocks<'a> {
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
        Some(Self { formula, extents, shape, row, block, cost })
    }

    pub fn compute(self, context: &mut Context) -> Result<Tensor> {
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
        let piece =
            if output.len() == self.block { self.block } else { rows_piece(self.block, self.cost) };
        let scratch = self.slot() * self.formula.instructions.len();
        pieces_with_scratch(
            context,
            output.as_mut_slice()?,
            piece,
            scratch,
            &|start, piece, scratch| {
                for (index, output) in piece.chunks_mut(self.block).enumerate() {
                    if donor.is_some() {
                        scratch[..output.len()].copy_from_slice(output);
                    }
                    self.run(
                        &inputs,
                        (start + index * self.block) / self.row,
                        index == 0,
                        output,
                        scratch,
                    );
                }
            },
        )?;
        Ok(output)
    }

    /// The room for a value. The gap keeps the slots out of each other's sets in the cache.
    fn slot(&self) -> usize {
        self.block.next_multiple_of(LANES) + LANES
    }

    /// Computes a block that starts at `first_row`. The first slot of `scratch` holds the input that
    /// is missing, and the others get the results. Those that are the same for all rows are kept
    /// from the `is_first` block.
    fn run(
        &self,
        inputs: &[Option<&[f32]>],
        first_row: usize,
        is_first: bool,
        output: &mut [f32],
        scratch: &mut [f32],
    ) {
        let slot = self.slot();
        let rows = output.len() / self.row;
        let width = |extent: Extent| if extent.along { self.row } else { 1 };
        for (index, instruction) in self.formula.instructions.iter().enumerate() {
            let extent = self.extents[inputs.len() + index];
            if !extent.down && !is_first {
                continue;
            }
            let (known, free) = scratch.split_at_mut((index + 1) * slot);
            let len = width(extent) * if extent.down { rows } else { 1 };
            let result = if free.is_empty() { &mut *output } else { &mut free[..len] };
            let operand = |value: usize| {
                let extent = self.extents[value];
                let stride = if extent.down { width(extent) } else { 0 };
                let values = match inputs.get(value) {
                    Some(Some(input)) => &input[first_row * stride..],
                    Some(None) => known,
                    None => &known[(value - inputs.len() + 1) * slot..],
                };
                Operand { values, stride, varies_along: extent.along }
            };
            match *instruction {
                Instruction::Unary(unary, x) => (unary.apply)(result, operand(x).values),
                Instruction::Binary(binary, values) => {
                    if values.iter().all(|&value| self.extents[value].is_flat_beside(extent)) {
                        let [x, y] = values.map(|value| Operand {
                            varies_along: self.extents[value] == extent,
                            ..operand(value)
                        });
                        (binary.apply)(result, len, x, y);
                    } else {
                        (binary.apply)(result, self.row, operand(values[0]), operand(values[1]));
                    }
                }
                Instruction::Reduce { reduction, value, .. } => {
                    reduction.apply(result, operand(value).values, self.row);
                }
            }
        }
    }
}
