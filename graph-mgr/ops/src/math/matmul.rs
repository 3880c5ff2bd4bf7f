//! Products of matrices and of batches of them.

use rondel_device::Pool;

use super::gemm::{Matrix, Right, multiply_on};
use super::weights::Weights;
use crate::nn::fused::Fusion;
use crate::support::cast::cast;
use crate::support::copy::Layout;
use crate::support::number::{Number, Real, floats, numbers, typed, wide};
use crate::support::prelude::*;
use crate::support::{pieces, rows_piece};

pub(super) fn define(ops: &mut Registry) {
    let attrs = "transpose_a: bool = false, transpose_b: bool = false, T: type";
    let hints = "grad_a: bool = false, grad_b: bool = false";
    ops.define(&format!("MatMul(a: T, b: T) -> (product: T) {{ {attrs}, {hints} }}"), |spec| {
        let transposes = [spec.attr("transpose_a")?, spec.attr("transpose_b")?];
        numbers!(spec, T => single(move |context| {
            product::<T>(context, context.input(0), context.input(1), transposes)
        }))
    });
    let signature = format!(
        "_FusedMatMul(a: T, b: T, args: num_args*T) -> (product: T) {{ {attrs}, {} }}",
        Fusion::ATTRS
    );
    ops.define(&signature, |spec| {
        let transposes = [spec.attr("transpose_a")?, spec.attr("transpose_b")?];
        let fusion = Fusion::new(spec)?;
        floats!(spec, T => single(move |context| {
            let [a, b] = matrices::<T>(context.input(0), context.input(1), transposes)?;
            fusion.run(context, [a.rows(), b.columns()].into(), |output, steps| {
                let weights = Weights::new(context, context.input(1), b);
                multiply_on(context.pool(), output, a, weights.right(), steps);
                Ok(())
            })
        }))
    });

    let attrs =
        "adj_x: bool = false, adj_y: bool = false, grad_x: bool = false, grad_y: bool = false";
    for head in [
        "BatchMatMul(x: T, y: T) -> (output: T) { T: type",
        "BatchMatMulV2(x: T, y: T) -> (output: T) { T: type",
        "BatchMatMulV3(x: Ta, y: Tb) -> (output: Tout) { Ta: type, Tb: type, Tout: type",
    ] {
        ops.define(&format!("{head}, {attrs} }}"), |spec| {
            let adjoints = [spec.attr("adj_x")?, spec.attr("adj_y")?];
            let dtype = spec.node().output_types()[0];
            let broadcasts = spec.node().op() != "BatchMatMul";
            typed!(spec, dtype, T: f32 | f64 | i32 | i64 | u64 => single(move |context| {
                let x = context.take_input(0);
                let y = context.take_input(1);
                let alike = x.dims().iter().rev().skip(2).eq(y.dims().iter().rev().skip(2));
                ensure!(broadcasts || alike, InvalidArgument, "the batches of {} and {} differ", x.shape(), y.shape());
                batched::<T>(context, &cast(context, x, wide(dtype))?, &cast(context, y, wide(dtype))?, adjoints)
            }))
        });
    }
}

/// A number whose matrices can be multiplied.
pub(crate) trait Factor: Number {
    /// Sets `output` to `a b`. Integers do so by the definition.
    fn multiply(pool: &Pool, output: &mut [Self], a: Matrix<Self>, b: Matrix<Self>) {
        let columns = b.columns();
        pieces(pool, output, rows_piece(columns, a.columns()), &|start, rows| {
            rows.fill(Self::ZERO);
            for (i, row) in (start / columns..).zip(rows.chunks_exact_mut(columns)) {
                for step in 0..a.columns() {
                    let factor = *a.get(i, step);
                    for (j, sum) in row.iter_mut().enumerate() {
                        *sum = sum.plus(factor.times(*b.get(step, j)));
                    }
                }
            }
        });
    }

    /// The same where `b` is the whole of a tensor, which may be weights.
    fn multiply_by_tensor(
        context: &Context,
        output: &mut [Self],
        a: Matrix<Self>,
        b: Matrix<Self>,
        _tensor: &Tensor,
    ) {
        Self::multiply(context.pool(), output, a, b);
    }
}

impl Factor for i32 {}
impl Factor for i64 {}
impl Factor for u64 {}

impl<T: Real> Factor for T {
    fn multiply(pool: &Pool, output: &mut [T], a: Matrix<T>, b: Matrix<T>) {
        multiply_on(pool, output, a, Right::Matrix(b), &[]);
    }

    fn multiply_by_tensor(
        context: &Context,
        output: &mut [T],
        a: Matrix<T>,
        b: Matrix<T>,
        tensor: &Tensor,
    ) {
        multiply_on(context.pool(), output, a, Weights::new(context, tensor, b).right(), &[]);
    }
}

/// Matrix `index` of a batch with two or more axes.
fn matrix<'a, T>(data: &'a [T], dims: &[usize], index: usize, transposed: bool) -> Matrix<'a, T> {
    let rows = dims[dims.len() - 2];
    let columns = dims[dims.len() - 1];
    let matrix = Matrix::new(&data[index * rows * columns..], rows, columns);
    if transposed { matrix.transposed() } else { matrix }
}

/// The rows, the inner size and the columns of the products of two tensors with two or more axes.
fn sizes(x: &Tensor, y: &Tensor, transposes: [bool; 2]) -> Result<[usize; 3]> {
    let last_two = |x: &Tensor, transposed: bool| {
        [!transposed, transposed].map(|it| x.dims()[x.rank() - 1 - usize::from(it)])
    };
    let [m, k] = last_two(x, transposes[0]);
    let [inner, n] = last_two(y, transposes[1]);
    let [x_note, y_note] = transposes.map(|it| if it { " transposed" } else { "" });
    let x = x.shape();
    let y = y.shape();
    ensure!(
        k == inner,
        InvalidArgument,
        "cannot multiply the matrices {x}{x_note} and {y}{y_note}"
    );
    Ok([m, k, n])
}

/// Two tensors as matrices that can be multiplied.
fn matrices<'a, T: Number>(
    x: &'a Tensor,
    y: &'a Tensor,
    transposes: [bool; 2],
) -> Result<[Matrix<'a, T>; 2]> {
    args::dims::<2>(x, "the first operand")?;
    args::dims::<2>(y, "the second operand")?;
    sizes(x, y, transposes)?;
    let a = matrix(x.as_slice()?, x.dims(), 0, transposes[0]);
    Ok([a, matrix(y.as_slice()?, y.dims(), 0, transposes[1])])
}

/// The product of two matrices.
pub(crate) fn product<T: Factor>(
    context: &Context,
    x: &Tensor,
    y: &Tensor,
    transposes: [bool; 2],
) -> Result<Tensor> {
    let [a, b] = matrices(x, y, transposes)?;
    let mut output = context.allocate(T::DTYPE, [a.rows(), b.columns()])?;
    T::multiply_by_tensor(context, output.as_mut_slice()?, a, b, y);
    Ok(output)
}

/// Multiplies the last two axes and broadcasts the others.
pub(super) fn batched<T: Factor>(
    context: &Context,
    x: &Tensor,
    y: &Tensor,
    transposes: [bool; 2],
) -> Result<Tensor> {
    args::expect_rank(x, "the first operand", 2)?;
    args::expect_rank(y, "the second operand", 2)?;
    let [m, k, n] = sizes(x, y, transposes)?;
    let a = x.as_slice::<T>()?;
    let b = y.as_slice::<T>()?;
    let x_batch = &x.dims()[..x.rank() - 2];
    let y_batch = &y.dims()[..y.rank() - 2];
    let batch = args::broadcast(x_batch, y_batch)?;
    let pool = context.pool();
    let mut output = context.allocate(T::DTYPE, args::joined(&[&batch, &[m, n]])?)?;
    if output.is_empty() {
        return Ok(output);
    }
    if !transposes[0] && y_batch.iter().all(|&size| size == 1) {
        // One right operand serves all, so the batch is just more rows.
        let a = Matrix::new(a, batch.elements() * m, k);
        let b = matrix(b, y.dims(), 0, transposes[1]);
        T::multiply_by_tensor(context, output.as_mut_slice()?, a, b, y);
        return Ok(output);
    }
    let layouts = [x_batch, y_batch].map(|dims| Layout::broadcast(dims, batch.rank()));
    let size = m * n;
    pieces(pool, output.as_mut_slice()?, rows_piece(size, k / 16), &|start, products| {
        for (index, product) in (start / size..).zip(products.chunks_exact_mut(size)) {
            let at = |side: usize| {
                let axes = batch.iter().zip(&layouts[side].strides).rev();
                axes.fold((index, 0), |(rest, at), (size, &stride)| {
                    (rest / size, at + rest % size * stride as usize)
                })
                .1
            };
            let a = matrix(a, x.dims(), at(0), transposes[0]);
            let b = matrix(b, y.dims(), at(1), transposes[1]);
            T::multiply(pool, product, a, b);
        }
    });
    Ok(output)
}
