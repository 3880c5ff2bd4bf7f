//! Tensor lists and optionals in TensorFlow's encoding. They cross tasks when a gradient lies apart
//! from its loop or branch.
//!
//! Each is a type's name, some metadata and tensors. An optional's metadata is one byte: whether it
//! has a value. A list's is varints (the number of unwritten places, those places, the type, the
//! capacity), and then its elements' shape.

use bytes::Bytes;
use prost::Message;
use prost::encoding::{decode_varint, encode_varint};
use rondel_ops::{variant_from_parts, variant_parts};
use rondel_status::{Result, bail, ensure, status};
use rondel_tensor::{DType, Tensor};

use crate::proto::{Dim, TensorShape, VariantData, VariantTensor};
use crate::{grpc, tensors};

const LIST_NAME: &str = "tensorflow::TensorList";
const OPTIONAL_NAME: &str = "tensorflow::data::Optional";

/// What the first of [`variant_parts`] starts with for a list. For an optional it is whether there
/// is a value.
const LIST: i64 = 2;

/// As deep as the ops let variants nest.
const MAX_DEPTH: usize = 100;

pub fn encode(variant: &Tensor) -> Result<Bytes> {
    let parts = variant_parts(variant)?;
    let head = parts[0].as_slice::<i64>()?;
    let filled = parts[1].as_slice::<bool>()?;
    let (name, metadata) = match *head {
        [LIST, dtype, capacity, has_rank, ref dims @ ..] => {
            let gaps =
                Vec::from_iter((0..).zip(filled).filter(|place| !place.1).map(|place| place.0));
            let mut metadata = Vec::new();
            let numbers = [&[gaps.len() as i64], &gaps[..], &[dtype, capacity]].concat();
            for number in numbers {
                encode_varint(number.cast_unsigned(), &mut metadata);
            }
            let dims = dims.iter().map(|&size| Dim { size }).collect();
            metadata.extend(TensorShape { dims, unknown_rank: has_rank == 0 }.encode_to_vec());
            (LIST_NAME, metadata)
        }
        _ => (OPTIONAL_NAME, vec![u8::from(head != [0])]),
    };
    let tensors = parts[2..]
        .iter()
        .map(|part| tensors::encode(part.clone())?.into_bytes())
        .collect::<Result<_>>()?;
    let values = vec![VariantData { name: name.into(), metadata: metadata.into(), tensors }];
    let dtype = DType::Variant.number();
    let shape = tensors::shape(&[]);
    Ok(VariantTensor { dtype, shape, content: Bytes::new(), values }.encode_to_vec().into())
}

/// `depth` counts the variants around this one.
pub fn decode(message: Bytes, depth: usize) -> Result<Tensor> {
    ensure!(
        depth <= MAX_DEPTH,
        InvalidArgument,
        "variants nest deeper than the limit of {MAX_DEPTH}"
    );
    let VariantTensor { shape, mut content, mut values, .. } = grpc::decode(message)?;
    ensure!(
        shape.unwrap_or_default().dims.is_empty(),
        Unimplemented,
        "only scalar variants can cross tasks"
    );
    // Content is the value's length, and then the value.
    let VariantData { name, mut metadata, tensors } = if content.is_empty() {
        values.pop().unwrap_or_default()
    } else {
        number(&mut content).and_then(|_| grpc::decode(content))?
    };
    let (head, filled) = match &*name {
        LIST_NAME => {
            let gaps = (0..number(&mut metadata)?)
                .map(|_| number(&mut metadata))
                .collect::<Result<Vec<_>>>()?;
            let mut filled = vec![true; gaps.len() + tensors.len()];
            for gap in gaps {
                *filled
                    .get_mut(gap as usize)
                    .ok_or_else(|| status!(InvalidArgument, "a list has no place {gap}"))? = false;
            }
            let dtype = number(&mut metadata)?;
            let capacity = number(&mut metadata)?;
            let TensorShape { dims, unknown_rank } = grpc::decode(metadata)?;
            let head = [LIST, dtype, capacity, (!unknown_rank).into()].into_iter();
            (head.chain(dims.iter().map(|dim| dim.size)).collect(), filled)
        }
        // A variant that was never written has no name.
        OPTIONAL_NAME | "" => {
            (vec![i64::from(metadata.first() == Some(&1))], vec![true; tensors.len()])
        }
        _ => bail!(
            Unimplemented,
            "only lists and optionals can cross tasks, and this variant is a {name}"
        ),
    };
    let items = tensors.into_iter().map(|tensor| tensors::decode_within(tensor, depth + 1));
    let parts = [Ok(Tensor::vector(&head)), Ok(Tensor::vector(&filled))].into_iter().chain(items);
    variant_from_parts(&parts.collect::<Result<Vec<_>>>()?)
}

fn number(bytes: &mut Bytes) -> Result<i64> {
    decode_varint(bytes)
        .map(u64::cast_signed)
        .map_err(|_| status!(InvalidArgument, "a variant is cut short"))
}
