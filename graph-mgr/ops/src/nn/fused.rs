//! What a fused product or convolution does to each tile of its result while that is in the cache.
//!
//! `fused_ops` lists the steps, and `args` holds their operands in order. TensorFlow's optimiser writes a bias or a
//! batch normalisation, perhaps an addition, and perhaps an activation. [Ours](super::fuse) writes any chain.

use rondel_status::ResultExt;

use super::norm::per_channel;
use crate::math::elementwise::Binary;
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
    /// The nodes that the steps once were.
    nodes: Vec<String>,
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
            let other = |function| Step::Activate(Activation::Other(function));
            let step = match name {
                "BiasAdd" => Step::Bias,
                "Mul" => Step::Scale,
                "FusedBatchNorm" => Step::BatchNorm,
                "Add" => Step::Add,
                "Relu" => Step::Activate(Activation::Clamp(f64::INFINITY)),
                "Relu6" => Step::Activate(Activation::Clamp(6.0)),
                "LeakyRelu" => Step::Activate(Activation::Leaky(spec.attr::<f32>("leakyrelu_alpha")?.into())),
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
            operands += step.operands();
        }
        let given = spec.node().input_types().len();
        ensure!(given == operands, InvalidArgument, "its fused ops take {operands} inputs, but it has {given}");
        let nodes = spec.node().attrs.optional("_fused_nodes")?.unwrap_or_default();
        Ok(Self { steps, nodes, epsilon: spec.attr::<f32>("epsilon")?.into() })
    }

    /// Checks the operands against a result of `shape`, whose last axis holds the channels. The steps from the first
    /// whose operand broadcasts in some other way than by channel are left for [`Epilogue::finish`].
    pub fn bind<'a, T: Real>(&'a self, context: &'a Context, shape: &Shape) -> Result<Epilogue<'a, T>> {
        let (channels, mut passes, mut input) = (shape[shape.rank() - 1], List::new(), 2);
        for (index, &step) in self.steps.iter().enumerate() {
            let by_channel =
                |x: &Tensor| x.len() == channels && x.dims().last() == Some(&channels) && x.rank() <= shape.rank();
            passes.push(match step {
                Step::Activate(activation) => Pass::Activate(activation),
                Step::Bias if context.input(input).dims() == [channels] => {
                    Pass::Shift(context.input(input).as_slice()?)
                }
                Step::Add if by_channel(context.input(input)) => Pass::Shift(context.input(input).as_slice()?),
                Step::Add if context.input(input).shape() == shape => Pass::Add(context.input(input).as_slice()?),
                Step::Scale if by_channel(context.input(input)) => Pass::Scale(context.input(input).as_slice()?),
                Step::BatchNorm if index == 0 => {
                    let [scale, offset, mean, variance] = per_channel::<T, 4>(context, shape, input)?;
                    let factor = |c: usize| scale[c] / (variance[c] + T::from_f64(self.epsilon)).sqrt();
                    let offsets = (0..channels).map(|c| offset[c] - mean[c] * factor(c));
                    Pass::Affine((0..channels).map(factor).chain(offsets).collect())
                }
                _ => break,
            });
            input += step.operands();
        }
        Ok(Epilogue { fusion: self, passes, channels, input })
    }
}

impl Step {
    fn operands(self) -> usize {
        match self {
            Self::Activate(_) => 0,
            Self::BatchNorm => 4,
            _ => 1,
        }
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
    fusion: &'a Fusion,
    passes: List<Pass<'a, T>>,
    channels: usize,
    /// The first input that no pass uses.
    input: usize,
}

impl<T: Real> Epilogue<'_, T> {
    /// Takes the steps that could not be applied by tiles, as their own nodes would.
    pub fn finish(&self, context: &Context, mut x: Tensor) -> Result<Tensor> {
        let mut input = self.input;
        for (index, &step) in self.fusion.steps.iter().enumerate().skip(self.passes.len()) {
            let operand = || context.input(input).clone();
            x = match step {
                Step::Activate(activation) => {
                    self.pass(&Pass::Activate(activation), 0, x.as_mut_slice()?);
                    Ok(x)
                }
                Step::Bias => args::expect_shape(&operand(), "the bias", &x.dims()[x.rank() - 1..])
                    .and_then(|()| Binary::new(T::plus).apply(context, x, operand())),
                Step::Add => Binary::new(T::plus).apply(context, x, operand()),
                Step::Scale => Binary::new(T::times).apply(context, x, operand()),
                Step::BatchNorm => Err(status!(Unimplemented, "a batch normalisation must be the first fused op")),
            }
            .context(|| self.fusion.nodes.get(index).map_or("a fused op", String::as_str))?;
            input += step.operands();
        }
        Ok(x)
    }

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
