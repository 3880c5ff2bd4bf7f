//! The ops that a formula may hold, each with the arithmetic of its own kernel.

use rondel_simd::{Accumulator, Simd, math, vectorize};

use crate::math::elementwise;
use crate::math::reduce::Fold;
use crate::math::unary::relu;
use crate::support::lanes;
use crate::support::prelude::*;

/// A function of one element.
#[derive(Clone, Copy)]
pub(crate) struct Unary {
    /// Without an operand, the output holds it.
    pub(super) apply: fn(&mut [f32], Option<&[f32]>),
    /// How many additions take as long.
    pub(super) cost: usize,
}

/// A function of two elements.
#[derive(Clone, Copy)]
pub(crate) struct Binary {
    /// Takes the length of a row. The output holds an operand that is missing.
    pub(super) apply: fn(&mut [f32], usize, [Option<Operand>; 2]),
    /// The same with any broadcasting.
    pub(super) whole: fn(&Context, Tensor, Tensor) -> Result<Tensor>,
    /// Whether the second operand must be a vector that fits the first.
    pub(super) is_bias: bool,
}

/// A reduction that keeps its axis.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reduction {
    Sum,
    Mean,
    Max,
}

#[derive(Clone, Copy)]
pub(crate) enum Operator {
    Unary(Unary),
    Binary(Binary),
    Reduce(Reduction),
}

/// One side of a [`Binary`] over some rows.
#[derive(Clone, Copy)]
pub(super) struct Operand<'a> {
    pub values: &'a [f32],
    /// From one row's values to the next one's.
    pub stride: usize,
    /// Whether a row has a value for each element, or one for all.
    pub varies_along: bool,
}

impl Operator {
    pub fn named(op: &str) -> Option<Self> {
        macro_rules! unary {
            ($cost:literal, |$x:ident| $value:expr) => {
                Self::Unary(Unary {
                    apply: |output, x| {
                        map(
                            output,
                            x,
                            #[inline(always)]
                            |$x| $value,
                        )
                    },
                    cost: $cost,
                })
            };
        }
        macro_rules! binary {
            ($function:expr) => {
                Self::Binary(Binary {
                    apply: |output, len, operands| zip(output, len, operands, $function),
                    whole: |context, x, y| {
                        elementwise::Binary::<f32, f32>::new($function).apply(context, x, y)
                    },
                    is_bias: op == "BiasAdd",
                })
            };
        }
        Some(match op {
            "Abs" => unary!(1, |x| x.abs()),
            "Neg" => unary!(1, |x| -x),
            "Square" => unary!(1, |x| x * x),
            "Relu" => unary!(1, |x| relu(x)),
            "Relu6" => unary!(1, |x| x.clamp(0.0, 6.0)),
            "Reciprocal" => unary!(3, |x| x.recip()),
            "Sqrt" => unary!(4, |x| x.sqrt()),
            "Rsqrt" => unary!(6, |x| x.sqrt().recip()),
            "Exp" => unary!(6, |x| math::exp(x)),
            "Log" => unary!(8, |x| math::ln(x)),
            "Tanh" => unary!(8, |x| math::tanh(x)),
            "Sigmoid" => unary!(8, |x| math::sigmoid(x)),
            "Erf" => unary!(12, |x| math::erf(x)),
            "Erfc" => unary!(12, |x| math::erfc(x)),
            "Add" | "AddV2" | "BiasAdd" => binary!(|x, y| x + y),
            "Sub" => binary!(|x, y| x - y),
            "Mul" => binary!(|x, y| x * y),
            "Div" | "RealDiv" => binary!(|x, y| x / y),
            "SquaredDifference" => binary!(|x, y| (x - y) * (x - y)),
            "Maximum" => binary!(f32::greater),
            "Minimum" => binary!(f32::lesser),
            "Sum" => Self::Reduce(Reduction::Sum),
            "Mean" => Self::Reduce(Reduction::Mean),
            "Max" => Self::Reduce(Reduction::Max),
            _ => return None,
        })
    }
}

impl Reduction {
    /// Reduces each row of `len` values to an element of `output`.
    pub(super) fn apply(self, output: &mut [f32], values: &[f32], len: usize) {
        let simd = Simd::best();
        for (total, row) in output.iter_mut().zip(values.chunks_exact(len)) {
            *total = if self == Self::Max { simd.max(row) } else { simd.sum(row) };
        }
        self.finish(output, len);
    }

    /// The same along any axis.
    pub(super) fn whole(self, context: &Context, x: Tensor, axis: i64) -> Result<Tensor> {
        let fold = if self == Self::Max { Fold::<f32>::max(DType::F32) } else { Fold::sum() };
        let (mut totals, count) = fold.along(context, x, &Tensor::scalar(axis), true)?;
        self.finish(totals.as_mut_slice()?, count);
        Ok(totals)
    }

    fn finish(self, totals: &mut [f32], count: usize) {
        if self == Self::Mean {
            for total in totals {
                *total /= count as f32;
            }
        }
    }
}

#[inline(always)]
fn map(output: &mut [f32], x: Option<&[f32]>, f: impl Fn(f32) -> f32) {
    vectorize(
        #[inline(always)]
        || match x {
            Some(x) => {
                for (y, x) in output.iter_mut().zip(x) {
                    *y = f(*x);
                }
            }
            None => {
                for y in output {
                    *y = f(*y);
                }
            }
        },
    );
}

/// An [`Operand`] in one row.
enum Row<'a> {
    Output,
    Same(f32),
    Each(&'a [f32]),
}

impl<'a> Row<'a> {
    #[inline(always)]
    fn of(operand: Option<Operand<'a>>, index: usize) -> Self {
        match operand {
            None => Self::Output,
            Some(Operand { values, stride, varies_along: true }) => {
                Self::Each(&values[index * stride..])
            }
            Some(Operand { values, stride, .. }) => Self::Same(values[index * stride]),
        }
    }
}

#[inline(always)]
fn zip(output: &mut [f32], len: usize, [x, y]: [Option<Operand>; 2], f: impl Fn(f32, f32) -> f32) {
    use Row::{Each, Output, Same};
    vectorize(
        #[inline(always)]
        || {
            for (index, row) in output.chunks_exact_mut(len).enumerate() {
                match (Row::of(x, index), Row::of(y, index)) {
                    (Each(x), Each(y)) => lanes::zip(row, [x, y], |[x, y]| f(x, y)),
                    (Each(x), Same(y)) => lanes::zip(row, [x], |[x]| f(x, y)),
                    (Same(x), Each(y)) => lanes::zip(row, [y], |[y]| f(x, y)),
                    (Same(x), Same(y)) => row.fill(f(x, y)),
                    (Output, Each(y)) => lanes::update(row, [y], |x, [y]| f(x, y)),
                    (Each(x), Output) => lanes::update(row, [x], |y, [x]| f(x, y)),
                    (Output, Same(y)) => lanes::update(row, [], |x, []| f(x, y)),
                    (Same(x), Output) => lanes::update(row, [], |y, []| f(x, y)),
                    (Output, Output) => lanes::update(row, [], |x, []| f(x, x)),
                }
            }
        },
    );
}
