//! Optionals, and the zeros and sums of variants that gradients need.

use super::list::TensorList;
use crate::support::combine::{Combine, combine_all};
use crate::support::copy::zeros;
use crate::support::prelude::*;

/// The deepest that lists and optionals may hold each other, which bounds recursion on them.
const MAX_DEPTH: usize = 100;

/// Some tensors, or none. None is also what a variant that was never written holds.
#[derive(Clone, Default)]
pub(super) struct Optional {
    pub values: Option<Vec<Tensor>>,
    pub depth: usize,
}

/// A ragged tensor in a variant. Its ops are in `rondel-ops-sparse`.
#[derive(Clone, Debug)]
pub struct RaggedVariant {
    /// The row splits of each level, from the outermost.
    pub levels: Vec<Vec<usize>>,
    /// What the innermost level splits. They are no variants.
    pub values: Tensor,
}

/// The depth of a container that holds `item`.
pub(super) fn depth_around(item: &Tensor) -> Result<usize> {
    if item.dtype() != DType::Variant {
        return Ok(0);
    }
    let depth = item.as_object::<TensorList>().map(|list| list.depth);
    let depth =
        depth.or_else(|_| item.as_object::<Optional>().map(|optional| optional.depth)).unwrap_or(0)
            + 1;
    ensure!(
        depth <= MAX_DEPTH,
        ResourceExhausted,
        "lists and optionals nest deeper than the limit of {MAX_DEPTH}"
    );
    Ok(depth)
}

pub(super) fn define(ops: &mut Registry) {
    ops.define("OptionalNone() -> (optional: variant)", |_| {
        single(|_| Ok(Tensor::variant(Optional::default())))
    });
    ops.define(
        "OptionalFromValue(components: Toutput_types) -> (optional: variant) { Toutput_types: list(type) }",
        |_| {
            single(|context| {
                let depth = context.inputs().try_fold(0, |depth, item| depth_around(item).map(|own| own.max(depth)))?;
                Ok(Tensor::variant(Optional { values: Some(context.inputs().cloned().collect()), depth }))
            })
        },
    );
    ops.define("OptionalHasValue(optional: variant) -> (has_value: bool)", |_| {
        single(|context| Ok(context.input(0).as_object::<Optional>()?.values.is_some().into()))
    });
    let attrs = "{ output_types: list(type), output_shapes: list(shape) }";
    ops.define(
        &format!("OptionalGetValue(optional: variant) -> (components: output_types) {attrs}"),
        |spec| {
            let types: Vec<DType> = spec.attr("output_types")?;
            kernel(move |context| {
                let optional = context.take_input(0);
                let values =
                    optional.as_object::<Optional>()?.values.as_deref().unwrap_or_default();
                let fits = values.iter().map(Tensor::dtype).eq(types.iter().copied());
                ensure!(fits, InvalidArgument, "the optional has no value of the types {types:?}");
                for (index, value) in values.iter().enumerate() {
                    context.set_output(index, value.clone());
                }
                Ok(())
            })
        },
    );
}

/// Zeros in the shape of a tensor, or of each tensor in a variant.
pub(crate) fn zeros_like(context: &Context, x: &Tensor) -> Result<Tensor> {
    if x.dtype() != DType::Variant {
        return zeros(context, x.dtype(), x.shape().clone());
    }
    if x.rank() > 0 {
        let zeros = x.as_variants()?.iter().map(|item| zeros_like(context, item));
        return Tensor::from_variants(x.shape(), zeros.collect::<Result<_>>()?);
    }
    if let Ok(RaggedVariant { levels, values }) = x.as_object() {
        let values = zeros_like(context, values)?;
        return Ok(Tensor::variant(RaggedVariant { levels: levels.clone(), values }));
    }
    let mut result = x.clone();
    let clear = |item: &mut Tensor| zeros_like(context, item).map(|zeros| *item = zeros);
    match x.as_object::<TensorList>() {
        Ok(_) => {
            result.as_mut_object::<TensorList>()?.items.iter_mut().flatten().try_for_each(clear)?;
        }
        Err(_) => {
            result.as_mut_object::<Optional>()?.values.iter_mut().flatten().try_for_each(clear)?;
        }
    }
    Ok(result)
}

/// The sum of two tensors of one shape, or of the tensors in two variants. What is missing counts
/// as zero.
pub(crate) fn add(mut sum: Tensor, term: &Tensor) -> Result<Tensor> {
    if sum.dtype() != DType::Variant {
        return combine_all(Combine::Add, &mut sum, term).map(|()| sum);
    }
    if sum.rank() > 0 {
        args::expect_shape(term, "each term", sum.dims())?;
        let pairs = sum.as_variants()?.iter().cloned().zip(term.as_variants()?);
        let sums = pairs.map(|(item, term)| add(item, term)).collect::<Result<_>>()?;
        return Tensor::from_variants(sum.shape(), sums);
    }
    let is_none =
        |x: &Tensor| x.as_object::<Optional>().is_ok_and(|optional| optional.values.is_none());
    if is_none(&sum) || is_none(term) {
        return Ok(if is_none(term) { sum } else { term.clone() });
    }
    if let Ok(term) = term.as_object::<RaggedVariant>() {
        let ragged = sum.as_mut_object::<RaggedVariant>()?;
        ensure!(ragged.levels == term.levels, InvalidArgument, "the ragged terms' rows differ");
        combine_all(Combine::Add, &mut ragged.values, &term.values)?;
    } else if let Ok(term) = term.as_object::<TensorList>() {
        let list = sum.as_mut_object::<TensorList>()?;
        let alike = (list.items.len(), list.dtype) == (term.items.len(), term.dtype);
        ensure!(alike, InvalidArgument, "cannot add lists of different lengths or types");
        list.shape = list.shape.merge(&term.shape)?;
        list.depth = list.depth.max(term.depth);
        for (slot, term) in list.items.iter_mut().zip(&term.items) {
            *slot = match (slot.take(), term) {
                (Some(item), Some(term)) => Some(add(item, term)?),
                (item, term) => item.or_else(|| term.clone()),
            };
        }
    } else {
        let optional = sum.as_mut_object::<Optional>()?;
        let term = term.as_object::<Optional>()?;
        let values = optional.values.take().unwrap_or_default();
        let terms = term.values.as_deref().unwrap_or_default();
        ensure!(
            values.len() == terms.len(),
            InvalidArgument,
            "cannot add optionals of different lengths"
        );
        optional.values = Some(
            values
                .into_iter()
                .zip(terms)
                .map(|(item, term)| add(item, term))
                .collect::<Result<_>>()?,
        );
        optional.depth = optional.depth.max(term.depth);
    }
    Ok(sum)
}
