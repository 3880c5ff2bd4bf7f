//! Einstein summation over one or two operands.
//!
//! Each axis has a *label*. An operand is first reduced to the labels that are used elsewhere, as
//! one strided copy that also takes diagonals, and a sum. Two operands then meet in a batched
//! matrix product.

use super::matmul::batched;
use super::reduce::Fold;
use crate::support::args::List;
use crate::support::copy::{Layout, Mover, extract};
use crate::support::number::{Number, numbers};
use crate::support::prelude::*;

/// A letter, or from `ELLIPSIS` on the axes that `...` stands for, counted from the last.
type Label = usize;
type Labels = List<Label>;
const ELLIPSIS: Label = 256;

type Sum = fn(&Context, Tensor, usize) -> Result<Tensor>;
type Product = fn(&Context, &Tensor, &Tensor, [bool; 2]) -> Result<Tensor>;

pub(super) fn define(ops: &mut Registry) {
    ops.define("Einsum(inputs: N*T) -> (output: T) { equation: string, N: int, T: type }", |spec| {
        let text: &str = spec.attr("equation")?;
        let count: usize = spec.attr("N")?;
        let Some((inputs, output)) = text.split_once("->") else { bail!(InvalidArgument, "{text:?} has no '->'") };
        let inputs = inputs.split(',').map(term).collect::<Result<Vec<_>>>()?;
        let output = term(output)?;
        ensure!(
            inputs.len() == count && count <= 2,
            InvalidArgument,
            "{text:?} must name the {count} inputs, at most 2"
        );
        numbers!(spec, T => single(move |context| einsum(context, &inputs, &output, sum::<T>, batched::<T>)))
    });
}

fn term(text: &str) -> Result<Labels> {
    let label = |byte: u8| match byte {
        b' ' => Ok(ELLIPSIS),
        _ if byte.is_ascii_graphic() && !b".,->".contains(&byte) => Ok(byte.into()),
        _ => Err(status!(InvalidArgument, "the equation has a stray {:?}", char::from(byte))),
    };
    text.replace(' ', "").replacen("...", " ", 1).bytes().map(label).collect()
}

/// The labels of a term whose ellipsis stands for `extra` axes.
fn spelt_out(term: &[Label], extra: usize) -> Labels {
    term.iter()
        .flat_map(|&label| (label..label + if label == ELLIPSIS { extra } else { 1 }).rev())
        .collect()
}

/// Sums the trailing axes, keeping the first `kept`.
fn sum<T: Number>(context: &Context, x: Tensor, kept: usize) -> Result<Tensor> {
    let reduced: List<bool> = (0..x.rank()).map(|axis| axis >= kept).collect();
    let shape = x.dims()[..kept].into();
    Fold::<T>::sum().apply(context, x, &reduced, shape)
}

struct Operand<'a> {
    tensor: &'a Tensor,
    labels: Labels,
}

impl Operand<'_> {
    fn size(&self, label: Label) -> Option<usize> {
        self.labels.iter().position(|&own| own == label).map(|axis| self.tensor.dims()[axis])
    }

    fn sizes(&self, labels: &[Label]) -> Shape {
        labels.iter().map(|&label| self.size(label).unwrap_or(1)).collect()
    }

    /// The tensor with an axis for each of `order`, summed over its other labels.
    fn arranged(&self, context: &Context, order: &[Label], sum: Sum) -> Result<Tensor> {
        let all = distinct(&[order, &self.labels], &|_| true);
        let x = extract(
            context,
            self.tensor,
            &diagonal(&self.labels, self.tensor.dims(), &all),
            self.sizes(&all),
        )?;
        if all.len() == order.len() { Ok(x) } else { sum(context, x, order.len()) }
    }
}

/// The labels of several lists that `keep` accepts, each once.
fn distinct(lists: &[&[Label]], keep: &dyn Fn(&Label) -> bool) -> Labels {
    let mut seen = Labels::new();
    for label in lists.iter().copied().flatten() {
        if keep(label) && !seen.contains(label) {
            seen.push(*label);
        }
    }
    seen
}

/// The layout that steps along all the axes with one label at once.
fn diagonal(labels: &[Label], dims: &[usize], order: &[Label]) -> Layout {
    let steps = Layout::broadcast(dims, dims.len()).strides;
    let stride = |label| {
        labels.iter().zip(&steps).filter(|(own, _)| *own == label).map(|(_, step)| step).sum()
    };
    Layout { start: 0, strides: order.iter().map(stride).collect() }
}

fn einsum(
    context: &Context,
    inputs: &[Labels],
    output: &[Label],
    sum: Sum,
    product: Product,
) -> Result<Tensor> {
    let mut operands = smallvec::SmallVec::<[Operand; 2]>::new();
    let mut most = 0;
    for (term, tensor) in inputs.iter().zip(context.inputs()) {
        let extra = if term.contains(&ELLIPSIS) {
            (tensor.rank() + 1).saturating_sub(term.len())
        } else {
            0
        };
        let labels = spelt_out(term, extra);
        ensure!(
            labels.len() == tensor.rank(),
            InvalidArgument,
            "the equation does not fit {}",
            tensor.shape()
        );
        operands.push(Operand { tensor, labels });
        most = most.max(extra);
    }
    ensure!(
        most == 0 || output.contains(&ELLIPSIS),
        InvalidArgument,
        "the equation's output needs an ellipsis"
    );
    let output = spelt_out(output, most);
    for operand in &operands {
        for (&label, &size) in
            operand.labels.iter().zip(operand.tensor.dims()).filter(|(label, _)| **label < ELLIPSIS)
        {
            let agree =
                operands.iter().all(|other| other.size(label).is_none_or(|other| other == size));
            ensure!(
                agree,
                InvalidArgument,
                "the axes called '{}' differ in size",
                char::from(label as u8)
            );
        }
    }
    let known =
        output.iter().all(|label| operands.iter().any(|operand| operand.labels.contains(label)));
    ensure!(known, InvalidArgument, "the equation's output has a label that no input has");

    let wanted = distinct(&[&output], &|_| true);
    let result = match &operands[..] {
        [x, y] => contract(context, x, y, &wanted, sum, product)?,
        _ => operands[0].arranged(context, &wanted, sum)?,
    };
    if wanted.len() == output.len() {
        return Ok(result);
    }
    let mut inflated = context.zeros(
        result.dtype(),
        Operand { tensor: &result, labels: wanted.clone() }.sizes(&output),
    )?;
    let layout = diagonal(&output, inflated.dims(), &wanted);
    Mover::new(&mut inflated, &result)?.copy(&layout, &Layout::dense(result.dims()), result.dims());
    Ok(inflated)
}

fn contract(
    context: &Context,
    x: &Operand,
    y: &Operand,
    wanted: &[Label],
    sum: Sum,
    product: Product,
) -> Result<Tensor> {
    let batch = distinct(&[wanted], &|label| x.labels.contains(label) && y.labels.contains(label));
    let summed =
        distinct(&[&x.labels], &|label| y.labels.contains(label) && !wanted.contains(label));
    let [x_free, y_free] = [x, y].map(|it| {
        distinct(&[&it.labels], &|label| wanted.contains(label) && !batch.contains(label))
    });

    // The product reads either order of an operand's last two axes, so take the one that it is
    // nearer to.
    let as_matrices = |operand: &Operand, free: &[Label]| -> Result<(Tensor, bool)> {
        let summed_last = operand.labels.last().is_some_and(|label| summed.contains(label));
        let (rows, columns) = if summed_last { (free, &summed[..]) } else { (&summed[..], free) };
        let mut shape = operand.sizes(&batch);
        shape.extend([rows, columns].map(|labels| operand.sizes(labels).elements()));
        Ok((
            operand
                .arranged(context, &distinct(&[&batch, rows, columns], &|_| true), sum)?
                .reshape(shape)?,
            summed_last,
        ))
    };
    let (a, a_summed_last) = as_matrices(x, &x_free)?;
    let (b, b_summed_last) = as_matrices(y, &y_free)?;
    let result = product(context, &a, &b, [!a_summed_last, b_summed_last])?;
    let shape =
        args::joined(&[&result.dims()[..batch.len()], &x.sizes(&x_free), &y.sizes(&y_free)])?;
    let labels = distinct(&[&batch, &x_free, &y_free], &|_| true);
    Operand { tensor: &result.reshape(shape)?, labels }.arranged(context, wanted, sum)
}
