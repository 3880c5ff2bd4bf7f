//! Products of matrices and of batches of them.

use super::gemm::{Matrix, multiply_on};
use crate::nn::fused::Fusion;
use crate::support::cast::cast;
use crate::support::copy::Layout;
use crate::support::number::{Number, floats, numbers, typed, wide};
use crate::support::prelude::*;
use crate::support::{pieces, rows_piece};

pub(super) fn define(ops: &mut Registry) {
    let attrs = "transpose_a: bool = false, transpose_b: bool = false, T: type";
    let hints = "grad_a: bool = false, grad_b: bool = false";
    ops.define(&format!("MatMul(a: T, b: T) -> (product: T) {{ {attrs}, {hints} }}"), |spec| {
        let transposes = [spec.attr("transpose_a")?, spec.attr("transpose_b")?];
        numbers!(spec, T => single(move |context| {
            let (a, b, mut product) = matrices::<T>(context, transposes)?;
            multiply_on(context.pool(), product.as_mut_slice()?, a, b, &|_, _| {});
            Ok(product)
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
            let (a, b, mut product) = matrices::<T>(context, transposes)?;
            let epilogue = fusion.bind::<T>(context, product.shape())?;
            multiply_on(context.pool(), product.as_mut_slice()?, a, b, &|start, tile| epilogue.apply(start, tile));
            epilogue.finish(context, product)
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

/// The two inputs, and room for their product.
fn matrices<'a, T: Number>(
    context: &'a Context,
    transposes: [bool; 2],
) -> Result<(Matrix<'a, T>, Matrix<'a, T>, Tensor)> {
    args::dims::<2>(context.input(0), "the first operand")?;
    args::dims::<2>(context.input(1), "the second operand")?;
    let [m, _, n] = sizes(context.input(0), context.input(1), transposes)?;
    let operand = |at| {
        context
            .input(at)
            .as_slice()
            .map(|data| matrix(data, context.input(at).dims(), 0, transposes[at]))
    };
    Ok((operand(0)?, operand(1)?, context.allocate(T::DTYPE, [m, n])?))
}

/// Multiplies the last two axes and broadcasts the others.
pub(super) fn batched<T: Number>(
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
        multiply_on(pool, output.as_mut_slice()?, a, b, &|_, _| {});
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
            multiply_on(pool, product, a, b, &|_, _| {});
        }
    });
    Ok(output)
}
