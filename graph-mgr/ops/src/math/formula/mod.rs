//! `_Formula`: several elementwise ops and reductions of `f32` as one node, which
//! [a rewrite](crate::rewrite) makes.
//!
//! Its *values* are its inputs and then the results of its instructions, of which the last is the
//! output. If their shapes allow, it is computed in one pass [by blocks](blocks), and otherwise an
//! instruction at a time. The bits are the same.

mod blocks;
mod memo;
mod operator;

use smallvec::SmallVec;

use self::blocks::Blocks;
use self::memo::Memo;
pub(crate) use self::operator::Operator;
use self::operator::{Binary, Reduction, Unary};
use crate::support::prelude::*;
use crate::support::{pieces, rows_piece};

/// The most instructions in a formula.
pub(crate) const MAX_INSTRUCTIONS: usize = 24;

/// An operator, and the values that it takes.
#[derive(Clone, Copy)]
enum Instruction {
    Unary(Unary, usize),
    Binary(Binary, [usize; 2]),
    Reduce { reduction: Reduction, value: usize, axis: i64 },
}

impl Instruction {
    fn operands(&self) -> &[usize] {
        match self {
            Self::Unary(_, value) | Self::Reduce { value, .. } => std::slice::from_ref(value),
            Self::Binary(_, values) => values,
        }
    }
}

struct Formula {
    instructions: Vec<Instruction>,
    /// For each value, the last instruction that takes it.
    last_uses: Vec<Option<usize>>,
    /// The nodes that the instructions once were.
    nodes: Vec<String>,
}

pub(super) fn define(ops: &mut Registry) {
    // An operator has two numbers in `operands`: its values, and for a reduction then its axis. A
    // steady formula takes only variables and constants.
    let signature = "_Formula(inputs: N*float32) -> (output: float32) \
                     { N: int, operators: list(string), operands: list(int), is_steady: bool = false }";
    ops.define(signature, |spec| {
        let formula = Formula::new(spec)?;
        if spec.attr("is_steady")? {
            let memo = Memo::default();
            single(move |context| memo.get_or_compute(context, |context| formula.compute(context)))
        } else {
            single(move |context| formula.compute(context))
        }
    });
}

impl Formula {
    fn new(spec: &KernelSpec) -> Result<Self> {
        let operators: Vec<&str> = spec.attr("operators")?;
        let operands: Vec<i64> = spec.attr("operands")?;
        let count = operators.len();
        ensure!(
            (1..=MAX_INSTRUCTIONS).contains(&count) && operands.len() == 2 * count,
            InvalidArgument,
            "it must have 1 to {MAX_INSTRUCTIONS} operators, with two operands each"
        );
        let mut instructions = Vec::new();
        let mut last_uses = vec![None; spec.node().input_types().len()];
        for (name, &[first, second]) in operators.into_iter().zip(operands.as_chunks().0) {
            let value = |number: i64| {
                let known = usize::try_from(number).ok().filter(|&it| it < last_uses.len());
                known
                    .ok_or_else(|| status!(InvalidArgument, "{name} has no value {number} to take"))
            };
            let instruction = match Operator::named(name) {
                Some(Operator::Unary(unary)) => Instruction::Unary(unary, value(first)?),
                Some(Operator::Binary(binary)) => {
                    Instruction::Binary(binary, [value(first)?, value(second)?])
                }
                Some(Operator::Reduce(reduction)) => {
                    Instruction::Reduce { reduction, value: value(first)?, axis: second }
                }
                None => bail!(InvalidArgument, "{name:?} is no operator"),
            };
            for &value in instruction.operands() {
                last_uses[value] = Some(instructions.len());
            }
            instructions.push(instruction);
            last_uses.push(None);
        }
        let results = &last_uses[last_uses.len() - count..last_uses.len() - 1];
        ensure!(!results.contains(&None), InvalidArgument, "an operator's result is not used");
        let nodes = spec.node().attrs.optional("_fused_nodes")?.unwrap_or_default();
        Ok(Self { instructions, last_uses, nodes })
    }

    fn compute(&self, context: &mut Context) -> Result<Tensor> {
        match &Blocks::new(self, context) {
            Some(blocks) => blocks.compute(context),
            None => self.stepwise(context),
        }
    }

    /// Does what the nodes would have done, and fails as they would.
    fn stepwise(&self, context: &mut Context) -> Result<Tensor> {
        let inputs = (0..context.input_count()).map(|index| Some(context.take_input(index)));
        let mut values: SmallVec<[Option<Tensor>; 16]> = inputs.collect();
        for (index, instruction) in self.instructions.iter().enumerate() {
            let mut operands = SmallVec::<[Tensor; 2]>::new();
            operands.extend(instruction.operands().iter().filter_map(|&at| values[at].clone()));
            for &value in instruction.operands() {
                if self.last_uses[value] == Some(index) {
                    values[value] = None;
                }
            }
            let node = || self.nodes.get(index).map_or("a fused op", String::as_str);
            values.push(Some(instruction.evaluate(context, operands).context(node)?));
        }
        Ok(values.pop().flatten().expect("a formula has an instruction"))
    }
}

impl Instruction {
    fn evaluate(&self, context: &Context, mut operands: SmallVec<[Tensor; 2]>) -> Result<Tensor> {
        let x = operands.remove(0);
        match *self {
            Self::Unary(unary, _) => {
                let mut y = context.allocate(DType::F32, x.shape())?;
                let x = x.as_slice()?;
                pieces(
                    context.pool(),
                    y.as_mut_slice()?,
                    rows_piece(1, unary.cost),
                    &|start, y| {
                        (unary.apply)(y, Some(&x[start..]));
                    },
                );
                Ok(y)
            }
            Self::Binary(binary, _) => {
                let y = operands.remove(0);
                if binary.is_bias {
                    args::expect_rank(&x, "the input", 2)?;
                    args::expect_shape(&y, "the bias", &x.dims()[x.rank() - 1..])?;
                }
                (binary.whole)(context, x, y)
            }
            Self::Reduce { reduction, axis, .. } => reduction.whole(context, x, axis),
        }
    }
}
