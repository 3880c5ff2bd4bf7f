//! Special functions, element by element and in double precision.

use std::f64::consts::{FRAC_1_SQRT_2, PI};

use rondel_ops::support::prelude::*;
use spec_math::cephes64 as cephes;

type Function = fn(f64) -> f64;

const UNARY: &[(&str, Function)] = &[
    ("BesselI0", cephes::i0),
    ("BesselI0e", cephes::i0e),
    ("BesselI1", cephes::i1),
    ("BesselI1e", cephes::i1e),
    ("BesselJ0", libm::j0),
    ("BesselJ1", libm::j1),
    ("BesselK0", |x| if x <= 0.0 { f64::INFINITY } else { cephes::k0(x) }),
    ("BesselK0e", |x| if x <= 0.0 { f64::INFINITY } else { cephes::k0e(x) }),
    ("BesselK1", |x| if x <= 0.0 { f64::INFINITY } else { cephes::k1(x) }),
    ("BesselK1e", |x| if x <= 0.0 { f64::INFINITY } else { cephes::k1e(x) }),
    ("BesselY0", |x| libm::y0(x.max(0.0))),
    ("BesselY1", |x| libm::y1(x.max(0.0))),
    ("Dawsn", cephes::dawsn),
    ("Digamma", |x| if x == 0.0 { f64::NEG_INFINITY } else { digamma(x) }),
    ("Erfinv", inverse_erf),
    ("Expint", exponential_integral),
    ("FresnelCos", |x| cephes::fresnl(x).1),
    ("FresnelSin", |x| cephes::fresnl(x).0),
    ("Ndtri", cephes::ndtri),
    ("Spence", cephes::spence),
];

pub fn define(ops: &mut Registry) {
    for &(name, function) in UNARY {
        ops.define(&format!("{name}(x: T) -> (y: T) {{ T: type }}"), move |spec| {
            each(spec, move |[x]| function(x))
        });
    }
    ops.define("Igamma(a: T, x: T) -> (z: T) { T: type }", |spec| {
        each(spec, |[a, x]| if x == 0.0 { 0.0 } else { incomplete_gamma(cephes::igam, a, x) })
    });
    ops.define("Igammac(a: T, x: T) -> (z: T) { T: type }", |spec| {
        each(spec, |[a, x]| incomplete_gamma(cephes::igamc, a, x))
    });
    ops.define("IgammaGradA(a: T, x: T) -> (z: T) { T: type }", |spec| {
        each(spec, |[a, x]| incomplete_gamma_slope(a, x))
    });
    ops.define("RandomGammaGrad(alpha: T, sample: T) -> (output: T) { T: type }", |spec| {
        each(spec, |[a, x]| {
            let density = ((a - 1.0) * x.ln() - x - libm::lgamma(a)).exp();
            if x == 0.0 { 0.0 } else { -incomplete_gamma_slope(a, x) / density }
        })
    });
    ops.define("Zeta(x: T, q: T) -> (z: T) { T: type }", |spec| each(spec, |[x, q]| zeta(x, q)));
    ops.define("Polygamma(a: T, x: T) -> (z: T) { T: type }", |spec| {
        each(spec, |[order, x]| polygamma(order, x))
    });
    ops.define("Betainc(a: T, b: T, x: T) -> (z: T) { T: type }", |spec| {
        each(spec, |[a, b, x]| cephes::incbet(a, b, x))
    });
    ops.define("NextAfter(x1: T, x2: T) -> (output: T) { T: type = float32 }", |spec| {
        match spec.attr("T")? {
            DType::F32 => each(spec, |[x, to]| libm::nextafterf(x as f32, to as f32).into()),
            _ => each(spec, |[x, to]| libm::nextafter(x, to)),
        }
    });
    ops.define(
        "ApproximateEqual(x: T, y: T) -> (z: bool) { T: type, tolerance: float = 1e-05 }",
        |spec| {
            let tolerance = f64::from(spec.attr::<f32>("tolerance")?);
            each(spec, move |[x, y]| ((x - y).abs() < tolerance).into())
        },
    );
    ops.define("PopulationCount(x: T) -> (y: uint8) { T: type }", |_| {
        single(|context| {
            let x = context.input(0);
            let elements = x.as_bytes()?.chunks(x.dtype().size().unwrap_or(1));
            let counts =
                elements.map(|bytes| bytes.iter().map(|byte| byte.count_ones() as u8).sum::<u8>());
            values::tensor(context, x.shape(), &Vec::from_iter(counts))
        })
    });
}

/// A kernel that broadcasts its inputs. A NaN among them gives a NaN.
fn each<const N: usize>(
    spec: &KernelSpec,
    function: impl Fn([f64; N]) -> f64 + Send + Sync + 'static,
) -> Made {
    let dtype = spec.node().output_types()[0];
    let if_nan = if dtype.is_float() { f64::NAN } else { 0.0 };
    single(move |context| {
        let (shape, inputs) = values::broadcast::<f64>(context, &Vec::from_iter(context.inputs()))?;
        let result = |at: usize| {
            let arguments = std::array::from_fn(|input| inputs[input][at]);
            if arguments.iter().any(|it| it.is_nan()) { if_nan } else { function(arguments) }
        };
        values::tensor_as(context, dtype, shape, &Vec::from_iter((0..inputs[0].len()).map(result)))
    })
}

fn digamma(x: f64) -> f64 {
    if x <= 0.0 && x == x.floor() { f64::NAN } else { cephes::psi(x) }
}

/// At a pole in `q`, the two sides agree only for an even `x`.
fn zeta(x: f64, q: f64) -> f64 {
    let is_pole = q <= 0.0 && q == q.floor();
    if is_pole && x != 1.0 && x % 2.0 != 0.0 { f64::NAN } else { cephes::zeta(x, q) }
}

fn polygamma(order: f64, x: f64) -> f64 {
    match order {
        0.0 => digamma(x),
        _ if order < 0.0 || order.fract() != 0.0 => f64::NAN,
        _ => -(-1.0f64).powf(order) * libm::tgamma(order + 1.0) * cephes::zeta(order + 1.0, x),
    }
}

fn inverse_erf(y: f64) -> f64 {
    // Near 0, `1 + y` would lose the digits of `y`.
    if y.abs() < 1e-5 {
        y * PI.sqrt() / 2.0 * (1.0 + PI / 12.0 * y * y)
    } else {
        cephes::ndtri(0.5 * y + 0.5) * FRAC_1_SQRT_2
    }
}

fn incomplete_gamma(function: fn(f64, f64) -> f64, a: f64, x: f64) -> f64 {
    if a <= 0.0 || x < 0.0 { f64::NAN } else { function(a, x) }
}

/// The derivative by `a`, from differences of the fourth order on the smaller of the two tails.
fn incomplete_gamma_slope(a: f64, x: f64) -> f64 {
    if x == 0.0 {
        return 0.0;
    }
    let (tail, sign): (fn(f64, f64) -> f64, f64) =
        if x > a { (cephes::igamc, -1.0) } else { (cephes::igam, 1.0) };
    let step = 1e-3 * a.min(a.sqrt());
    let difference =
        |step: f64| incomplete_gamma(tail, a + step, x) - incomplete_gamma(tail, a - step, x);
    sign * (8.0 * difference(step) - difference(2.0 * step)) / (12.0 * step)
}

/// Ei, for positive arguments: by its series, or by its asymptotic one.
fn exponential_integral(x: f64) -> f64 {
    const EULER: f64 = 0.577_215_664_901_532_9;
    if x < 0.0 {
        return f64::NAN;
    }
    if x > 40.0 {
        return x.exp() / x
            * (1..40).rev().fold(1.0, |inner, order| 1.0 + f64::from(order) / x * inner);
    }
    let term = |inner: f64, order: i32| x / f64::from(order) * (f64::from(order).recip() + inner);
    EULER + x.ln() + (1..150).rev().fold(0.0, term)
}
