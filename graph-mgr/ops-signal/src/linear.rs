//! The complex kernels of sums and products, made of the real ones.

use std::sync::Arc;

use num_complex::Complex64;
use rondel_graph::{Attrs, Node};
use rondel_ops::support::prelude::*;

use crate::arithmetic::is_complex;
use crate::complex::{map, read, write};

pub fn define(ops: &mut Registry) {
    let real = Arc::new(ops.clone());
    for op in ["Sum", "Mean", "Cumsum", "Einsum"] {
        let real = real.clone();
        let has_one_operand =
            |node: &Node| node.input_types().iter().filter(|it| it.is_complex()).count() == 1;
        ops.overload(op, has_one_operand, move |spec| {
            ensure!(
                spec.node().input_types()[0].is_complex(),
                InvalidArgument,
                "the axes must be integers"
            );
            let part = RealOp::new(&real, spec.node());
            single(move |context| {
                let run = |x| part.run(context, [x].into_iter().chain(context.inputs().skip(1)));
                let [re, im] = split(context, context.input(0), false)?;
                join(context, [run(&re)?, run(&im)?])
            })
        });
    }
    for op in ["MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"] {
        let real = real.clone();
        ops.overload(
            op,
            |node| is_complex(node) && node.input_types().len() == 2,
            move |spec| {
                let is_uniform =
                    spec.node().input_types().iter().all(|&it| it == spec.node().output_types()[0]);
                ensure!(is_uniform, Unimplemented, "a complex product takes and gives one type");
                let product = RealOp::new(&real, spec.node());
                let conjugates = ["adj_x", "adj_y"].map(|flag| spec.attr(flag).unwrap_or(false));
                single(move |context| {
                    let [a, b] = split(context, context.input(0), conjugates[0])?;
                    let [c, d] = split(context, context.input(1), conjugates[1])?;
                    let by = |x, y| product.run(context, [x, y]);
                    let first = combine([by(&a, &c)?, by(&b, &d)?], -1.0)?;
                    join(context, [first, combine([by(&a, &d)?, by(&b, &c)?], 1.0)?])
                })
            },
        );
    }
    // Magnitudes multiply, and angles add.
    for (op, sum) in [("Prod", "Sum"), ("Cumprod", "Cumsum")] {
        let real = real.clone();
        ops.overload(op, is_complex, move |spec| {
            let product = RealOp::new(&real, spec.node());
            let sum = RealOp { op: sum.into(), ..RealOp::new(&real, spec.node()) };
            single(move |context| {
                let [x, axes] = [0, 1].map(|input| context.input(input));
                let sizes = product
                    .run(context, [&map(context, x, DType::F64, |z| z.norm().into())?, axes])?;
                let angles =
                    sum.run(context, [&map(context, x, DType::F64, |z| z.arg().into())?, axes])?;
                let polar = sizes.as_slice()?.iter().zip(angles.as_slice()?);
                let products = polar.map(|(&size, &angle)| Complex64::from_polar(size, angle));
                write(context, x.dtype(), sizes.shape(), &Vec::from_iter(products))
            })
        });
    }
    ops.overload("Where", is_complex, move |spec| {
        let places = RealOp::new(&real, spec.node());
        single(move |context| {
            places.run(context, [&map(context, context.input(0), DType::F64, |z| z.norm().into())?])
        })
    });
}

/// A node's op, for `float64`.
struct RealOp {
    ops: Arc<Registry>,
    op: String,
    attrs: Attrs,
}

impl RealOp {
    fn new(ops: &Arc<Registry>, node: &Node) -> Self {
        let mut attrs = node.attrs.clone();
        for name in
            ["T", "Ta", "Tb", "Tout"].into_iter().filter(|name| node.attrs.raw(name).is_some())
        {
            attrs.set(name, DType::F64);
        }
        Self { ops: ops.clone(), op: node.op().into(), attrs }
    }

    fn run<'a>(
        &self,
        context: &Context,
        inputs: impl IntoIterator<Item = &'a Tensor>,
    ) -> Result<Tensor> {
        let inputs = inputs.into_iter().cloned().collect();
        Ok(self.ops.evaluate(context.device(), &self.op, self.attrs.clone(), inputs)?.remove(0))
    }
}

fn split(context: &Context, x: &Tensor, conjugates: bool) -> Result<[Tensor; 2]> {
    let values = read(context, x)?;
    let sign = if conjugates { -1.0 } else { 1.0 };
    let part = |of: &dyn Fn(&Complex64) -> f64| {
        values::tensor(context, x.shape(), &Vec::from_iter(values.iter().map(of)))
    };
    Ok([part(&|z| z.re)?, part(&|z| sign * z.im)?])
}

fn combine([mut sum, term]: [Tensor; 2], factor: f64) -> Result<Tensor> {
    sum.as_mut_slice::<f64>()?
        .iter_mut()
        .zip(term.as_slice::<f64>()?)
        .for_each(|(sum, term)| *sum += factor * term);
    Ok(sum)
}

/// The result has the type of the first input.
fn join(context: &Context, [re, im]: [Tensor; 2]) -> Result<Tensor> {
    let pairs = re.as_slice()?.iter().zip(im.as_slice()?).map(|(&re, &im)| Complex64::new(re, im));
    write(context, context.input(0).dtype(), re.shape(), &Vec::from_iter(pairs))
}
