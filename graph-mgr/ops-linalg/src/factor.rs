//! The factorisations that take a fixed number of steps, and determinants.

use nalgebra::DMatrix;
use rondel_ops::support::prelude::*;

use crate::batch::{Results, Routine, Scalar, Size, batched, square};
use crate::solve::singular;

pub fn define(ops: &mut Registry) {
    ops.define("Cholesky(input: T) -> (output: T) { T: type }", |spec| batched(spec, Cholesky));
    ops.define("CholeskyGrad(l: T, grad: T) -> (output: T) { T: type }", |spec| {
        batched(spec, CholeskyGradient)
    });
    ops.define(
        "Lu(input: T) -> (lu: T, p: output_idx_type) { T: type, \
         output_idx_type: type = int32 }",
        |spec| batched(spec, Lu),
    );
    ops.define("Qr(input: T) -> (q: T, r: T) { full_matrices: bool = false, T: type }", |spec| {
        batched(spec, Qr { is_full: spec.attr("full_matrices")? })
    });
    ops.define("MatrixDeterminant(input: T) -> (output: T) { T: type }", |spec| {
        batched(spec, Determinant { is_logarithm: false })
    });
    ops.define(
        "LogMatrixDeterminant(input: T) -> (sign: T, log_abs_determinant: T) { T: type }",
        |spec| batched(spec, Determinant { is_logarithm: true }),
    );
}

struct Cholesky;

impl Routine for Cholesky {
    fn shapes(&self, sizes: &[Size]) -> Result<Vec<Option<Shape>>> {
        square(sizes[0]).map(|_| vec![Some(sizes[0].into())])
    }

    /// As in TensorFlow, a matrix that is not positive definite gives NaNs.
    fn run<T: Scalar>(&self, _: &Context, mut matrices: Vec<DMatrix<T>>) -> Result<Results> {
        let size = matrices[0].nrows();
        // A complex number always has a square root, so the library does not fail on those.
        let is_positive =
            |lower: &DMatrix<T>| lower.diagonal().iter().all(|it| it.real() > it.imaginary().abs());
        let lower = matrices.remove(0).cholesky().map(|factor| factor.unpack()).filter(is_positive);
        let failure = || DMatrix::repeat(size, size, T::from_parts([f64::NAN; 2])).lower_triangle();
        Ok(Results::default().matrix(&lower.unwrap_or_else(failure)))
    }
}

struct CholeskyGradient;

impl Routine for CholeskyGradient {
    const MATRICES: usize = 2;

    fn shapes(&self, sizes: &[Size]) -> Result<Vec<Option<Shape>>> {
        ensure!(
            sizes[0] == sizes[1],
            InvalidArgument,
            "the factor and its gradient differ in shape"
        );
        Cholesky.shapes(sizes)
    }

    fn run<T: Scalar>(&self, _: &Context, matrices: Vec<DMatrix<T>>) -> Result<Results> {
        let lower = matrices[0].lower_triangle();
        let mut middle = (lower.adjoint() * matrices[1].lower_triangle()).lower_triangle();
        middle.set_diagonal(&middle.diagonal().unscale(2.0));
        let half = lower.ad_solve_lower_triangular_unchecked(&middle).adjoint();
        let whole = lower.ad_solve_lower_triangular_unchecked(&half);
        Ok(Results::default().matrix(&(whole.adjoint() + whole).unscale(2.0)))
    }
}

struct Lu;

impl Routine for Lu {
    fn shapes(&self, sizes: &[Size]) -> Result<Vec<Option<Shape>>> {
        Ok(vec![Some(sizes[0].into()), Some([square(sizes[0])?].into())])
    }

    fn run<T: Scalar>(&self, _: &Context, mut matrices: Vec<DMatrix<T>>) -> Result<Results> {
        let size = matrices[0].nrows();
        let factors = matrices.remove(0).lu();
        if !factors.is_invertible() {
            return Err(singular());
        }
        let mut order = DMatrix::from_fn(size, 1, |row, _| row as f64);
        factors.p().permute_rows(&mut order);
        let packed = factors.l() + factors.u() - DMatrix::identity(size, size);
        Ok(Results::default().matrix(&packed).matrix(&order))
    }
}

struct Determinant {
    /// Whether it gives the sign, and the logarithm of the magnitude.
    is_logarithm: bool,
}

impl Routine for Determinant {
    fn shapes(&self, sizes: &[Size]) -> Result<Vec<Option<Shape>>> {
        square(sizes[0]).map(|_| vec![Some(Shape::SCALAR); 1 + usize::from(self.is_logarithm)])
    }

    fn if_empty(&self, output: usize) -> f64 {
        f64::from(output == 0)
    }

    fn run<T: Scalar>(&self, _: &Context, mut matrices: Vec<DMatrix<T>>) -> Result<Results> {
        let factors = matrices.remove(0).lu();
        if !self.is_logarithm {
            return Ok(Results::default().list([factors.determinant()]));
        }
        let pivots = factors.u().diagonal();
        let direction =
            |pivot: &T| if pivot.is_zero() { *pivot } else { pivot.unscale(pivot.modulus()) };
        let sign =
            pivots.iter().map(direction).fold(factors.p().determinant::<T>(), |sign, it| sign * it);
        Ok(Results::default()
            .list([sign])
            .list([pivots.iter().map(|it| it.modulus().ln()).sum::<f64>()]))
    }
}

struct Qr {
    is_full: bool,
}

impl Routine for Qr {
    fn shapes(&self, sizes: &[Size]) -> Result<Vec<Option<Shape>>> {
        let [rows, columns] = sizes[0];
        let inner = if self.is_full { rows } else { rows.min(columns) };
        Ok(vec![Some([rows, inner].into()), Some([inner, columns].into())])
    }

    fn run<T: Scalar>(&self, _: &Context, mut matrices: Vec<DMatrix<T>>) -> Result<Results> {
        let (q, r) = qr(matrices.remove(0), self.is_full);
        Ok(Results::default().matrix(&q).matrix(&r))
    }
}

/// Householder's method, with LAPACK's signs, which TensorFlow has too. The library's own makes the
/// diagonal of R positive, and a model that uses Q or R alone would then give other numbers.
pub fn qr<T: Scalar>(mut r: DMatrix<T>, is_full: bool) -> (DMatrix<T>, DMatrix<T>) {
    let (rows, columns) = r.shape();
    let mut reflections = Vec::new();
    for at in 0..rows.min(columns) {
        let mut axis = r.view_range(at.., at).clone_owned();
        let head = axis[0];
        if axis.iter().skip(1).all(T::is_zero) && head.imaginary() == 0.0 {
            continue;
        }
        let pivot = T::from_real(if head.real() >= 0.0 { -axis.norm() } else { axis.norm() });
        axis /= head - pivot;
        axis[0] = T::one();
        let weight = (pivot - head) / pivot;
        let mut rest = r.view_range_mut(at.., at..);
        rest.gerc(-weight.conjugate(), &axis, &rest.ad_mul(&axis), T::one());
        reflections.push((at, axis, weight));
    }
    let inner = if is_full { rows } else { rows.min(columns) };
    let mut q = DMatrix::identity(rows, inner);
    for (at, axis, weight) in reflections.into_iter().rev() {
        let mut rest = q.rows_range_mut(at..);
        rest.gerc(-weight, &axis, &rest.ad_mul(&axis), T::one());
    }
    (q, r.rows(0, inner).upper_triangle().resize_vertically(inner, T::zero()))
}
