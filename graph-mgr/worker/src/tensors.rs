//! Tensors in messages, without copying their elements.

use std::time::{SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use rondel_status::Result;
use rondel_tensor::{DType, Tensor};

use crate::grpc::{self, Encoded};
use crate::proto::{Dim, TensorHead, TensorShape};
use crate::variants;

/// `TensorProto.tensor_content`.
const CONTENT: u32 = 4;

struct Elements(Tensor);

impl AsRef<[u8]> for Elements {
    fn as_ref(&self) -> &[u8] {
        self.0.as_bytes().unwrap_or_default()
    }
}

/// The elements of a tensor of numbers.
pub fn content(tensor: Tensor) -> Result<Encoded> {
    tensor.as_bytes()?;
    Ok(Encoded::raw(Bytes::from_owner(Elements(tensor))))
}

pub fn shape(dims: &[usize]) -> Option<TensorShape> {
    Some(TensorShape {
        dims: dims.iter().map(|&size| Dim { size: size as i64 }).collect(),
        unknown_rank: false,
    })
}

/// A `TensorProto`, with its fields in the order that TensorFlow reads fastest.
pub fn encode(tensor: Tensor) -> Result<Encoded> {
    if tensor.dtype() == DType::Variant {
        return variants::encode(&tensor).map(Encoded::raw);
    }
    if tensor.dtype().size().is_none() || cfg!(target_endian = "big") {
        return Ok(Encoded::raw(rondel_formats::encode_tensor(&tensor)?.into()));
    }
    let head = TensorHead { dtype: tensor.dtype().number(), shape: shape(tensor.dims()) };
    Ok(if tensor.is_empty() {
        Encoded::new(&head)
    } else {
        content(tensor)?.inside(CONTENT, &head)
    })
}

pub fn decode(message: Bytes) -> Result<Tensor> {
    decode_within(message, 0)
}

/// A tensor inside `depth` variants.
pub fn decode_within(message: Bytes, depth: usize) -> Result<Tensor> {
    match DType::from_number(grpc::decode::<TensorHead>(message.clone())?.dtype) {
        DType::Variant => variants::decode(message, depth),
        _ => rondel_formats::decode_tensor(&message),
    }
}

pub fn unix_nanos() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_nanos() as i64)
}
