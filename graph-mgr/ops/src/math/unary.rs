//! Functions of one element, activations and casts.

use rondel_simd::{Accumulator, Function, Simd, math};

use super::elementwise::{UnaryLoops, unary, unary_loops};
use crate::support::cast::cast;
use crate::support::number::{Number, floats, numbers, typed};
use crate::support::prelude::*;

pub(super) const SELU_SCALE: f64 = 1.050_700_987_355_480_5;
pub(super) const SELU_SCALE_ALPHA: f64 = 1.758_099_340_847_376_8;

struct Vectorised(Function);

impl UnaryLoops<f32, f32> for Vectorised {
    fn one(&self, x: f32) -> f32 {
        let mut value = [x];
        self.many(&mut value, None);
        value[0]
    }

    fn many(&self, output: &mut [f32], x: Option<&[f32]>) {
        match x {
            Some(x) => Simd::best().map(self.0, x, output),
            None => Simd::best().map_in_place(self.0, output),
        }
    }
}

/// A function that is called for each element anyway, so that all such can share one loop.
struct Called<T>(fn(T) -> T);

impl<T: Copy + 'static> UnaryLoops<T, T> for Called<T> {
    fn one(&self, x: T) -> T {
        self.0(x)
    }

    fn many(&self, output: &mut [T], x: Option<&[T]>) {
        for (at, y) in output.iter_mut().enumerate() {
            *y = self.0(x.map_or(*y, |x| x[at]));
        }
    }
}

fn called<T: rondel_tensor::Element>(function: fn(T) -> T) -> Made {
    unary_loops(Box::new(Called(function)))
}

fn map(name: &str) -> String {
    format!("{name}(x: T) -> (y: T) {{ T: type }}")
}

pub(super) fn define(ops: &mut Registry) {
    exact(ops);
    transcendental(ops);
    activations(ops);

    ops.define(
        "Cast(x: SrcT) -> (y: DstT) { SrcT: type, DstT: type, Truncate: bool = false }",
        |spec| {
            let from: DType = spec.attr("SrcT")?;
            let to: DType = spec.attr("DstT")?;
            let dropped = mantissa_bits(from)
                .zip(mantissa_bits(to))
                .and_then(|(from, to)| from.checked_sub(to));
            let dropped =
                dropped.filter(|_| from.size() > Some(2) && spec.attr("Truncate").unwrap_or(false));
            single(move |context| {
                let mut x = context.take_input(0);
                match dropped {
                    Some(bits) if from == DType::F32 => (x.as_mut_slice::<f32>()?.iter_mut())
                        .filter(|x| !x.is_nan())
                        .for_each(|x| *x = f32::from_bits(x.to_bits() >> bits << bits)),
                    Some(bits) => (x.as_mut_slice::<f64>()?.iter_mut())
                        .filter(|x| !x.is_nan())
                        .for_each(|x| *x = f64::from_bits(x.to_bits() >> bits << bits)),
                    None => {}
                }
                cast(context, x, to)
            })
        },
    );
}

fn mantissa_bits(dtype: DType) -> Option<u32> {
    let table = [(DType::BF16, 7), (DType::F16, 10), (DType::F32, 23), (DType::F64, 52)];
    table.iter().find(|row| row.0 == dtype).map(|row| row.1)
}

fn exact(ops: &mut Registry) {
    macro_rules! signed {
        ($($name:literal: $float:expr, $int:expr;)*) => {$(
            ops.define(&map($name), |spec| {
                typed!(spec, spec.attr("T")?, T: f32 | f64 => unary::<T, T>($float), i32 | i64 => unary::<T, T>($int))
            });
        )*};
    }
    signed! {
        "Abs": T::abs, T::wrapping_abs;
        "Neg": |x| -x, T::wrapping_neg;
        "Sign": |x| if x == 0.0 { 0.0 } else { x.signum() }, T::signum;
        "Round": T::round_ties_even, |x| x;
    }
    ops.define(&map("Square"), |spec| numbers!(spec, T => unary(|x: T| x.times(x))));
    ops.define(
        &map("Invert"),
        |spec| typed!(spec, spec.attr("T")?, T: i32 | i64 | u64 => unary(|x: T| !x)),
    );
    ops.define(&map("Floor"), |spec| floats!(spec, T => unary(T::floor)));
    ops.define(&map("Ceil"), |spec| floats!(spec, T => unary(T::ceil)));
    ops.define(&map("Rint"), |spec| floats!(spec, T => unary(T::round_ties_even)));
    ops.define(&map("Sqrt"), |spec| floats!(spec, T => unary(T::sqrt)));
    ops.define(&map("Rsqrt"), |spec| floats!(spec, T => unary(|x: T| x.sqrt().recip())));
    for name in ["Reciprocal", "Inv"] {
        ops.define(&map(name), |spec| floats!(spec, T => unary(T::recip)));
    }
    let test = |name| format!("{name}(x: T) -> (y: bool) {{ T: type }}");
    ops.define(&test("IsNan"), |spec| floats!(spec, T => unary(T::is_nan)));
    ops.define(&test("IsInf"), |spec| floats!(spec, T => unary(T::is_infinite)));
    ops.define(&test("IsFinite"), |spec| floats!(spec, T => unary(T::is_finite)));
}

fn transcendental(ops: &mut Registry) {
    type Scalar<T> = fn(T) -> T;
    let vectorised: [(&str, Function, Scalar<f64>); 5] = [
        ("Exp", Function::Exp, f64::exp),
        ("Log", Function::Ln, f64::ln),
        ("Tanh", Function::Tanh, f64::tanh),
        ("Sigmoid", Function::Sigmoid, |x| 1.0 / (1.0 + (-x).exp())),
        ("Erf", Function::Erf, libm::erf),
    ];
    for (name, single, double) in vectorised {
        ops.define(&map(name), move |spec| {
            typed!(spec, spec.attr("T")?, T:
                f32 => unary_loops::<T, T>(Box::new(Vectorised(single))),
                f64 => called::<T>(double),
            )
        });
    }
    macro_rules! both {
        ($($name:literal $method:ident),*) => {
            [$(($name, f32::$method as Scalar<f32>, f64::$method as Scalar<f64>)),*]
        };
    }
    let methods = both!("Log1p" ln_1p, "Expm1" exp_m1, "Sin" sin, "Cos" cos, "Tan" tan, "Asin" asin, "Acos" acos,
        "Atan" atan, "Sinh" sinh, "Cosh" cosh, "Asinh" asinh, "Acosh" acosh, "Atanh" atanh);
    for (name, single, double) in
        methods.into_iter().chain([("Lgamma", libm::lgammaf as _, libm::lgamma as _)])
    {
        ops.define(
            &map(name),
            move |spec| typed!(spec, spec.attr("T")?, T: f32 => called::<T>(single), f64 => called::<T>(double)),
        );
    }
    ops.define(
        &map("Erfc"),
        |spec| typed!(spec, spec.attr("T")?, T: f32 => unary::<T, T>(math::erfc), f64 => called::<T>(libm::erfc)),
    );
}

/// A NaN stays.
#[inline(always)]
pub(super) fn relu<T: Number>(x: T) -> T {
    if x < T::ZERO { T::ZERO } else { x }
}

fn activations(ops: &mut Registry) {
    let activation = |name| format!("{name}(features: T) -> (activations: T) {{ T: type }}");
    ops.define(&activation("Relu"), |spec| numbers!(spec, T => unary(relu::<T>)));
    ops.define(
        &activation("Relu6"),
        |spec| numbers!(spec, T => unary(|x: T| x.clamp(T::ZERO, 6 as T))),
    );
    ops.define(
        "LeakyRelu(features: T) -> (activations: T) { alpha: float = 0.2, T: type = float32 }",
        |spec| {
            let alpha: f32 = spec.attr("alpha")?;
            floats!(spec, T => unary(move |x: T| if x > 0.0 { x } else { x * T::from(alpha) }))
        },
    );
    ops.define(
        &activation("Elu"),
        |spec| floats!(spec, T => called(|x: T| if x < 0.0 { x.exp_m1() } else { x })),
    );
    ops.define(&activation("Selu"), |spec| {
        floats!(spec, T => called(|x: T| if x < 0.0 { SELU_SCALE_ALPHA as T * x.exp_m1() } else { SELU_SCALE as T * x }))
    });
    ops.define(
        &activation("Softplus"),
        |spec| floats!(spec, T => called(|x: T| (if x < 0.0 { 0.0 } else { x }) + (-x.abs()).exp().ln_1p())),
    );
    ops.define(
        &activation("Softsign"),
        |spec| floats!(spec, T => unary(|x: T| x / (1.0 + x.abs()))),
    );
}
