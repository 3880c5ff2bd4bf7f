//! To quantised integers and back, apart or in one op.

use rondel_ops::support::copy::zeros;
use rondel_ops::support::prelude::*;

pub fn define(ops: &mut Registry) {
    for signature in [
        "QuantizeAndDequantize(input: T) -> (output: T) { signed_input: bool = true, \
         num_bits: int = 8, range_given: bool = false, input_min: float = 0, \
         input_max: float = 0, T: type }",
        "QuantizeAndDequantizeV2(input: T, input_min: T, input_max: T) -> (output: T) \
         { signed_input: bool = true, num_bits: int = 8, range_given: bool = false, T: type, \
         round_mode: string = 'HALF_TO_EVEN', narrow_range: bool = false, axis: int = -1 }",
        "QuantizeAndDequantizeV3(input: T, input_min: T, input_max: T, num_bits: int32) \
         -> (output: T) { signed_input: bool = true, range_given: bool = true, T: type, \
         narrow_range: bool = false, axis: int = -1 }",
        "QuantizeAndDequantizeV4(input: T, input_min: T, input_max: T) -> (output: T) \
         { signed_input: bool = true, num_bits: int = 8, range_given: bool = false, T: type, \
         round_mode: string = 'HALF_TO_EVEN', narrow_range: bool = false, axis: int = -1 }",
    ] {
        ops.define(signature, |spec| {
            let round_trip = RoundTrip::new(spec)?;
            single(move |context| round_trip.apply(context))
        });
    }
    ops.define(
        "QuantizeAndDequantizeV4Grad(gradients: T, input: T, input_min: T, input_max: T) \
         -> (input_backprop: T, input_min_backprop: T, input_max_backprop: T) { T: type, \
         axis: int = -1 }",
        |spec| {
            let axis = spec.attr("axis")?;
            several(move |context| {
                let x = context.input(1);
                args::expect_shape(context.input(0), "the gradient", x.dims())?;
                let channels = Channels::new(context, x, axis)?;
                let ranges = channels.ranges(context, 2)?;
                let mut slopes = values::read::<f64>(context, context.input(0))?;
                for (at, value) in values::read::<f64>(context, x)?.into_iter().enumerate() {
                    let [min, max] = ranges[channels.of(at)];
                    slopes[at] *= f64::from((min..=max).contains(&value));
                }
                let none = zeros(context, x.dtype(), channels.shape)?;
                Ok([values::tensor_as(context, x.dtype(), x.shape(), &slopes)?, none.clone(), none])
            })
        },
    );
    ops.define(
        "QuantizeV2(input: float32, min_range: float32, max_range: float32) -> (output: T, \
         output_min: float32, output_max: float32) { T: type, mode: string = 'MIN_COMBINED', \
         round_mode: string = 'HALF_AWAY_FROM_ZERO', narrow_range: bool = false, \
         axis: int = -1, ensure_minimum_range: float = 0.01 }",
        |spec| {
            let codec = Codec::new(spec)?;
            let least_width = spec.attr::<f32>("ensure_minimum_range")?.into();
            let round = if spec.attr("round_mode") == Ok("HALF_TO_EVEN") {
                f64::round_ties_even
            } else {
                f64::round
            };
            several(move |context| codec.quantise(context, least_width, round))
        },
    );
    ops.define(
        "Dequantize(input: T, min_range: float32, max_range: float32) -> (output: dtype) \
         { T: type, mode: string = 'MIN_COMBINED', narrow_range: bool = false, axis: int = -1, \
         dtype: type = float32 }",
        |spec| {
            let codec = Codec::new(spec)?;
            let dtype = spec.attr("dtype")?;
            single(move |context| codec.restore(context, dtype))
        },
    );
}

/// The slices of a tensor that each have a range of their own.
struct Channels {
    /// That of the bounds.
    shape: Shape,
    stride: usize,
}

impl Channels {
    /// With the axis -1, the whole tensor is one.
    fn new(context: &Context, x: &Tensor, axis: i64) -> Result<Self> {
        ensure!(
            (-1..x.rank() as i64).contains(&axis),
            InvalidArgument,
            "{} has no axis {axis}",
            x.shape()
        );
        let Ok(axis) = usize::try_from(axis) else {
            return Ok(Self { shape: Shape::SCALAR, stride: 1 });
        };
        let [_, count, stride] = args::around(x.dims(), axis);
        values::check_room(context, count, size_of::<[f64; 2]>())?;
        Ok(Self { shape: [count].into(), stride })
    }

    fn of(&self, element: usize) -> usize {
        element / self.stride % self.shape.elements()
    }

    /// From an input and the next.
    fn ranges(&self, context: &Context, input: usize) -> Result<Vec<[f64; 2]>> {
        let [min, max] = [input, input + 1].map(|input| {
            let count = self.shape.elements();
            ensure!(
                context.input(input).len() == count,
                InvalidArgument,
                "each bound must have {count} values"
            );
            values::read::<f64>(context, context.input(input))
        });
        Ok(min?.into_iter().zip(max?).map(<[f64; 2]>::from).collect())
    }
}

/// Rounds as `float32` does, which decides the values that lie halfway between two levels.
fn single_precision(value: f64) -> f64 {
    f64::from(value as f32)
}

/// The largest scale at which a range fits between `levels`, and the step between two of those.
fn tightest(range: [f64; 2], levels: [f64; 2]) -> (f64, f64) {
    let scale = |side: usize| {
        if levels[side] * range[side] > 0.0 { levels[side] / range[side] } else { f32::MAX.into() }
    };
    let side = usize::from(scale(0) >= scale(1));
    (scale(side), range[side] / levels[side])
}

struct RoundTrip {
    is_signed: bool,
    is_narrow: bool,
    /// Unless an input has them.
    bits: Option<i64>,
    is_range_given: bool,
    fixed_range: Option<[f64; 2]>,
    axis: i64,
    round: fn(f64) -> f64,
}

impl RoundTrip {
    fn new(spec: &KernelSpec) -> Result<Self> {
        let bound = |name| spec.attr::<f32>(name).ok().map(f64::from);
        let fixed_range = bound("input_min").zip(bound("input_max")).map(<[f64; 2]>::from);
        Ok(Self {
            is_signed: spec.attr("signed_input")?,
            is_narrow: spec.attr("narrow_range").unwrap_or(false),
            bits: spec.attr("num_bits").ok(),
            is_range_given: spec.attr("range_given")?,
            fixed_range,
            axis: spec.attr("axis").unwrap_or(-1),
            round: if spec.attr("round_mode") == Ok("HALF_UP") {
                |x| (x + 0.5).floor()
            } else {
                f64::round_ties_even
            },
        })
    }

    fn apply(&self, context: &Context) -> Result<Tensor> {
        let x = context.input(0);
        let bits = self.bits.map_or_else(|| values::scalar(context, 3, "num_bits"), Ok)?;
        ensure!((1..62).contains(&bits), InvalidArgument, "num_bits must be from 1 to 61");
        let count = (1i64 << bits) as f64;
        let levels = if self.is_signed {
            [f64::from(self.is_narrow) - count / 2.0, count / 2.0 - 1.0]
        } else {
            [0.0, count - 1.0]
        };
        let channels = Channels::new(context, x, self.axis)?;
        let mut values = values::read::<f64>(context, x)?;
        let ranges = self.ranges(context, &channels, &values)?;
        let precise =
            if x.dtype() == DType::F64 { std::convert::identity } else { single_precision };
        for (at, value) in values.iter_mut().enumerate() {
            let (scale, step) = tightest(ranges[channels.of(at)], levels);
            let [least, most] = levels.map(|level| level * step);
            let clamped = if self.is_range_given && !value.is_nan() {
                value.min(most).max(least)
            } else {
                *value
            };
            *value = (self.round)(precise(clamped * precise(scale))) * step;
        }
        values::tensor_as(context, x.dtype(), x.shape(), &values)
    }

    fn ranges(
        &self,
        context: &Context,
        channels: &Channels,
        values: &[f64],
    ) -> Result<Vec<[f64; 2]>> {
        if self.is_range_given {
            let ranges =
                self.fixed_range.map_or_else(|| channels.ranges(context, 1), |it| Ok(vec![it]))?;
            ensure!(
                ranges.iter().all(|[min, max]| min <= max),
                InvalidArgument,
                "input_min is above input_max"
            );
            return Ok(ranges);
        }
        let mut ranges = vec![[f64::MAX, f64::MIN]; channels.shape.elements()];
        for (at, &value) in values.iter().enumerate() {
            let [min, max] = &mut ranges[channels.of(at)];
            *min = min.min(value);
            *max = max.max(value);
        }
        Ok(ranges)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// The range's ends are the lowest and the highest level.
    MinCombined,
    /// Likewise, but the range is first moved by whole steps.
    MinFirst,
    /// Zero is level 0.
    Scaled,
}

struct Codec {
    dtype: DType,
    mode: Mode,
    levels: [f64; 2],
    axis: i64,
}

impl Codec {
    fn new(spec: &KernelSpec) -> Result<Self> {
        let dtype = spec.attr("T")?;
        let mut levels = match dtype {
            DType::QI8 => [i8::MIN.into(), i8::MAX.into()],
            DType::QI16 => [i16::MIN.into(), i16::MAX.into()],
            DType::QI32 => [i32::MIN.into(), i32::MAX.into()],
            DType::QU8 => [0.0, u8::MAX.into()],
            DType::QU16 => [0.0, u16::MAX.into()],
            other => return Err(spec.unsupported(other)),
        };
        let mode = match spec.attr("mode")? {
            "MIN_COMBINED" => Mode::MinCombined,
            "MIN_FIRST" => Mode::MinFirst,
            "SCALED" => Mode::Scaled,
            other => bail!(InvalidArgument, "there is no mode {other:?}"),
        };
        levels[0] += f64::from(mode == Mode::Scaled && spec.attr("narrow_range")?);
        Ok(Self { dtype, mode, levels, axis: spec.attr("axis")? })
    }

    fn quantise(
        &self,
        context: &Context,
        least_width: f64,
        round: fn(f64) -> f64,
    ) -> Result<[Tensor; 3]> {
        let x = context.input(0);
        let channels = Channels::new(context, x, self.axis)?;
        let mut ranges = channels.ranges(context, 1)?;
        let [lowest, highest] = self.levels;
        for [min, max] in &mut ranges {
            ensure!(*min <= *max, InvalidArgument, "min_range is above max_range");
            let width = min.abs().max(max.abs()).max(1.0) * least_width;
            *min = min.min(0.0);
            *max = max.max(*min + width).max(0.0);
            if self.mode == Mode::Scaled {
                let (scale, _) = tightest([*min, *max], self.levels);
                [*min, *max] = [lowest / scale, highest / scale];
            }
        }
        let mut values = values::read::<f64>(context, x)?;
        for (at, value) in values.iter_mut().enumerate() {
            let [min, max] = ranges[channels.of(at)];
            let scale = single_precision((highest - lowest) / single_precision(max - min));
            let scaled = |value: f64| single_precision(value * scale);
            let level = match self.mode {
                Mode::MinCombined => {
                    single_precision(scaled(single_precision(*value - min)) + lowest).round()
                }
                Mode::MinFirst => scaled(*value).round() - scaled(min).round() + lowest,
                Mode::Scaled => round(scaled(*value)),
            };
            *value = level.clamp(lowest, highest);
        }
        let levels = values::tensor_as(context, self.dtype.part(), x.shape(), &values)?
            .bitcast(self.dtype)?;
        let [min, max] = [0, 1].map(|side| {
            values::tensor_as(
                context,
                DType::F32,
                &channels.shape,
                &Vec::from_iter(ranges.iter().map(|it| it[side])),
            )
        });
        Ok([levels, min?, max?])
    }

    fn restore(&self, context: &Context, dtype: DType) -> Result<Tensor> {
        let x = context.input(0);
        let channels = Channels::new(context, x, self.axis)?;
        let ranges = channels.ranges(context, 1)?;
        let [lowest, highest] = self.levels;
        let mut values = values::read::<f64>(context, &x.parts()?)?;
        for (at, level) in values.iter_mut().enumerate() {
            let [min, max] = ranges[channels.of(at)];
            let step = (max - min) / (highest - lowest);
            *level = match self.mode {
                Mode::Scaled if x.dtype() == DType::QU8 || x.dtype() == DType::QU16 => {
                    *level * max / highest
                }
                Mode::Scaled => *level * (min / lowest).max(max / highest),
                Mode::MinFirst if step != 0.0 => ((min / step).round() + *level - lowest) * step,
                _ => min + (*level - lowest) * step,
            };
        }
        values::tensor_as(context, dtype, x.shape(), &values)
    }
}
