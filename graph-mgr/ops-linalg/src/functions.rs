//! The square root, the logarithm and the exponential of a matrix, the cross product, and norms.

use std::sync::Arc;

use nalgebra::DMatrix;
use num_complex::Complex64;
use rondel_graph::Attrs;
use rondel_ops::support::cast::cast;
use rondel_ops::support::prelude::*;

use crate::batch::{Results, Routine, Scalar, Size, batched, square};
use crate::spectral::schur;

type Matrix = DMatrix<Complex64>;

pub fn define(ops: &mut Registry) {
    ops.define("MatrixSquareRoot(input: T) -> (output: T) { T: type }", |spec| {
        batched(spec, Function(root))
    });
    ops.define("MatrixLogarithm(input: T) -> (output: T) { T: type }", |spec| {
        batched(spec, Function(logarithm))
    });
    ops.define("MatrixExponential(input: T) -> (output: T) { T: type }", |spec| {
        batched(spec, Function(exponential))
    });
    ops.define("Cross(a: T, b: T) -> (product: T) { T: type }", |_| {
        single(|context| cross(context))
    });
    let core = Arc::new(ops.clone());
    ops.define(
        "EuclideanNorm(input: T, reduction_indices: Tidx) -> (output: T) \
         { keep_dims: bool = false, T: type, Tidx: type = int32 }",
        move |spec| {
            let core = core.clone();
            let keeps_axes = spec.attr("keep_dims")?;
            single(move |context| norms(&core, context, keeps_axes))
        },
    );
}

fn cross(context: &Context) -> Result<Tensor> {
    let shape = context.input(0).shape();
    ensure!(shape.ends_with(&[3]), FailedPrecondition, "the shape {shape} holds no vectors of 3");
    args::expect_shape(context.input(1), "b", shape)?;
    let a = values::read::<f64>(context, context.input(0))?;
    let b = values::read::<f64>(context, context.input(1))?;
    let product = |at: usize| {
        let [next, last] = [1, 2].map(|step| at / 3 * 3 + (at + step) % 3);
        a[next] * b[last] - a[last] * b[next]
    };
    let products = Vec::from_iter((0..a.len()).map(product));
    // Narrow integers wrap round.
    let dtype = context.input(0).dtype();
    let wide = if dtype.is_integer() { DType::I64 } else { dtype };
    cast(context, values::tensor_as(context, wide, shape, &products)?, dtype)
}

fn norms(core: &Registry, context: &Context, keeps_axes: bool) -> Result<Tensor> {
    let x = context.input(0);
    let squares = values::read_complex(context, x)?.into_iter().map(|[re, im]| re * re + im * im);
    let squares = values::tensor(context, x.shape(), &Vec::from_iter(squares))?;
    let attrs = Attrs::new().with("keep_dims", keeps_axes);
    let inputs = vec![squares, context.input(1).clone()];
    let sums = core.evaluate(context.device(), "Sum", attrs, inputs)?.remove(0);
    let roots = Vec::from_iter(sums.as_slice::<f64>()?.iter().map(|sum| [sum.sqrt(), 0.0]));
    values::complex_tensor(context, x.dtype(), sums.shape(), &roots)
}

/// A function of upper triangular matrices, which Schur's decomposition extends to all.
struct Function(fn(Matrix) -> Matrix);

impl Routine for Function {
    fn shapes(&self, sizes: &[Size]) -> Result<Vec<Option<Shape>>> {
        square(sizes[0]).map(|_| vec![Some(sizes[0].into())])
    }

    fn run<T: Scalar>(&self, context: &Context, matrices: Vec<DMatrix<T>>) -> Result<Results> {
        let (q, t) = schur(&matrices[0])?;
        let mut result = &q * self.0(t) * q.adjoint();
        let is_real = result.iter().all(|it| it.im.abs() <= 1e-6 * result.norm());
        if !is_real && !context.input(0).dtype().is_complex() {
            result.fill(f64::NAN.into());
        }
        Ok(Results::default().matrix(&result))
    }
}

fn root(t: Matrix) -> Matrix {
    let mut root = Matrix::from_diagonal(&t.diagonal().map(Complex64::sqrt));
    for column in 0..t.ncols() {
        for row in (0..column).rev() {
            let known: Complex64 =
                (row + 1..column).map(|at| root[(row, at)] * root[(at, column)]).sum();
            root[(row, column)] =
                (t[(row, column)] - known) / (root[(row, row)] + root[(column, column)]);
        }
    }
    root
}

/// Series have converged after this many terms, on a matrix whose norm is below [`SMALL`].
const TERMS: u32 = 24;
const SMALL: f64 = 0.2;

/// Takes square roots until the series of `log(1 + x)` converges fast.
fn logarithm(mut t: Matrix) -> Matrix {
    let identity = Matrix::identity(t.nrows(), t.nrows());
    let mut roots = 0;
    while roots < 64 && (&t - &identity).norm() > SMALL {
        t = root(t);
        roots += 1;
    }
    let x = t - &identity;
    let term = |inner: Matrix, order: u32| identity.unscale(order.into()) - &x * inner;
    (&x * (1..TERMS).rev().fold(identity.unscale(TERMS.into()), term)).scale(2.0f64.powi(roots))
}

/// Halves the matrix until the series converges fast, and squares the result as often.
fn exponential(t: Matrix) -> Matrix {
    let identity = Matrix::identity(t.nrows(), t.nrows());
    let halvings = (t.norm() / SMALL).log2().ceil().clamp(0.0, 1023.0) as i32;
    let x = t.unscale(2.0f64.powi(halvings));
    let term = |inner: Matrix, order: u32| &identity + (&x * inner).unscale(order.into());
    (0..halvings).fold((1..TERMS).rev().fold(identity.clone(), term), |power, _| &power * &power)
}
