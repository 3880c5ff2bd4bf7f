//! Ragged tensors inside variants, which is how `tf.map_fn` and loops carry their rows.

use rondel_ops::RaggedVariant;
use rondel_ops::support::copy::zeros;
use rondel_ops::support::prelude::*;

use crate::ragged::{Ragged, splits_of, uniform_levels};
use crate::sparse::concatenate;

pub fn define(ops: &mut Registry) {
    ops.define(
        "RaggedTensorToVariant(rt_nested_splits: RAGGED_RANK*Tsplits, \
         rt_dense_values: Tvalues) -> (encoded_ragged: variant) { RAGGED_RANK: int, \
         Tvalues: type, Tsplits: type = int64, batched_input: bool }",
        |spec| {
            let is_batched: bool = spec.attr("batched_input")?;
            single(move |context| {
                let ragged = Ragged::read(context, context.input_count() - 1)?;
                if is_batched { encode_rows(context, &ragged) } else { wrap(ragged) }
            })
        },
    );
    ops.define(
        "RaggedTensorFromVariant(encoded_ragged: variant) \
         -> (output_nested_splits: output_ragged_rank*Tsplits, output_dense_values: Tvalues) \
         { input_ragged_rank: int, output_ragged_rank: int, Tvalues: type, \
         Tsplits: type = int64 }",
        |spec| {
            let splits_type = spec.attr("Tsplits")?;
            let dtype = spec.attr("Tvalues")?;
            several(move |context| decode(context, dtype)?.into_outputs(context, splits_type))
        },
    );
    ops.define(
        "RaggedTensorToVariantGradient(encoded_ragged_grad: variant, row_splits: Tsplits, \
         dense_values_shape: int32) -> (dense_values_grad: Tvalues) { Tvalues: type, \
         Tsplits: type = int64 }",
        |spec| {
            let dtype = spec.attr("Tvalues")?;
            single(move |context| gradient(context, dtype))
        },
    );
}

fn wrap(Ragged { levels, values }: Ragged) -> Result<Tensor> {
    ensure!(values.dtype() != DType::Variant, InvalidArgument, "the values must not be variants");
    Ok(Tensor::variant(RaggedVariant { levels, values }))
}

fn unwrap(variant: &Tensor) -> Result<Ragged> {
    let RaggedVariant { levels, values } = variant.as_object::<RaggedVariant>()?.clone();
    Ok(Ragged { levels, values })
}

fn encode_rows(context: &Context, ragged: &Ragged) -> Result<Tensor> {
    let count = ragged.rows()?;
    values::check_room(context, count, size_of::<Ragged>())?;
    let encode = |index: usize| {
        let mut row = ragged.select(context, std::iter::once(index..index + 1).collect())?;
        if row.levels.is_empty() {
            row.values = row.values.reshape(&ragged.values.dims()[1..])?;
        } else {
            row.levels.remove(0);
        }
        wrap(row)
    };
    Tensor::from_variants([count], (0..count).map(encode).collect::<Result<_>>()?)
}

fn decode(context: &Context, dtype: DType) -> Result<Ragged> {
    let encoded = context.input(0);
    let parts = encoded.as_variants()?.iter().map(unwrap).collect::<Result<Vec<_>>>()?;
    ensure!(
        parts.iter().all(|part| part.values.dtype() == dtype),
        InvalidArgument,
        "a variant holds no {dtype}"
    );
    if encoded.rank() == 0 {
        return Ok(parts[0].clone());
    }
    let mut levels = uniform_levels(context, encoded.dims())?;
    if context.output_count() == 1 {
        let inner = parts.first().map_or(&[][..], |part| part.values.dims());
        let row =
            |part: &Ragged| part.values.clone().reshape(args::joined(&[&[1], part.values.dims()])?);
        let rows = parts.iter().map(row).collect::<Result<Vec<_>>>()?;
        return Ok(Ragged {
            levels,
            values: concatenate(context, dtype, inner, &Vec::from_iter(&rows))?,
        });
    }
    levels.push(splits_of(
        parts.iter().map(|part| part.rows()).collect::<Result<Vec<_>>>()?.into_iter(),
    ));
    let depth = (context.output_count() - 1).saturating_sub(levels.len());
    ensure!(
        parts.iter().all(|part| part.levels.len() == depth),
        InvalidArgument,
        "a variant has another ragged rank than {depth}"
    );
    for level in 0..depth {
        let bounds = parts.iter().flat_map(|part| part.levels[level].windows(2));
        levels.push(splits_of(bounds.map(|bounds| bounds[1] - bounds[0])));
    }
    // An empty part need not know the shape of a value.
    let mut values = Vec::from_iter(parts.iter().map(|part| &part.values));
    let model = values.iter().find(|values| !values.is_empty()).or(values.first());
    let inner = model.map_or(&[][..], |values| &values.dims()[1..]);
    values.retain(|values| values.dims()[0] > 0);
    Ok(Ragged { levels, values: concatenate(context, dtype, inner, &values)? })
}

/// A row without a gradient counts as zeros.
fn gradient(context: &Context, dtype: DType) -> Result<Tensor> {
    let shape = args::shape(context.input(2))?;
    let splits = values::read::<i64>(context, context.input(1))?;
    let width: usize = shape.iter().skip(1).product();
    let mut parts = Vec::new();
    for (row, variant) in context.input(0).as_variants()?.iter().enumerate() {
        let part = match (variant.as_object::<RaggedVariant>(), splits.get(row..row + 2)) {
            (Ok(ragged), _) => ragged.values.clone(),
            (_, Some(&[start, end])) => {
                zeros(context, dtype, [end.saturating_sub(start).max(0) as usize, width].into())?
            }
            _ => zeros(context, dtype, shape.clone())?,
        };
        parts.push(part.clone().reshape([part.len()])?);
    }
    concatenate(context, dtype, &[], &Vec::from_iter(&parts))?.reshape(shape)
}
