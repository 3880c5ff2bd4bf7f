//! Eigenvalues and singular values.

use nalgebra::DMatrix;
use num_complex::Complex64;
use rondel_ops::support::prelude::*;

use crate::batch::{Results, Routine, Scalar, Size, batched, square};
use crate::factor::qr;

pub fn define(ops: &mut Registry) {
    ops.define(
        "Svd(input: T) -> (s: T, u: T, v: T) { compute_uv: bool = true, \
         full_matrices: bool = false, T: type }",
        |spec| {
            batched(
                spec,
                Svd { has_vectors: spec.attr("compute_uv")?, is_full: spec.attr("full_matrices")? },
            )
        },
    );
    ops.define(
        "SelfAdjointEigV2(input: T) -> (e: T, v: T) { compute_v: bool = true, T: type }",
        |spec| {
            batched(
                spec,
                SelfAdjoint(if spec.attr("compute_v")? { Vectors::Apart } else { Vectors::None }),
            )
        },
    );
    ops.define("SelfAdjointEig(input: T) -> (output: T) { T: type }", |spec| {
        batched(spec, SelfAdjoint(Vectors::BelowValues))
    });
    ops.define(
        "Eig(input: T) -> (e: Tout, v: Tout) { compute_v: bool = true, T: type, Tout: type }",
        |spec| batched(spec, General { has_vectors: spec.attr("compute_v")? }),
    );
}

/// A bound on the iterations for a matrix. Only one with NaNs or infinities should reach it.
fn iterations<T>(matrix: &DMatrix<T>) -> usize {
    100 * matrix.nrows().min(matrix.ncols())
}

fn is_finite<T: Scalar>(matrix: &DMatrix<T>) -> bool {
    matrix.iter().all(T::is_finite)
}

fn diverged() -> Status {
    status!(InvalidArgument, "the eigenvalues do not converge; is the matrix finite?")
}

/// The singular values, from the largest, and the left and right vectors. They are NaNs if the
/// matrix is not finite.
pub fn svd<T: Scalar>(matrix: DMatrix<T>) -> (Vec<f64>, DMatrix<T>, DMatrix<T>) {
    let (rows, columns) = matrix.shape();
    let inner = rows.min(columns);
    let limit = iterations(&matrix);
    let found =
        is_finite(&matrix).then(|| matrix.try_svd(true, true, 5.0 * f64::EPSILON, limit)).flatten();
    let parts =
        found.and_then(|it| Some((it.singular_values.as_slice().into(), it.u?, it.v_t?.adjoint())));
    let nans = |rows| DMatrix::repeat(rows, inner, T::from_real(f64::NAN));
    parts.unwrap_or_else(|| (vec![f64::NAN; inner], nans(rows), nans(columns)))
}

/// A unitary Q and an upper triangular T, for which the matrix is `Q T Q*`.
pub fn schur<T: Scalar>(matrix: &DMatrix<T>) -> Result<(DMatrix<Complex64>, DMatrix<Complex64>)> {
    let size = matrix.nrows();
    let complex = matrix.map(T::widen);
    if complex.upper_triangle() == complex {
        return Ok((DMatrix::identity(size, size), complex));
    }
    // The library's shifts stall on a matrix as symmetric as a permutation, unless its basis is
    // turned.
    let skew = |row: usize, column: usize| {
        Complex64::cis(((row + 1) * (column + 2) * (column + 3)) as f64)
    };
    let turns = [DMatrix::identity(size, size), qr(DMatrix::from_fn(size, size, skew), true).0];
    let attempt = |turn: DMatrix<Complex64>| {
        let (q, t) = (turn.adjoint() * &complex * &turn)
            .try_schur(f64::EPSILON, iterations(matrix))?
            .unpack();
        Some((turn * q, t.upper_triangle()))
    };
    turns.into_iter().filter(|_| is_finite(matrix)).find_map(attempt).ok_or_else(diverged)
}

struct Svd {
    has_vectors: bool,
    is_full: bool,
}

impl Routine for Svd {
    fn shapes(&self, sizes: &[Size]) -> Result<Vec<Option<Shape>>> {
        let inner = sizes[0][0].min(sizes[0][1]);
        let vectors = |len: usize| {
            self.has_vectors.then(|| [len, if self.is_full { len } else { inner }].into())
        };
        Ok(vec![Some([inner].into()), vectors(sizes[0][0]), vectors(sizes[0][1])])
    }

    fn run<T: Scalar>(&self, _: &Context, mut matrices: Vec<DMatrix<T>>) -> Result<Results> {
        let complete = |vectors: DMatrix<T>| {
            if !(self.is_full && self.has_vectors) {
                return vectors;
            }
            let mut basis = qr(vectors.clone(), true).0;
            basis.columns_mut(0, vectors.ncols()).copy_from(&vectors);
            basis
        };
        let (values, u, v) = svd(matrices.remove(0));
        Ok(Results::default().list(values).matrix(&complete(u)).matrix(&complete(v)))
    }
}

#[derive(PartialEq)]
enum Vectors {
    None,
    Apart,
    /// In one output, whose first row has the values.
    BelowValues,
}

struct SelfAdjoint(Vectors);

impl Routine for SelfAdjoint {
    fn shapes(&self, sizes: &[Size]) -> Result<Vec<Option<Shape>>> {
        let size = square(sizes[0])?;
        Ok(match self.0 {
            Vectors::BelowValues => vec![Some([size + 1, size].into())],
            _ => vec![Some([size].into()), (self.0 == Vectors::Apart).then(|| sizes[0].into())],
        })
    }

    /// It reads the lower triangle, and gives the values in ascending order.
    fn run<T: Scalar>(&self, _: &Context, matrices: Vec<DMatrix<T>>) -> Result<Results> {
        let mut lower = matrices[0].lower_triangle();
        lower.set_diagonal(&lower.diagonal().map(|it| T::from_real(it.real())));
        let limit = iterations(&lower);
        let found =
            is_finite(&lower).then(|| lower.try_symmetric_eigen(f64::EPSILON, limit)).flatten();
        let found = found.ok_or_else(diverged)?;
        let mut order = Vec::from_iter(0..matrices[0].nrows());
        order.sort_by(|&a, &b| found.eigenvalues[a].total_cmp(&found.eigenvalues[b]));
        let values = order.iter().map(|&at| T::from_real(found.eigenvalues[at]));
        let vectors = found.eigenvectors.select_columns(&order);
        Ok(match self.0 {
            Vectors::BelowValues => {
                Results::default().list(values.chain(vectors.transpose().iter().copied()))
            }
            _ => Results::default().list(values).matrix(&vectors),
        })
    }
}

struct General {
    has_vectors: bool,
}

impl Routine for General {
    fn shapes(&self, sizes: &[Size]) -> Result<Vec<Option<Shape>>> {
        Ok(vec![Some([square(sizes[0])?].into()), self.has_vectors.then(|| sizes[0].into())])
    }

    /// The values come by ascending magnitude.
    fn run<T: Scalar>(&self, _: &Context, matrices: Vec<DMatrix<T>>) -> Result<Results> {
        let (q, t) = schur(&matrices[0])?;
        let size = t.nrows();
        let least_gap = (f64::EPSILON * t.norm()).max(f64::MIN_POSITIVE.sqrt());
        let mut vectors = DMatrix::<Complex64>::identity(size, size);
        for column in 0..size {
            for row in (0..column).rev() {
                let known: Complex64 =
                    (row + 1..=column).map(|at| t[(row, at)] * vectors[(at, column)]).sum();
                let gap = t[(column, column)] - t[(row, row)];
                vectors[(row, column)] =
                    known / if gap.norm() < least_gap { least_gap.into() } else { gap };
            }
        }
        let mut vectors = q * vectors;
        vectors.column_iter_mut().for_each(|mut column| _ = column.normalize_mut());
        let mut order = Vec::from_iter(0..size);
        order.sort_by(|&a, &b| t[(a, a)].norm().total_cmp(&t[(b, b)].norm()));
        Ok(Results::default()
            .list(order.iter().map(|&at| t[(at, at)]))
            .matrix(&vectors.select_columns(&order)))
    }
}
