//! Systems of equations, and inverses.

use nalgebra::DMatrix;
use rondel_ops::support::prelude::*;

use crate::batch::{Results, Routine, Scalar, Size, batched, square};
use crate::spectral::svd;

pub fn define(ops: &mut Registry) {
    ops.define(
        "MatrixInverse(input: T) -> (output: T) { adjoint: bool = false, T: type }",
        |spec| batched(spec, Inverse { is_adjoint: spec.attr("adjoint")? }),
    );
    ops.define(
        "MatrixSolve(matrix: T, rhs: T) -> (output: T) { adjoint: bool = false, T: type }",
        |spec| batched(spec, Solve { is_adjoint: spec.attr("adjoint")? }),
    );
    for (signature, is_banded) in [
        (
            "MatrixTriangularSolve(matrix: T, rhs: T) -> (output: T) { lower: bool = true, \
         adjoint: bool = false, T: type }",
            false,
        ),
        (
            "BandedTriangularSolve(matrix: T, rhs: T) -> (output: T) { lower: bool = true, \
         adjoint: bool = false, T: type }",
            true,
        ),
    ] {
        ops.define(signature, move |spec| {
            batched(
                spec,
                Triangular {
                    is_banded,
                    is_lower: spec.attr("lower")?,
                    is_adjoint: spec.attr("adjoint")?,
                },
            )
        });
    }
    ops.define(
        "MatrixSolveLs(matrix: T, rhs: T, l2_regularizer: float64) -> (output: T) { T: type, \
         fast: bool = true }",
        |spec| batched(spec, LeastSquares { is_fast: spec.attr("fast")? }),
    );
    ops.define(
        "TridiagonalSolve(diagonals: T, rhs: T) -> (output: T) \
         { partial_pivoting: bool = true, perturb_singular: bool = false, T: type }",
        |spec| batched(spec, Tridiagonal),
    );
    ops.define(
        "TridiagonalMatMul(superdiag: T, maindiag: T, subdiag: T, rhs: T) -> (output: T) \
         { T: type }",
        |spec| batched(spec, TridiagonalProduct),
    );
}

pub fn singular() -> Status {
    status!(InvalidArgument, "the matrix is not invertible")
}

/// The shape of the solution of `rows` equations in as many unknowns.
fn solution(rows: usize, right: Size) -> Result<Vec<Option<Shape>>> {
    ensure!(
        right[0] == rows,
        InvalidArgument,
        "the matrix has {rows} rows, but the right side has {}",
        right[0]
    );
    Ok(vec![Some(right.into())])
}

fn solve<T: Scalar>(matrix: &DMatrix<T>, is_adjoint: bool, right: &DMatrix<T>) -> Result<Results> {
    let matrix = if is_adjoint { matrix.adjoint() } else { matrix.clone() };
    Ok(Results::default().matrix(&matrix.lu().solve(right).ok_or_else(singular)?))
}

struct Inverse {
    is_adjoint: bool,
}

impl Routine for Inverse {
    fn shapes(&self, sizes: &[Size]) -> Result<Vec<Option<Shape>>> {
        solution(square(sizes[0])?, sizes[0])
    }

    fn run<T: Scalar>(&self, _: &Context, matrices: Vec<DMatrix<T>>) -> Result<Results> {
        let size = matrices[0].nrows();
        solve(&matrices[0], self.is_adjoint, &DMatrix::identity(size, size))
    }
}

struct Solve {
    is_adjoint: bool,
}

impl Routine for Solve {
    const MATRICES: usize = 2;

    fn shapes(&self, sizes: &[Size]) -> Result<Vec<Option<Shape>>> {
        solution(square(sizes[0])?, sizes[1])
    }

    fn run<T: Scalar>(&self, _: &Context, matrices: Vec<DMatrix<T>>) -> Result<Results> {
        solve(&matrices[0], self.is_adjoint, &matrices[1])
    }
}

struct Triangular {
    /// Whether the matrix is given by its diagonals, from the top.
    is_banded: bool,
    is_lower: bool,
    is_adjoint: bool,
}

impl Routine for Triangular {
    const MATRICES: usize = 2;
    const BROADCASTS: bool = true;

    fn shapes(&self, sizes: &[Size]) -> Result<Vec<Option<Shape>>> {
        solution(if self.is_banded { sizes[0][1] } else { square(sizes[0])? }, sizes[1])
    }

    fn run<T: Scalar>(&self, context: &Context, mut matrices: Vec<DMatrix<T>>) -> Result<Results> {
        let mut matrix = matrices.remove(0);
        if self.is_banded {
            let (bands, size) = matrix.shape();
            values::check_room(context, size * size, size_of::<T>())?;
            // A diagonal is aligned with the rows of the matrix.
            let above = if self.is_lower { 0 } else { bands - 1 };
            let entry = |row: usize, column| {
                let band = (above + row).checked_sub(column).filter(|&band| band < bands);
                band.map_or(T::zero(), |band| matrix[(band, row)])
            };
            matrix = DMatrix::from_fn(size, size, entry);
        }
        let right = &mut matrices[0];
        match (self.is_lower, self.is_adjoint) {
            (true, false) => matrix.solve_lower_triangular_unchecked_mut(right),
            (false, false) => matrix.solve_upper_triangular_unchecked_mut(right),
            (true, true) => matrix.ad_solve_lower_triangular_unchecked_mut(right),
            (false, true) => matrix.ad_solve_upper_triangular_unchecked_mut(right),
        }
        Ok(Results::default().matrix(right))
    }
}

struct LeastSquares {
    /// Whether it solves the regularised normal equations. Otherwise it gives the shortest
    /// solution.
    is_fast: bool,
}

impl Routine for LeastSquares {
    const MATRICES: usize = 2;

    fn shapes(&self, sizes: &[Size]) -> Result<Vec<Option<Shape>>> {
        solution(sizes[0][0], sizes[1]).map(|_| vec![Some([sizes[0][1], sizes[1][1]].into())])
    }

    fn run<T: Scalar>(&self, context: &Context, matrices: Vec<DMatrix<T>>) -> Result<Results> {
        let [matrix, right] = [&matrices[0], &matrices[1]];
        let weight = values::scalar::<f64>(context, 2, "l2_regularizer")?;
        ensure!(weight >= 0.0, InvalidArgument, "l2_regularizer must not be negative");
        let (rows, columns) = matrix.shape();
        if !self.is_fast {
            let (sizes, u, v) = svd(matrix.clone());
            let precision = if context.input(0).dtype().part() == DType::F64 {
                f64::EPSILON
            } else {
                f32::EPSILON.into()
            };
            let mut weights = u.adjoint() * right;
            for (mut row, &size) in weights.row_iter_mut().zip(&sizes) {
                row.scale_mut(if size <= sizes[0] * precision * rows.min(columns) as f64 {
                    0.0
                } else {
                    size.recip()
                });
            }
            return Ok(Results::default().matrix(&(v * weights)));
        }
        let adjoint = matrix.adjoint();
        let gram = if rows >= columns { &adjoint * matrix } else { matrix * &adjoint };
        let ridge =
            DMatrix::from_diagonal_element(gram.nrows(), gram.nrows(), T::from_real(weight));
        let deficient = || {
            status!(
                InvalidArgument,
                "the matrix lacks full rank; use an l2_regularizer, or fast=False"
            )
        };
        let factor = (gram + ridge).cholesky().ok_or_else(deficient)?;
        let solution = if rows >= columns {
            factor.solve(&(adjoint * right))
        } else {
            adjoint * factor.solve(right)
        };
        Ok(Results::default().matrix(&solution))
    }
}

/// Its matrix has the diagonals as rows, from the top, each aligned with the rows of the system.
struct Tridiagonal;

impl Routine for Tridiagonal {
    const MATRICES: usize = 2;

    fn shapes(&self, sizes: &[Size]) -> Result<Vec<Option<Shape>>> {
        ensure!(
            sizes[0][0] == 3,
            InvalidArgument,
            "there must be 3 diagonals, not {}",
            sizes[0][0]
        );
        solution(sizes[0][1], sizes[1])
    }

    /// Gaussian elimination with partial pivoting, which takes linear time here.
    fn run<T: Scalar>(&self, _: &Context, mut matrices: Vec<DMatrix<T>>) -> Result<Results> {
        let diagonals = matrices.remove(0);
        let right = &mut matrices[0];
        let size = right.nrows();
        // Each row's entries from its diagonal on.
        let mut rows = vec![[diagonals[(1, 0)], diagonals[(0, 0)], T::zero()]];
        for at in 1..size {
            let mut below = [2, 1, 0].map(|band| diagonals[(band, at)]);
            if below[0].modulus() > rows[at - 1][0].modulus() {
                std::mem::swap(&mut below, &mut rows[at - 1]);
                right.swap_rows(at - 1, at);
            }
            let pivot = rows[at - 1];
            let factor = below[0] / pivot[0];
            rows.push([below[1] - factor * pivot[1], below[2] - factor * pivot[2], T::zero()]);
            for mut column in right.column_iter_mut() {
                column[at] = column[at] - factor * column[at - 1];
            }
        }
        let is_singular = rows.iter().any(|row| row[0].is_zero());
        for mut column in right.column_iter_mut() {
            for at in (0..size).rev() {
                let known = (1..3.min(size - at))
                    .fold(T::zero(), |sum, step| sum + rows[at][step] * column[at + step]);
                column[at] = if is_singular {
                    T::from_real(f64::NAN)
                } else {
                    (column[at] - known) / rows[at][0]
                };
            }
        }
        Ok(Results::default().matrix(right))
    }
}

struct TridiagonalProduct;

impl Routine for TridiagonalProduct {
    const MATRICES: usize = 4;

    fn shapes(&self, sizes: &[Size]) -> Result<Vec<Option<Shape>>> {
        let rows = sizes[3][0];
        ensure!(
            sizes[..3] == [[1, rows]; 3],
            InvalidArgument,
            "each diagonal must have the shape [1,{rows}]"
        );
        solution(rows, sizes[3])
    }

    fn run<T: Scalar>(&self, _: &Context, matrices: Vec<DMatrix<T>>) -> Result<Results> {
        let right = &matrices[3];
        let entry = |row: usize, column| {
            let term = |band: usize| {
                let source = (row + 1).checked_sub(band).filter(|&it| it < right.nrows())?;
                Some(matrices[band][row] * right[(source, column)])
            };
            (0..3).filter_map(term).fold(T::zero(), |sum, term| sum + term)
        };
        Ok(Results::default().matrix(&DMatrix::from_fn(right.nrows(), right.ncols(), entry)))
    }
}
