//! Rounding floats to the levels of a quantised type, for training that is aware of quantisation.

use rondel_ops::support::prelude::*;

pub fn define(ops: &mut Registry) {
    for signature in [
        "FakeQuantWithMinMaxArgs(inputs: float32) -> (outputs: float32) { min: float = -6, \
         max: float = 6, num_bits: int = 8, narrow_range: bool = false }",
        "FakeQuantWithMinMaxVars(inputs: float32, min: float32, max: float32) \
         -> (outputs: float32) { num_bits: int = 8, narrow_range: bool = false }",
        "FakeQuantWithMinMaxVarsPerChannel(inputs: float32, min: float32, max: float32) \
         -> (outputs: float32) { num_bits: int = 8, narrow_range: bool = false }",
    ] {
        ops.define(signature, |spec| {
            let quantiser = Quantiser::new(spec)?;
            single(move |context| {
                let x = context.input(0);
                let grids = quantiser.grids(context, 0)?;
                let rounded = x.as_slice::<f32>()?.iter().zip(grids.iter().cycle());
                let rounded = rounded.map(|(&x, grid)| grid.map_or(0.0, |grid| grid.round(x)));
                values::tensor(context, x.shape(), &Vec::from_iter(rounded))
            })
        });
    }
    for signature in [
        "FakeQuantWithMinMaxArgsGradient(gradients: float32, inputs: float32) \
             -> (backprops: float32) { min: float = -6, max: float = 6, num_bits: int = 8, \
             narrow_range: bool = false }",
        "FakeQuantWithMinMaxVarsGradient(gradients: float32, inputs: float32, \
             min: float32, max: float32) -> (backprops_wrt_input: float32, \
             backprop_wrt_min: float32, backprop_wrt_max: float32) { num_bits: int = 8, \
             narrow_range: bool = false }",
        "FakeQuantWithMinMaxVarsPerChannelGradient(gradients: float32, inputs: float32, \
             min: float32, max: float32) -> (backprops_wrt_input: float32, \
             backprop_wrt_min: float32, backprop_wrt_max: float32) { num_bits: int = 8, \
             narrow_range: bool = false }",
    ] {
        ops.define(signature, |spec| {
            let quantiser = Quantiser::new(spec)?;
            several(move |context| quantiser.gradients(context))
        });
    }
}

struct Quantiser {
    /// The lowest and the highest level.
    levels: [f32; 2],
    /// The range, unless it is in two inputs.
    fixed: Option<[f32; 2]>,
    is_per_channel: bool,
}

/// A range that has been moved so that zero is one of its levels.
#[derive(Clone, Copy)]
struct Grid {
    least: f32,
    most: f32,
    step: f32,
    levels_per_unit: f32,
}

impl Grid {
    fn round(self, x: f32) -> f32 {
        let zero = (-self.least * self.levels_per_unit + 0.5).floor();
        let clamped = if x.is_nan() { x } else { x.min(self.most).max(self.least) };
        ((clamped - self.least) * self.levels_per_unit - zero + 0.5).floor() * self.step
    }
}

impl Quantiser {
    fn new(spec: &KernelSpec) -> Result<Self> {
        let bits: i64 = spec.attr("num_bits")?;
        ensure!((2..=16).contains(&bits), InvalidArgument, "num_bits must be from 2 to 16");
        let fixed = spec.attr("min").ok().zip(spec.attr("max").ok()).map(<[f32; 2]>::from);
        ensure!(fixed.is_none_or(|[min, max]| min < max), InvalidArgument, "min must be below max");
        let levels = [spec.attr::<bool>("narrow_range")?.into(), ((1 << bits) - 1) as f32];
        Ok(Self { levels, fixed, is_per_channel: spec.node().op().contains("PerChannel") })
    }

    /// Those of the channels of an input, which its bounds follow. A range from 0 to 0 has none.
    fn grids(&self, context: &Context, input: usize) -> Result<Vec<Option<Grid>>> {
        if let Some([min, max]) = self.fixed {
            return Ok(vec![self.grid(min, max)]);
        }
        let x = context.input(input);
        args::expect_rank(x, "the input", self.is_per_channel.into())?;
        let [min, max] = [1, 2].map(|offset| context.input(input + offset));
        for bound in [min, max] {
            args::expect_shape(
                bound,
                "a bound",
                &x.dims()[x.rank() - usize::from(self.is_per_channel)..],
            )?;
        }
        Ok(min
            .as_slice()?
            .iter()
            .zip(max.as_slice()?)
            .map(|(&min, &max)| self.grid(min, max))
            .collect())
    }

    fn grid(&self, min: f32, max: f32) -> Option<Grid> {
        let [lowest, highest] = self.levels;
        let step = (max - min) / (highest - lowest);
        let zero = (lowest - min / step).clamp(lowest, highest).round();
        let levels_per_unit = (highest - lowest) / (max - min);
        let grid = Grid {
            least: (lowest - zero) * step,
            most: (highest - zero) * step,
            step,
            levels_per_unit,
        };
        ([min, max] != [0.0; 2]).then_some(grid)
    }

    /// The gradient passes through the rounding. That of a value outside the range goes to its
    /// bound.
    fn gradients(&self, context: &Context) -> Result<[Tensor; 3]> {
        let x = context.input(1);
        args::expect_shape(context.input(0), "the gradient", x.dims())?;
        let grids = self.grids(context, 1)?;
        let mut passed = context.input(0).to_vec::<f32>()?;
        let mut to_bounds = [vec![0.0; grids.len()], vec![0.0; grids.len()]];
        for (at, (&x, slope)) in x.as_slice::<f32>()?.iter().zip(&mut passed).enumerate() {
            let channel = at % grids.len();
            if let Some(grid) = grids[channel].filter(|grid| !(grid.least..=grid.most).contains(&x))
            {
                to_bounds[usize::from(x > grid.most)][channel] += std::mem::take(slope);
            }
        }
        let shape = if self.is_per_channel { [grids.len()].into() } else { Shape::SCALAR };
        let [to_min, to_max] = to_bounds.map(|sums| values::tensor(context, &shape, &sums));
        Ok([values::tensor(context, x.shape(), &passed)?, to_min?, to_max?])
    }
}
