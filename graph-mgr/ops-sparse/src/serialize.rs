//! A sparse tensor as three strings or variants, so that it can be batched.

use rondel_formats::{decode_tensor, encode_tensor};
use rondel_ops::support::copy::take_rows;
use rondel_ops::support::prelude::*;
use rondel_ops::support::strings::Strings;

use crate::sparse::{Pattern, Sparse, concatenate};

pub fn define(ops: &mut Registry) {
    ops.define(
        "SerializeSparse(sparse_indices: int64, sparse_values: T, sparse_shape: int64) \
         -> (serialized_sparse: out_type) { T: type, out_type: type = string }",
        |spec| {
            let dtype = spec.attr("out_type")?;
            single(move |context| {
                pack(dtype, [3].into(), Sparse::at(context, 0)?.into_outputs(context)?.into())
            })
        },
    );
    ops.define(
        "SerializeManySparse(sparse_indices: int64, sparse_values: T, sparse_shape: int64) \
         -> (serialized_sparse: out_type) { T: type, out_type: type = string }",
        |spec| {
            let dtype = spec.attr("out_type")?;
            single(move |context| serialize_rows(context, dtype))
        },
    );
    for signature in [
        "DeserializeSparse(serialized_sparse: Tserialized) -> (sparse_indices: int64, \
         sparse_values: dtype, sparse_shape: int64) { dtype: type, \
         Tserialized: type = string }",
        "DeserializeManySparse(serialized_sparse: string) -> (sparse_indices: int64, \
         sparse_values: dtype, sparse_shape: int64) { dtype: type }",
    ] {
        ops.define(signature, |spec| {
            let dtype = spec.attr("dtype")?;
            several(move |context| deserialize(context, dtype))
        });
    }
}

fn pack(dtype: DType, shape: Shape, parts: Vec<Tensor>) -> Result<Tensor> {
    if dtype == DType::Variant {
        return Tensor::from_variants(shape, parts.into_iter().map(Tensor::variant).collect());
    }
    ensure!(dtype == DType::String, InvalidArgument, "out_type must be string or variant");
    let mut strings = Strings::default();
    parts.iter().try_for_each(|part| strings.push(encode_tensor(part)?))?;
    strings.into_tensor(shape)
}

fn unpack(packed: &Tensor) -> Result<Vec<Tensor>> {
    let damaged = |_| status!(InvalidArgument, "a string holds no part of a sparse tensor");
    match packed.as_strings() {
        Ok(strings) => strings.iter().map(|it| decode_tensor(it).map_err(damaged)).collect(),
        Err(_) => packed.as_variants()?.iter().map(|it| it.as_object().cloned()).collect(),
    }
}

fn serialize_rows(context: &Context, dtype: DType) -> Result<Tensor> {
    let Sparse { pattern, values } = Sparse::checked_at(context, 0)?;
    ensure!(pattern.rank() > 1, InvalidArgument, "the input needs a rank of 2 or more");
    values::check_room(context, pattern.shape[0] as usize, 256)?;
    let mut by_row = vec![Vec::new(); pattern.shape[0] as usize];
    for (entry, index) in pattern.indices().enumerate() {
        by_row[index[0] as usize].push(entry);
    }
    let mut parts = Vec::new();
    for entries in &by_row {
        let mut row = Pattern::empty(pattern.shape[1..].into());
        entries.iter().for_each(|&entry| row.push(pattern.index(entry)[1..].iter().copied()));
        parts.extend(row.with_values(context, take_rows(context, &values, entries)?)?);
    }
    pack(dtype, [by_row.len(), 3].into(), parts)
}

/// The input's other axes come first, and then the largest of the tensors' sizes.
fn deserialize(context: &Context, dtype: DType) -> Result<[Tensor; 3]> {
    let packed = context.input(0);
    let Some(batch) = packed.dims().strip_suffix(&[3]).filter(|_| !packed.is_empty()) else {
        bail!(InvalidArgument, "the shape {} holds no triples", packed.shape())
    };
    let parts = unpack(packed)?;
    let read = |parts: &[Tensor; 3]| Sparse::new(context, parts.each_ref());
    let all = parts.as_chunks().0.iter().map(read).collect::<Result<Vec<_>>>()?;
    let mut pattern = Pattern::empty(batch.iter().map(|&size| size as i64).collect());
    pattern.shape.extend(&all[0].pattern.shape);
    for (position, Sparse { pattern: part, .. }) in all.iter().enumerate() {
        ensure!(
            part.rank() == all[0].pattern.rank(),
            InvalidArgument,
            "the tensors differ in rank"
        );
        for (size, &own) in pattern.shape[batch.len()..].iter_mut().zip(&part.shape) {
            *size = own.max(*size);
        }
        let place = (0..batch.len())
            .map(|axis| (position / args::around(batch, axis)[2] % batch[axis]) as i64);
        part.indices().for_each(|index| pattern.push(place.clone().chain(index.iter().copied())));
    }
    let values = Vec::from_iter(all.iter().map(|part| &part.values));
    pattern.with_values(context, concatenate(context, dtype, &[], &values)?)
}
