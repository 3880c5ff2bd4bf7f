//! Arithmetic on two broadcast operands, the gradients of activations, and sums of many.

use rondel_simd::Accumulator;

use super::elementwise::{Binary, binary, checked_binary};
use super::unary::{SELU_SCALE, SELU_SCALE_ALPHA};
use crate::state::variant;
use crate::support::combine::{Combine, combine_all};
use crate::support::number::{Number, floats, numbers, typed};
use crate::support::prelude::*;
use crate::text::concatenate;

fn pair(name: &str) -> String {
    format!("{name}(x: T, y: T) -> (z: T) {{ T: type }}")
}

fn nonzero<T: Number>(divisors: &[T]) -> Result<()> {
    ensure!(!divisors.contains(&T::ZERO), InvalidArgument, "Integer division by zero");
    Ok(())
}

fn natural<T: Number>(exponents: &[T]) -> Result<()> {
    ensure!(
        exponents.iter().all(|&y| y >= T::ZERO),
        InvalidArgument,
        "an integer has no negative powers"
    );
    Ok(())
}

fn power<T: Number>(base: T, exponent: i128) -> T {
    let bits = (0..i128::BITS - exponent.leading_zeros()).rev();
    bits.fold(T::ONE, |power, bit| {
        power.times(power).times(if exponent >> bit & 1 == 1 { base } else { T::ONE })
    })
}

/// Whether a remainder of truncating division has another sign than its divisor.
fn rounded_up<T: Number>(remainder: T, divisor: T) -> bool {
    remainder != T::ZERO && (remainder < T::ZERO) != (divisor < T::ZERO)
}

fn floored<T: Number>(remainder: T, divisor: T) -> T {
    if rounded_up(remainder, divisor) { remainder.plus(divisor) } else { remainder }
}

pub(super) fn define(ops: &mut Registry) {
    for name in ["Add", "AddV2"] {
        ops.define(&pair(name), |spec| match spec.attr("T")? {
            DType::String => single(|context| concatenate(context, b"")),
            _ => numbers!(spec, T => binary(T::plus)),
        });
    }
    ops.define(&pair("Mul"), |spec| numbers!(spec, T => binary(T::times)));
    ops.define(&pair("Maximum"), |spec| numbers!(spec, T => binary(T::greater)));
    ops.define(&pair("Minimum"), |spec| numbers!(spec, T => binary(T::lesser)));

    macro_rules! mixed {
        ($($($name:literal)|+: $float:expr, $int:expr;)*) => {$(
            for name in [$($name),+] {
                ops.define(&pair(name), |spec| {
                    typed!(spec, spec.attr("T")?, T: f32 | f64 => binary::<T, T>($float), i32 | i64 | u64 => $int)
                });
            }
        )*};
    }
    mixed! {
        "Sub": |x, y| x - y, binary(T::wrapping_sub);
        "SquaredDifference": |x, y| (x - y) * (x - y), binary(|x: T, y: T| x.wrapping_sub(y).wrapping_pow(2));
        "Div" | "RealDiv": |x, y| x / y, checked_binary(nonzero, T::wrapping_div);
        "TruncateDiv": |x, y| (x / y).trunc(), checked_binary(nonzero, T::wrapping_div);
        "Mod" | "TruncateMod": |x, y| x % y, checked_binary(nonzero, T::wrapping_rem);
        "FloorDiv": |x, y| (x / y).floor(),
            checked_binary(nonzero, |x: T, y| x.wrapping_div(y) - T::from(rounded_up(x.wrapping_rem(y), y)));
        "FloorMod": |x, y| floored(x % y, y), checked_binary(nonzero, |x: T, y| floored(x.wrapping_rem(y), y));
        "Pow": |x, y| if y == 2.0 { x * x } else { x.powf(y) }, checked_binary(natural, |x: T, y| power(x, y.into()));
    }

    macro_rules! real {
        ($($signature:expr => $function:expr,)*) => {$(
            ops.define(&$signature, |spec| floats!(spec, T => binary::<T, T>($function)));
        )*};
    }
    let from_output = |name| format!("{name}(y: T, dy: T) -> (z: T) {{ T: type }}");
    let backprop =
        |name, of| format!("{name}(gradients: T, {of}: T) -> (backprops: T) {{ T: type }}");
    real! {
        pair("DivNoNan") => |x, y| if y == 0.0 { 0.0 } else { x / y },
        pair("MulNoNan") => |x, y| if y == 0.0 { 0.0 } else { x * y },
        pair("Xdivy") => |x, y| if x == 0.0 { 0.0 } else { x / y },
        pair("Xlogy") => |x, y| if x == 0.0 { 0.0 } else { x * y.ln() },
        pair("Xlog1py") => |x, y| if x == 0.0 { 0.0 } else { x * y.ln_1p() },
        from_output("TanhGrad") => |y, dy| dy * (1.0 - y * y),
        from_output("SigmoidGrad") => |y, dy| dy * y * (1.0 - y),
        from_output("SqrtGrad") => |y, dy| if dy == 0.0 { 0.0 } else { 0.5 * dy / y },
        from_output("RsqrtGrad") => |y, dy| if dy == 0.0 { 0.0 } else { -0.5 * (dy * y) * (y * y) },
        from_output("ReciprocalGrad") => |y, dy| if dy == 0.0 { 0.0 } else { -dy * y * y },
        backprop("EluGrad", "outputs") => |dy, y| if y < 0.0 { (y + 1.0) * dy } else { dy },
        backprop("SeluGrad", "outputs") => |dy, y| dy * if y >= 0.0 { SELU_SCALE as T } else { y + SELU_SCALE_ALPHA as T },
        backprop("SoftplusGrad", "features") => |dy, x| dy / ((-x).exp() + 1.0),
        backprop("SoftsignGrad", "features") => |dy, x| dy / (1.0 + x.abs()).powi(2),
    }
    for (name, capped) in [("ReluGrad", false), ("Relu6Grad", true)] {
        ops.define(&backprop(name, "features"), move |spec| {
            numbers!(spec, T => binary(move |dy: T, x: T| dy.times(if (x > T::ZERO) & (!capped | (x < 6 as T)) { T::ONE } else { T::ZERO })))
        });
    }
    ops.define(
        "Atan2(y: T, x: T) -> (z: T) { T: type }",
        |spec| floats!(spec, T => binary(T::atan2)),
    );
    ops.define(
        "LeakyReluGrad(gradients: T, features: T) -> (backprops: T) { alpha: float = 0.2, T: type = float32 }",
        |spec| {
            let alpha: f32 = spec.attr("alpha")?;
            floats!(spec, T => binary(move |dy: T, x: T| if x > 0.0 { dy } else { dy * T::from(alpha) }))
        },
    );

    ops.define(
        "ClipByValue(t: T, clip_value_min: T, clip_value_max: T) -> (output: T) { T: type }",
        |spec| {
            numbers!(spec, T => {
                let at_most = Binary::new(T::lesser);
                let at_least = Binary::new(T::greater);
                single(move |context| {
                    let [x, low, high] = [0, 1, 2].map(|index| context.take_input(index));
                    for bound in [&low, &high].into_iter().filter(|bound| bound.rank() > 0) {
                        args::expect_shape(bound, "a bound that is no scalar", x.dims())?;
                    }
                    at_least.apply(context, at_most.apply(context, x, high)?, low)
                })
            })
        },
    );
    for (name, attrs) in [("AddN", ""), ("AccumulateNV2", ", shape: shape")] {
        ops.define(
            &format!("{name}(inputs: N*T) -> (sum: T) {{ N: int, T: type{attrs} }}"),
            |spec| {
                ensure!(spec.attr::<usize>("N")? > 0, InvalidArgument, "there is nothing to add");
                match spec.attr("T")? {
                    DType::Variant => single(|context| {
                        let first = context.take_input(0);
                        context.inputs().try_fold(first, variant::add)
                    }),
                    _ => numbers!(spec, T => single(add_n::<T>)),
                }
            },
        );
    }
}

fn add_n<T: Number>(context: &mut Context) -> Result<Tensor> {
    if let Some(first) = context.input(0).as_scalar::<T>()
        && let Some(sum) =
            context.inputs().skip(1).try_fold(first, |sum, term| Some(sum.plus(term.as_scalar()?)))
    {
        return Ok(Tensor::scalar(sum));
    }
    // The first two commute, so either may be overwritten without changing a bit.
    let swap = context.input_count() > 1 && !context.input(0).is_unique();
    let mut sum = context.take_input(usize::from(swap));
    context.inputs().try_for_each(|term| combine_all(Combine::Add, &mut sum, term))?;
    Ok(sum)
}
