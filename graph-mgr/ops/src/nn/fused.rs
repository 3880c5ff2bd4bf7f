//! What a fused product or convolution does to each tile of its result while that is in the cache.
//!
//! `fused_ops` lists the steps, and `args` holds their operands in order. TensorFlow's optimiser writes a bias or a
//! batch normalisation, perhaps an addition, and perhaps an activation.

use crate::support::args::List;
use crate::support::number::{Real, vectorize};
use crate::support::prelude::*;

#[derive(Clone, Copy)]
enum Step {
    Bias,
    Scale,
    BatchNorm,
    Add,
    Activate(Activation),
}

#[derive(Clone, Copy)]
enum Activation {
    Clamp(f64),
    Leaky(f64),
    Other(fn(f64) -> f64),
}

/// The steps of one node, whose operands start at input 2.
#[derive(Clone, Default)]
pub(crate) struct Fusion {
    steps: Vec<Step>,
    epsilon: f64,
}

impl Fusion {
    pub const ATTRS: &str =
        "num_args: int, fused_ops: list(string) = [], epsilon: float = 0.0001, leakyrelu_alpha: float = 0.2";

    pub fn new(spec: &KernelSpec) -> Result<Self> {
        if !spec.node().op().starts_with("_Fused") {
            return Ok(Self::default());
        }
        let (mut steps, mut operands) = (Vec::new(), 2);
        for name in spec.attr::<Vec<&str>>("fused_ops")? {
            let other = |function| (Step::Activate(Activation::Other(function)), 0);
            let (step, count) = match name {
                "BiasAdd" => (Step::Bias, 1),
                "Mul" => (Step::Scale, 1),
                "FusedBatchNorm" => (Step::BatchNorm, 4),
                "Add" => (Step::Add, 1),
                "Relu" => (Step::Activate(Activation::Clamp(f64::INFINITY)), 0),
                "Relu6" => (Step::Activate(Activation::Clamp(6.0)), 0),
                "LeakyRelu" => (Step::Activate(Activation::Leaky(spec.attr::<f32>("leakyrelu_alpha")?.into())), 0),
                "Elu" => other(|x| if x < 0.0 { x.exp_m1() } else { x }),
                "Tanh" => other(f64::tanh),
                "Sigmoid" => other(|x| 1.0 / (1.0 + (-x).exp())),
                "GeluExact" => other(|x| 0.5 * x * libm::erfc(-x * std::f64::consts::FRAC_1_SQRT_2)),
                "GeluApproximate" => {
                    other(|x| 0.5 * x * (1.0 + (0.797_884_560_802_865 * (x + 0.044715 * x.powi(3))).tanh()))
                }
                _ => bail!(Unimplemented, "the fusion of {name} is not supported"),
            };
            steps.push(step);
            operands += count;
        }
        let given = spec.node().input_types().len();
        ensure!(given == operands, InvalidArgument, "its fused ops take {operands} inputs, but it has {given}");
        Ok(Self { steps, epsilon: spec.attr::<f32>("epsilon")?.into() })
    }

    /// Checks the operands against a result of `shape`, whose last axis holds the channels.
    pub fn bind<'a, T: Real>(&self, context: &'a Context, shape: &Shape) -> Result<Epilogue<'a, T>> {
        let (channels, mut inputs, mut passes) = (shape[shape.rank() - 1], context.inputs().skip(2), List::new());
        let mut operand = |whole: bool| {
            let input = inputs.next().ok_or_else(|| status!(InvalidArgument, "a fused op lacks an operand"))?;
            let fits = if whole {
                input.shape() == shape
            } else {
                input.len() == channels && input.dims().last() == Some(&channels)
            };
            ensure!(fits, InvalidArgument, "an operand of the shape {} does not fit the result {shape}", input.shape());
            input.as_slice::<T>()
        };
        for &step in &self.steps {
            passes.push(match step {
                Step::Bias => Pass::Shift(operand(false)?),
                Step::Scale => Pass::Scale(operand(false)?),
                Step::Add => Pass::Add(operand(true)?),
                Step::Activate(activation) => Pass::Activate(activation),
                Step::BatchNorm => {
                    let [scale, offset, mean, variance] =
                        [operand(false)?, operand(false)?, operand(false)?, operand(false)?];
                    let factor = |c: usize| scale[c] / (variance[c] + T::from_f64(self.epsilon)).sqrt();
                    Pass::Affine(
                        (0..channels)
                            .map(factor)
                            .chain((0..channels).map(|c| offset[c] - mean[c] * factor(c)))
                            .collect(),
                    )
                }
            });
        }
        Ok(Epilogue { passes, channels })
    }
}

enum Pass<'a, T> {
    Shift(&'a [T]),
    Scale(&'a [T]),
    /// The factors, then the offsets.
    Affine(Vec<T>),
    Add(&'a [T]),
    Activate(Activation),
}

/// A [`Fusion`] with its operands.
pub(crate) struct Epilogue<'a, T> {
    passes: List<Pass<'a, T>>,
    channels: usize,
}

impl<T: Real> Epilogue<'_, T> {
    /// Finishes whole rows of the result, from its element `start` on.
    pub fn apply(&self, start: usize, tile: &mut [T]) {
        /// The elements that stay in the first cache from one pass to the next.
        const BLOCK: usize = 2048;
        let block = BLOCK.next_multiple_of(self.channels);
        for (index, block_values) in tile.chunks_mut(block).enumerate() {
            self.passes.iter().for_each(|pass| self.pass(pass, start + index * block, block_values));
        }
    }

    fn pass(&self, pass: &Pass<T>, start: usize, values: &mut [T]) {
        #[inline(always)]
        fn by_rows<T: Real>(values: &mut [T], operand: &[T], combine: impl Fn(T, T) -> T) {
            for row in values.chunks_exact_mut(operand.len()) {
                for at in 0..row.len().min(operand.len()) {
                    row[at] = combine(row[at], operand[at]);
                }
            }
        }
        vectorize::<T>(
            #[inline(always)]
            || match *pass {
                Pass::Shift(offsets) => by_rows(values, offsets, T::plus),
                Pass::Scale(factors) => by_rows(values, factors, T::times),
                Pass::Affine(ref both) => {
                    by_rows(values, &both[..self.channels], T::times);
                    by_rows(values, &both[self.channels..], T::plus);
                }
                Pass::Add(terms) => by_rows(values, &terms[start..][..values.len()], T::plus),
                Pass::Activate(Activation::Clamp(most)) => {
                    let most = T::from_f64(most);
                    for x in values {
                        let positive = if *x < T::ZERO { T::ZERO } else { *x };
                        *x = if positive > most { most } else { positive };
                    }
                }
                Pass::Activate(Activation::Leaky(alpha)) => {
                    for x in values {
                        *x = if *x > T::ZERO { *x } else { *x * T::from_f64(alpha) };
                    }
                }
                Pass::Activate(Activation::Other(function)) => {
                    values.iter_mut().for_each(|x| *x = T::from_f64(function(x.to_f64().unwrap_or(f64::NAN))));
                }
            },
        );
    }
}
