//! Products with a sparse matrix.

use num_traits::Num;
use rondel_ops::support::cast::{cast, wide};
use rondel_ops::support::copy::transpose;
use rondel_ops::support::prelude::*;
use rondel_tensor::Element;

use crate::sparse::Sparse;

pub fn define(ops: &mut Registry) {
    ops.define(
        "SparseTensorDenseMatMul(a_indices: Tindices, a_values: T, a_shape: int64, b: T) \
         -> (product: T) { T: type, Tindices: type = int64, adjoint_a: bool = false, \
         adjoint_b: bool = false }",
        |spec| {
            let flips = [spec.attr("adjoint_a")?, spec.attr("adjoint_b")?];
            match wide(spec.attr("T")?) {
                DType::F32 => single(move |context| sparse_by_dense::<f32>(context, flips)),
                _ => single(move |context| sparse_by_dense::<f64>(context, flips)),
            }
        },
    );
    ops.define(
        "SparseMatMul(a: Ta, b: Tb) -> (product: float32) { transpose_a: bool = false, \
         transpose_b: bool = false, a_is_sparse: bool = false, b_is_sparse: bool = false, \
         Ta: type = float32, Tb: type = float32 }",
        |spec| {
            let flips = [spec.attr("transpose_a")?, spec.attr("transpose_b")?];
            single(move |context| {
                let a = matrix::<f32>(context, 0, flips[0])?;
                let [rows, depth] = args::dims(&a, "a")?;
                let entries =
                    a.as_slice::<f32>()?.iter().enumerate().filter(|(_, value)| **value != 0.0);
                let entries = entries.map(|(at, &value)| ([at / depth, at % depth], value));
                multiply(context, [rows, depth], entries, &matrix::<f32>(context, 1, flips[1])?)
            })
        },
    );
}

fn matrix<T: Element>(context: &Context, input: usize, is_flipped: bool) -> Result<Tensor> {
    args::dims::<2>(context.input(input), "a dense operand")?;
    let matrix = cast(context, context.input(input).clone(), T::DTYPE)?;
    transpose(context, &matrix, if is_flipped { &[1, 0] } else { &[0, 1] })
}

fn sparse_by_dense<T: Element + Num>(context: &Context, flips: [bool; 2]) -> Result<Tensor> {
    let Sparse { pattern, values } = Sparse::checked_at(context, 0)?;
    ensure!(pattern.rank() == 2, InvalidArgument, "the sparse operand must be a matrix");
    let pair =
        |pair: &[i64]| [usize::from(flips[0]), usize::from(!flips[0])].map(|at| pair[at] as usize);
    let entries = pattern.indices().map(pair).zip(values::read::<T>(context, &values)?);
    let product =
        multiply(context, pair(&pattern.shape), entries, &matrix::<T>(context, 3, flips[1])?)?;
    cast(context, product, values.dtype())
}

fn multiply<T: Element + Num>(
    context: &Context,
    [rows, depth]: [usize; 2],
    entries: impl Iterator<Item = ([usize; 2], T)>,
    dense: &Tensor,
) -> Result<Tensor> {
    let [dense_rows, width] = args::dims(dense, "the dense operand")?;
    ensure!(
        depth == dense_rows,
        InvalidArgument,
        "cannot multiply [{rows},{depth}] by {}",
        dense.shape()
    );
    let dense = dense.as_slice::<T>()?;
    let mut product = context.zeros(T::DTYPE, args::joined(&[&[rows, width]])?)?;
    let sums = product.as_mut_slice::<T>()?;
    for ([row, step], factor) in entries {
        for (sum, &term) in sums[row * width..][..width].iter_mut().zip(&dense[step * width..]) {
            *sum = *sum + factor * term;
        }
    }
    Ok(product)
}
