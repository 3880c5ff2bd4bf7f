//! The complex kernels of ops that work element by element.

use num_complex::Complex64 as C;
use rondel_graph::Node;
use rondel_ops::support::prelude::*;

use crate::complex::{binary, unary};

pub fn is_complex(node: &Node) -> bool {
    node.input_types().iter().chain(node.output_types()).any(|dtype| dtype.is_complex())
}

type Unary = fn(C) -> C;
type Binary = fn(C, C) -> C;

const UNARY: &[(&str, Unary)] = &[
    ("OnesLike", |_| C::ONE),
    ("Neg", |z| -z),
    ("Sign", |z| if z == C::ZERO { z } else { z / z.norm() }),
    ("Square", |z| z * z),
    ("Sqrt", C::sqrt),
    ("Rsqrt", |z| z.sqrt().inv()),
    ("Reciprocal", |z| z.inv()),
    ("Inv", |z| z.inv()),
    ("Exp", C::exp),
    ("Expm1", |z| (z / 2.0).exp() * (z / 2.0).sinh() * 2.0),
    ("Log", C::ln),
    ("Log1p", |z| C::new((z.re * (2.0 + z.re) + z.im * z.im).ln_1p() / 2.0, (z + 1.0).arg())),
    ("Sigmoid", |z| ((-z).exp() + 1.0).inv()),
    ("Sin", C::sin),
    ("Cos", C::cos),
    ("Tan", C::tan),
    ("Sinh", C::sinh),
    ("Cosh", C::cosh),
    ("Tanh", C::tanh),
    ("Asin", C::asin),
    ("Acos", C::acos),
    ("Atan", |z| on_side_of(z, z.atan())),
    ("Asinh", |z| on_side_of(z, z.asinh())),
    ("Acosh", C::acosh),
    ("Atanh", C::atanh),
];

const BINARY: &[(&str, Binary)] = &[
    ("Add", |x, y| x + y),
    ("AddV2", |x, y| x + y),
    ("AddN", |x, y| x + y),
    ("Sub", |x, y| x - y),
    ("Mul", |x, y| x * y),
    ("MulNoNan", |x, y| if y == C::ZERO { y } else { x * y }),
    ("Div", |x, y| x / y),
    ("RealDiv", |x, y| x / y),
    ("DivNoNan", |x, y| if y == C::ZERO { y } else { x / y }),
    ("Xdivy", |x, y| if x == C::ZERO { x } else { x / y }),
    ("Xlogy", |x, y| if x == C::ZERO { x } else { x * y.ln() }),
    ("Xlog1py", |x, y| if x == C::ZERO { x } else { x * (y + 1.0).ln() }),
    ("Pow", |x, y| if x == C::ZERO && y.re > 0.0 { x } else { x.powc(y) }),
    ("SquaredDifference", |x, y| (x - y).norm_sqr().into()),
    ("Equal", |x, y| f64::from(x == y).into()),
    ("NotEqual", |x, y| f64::from(x != y).into()),
    ("SqrtGrad", |y, dy| dy / y.conj() / 2.0),
    ("RsqrtGrad", |y, dy| dy * y.conj().powu(3) / -2.0),
    ("ReciprocalGrad", |y, dy| -dy * y.conj().powu(2)),
    ("TanhGrad", |y, dy| dy * (1.0 - y * y)),
    ("SigmoidGrad", |y, dy| dy * y * (1.0 - y)),
];

/// On a branch cut along the imaginary axis, the sign of the argument's zero picks the side.
fn on_side_of(argument: C, value: C) -> C {
    C::new(value.re.copysign(argument.re), value.im)
}

pub fn define(ops: &mut Registry) {
    for &(op, function) in UNARY {
        ops.overload(op, is_complex, move |spec| unary(spec, function));
    }
    for &(op, function) in BINARY {
        ops.overload(op, is_complex, move |spec| binary(spec, function));
    }
    ops.overload("Cast", is_complex, |spec| unary(spec, |z| z));
}
