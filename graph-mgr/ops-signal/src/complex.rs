//! Making complex numbers, and taking them apart.

use num_complex::Complex64;
use rondel_ops::support::copy::{expand, transpose};
use rondel_ops::support::prelude::*;

pub fn define(ops: &mut Registry) {
    ops.define(
        "Complex(real: T, imag: T) -> (out: Tout) { T: type = float32, \
         Tout: type = complex64 }",
        |spec| binary(spec, |real, imaginary| Complex64::new(real.re, imaginary.re)),
    );
    ops.define(
        "Real(input: T) -> (output: Tout) { T: type = complex64, Tout: type = float32 }",
        |spec| unary(spec, |z| z.re.into()),
    );
    ops.define(
        "Imag(input: T) -> (output: Tout) { T: type = complex64, Tout: type = float32 }",
        |spec| unary(spec, |z| z.im.into()),
    );
    ops.define(
        "ComplexAbs(x: T) -> (y: Tout) { T: type = complex64, Tout: type = float32 }",
        |spec| unary(spec, |z| z.norm().into()),
    );
    ops.define(
        "Angle(input: T) -> (output: Tout) { T: type = complex64, Tout: type = float32 }",
        |spec| unary(spec, |z| z.arg().into()),
    );
    ops.define("Conj(input: T) -> (output: T) { T: type = complex64 }", |spec| {
        unary(spec, |z| z.conj())
    });
    ops.define(
        "ConjugateTranspose(x: T, perm: Tperm) -> (y: T) { T: type, Tperm: type = int32 }",
        |_| {
            single(|context| {
                let x = context.input(0);
                let order = args::per_axis(context.input(1), "perm", x.rank())?;
                args::axis_set(order.iter().copied(), x.rank())?;
                let order = order
                    .iter()
                    .map(|&axis| args::axis(axis, x.rank()))
                    .collect::<Result<Vec<_>>>()?;
                let moved = transpose(context, x, &order)?;
                if x.dtype().is_complex() {
                    map(context, &moved, x.dtype(), |z| z.conj())
                } else {
                    Ok(moved)
                }
            })
        },
    );
}

/// The elements of a tensor of any numeric type.
pub fn read(context: &Context, tensor: &Tensor) -> Result<Vec<Complex64>> {
    Ok(values::read_complex(context, tensor)?.into_iter().map(bytemuck::cast).collect())
}

/// A real `dtype` drops the imaginary parts.
pub fn write(
    context: &Context,
    dtype: DType,
    shape: impl Into<Shape>,
    values: &[Complex64],
) -> Result<Tensor> {
    values::complex_tensor(context, dtype, shape, bytemuck::cast_slice(values))
}

pub fn map(
    context: &Context,
    x: &Tensor,
    dtype: DType,
    function: fn(Complex64) -> Complex64,
) -> Result<Tensor> {
    write(context, dtype, x.shape(), &Vec::from_iter(read(context, x)?.into_iter().map(function)))
}

pub fn unary(spec: &KernelSpec, function: fn(Complex64) -> Complex64) -> Made {
    let dtype = spec.node().output_types()[0];
    single(move |context| map(context, context.input(0), dtype, function))
}

/// A kernel that folds its inputs element by element, with broadcasting.
pub fn binary(spec: &KernelSpec, function: fn(Complex64, Complex64) -> Complex64) -> Made {
    let dtype = spec.node().output_types()[0];
    ensure!(!spec.node().input_types().is_empty(), InvalidArgument, "it needs an input");
    single(move |context| {
        let shape = context
            .inputs()
            .try_fold(Shape::SCALAR, |shape, x| args::broadcast(&shape, x.dims()))?;
        let mut results = read(context, &expand(context, context.input(0), &shape)?)?;
        for operand in context.inputs().skip(1) {
            let operand = read(context, &expand(context, operand, &shape)?)?;
            results.iter_mut().zip(operand).for_each(|(x, y)| *x = function(*x, y));
        }
        write(context, dtype, shape, &results)
    })
}
