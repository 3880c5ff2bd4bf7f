//! What a fused product or convolution does to each tile of its result while that is in the cache.
//!
//! `fused_ops` lists the steps, and `args` holds their operands in order. TensorFlow's optimiser
//! writes a bias or a batch normalisation, perhaps an addition, and perhaps an activation.
//! [Ours](super::fuse) writes any chain.

use std::borrow::Cow;

use rondel_status::ResultExt;

use super::norm::per_channel;
use crate::math::elementwise::Binary;
use crate::support::number::{Real, vectorize};
use crate::support::prelude::*;
use crate::support::repeated;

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
    pub const ATTRS: &str = "num_args: int, fused_ops: list(string) = [], epsilon: float = 0.0001, leakyrelu_alpha: float = 0.2";

    pub fn new(spec: &KernelSpec) -> Result<Self> {
        if !spec.node().op().starts_with("_Fused") {
            return Ok(Self::default());
        }
        let mut steps = Vec::new();
        let mut operands = 2;
        for name in spec.attr::<Vec<&str>>("fused_ops")? {
            let other = |function| Step::Activate(Activation::Other(function));
            let step = match name {
                "BiasAdd" => Step::Bias,
                "Mul" => Step::Scale,
                "FusedBatchNorm" => Step::BatchNorm,
                "Add" => Step::Add,
                "Relu" => Step::Activate(Activation::Clamp(f64::INFINITY)),
                "Relu6" => Step::Activate(Activation::Clamp(6.0)),
                "LeakyRelu" => {
                    Step::Activate(Activation::Leaky(spec.attr::<f32>("leakyrelu_alpha")?.into()))
                }
                "Elu" => other(|x| if x < 0.0 { x.exp_m1() } else { x }),
                "Tanh" => other(f64::tanh),
                "Sigmoid" => other(|x| 1.0 / (1.0 + (-x).exp())),
                "GeluExact" => {
                    other(|x| 0.5 * x * libm::erfc(-x * std::f64::consts::FRAC_1_SQRT_2))
                }
                "GeluApproximate" => other(|x| {
                    0.5 * x * (1.0 + (0.797_884_560_802_865 * (x + 0.044715 * x.powi(3))).tanh())
                }),
                _ => bail!(Unimplemented, "the fusion of {name} is not supported"),
            };
            steps.push(step);
            operands += step.operands();
        }
        let given = spec.node().input_types().len();
        ensure!(
            given == operands,
            InvalidArgument,
            "its fused ops take {operands} inputs, but it has {given}"
        );
        let nodes = spec.node().attrs.optional("_fused_nodes")?.unwrap_or_default();
        Ok(Self { steps, nodes, epsilon: spec.attr::<f32>("epsilon")?.into() })
    }

    /// Checks the operands against a result of `shape`, whose last axis holds the channels. The
    /// steps from the first whose operand broadcasts in some other way than by channel are left for
    /// [`Epilogue::finish`].
    pub fn bind<'a, T: Real>(
        &'a self,
        context: &'a Context,
        shape: &Shape,
    ) -> Result<Epilogue<'a, T>> {
        let channels = shape[shape.rank() - 1];
        let mut passes = Passes::new();
        let mut input = 2;
        let mut taken = 0;
        let by_channel = |x: &Tensor| {
            x.len() == channels && x.dims().last() == Some(&channels) && x.rank() <= shape.rank()
        };
        let vector = |index| {
            context.input(index).as_slice().map(|values| repeated(values, shape.elements()))
        };
        let shift = |factors, offsets| Pass::Shift { factors, offsets, most: None };
        for &step in &self.steps {
            let is_shift = match step {
                Step::Bias => context.input(input).dims() == [channels],
                Step::Add => by_channel(context.input(input)),
                _ => false,
            };
            match (step, passes.last_mut()) {
                (
                    Step::Activate(Activation::Clamp(limit)),
                    Some(Pass::Shift { most: most @ None, .. }),
                ) => {
                    *most = Some(T::from_f64(limit));
                }
                (Step::Activate(activation), _) => passes.push(Pass::Activate(activation)),
                (_, Some(last @ Pass::Scale(_))) if is_shift => {
                    if let Pass::Scale(factors) = last {
                        *last = shift(Some(std::mem::take(factors)), vector(input)?);
                    }
                }
                _ if is_shift => passes.push(shift(None, vector(input)?)),
                (Step::Add, _) if context.input(input).shape() == shape => {
                    passes.push(Pass::Add(context.input(input).as_slice()?));
                }
                (Step::Scale, _) if by_channel(context.input(input)) => {
                    passes.push(Pass::Scale(vector(input)?));
                }
                (Step::BatchNorm, None) => {
                    let [scale, offset, mean, variance] =
                        per_channel::<T, 4>(context, shape, input)?;
                    let factor =
                        |c: usize| scale[c] / (variance[c] + T::from_f64(self.epsilon)).sqrt();
                    let offsets = (0..channels).map(|c| offset[c] - mean[c] * factor(c));
                    passes
                        .push(shift(Some((0..channels).map(factor).collect()), offsets.collect()));
                }
                _ => break,
            }
            input += step.operands();
            taken += 1;
        }
        Ok(Epilogue { fusion: self, passes, channels, input, taken })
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

/// One loop over a tile, for one or more steps. Numbers by channel may be [`repeated`].
enum Pass<'a, T: Clone> {
    /// Perhaps a product, then a sum, then perhaps a clamp between zero and `most`.
    Shift {
        factors: Option<Cow<'a, [T]>>,
        offsets: Cow<'a, [T]>,
        most: Option<T>,
    },
    Scale(Cow<'a, [T]>),
    Add(&'a [T]),
    Activate(Activation),
}

type Passes<'a, T> = smallvec::SmallVec<[Pass<'a, T>; 4]>;

/// A [`Fusion`] with its operands.
pub(crate) struct Epilogue<'a, T: Clone> {
    fusion: &'a Fusion,
    passes: Passes<'a, T>,
    channels: usize,
    /// The first input that no pass uses.
    input: usize,
    /// How many steps the passes stand for.
    taken: usize,
}

impl<T: Real> Epilogue<'_, T> {
    /// Takes the steps that could not be applied by tiles, as their own nodes would.
    pub fn finish(&self, context: &Context, mut x: Tensor) -> Result<Tensor> {
        let mut input = self.input;
        for (index, &step) in self.fusion.steps.iter().enumerate().skip(self.taken) {
            let operand = || context.input(input).clone();
            x = match step {
                Step::Activate(activation) => {
                    self.pass(&Pass::Activate(activation), 0, 0, x.as_mut_slice()?);
                    Ok(x)
                }
                Step::Bias => args::expect_shape(&operand(), "the bias", &x.dims()[x.rank() - 1..])
                    .and_then(|()| Binary::new(T::plus).apply(context, x, operand())),
                Step::Add => Binary::new(T::plus).apply(context, x, operand()),
                Step::Scale => Binary::new(T::times).apply(context, x, operand()),
                Step::BatchNorm => {
                    Err(status!(Unimplemented, "a batch normalisation must be the first fused op"))
                }
            }
            .context(|| self.fusion.nodes.get(index).map_or("a fused op", String::as_str))?;
            input += step.operands();
        }
        Ok(x)
    }

    /// Finishes whole rows of the result, or a part of one, from its element `start` on.
    pub fn apply(&self, start: usize, tile: &mut [T]) {
        /// The elements that stay in the first cache from one pass to the next.
        const BLOCK: usize = 4096;
        if self.passes.is_empty() {
            return;
        }
        let block = BLOCK.next_multiple_of(self.channels);
        let channel = start % self.channels;
        for (index, values) in tile.chunks_mut(block).enumerate() {
            for pass in &self.passes {
                self.pass(pass, start + index * block, channel, values);
            }
        }
    }

    fn pass(&self, pass: &Pass<T>, start: usize, channel: usize, values: &mut [T]) {
        #[inline(always)]
        fn by_rows<T: Real>(values: &mut [T], a: &[T], b: &[T], combine: impl Fn(T, T, T) -> T) {
            for row in values.chunks_mut(a.len()) {
                for at in 0..row.len().min(a.len()).min(b.len()) {
                    row[at] = combine(row[at], a[at], b[at]);
                }
            }
        }
        /// A NaN stays.
        #[inline(always)]
        fn clamp<T: Real>(x: T, least: T, most: T) -> T {
            let x = if x < least { least } else { x };
            if x > most { most } else { x }
        }
        vectorize::<T>(
            #[inline(always)]
            || match *pass {
                Pass::Shift { ref factors, ref offsets, most } => {
                    let (least, most) =
                        most.map_or((T::LEAST, T::GREATEST), |most| (T::ZERO, most));
                    let offsets = &offsets[channel..];
                    match factors {
                        Some(factors) => {
                            by_rows(values, &factors[channel..], offsets, |x, a, b| {
                                clamp(x * a + b, least, most)
                            });
                        }
                        None => {
                            by_rows(values, offsets, offsets, |x, b, _| clamp(x + b, least, most));
                        }
                    }
                }
                Pass::Scale(ref factors) => {
                    by_rows(values, &factors[channel..], factors, |x, a, _| x * a);
                }
                Pass::Add(terms) => by_rows(values, &terms[start..], terms, |x, b, _| x + b),
                Pass::Activate(Activation::Clamp(most)) => {
                    let most = T::from_f64(most);
                    for x in values {
                        *x = clamp(*x, T::ZERO, most);
                    }
                }
                Pass::Activate(Activation::Leaky(alpha)) => {
                    for x in values {
                        *x = if *x > T::ZERO { *x } else { *x * T::from_f64(alpha) };
                    }
                }
                Pass::Activate(Activation::Other(function)) => {
                    for x in values.iter_mut() {
                        *x = T::from_f64(function(x.to_f64().unwrap_or(f64::NAN)));
                    }
                }
            },
        );
    }
}
