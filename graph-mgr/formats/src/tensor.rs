//! `TensorProto` and `TensorShapeProto`.

use std::borrow::Cow;

use rondel_status::{Result, ResultExt, bail, ensure, status};
use rondel_tensor::{ByteString, DType, PartialShape, Shape, Tensor};

use crate::limits::Budget;
use crate::schema::{dim, shape, tensor_proto};
use crate::wire::{self, Number, Writer};

pub(crate) fn decode_shape(message: &[u8]) -> Result<PartialShape> {
    if wire::int(message, shape::UNKNOWN_RANK)? != 0 {
        return Ok(PartialShape::UNKNOWN);
    }
    let mut dims = Vec::new();
    let limit = Shape::MAX_RANK;
    for axis in wire::repeated(message, shape::DIM) {
        ensure!(
            dims.len() < limit,
            InvalidArgument,
            "a shape exceeds the limit of {limit} dimensions"
        );
        dims.push(wire::int(axis?, dim::SIZE)?);
    }
    Ok(PartialShape::from_signed(&dims))
}

pub(crate) fn decode_known_shape(message: &[u8]) -> Result<Shape> {
    let shape = decode_shape(message)?;
    let shape = shape
        .to_shape()
        .ok_or_else(|| status!(InvalidArgument, "a tensor has the unknown shape {shape}"))?;
    shape.checked_elements()?;
    Ok(shape)
}

pub(crate) fn encode_shape(out: &mut Writer, shape: &PartialShape) {
    let Some(dims) = shape.dims() else { return out.int(shape::UNKNOWN_RANK, true) };
    for size in dims {
        out.message(shape::DIM, |out| {
            // A field that has its default is left out, so that the bytes are TensorFlow's.
            if *size != Some(0) {
                out.int(dim::SIZE, size.map_or(-1, |size| size as i64));
            }
        });
    }
}

/// The field that lists values of this type.
fn list_of(dtype: DType) -> (u32, Number) {
    match dtype {
        DType::F32 => (tensor_proto::FLOAT_VAL, Number::Fixed32),
        DType::F64 => (tensor_proto::DOUBLE_VAL, Number::Fixed64),
        DType::C64 => (tensor_proto::SCOMPLEX_VAL, Number::Fixed32),
        DType::C128 => (tensor_proto::DCOMPLEX_VAL, Number::Fixed64),
        DType::I64 => (tensor_proto::INT64_VAL, Number::Varint),
        DType::Bool => (tensor_proto::BOOL_VAL, Number::Varint),
        DType::F16 | DType::BF16 => (tensor_proto::HALF_VAL, Number::Varint),
        DType::U32 => (tensor_proto::UINT32_VAL, Number::Varint),
        DType::U64 => (tensor_proto::UINT64_VAL, Number::Varint),
        _ => (tensor_proto::INT_VAL, Number::Varint),
    }
}

/// Turns little-endian elements, which files hold, into this machine's, or back.
pub(crate) fn little_endian(bytes: &[u8], size: usize) -> Cow<'_, [u8]> {
    if cfg!(target_endian = "little") {
        return bytes.into();
    }
    bytes.chunks(size).flat_map(|element| element.iter().rev().copied()).collect()
}

fn part_size(dtype: DType) -> usize {
    dtype.part().size().unwrap_or(1)
}

/// A tensor holds its elements as raw bytes, or as a list whose last value repeats.
pub(crate) fn decode(message: &[u8], budget: &mut Budget) -> Result<Tensor> {
    let dtype = DType::from_number(wire::int(message, tensor_proto::DTYPE)? as i32);
    ensure!(dtype != DType::Foreign(0), InvalidArgument, "a tensor has no dtype");
    let stored = dtype.size().is_some() || dtype == DType::String;
    ensure!(stored, Unimplemented, "constants of {dtype} are not supported");
    let shape = decode_known_shape(wire::bytes(message, tensor_proto::TENSOR_SHAPE)?)?;
    let content = wire::bytes(message, tensor_proto::TENSOR_CONTENT)?;
    let Some(size) = dtype.size() else { return decode_strings(message, content, shape, budget) };
    if !content.is_empty() {
        return Tensor::from_bytes(dtype, shape, &little_endian(content, part_size(dtype)));
    }
    let count = shape.elements();
    budget
        .spend(count.saturating_sub(message.len()) * size)
        .context(|| format!("a tensor of {dtype}{shape}"))?;
    let mut tensor = Tensor::zeros(dtype, shape)?;
    let bytes = tensor.as_bytes_mut()?;
    let (list, encoding) = list_of(dtype);
    let part = part_size(dtype);
    let mut filled = 0;
    for field in wire::fields(message) {
        let (number, value) = field?;
        if number == list {
            value.numbers(encoding, |bits| {
                let bits = if dtype == DType::Bool { u64::from(bits != 0) } else { bits };
                // TensorFlow ignores a surplus too.
                if let Some(slot) = bytes.get_mut(filled..filled + part) {
                    slot.copy_from_slice(&little_endian(&bits.to_le_bytes()[..part], part));
                    filled += part;
                }
                Ok(())
            })?;
        }
    }
    let (listed, rest) = bytes.split_at_mut(filled / size * size);
    if let Some(last) = listed.rchunks(size).next().filter(|last| last.iter().any(|&it| it != 0)) {
        for slot in rest.chunks_exact_mut(size) {
            slot.copy_from_slice(last);
        }
    }
    Ok(tensor)
}

fn decode_strings(
    message: &[u8],
    mut content: &[u8],
    shape: Shape,
    budget: &mut Budget,
) -> Result<Tensor> {
    let count = shape.elements();
    let repeats = count.saturating_sub(message.len());
    budget
        .spend(repeats * size_of::<ByteString>())
        .context(|| format!("a tensor of string{shape}"))?;
    let mut strings: Vec<ByteString> = Vec::new();
    if content.is_empty() {
        for string in wire::repeated(message, tensor_proto::STRING_VAL).take(count) {
            strings.push(string?.into());
        }
        strings.resize(count, strings.last().cloned().unwrap_or_default());
    } else {
        let lengths: Vec<u64> =
            (0..count).map(|_| wire::read_varint(&mut content)).collect::<Result<_>>()?;
        for len in lengths {
            strings.push(wire::read_bytes(&mut content, len)?.into());
        }
    }
    Tensor::from_strings(shape, strings)
}

/// Where a tensor of one number has it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Single {
    /// In the list of its type, where people can read it.
    Listed,
    /// Among the raw bytes, as in `tf.io.serialize_tensor`.
    Packed,
}

pub(crate) fn encode(out: &mut Writer, tensor: &Tensor, single: Single) -> Result<()> {
    let dtype = tensor.dtype();
    out.int(tensor_proto::DTYPE, dtype.number());
    out.message(tensor_proto::TENSOR_SHAPE, |out| encode_shape(out, &tensor.shape().into()));
    match dtype.size() {
        Some(size) if single == Single::Listed && tensor.len() == 1 && dtype.part() == dtype => {
            let mut word = [0; 8];
            word[..size].copy_from_slice(&little_endian(tensor.as_bytes()?, size));
            let bits = match dtype {
                // A negative number is extended to 64 bits.
                DType::I8 => tensor.item::<i8>()? as u64,
                DType::I16 => tensor.item::<i16>()? as u64,
                DType::I32 => tensor.item::<i32>()? as u64,
                _ => u64::from_le_bytes(word),
            };
            let (list, encoding) = list_of(dtype);
            out.number(list, encoding, bits);
        }
        Some(_) if tensor.is_empty() => {}
        Some(_) => {
            out.bytes(
                tensor_proto::TENSOR_CONTENT,
                little_endian(tensor.as_bytes()?, part_size(dtype)),
            );
        }
        None if dtype == DType::String => {
            for string in tensor.as_strings()? {
                out.bytes(tensor_proto::STRING_VAL, string);
            }
        }
        None => bail!(Unimplemented, "a tensor of {dtype} has no stored form"),
    }
    Ok(())
}
