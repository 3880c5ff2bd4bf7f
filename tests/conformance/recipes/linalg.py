"""Linear algebra, on matrices that are well conditioned."""

import numpy as np
import tensorflow as tf

from .draw import Arguments, Draw, inputs, ops


def dominant(d: Draw, batch: list[int], size: int) -> np.ndarray:
    x = d.generic([*batch, size, size])
    return (x + (6 + 4 * np.arange(size)) * np.eye(size)).astype(x.dtype)


def only_wide_floats(d: Draw) -> None:
    if d.dtype.real_dtype not in (tf.float32, tf.float64):
        raise ValueError("TensorFlow's rounding of 16 bits grows too large here")


@ops("Cholesky MatrixInverse MatrixDeterminant LogMatrixDeterminant Lu MatrixSquareRoot MatrixLogarithm SelfAdjointEigV2 Eig")
def square(d: Draw, op: str) -> Arguments:
    only_wide_floats(d)
    x = dominant(d, d.shape(0, 2), d.size())
    if op == "Lu" or "Determinant" in op:
        x = x[..., d.rng.permutation(x.shape[-1]), :]
    if op == "Eig":
        return inputs(op, np.triu(x), tf.complex64 if d.dtype.real_dtype == tf.float32 else tf.complex128)
    if op == "Cholesky":
        x = x + np.conj(np.swapaxes(x, -1, -2))
    return inputs(op, x[..., 1:] if d.seldom() else x, *([d.flag()] if op == "MatrixInverse" else []))


@ops("Qr Svd")
def factors(d: Draw, op: str) -> Arguments:
    only_wide_floats(d)
    return inputs(op, d.generic([*d.shape(0, 2), d.of(1, 2, 5), d.of(1, 3, 5)])) | {"full_matrices": d.flag()}


@ops("MatrixSolve MatrixTriangularSolve BandedTriangularSolve MatrixSolveLs TridiagonalSolve")
def solve(d: Draw, op: str) -> Arguments:
    only_wide_floats(d)
    batch, size = d.shape(0, 2), d.of(1, 2, 3, 5)
    matrix, right = dominant(d, batch, size), d.generic(d.near([*batch, size, d.size()]))
    if op == "MatrixSolveLs":
        matrix, right = d.of((matrix[..., : max(size - 1, 1)], right), (matrix[..., :1, :], right[..., :1, :]))
        return inputs(op, matrix, right, np.float64(d.of(0, 0.5)), d.flag())
    if op == "TridiagonalSolve":
        return inputs(op, d.generic([*batch, 3, size]) + np.asarray([[0], [6], [0]], matrix.dtype), right)
    if op == "BandedTriangularSolve":
        matrix = d.generic([*batch, min(size, 2), size]) + 6
    return inputs(op, matrix, right, *[d.flag() for _ in range(1 if op == "MatrixSolve" else 2)])


@ops("TridiagonalMatMul")
def tridiagonal(d: Draw, op: str) -> Arguments:
    batch, size = d.shape(0, 1), d.of(1, 2, 4)
    return inputs(op, *(d.tensor([*batch, 1, size]) for _ in range(3)), d.tensor([*batch, size, 2]))


@ops("CholeskyGrad")
def cholesky_gradient(d: Draw, op: str) -> Arguments:
    only_wide_floats(d)
    lower = np.tril(dominant(d, d.shape(0, 1), d.size()))
    return inputs(op, lower, d.generic(list(lower.shape)))


@ops("Cross")
def cross(d: Draw, op: str) -> Arguments:
    shape = d.near([*d.shape(0, 2), 3])
    return inputs(op, d.tensor(shape), d.tensor(shape))
