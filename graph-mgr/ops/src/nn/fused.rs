//! What a fused product or convolution does to its sums before it stores them.
//!
//! `fused_ops` lists the ops, and `args` holds their operands in order. TensorFlow's optimiser
//! writes a bias or a batch normalisation, perhaps an addition, and perhaps an activation.
//! [Ours](crate::rewrite) writes any chain.

use rondel_status::ResultExt;

use super::norm::per_channel;
use crate::math::elementwise::Binary;
use crate::math::gemm::{Matrix, Step, Steps};
use crate::support::number::Real;
use crate::support::prelude::*;
use crate::support::{GRAIN, pieces};

#[derive(Clone, Copy)]
enum Op {
    Bias,
    Scale,
    BatchNorm,
    Add,
    /// Between zero and this.
    Clamp(f64),
    Leaky(f64),
    Function(fn(f64) -> f64),
}

impl Op {
    fn named(name: &str, spec: &KernelSpec) -> Result<Self> {
        Ok(match name {
            "BiasAdd" => Self::Bias,
            "Mul" => Self::Scale,
            "FusedBatchNorm" => Self::BatchNorm,
            "Add" => Self::Add,
            "Relu" => Self::Clamp(f64::INFINITY),
            "Relu6" => Self::Clamp(6.0),
            "LeakyRelu" => Self::Leaky(spec.attr::<f32>("leakyrelu_alpha")?.into()),
            "Elu" => Self::Function(|x| if x < 0.0 { x.exp_m1() } else { x }),
            "Tanh" => Self::Function(f64::tanh),
            "Sigmoid" => Self::Function(|x| 1.0 / (1.0 + (-x).exp())),
            "GeluExact" => {
                Self::Function(|x| 0.5 * x * libm::erfc(-x * std::f64::consts::FRAC_1_SQRT_2))
            }
            "GeluApproximate" => Self::Function(|x| {
                0.5 * x * (1.0 + (0.797_884_560_802_865 * (x + 0.044715 * x.powi(3))).tanh())
            }),
            _ => bail!(Unimplemented, "the fusion of {name} is not supported"),
        })
    }

    fn operands(self) -> usize {
        match self {
            Self::Bias | Self::Scale | Self::Add => 1,
            Self::BatchNorm => 4,
            Self::Clamp(_) | Self::Leaky(_) | Self::Function(_) => 0,
        }
    }

    /// Does what the op's own node would, with the operands from `input` on.
    fn apply<T: Real>(self, context: &Context, x: Tensor, input: usize) -> Result<Tensor> {
        let operand = || context.input(input).clone();
        match self {
            Self::Bias => {
                args::expect_shape(&operand(), "the bias", &x.dims()[x.rank() - 1..])?;
                Binary::new(T::plus).apply(context, x, operand())
            }
            Self::Add => Binary::new(T::plus).apply(context, x, operand()),
            Self::Scale => Binary::new(T::times).apply(context, x, operand()),
            Self::BatchNorm => {
                bail!(Unimplemented, "a batch normalisation must be the first fused op")
            }
            Self::Clamp(most) => {
                map(context, x, |x| num_traits::clamp(x, T::ZERO, T::from_f64(most)))
            }
            Self::Leaky(alpha) => {
                map(context, x, |x: T| if x > T::ZERO { x } else { x * T::from_f64(alpha) })
            }
            Self::Function(function) => {
                map(context, x, |x: T| T::from_f64(function(x.to_f64().unwrap_or(f64::NAN))))
            }
        }
    }
}

fn map<T: Real>(context: &Context, mut x: Tensor, f: impl Fn(T) -> T + Sync) -> Result<Tensor> {
    pieces(context.pool(), x.as_mut_slice()?, GRAIN, &|_, values| {
        for value in values {
            *value = f(*value);
        }
    });
    Ok(x)
}

/// The ops of one node, whose operands start at input 2.
#[derive(Clone, Default)]
pub(crate) struct Fusion {
    ops: Vec<Op>,
    /// The nodes that the ops once were.
    nodes: Vec<String>,
    epsilon: f64,
}

impl Fusion {
    pub const ATTRS: &str = "num_args: int, fused_ops: list(string) = [], epsilon: float = 0.0001, \
                             leakyrelu_alpha: float = 0.2";

    /// It has no ops unless the node is a fused one.
    pub fn new(spec: &KernelSpec) -> Result<Self> {
        if !spec.node().op().starts_with("_Fused") {
            return Ok(Self::default());
        }
        let names: Vec<&str> = spec.attr("fused_ops")?;
        let ops =
            names.into_iter().map(|name| Op::named(name, spec)).collect::<Result<Vec<_>>>()?;
        let operands = 2 + ops.iter().map(|op| op.operands()).sum::<usize>();
        let given = spec.node().input_types().len();
        ensure!(
            given == operands,
            InvalidArgument,
            "its fused ops take {operands} inputs, but it has {given}"
        );
        let nodes = spec.node().attrs.optional("_fused_nodes")?.unwrap_or_default();
        Ok(Self { ops, nodes, epsilon: spec.attr::<f32>("epsilon")?.into() })
    }

    /// Makes a result of `shape`, whose last axis holds the channels. `write` computes it with the
    /// steps that stand for the first ops. The others take a pass each: those from the first that is
    /// no [`Step`], or whose operand broadcasts in some other way than by channel.
    pub fn run<T: Real>(
        &self,
        context: &Context,
        shape: Shape,
        write: impl FnOnce(&mut [T], &[Step<T>]) -> Result<()>,
    ) -> Result<Tensor> {
        let normalisation;
        let mut steps = Steps::new();
        let mut ops = self.ops.iter().copied().enumerate().peekable();
        let mut input = 2;
        if let Some((_, op)) = ops.next_if(|(_, op)| matches!(op, Op::BatchNorm)) {
            normalisation = self.normalisation(context, &shape)?;
            steps.extend([Step::Scale(&normalisation[0]), Step::Shift(&normalisation[1])]);
            input += op.operands();
        }
        while let Some(&(_, op)) = ops.peek()
            && let Some(step) = step(context, &shape, op, input)
        {
            steps.push(step);
            input += op.operands();
            ops.next();
        }

        let mut result = context.allocate(T::DTYPE, shape)?;
        write(result.as_mut_slice()?, &steps)?;
        for (index, op) in ops {
            let node = || self.nodes.get(index).map_or("a fused op", String::as_str);
            result = op.apply::<T>(context, result, input).context(node)?;
            input += op.operands();
        }
        Ok(result)
    }

    /// The factors and the offsets of a batch normalisation that comes first.
    fn normalisation<T: Real>(&self, context: &Context, shape: &Shape) -> Result<[Vec<T>; 2]> {
        let [scale, offset, mean, variance] = per_channel::<T, 4>(context, shape, 2)?;
        let channels = 0..scale.len();
        let factor = |c: usize| scale[c] / (variance[c] + T::from_f64(self.epsilon)).sqrt();
        let offsets = channels.clone().map(|c| offset[c] - mean[c] * factor(c)).collect();
        Ok([channels.map(factor).collect(), offsets])
    }
}

/// The step that does what an op does to a result of `shape`, with its operand in `input`.
fn step<'a, T: Real>(
    context: &'a Context,
    shape: &Shape,
    op: Op,
    input: usize,
) -> Option<Step<'a, T>> {
    if let Op::Clamp(most) = op {
        return Some(Step::Clamp(T::ZERO, T::from_f64(most)));
    }
    let operand = (op.operands() == 1).then(|| context.input(input))?;
    let values = operand.as_slice().ok()?;
    let channels = shape[shape.rank() - 1];
    let is_by_channel = operand.len() == channels
        && operand.dims().last() == Some(&channels)
        && operand.rank() <= shape.rank();
    match op {
        Op::Bias if operand.dims() == [channels] => Some(Step::Shift(values)),
        Op::Add if is_by_channel => Some(Step::Shift(values)),
        Op::Scale if is_by_channel => Some(Step::Scale(values)),
        Op::Add if operand.shape() == shape => {
            Some(Step::Add(Matrix::new(values, values.len().checked_div(channels)?, channels)))
        }
        _ => None,
    }
}
