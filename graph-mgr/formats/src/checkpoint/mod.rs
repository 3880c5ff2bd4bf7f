//! Checkpoints in TensorFlow's bundle format.
//!
//! A checkpoint is named by a *prefix*. `prefix.index` is a sorted [`table`] from each tensor's
//! name to an [`Entry`], which says where in a *shard*, `prefix.data-00000-of-00001`, its bytes
//! lie. The empty name holds a header with the number of shards. A partitioned tensor has one entry
//! that lists its [`Slice`]s, and one more for each of them.

mod read;
mod slice;
mod table;
#[cfg(test)]
mod tests;
mod write;

use std::path::{Path, PathBuf};

pub use read::Checkpoint;
use rondel_status::{Result, ensure};
use rondel_tensor::{DType, Shape};
pub use slice::Slice;
pub use write::CheckpointWriter;

use crate::tensor;
use crate::wire::{self, Number, Value, Writer};

fn with_suffix(prefix: &Path, suffix: &str) -> PathBuf {
    let mut path = prefix.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

fn index_path(prefix: &Path) -> PathBuf {
    with_suffix(prefix, ".index")
}

fn shard_path(prefix: &Path, shard: u32, shards: u32) -> PathBuf {
    with_suffix(prefix, &format!(".data-{shard:05}-of-{shards:05}"))
}

/// Checksums are stored scrambled, since a CRC of data that holds CRCs is weak.
fn mask(crc: u32) -> u32 {
    crc.rotate_right(15).wrapping_add(0xa282_ead8)
}

/// The checksum of a string tensor's lengths, which counts each as a fixed-width number.
fn lengths_crc(lengths: impl Iterator<Item = u64>) -> u32 {
    lengths.fold(0, |crc, len| {
        crc32c::crc32c_append(crc, &len.to_le_bytes()[..if len >> 32 == 0 { 4 } else { 8 }])
    })
}

/// `BundleEntryProto`.
#[derive(Clone, Debug)]
struct Entry {
    dtype: DType,
    shape: Shape,
    shard: u32,
    offset: u64,
    size: u64,
    masked_crc: u32,
    slices: Vec<Slice>,
}

impl Entry {
    fn new(dtype: DType, shape: Shape) -> Self {
        Self { dtype, shape, shard: 0, offset: 0, size: 0, masked_crc: 0, slices: Vec::new() }
    }

    fn decode(message: &[u8]) -> Result<Self> {
        let dtype = DType::from_number(wire::int(message, 1)? as i32);
        let mut entry = Self::new(dtype, tensor::decode_known_shape(wire::bytes(message, 2)?)?);
        for field in wire::fields(message) {
            match field? {
                (3, shard) => entry.shard = shard.int()? as u32,
                (4, offset) => entry.offset = offset.int()? as u64,
                (5, size) => entry.size = size.int()? as u64,
                (6, Value::Fixed32(crc)) => entry.masked_crc = crc,
                (7, slice) => entry.slices.push(Slice::decode(slice.bytes()?, &entry.shape)?),
                _ => {}
            }
        }
        ensure!(
            entry.offset.checked_add(entry.size).is_some(),
            DataLoss,
            "an entry has an impossible size"
        );
        Ok(entry)
    }

    fn encode(&self) -> Vec<u8> {
        let mut out = Writer::default();
        out.int(1, self.dtype.number());
        out.message(2, |out| tensor::encode_shape(out, &(&self.shape).into()));
        out.number(4, Number::Varint, self.offset);
        out.number(5, Number::Varint, self.size);
        out.number(6, Number::Fixed32, self.masked_crc.into());
        self.slices.iter().for_each(|slice| out.message(7, |out| slice.encode(out)));
        out.finish()
    }
}
