//! Matrix products.

use rondel_cuda::{MatMul, Strided, broadcast_shape};
use rondel_kernel::Memory::Device;
use rondel_status::Result;
use rondel_tensor::{Shape, Tensor};

use crate::kernels::{Call, Kernels, body, declined, floats, require};

pub fn define(kernels: &mut Kernels<'_>) {
    kernels.define("MatMul", &[Device], |spec| {
        let transposed = [spec.attr("transpose_a")?, spec.attr("transpose_b")?];
        floats(spec, "T")?;
        body(move |call| {
            require(call.raw(0).rank() == 2 && call.raw(1).rank() == 2)
                .and_then(|()| batched(call, transposed))
        })
    });
    kernels.define("BatchMatMul BatchMatMulV2", &[Device], |spec| {
        let transposed = [spec.attr("adj_x")?, spec.attr("adj_y")?];
        let broadcasts = spec.node().op() != "BatchMatMul";
        floats(spec, "T")?;
        body(move |call| {
            require(broadcasts || split(call.raw(0), false)?.0 == split(call.raw(1), false)?.0)?;
            batched(call, transposed)
        })
    });
    kernels.define("Einsum", &[Device], |spec| {
        require(spec.node().input_types().len() == 2)?;
        let contraction = Contraction::parse(spec.attr("equation")?).ok_or_else(declined)?;
        floats(spec, "T").and_then(|()| body(move |call| contraction.run(call)))
    });
}

/// The dimensions of the batch, the rows and the columns.
fn split(tensor: &Tensor, transposed: bool) -> Result<(&[usize], usize, usize)> {
    let (batch, &[rows, columns]) = tensor.dims().split_last_chunk().ok_or_else(declined)?;
    Ok(if transposed { (batch, columns, rows) } else { (batch, rows, columns) })
}

fn batched(call: &mut Call<'_, '_>, transposed: [bool; 2]) -> Result<()> {
    let (left, m, k) = split(call.raw(0), transposed[0])?;
    let (right, depth, n) = split(call.raw(1), transposed[1])?;
    require(k == depth)?;
    let batch = broadcast_shape([left, right])?;
    let result =
        call.allocate(call.raw(0).dtype(), batch.iter().copied().chain([m, n]).collect::<Shape>())?;
    let mut product = MatMul::new(batch.elements(), m, n, k);
    product.transposed = transposed;
    product.shared = [left, right].map(|dims| dims.iter().all(|&size| size == 1));

    // An operand that is neither one matrix nor the whole batch is repeated to fill it.
    let operand = |index: usize, own: &[usize]| {
        let input = call.input(index)?.into_owned();
        if product.shared[index] || own.iter().product::<usize>() == product.batch {
            return Ok(input);
        }
        let shape: Shape = batch.iter().chain(&input.dims()[own.len()..]).copied().collect();
        call.collect(input.dtype(), shape.clone(), &shape, Strided::broadcast(&input, &shape)?)
    };
    let a = operand(0, left)?;
    let b = operand(1, right)?;
    if product.shared[1] && !transposed[0] {
        product.m = product.batch * m;
        product.batch = 1; // One tall product is faster than many short ones.
    }
    call.gpu.matmul(&result, &a, &b, &product)?;
    call.finish(result)
}

/// An einsum that is one batched product: each label stands once in exactly two or three of its
/// parts.
struct Contraction {
    /// Orders of the operands' axes: the batch, then their own, then the summed.
    orders: [Vec<usize>; 2],
    batch: usize,
    summed: usize,
    /// The order in which the result takes the product's axes.
    result: Vec<usize>,
}

impl Contraction {
    fn parse(equation: &str) -> Option<Self> {
        let (inputs, result) = equation.split_once("->")?;
        let (left, right) = inputs.split_once(',')?;
        let parts = [left, right, result].map(str::as_bytes);
        let count = |part: &[u8], label: u8| part.iter().filter(|&&other| other == label).count();
        let is_plain = |&label: &u8| {
            let counts = parts.map(|part| count(part, label));
            label.is_ascii_alphabetic()
                && counts.iter().all(|&count| count <= 1)
                && counts.iter().sum::<usize>() >= 2
        };
        if !parts.iter().all(|part| part.iter().all(is_plain)) {
            return None;
        }

        let labels = |source: usize, pattern: [usize; 3]| -> Vec<u8> {
            parts[source]
                .iter()
                .copied()
                .filter(|&label| parts.map(|part| count(part, label)) == pattern)
                .collect()
        };
        let batch = labels(0, [1, 1, 1]);
        let summed = labels(0, [1, 1, 0]);
        let own = [labels(0, [1, 0, 1]), labels(1, [0, 1, 1])];
        let positions = |wanted: &[u8], among: &[u8]| -> Vec<usize> {
            wanted
                .iter()
                .filter_map(|label| among.iter().position(|other| other == label))
                .collect()
        };
        let orders =
            [0, 1].map(|side| positions(&[&batch[..], &own[side], &summed].concat(), parts[side]));
        let result = positions(parts[2], &[&batch[..], &own[0], &own[1]].concat());
        Some(Self { orders, batch: batch.len(), summed: summed.len(), result })
    }

    fn run(&self, call: &mut Call<'_, '_>) -> Result<()> {
        require((0..2).all(|side| call.raw(side).rank() == self.orders[side].len()))?;
        let [a, b] = [0, 1].map(|side| call.transpose(&*call.input(side)?, &self.orders[side]));
        let a = a?;
        let b = b?;
        let [[batch, rows, summed], [other_batch, columns, other_summed]] =
            [&a, &b].map(|operand| {
                let (kept, summed) = operand.dims().split_at(operand.rank() - self.summed);
                [&kept[..self.batch], &kept[self.batch..], summed]
            });
        require(batch == other_batch && summed == other_summed)?;
        let result = call.allocate(
            a.dtype(),
            [batch, rows, columns].into_iter().flatten().copied().collect::<Shape>(),
        )?;
        let [batch, m, n, k] = [batch, rows, columns, summed].map(|dims| dims.iter().product());
        let mut product = MatMul::new(batch, m, n, k);
        product.transposed = [false, true];
        call.gpu.matmul(&result, &a, &b, &product)?;
        call.finish(call.transpose(&result, &self.result)?)
    }
}
