//! The names of a checkpoint's files, the entries of its index, and their checksums.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rondel_status::{Result, ensure};
use rondel_tensor::{DType, Shape};

use super::slice::Slice;
use crate::schema::bundle_entry as field;
use crate::tensor;
use crate::wire::{self, Number, Value, Writer};

fn with_suffix(prefix: &Path, suffix: &str) -> PathBuf {
    let mut path = prefix.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

pub(super) fn index_path(prefix: &Path) -> PathBuf {
    with_suffix(prefix, ".index")
}

pub(super) fn shard_path(prefix: &Path, shard: u32, shards: u32) -> PathBuf {
    with_suffix(prefix, &format!(".data-{shard:05}-of-{shards:05}"))
}

/// If `file` is the name of a shard of the checkpoint `name`, the number of shards that it states.
pub(super) fn shard_count(file: &OsStr, name: &OsStr) -> Option<u32> {
    let suffix = str::from_utf8(file.as_bytes().strip_prefix(name.as_bytes())?).ok()?;
    let (shard, shards) = suffix.strip_prefix(".data-")?.split_once("-of-")?;
    let shards = shards.parse().ok()?;
    (shard_path(Path::new(name), shard.parse().ok()?, shards) == Path::new(file)).then_some(shards)
}

/// Checksums are stored scrambled, since a CRC of data that holds CRCs is weak.
pub(super) fn mask(crc: u32) -> u32 {
    crc.rotate_right(15).wrapping_add(0xa282_ead8)
}

/// The checksum of a string tensor's lengths, which counts each as a fixed-width number.
pub(super) fn lengths_crc(lengths: impl Iterator<Item = u64>) -> u32 {
    let mut crc = 0;
    for len in lengths {
        let width = if u32::try_from(len).is_ok() { 4 } else { 8 };
        crc = crc32c::crc32c_append(crc, &len.to_le_bytes()[..width]);
    }
    crc
}

/// `BundleEntryProto`: where a tensor's bytes lie, or else which slices it was saved in.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub dtype: DType,
    pub shape: Shape,
    pub shard: u32,
    pub offset: u64,
    pub size: u64,
    pub masked_crc: u32,
    pub slices: Vec<Slice>,
}

impl Entry {
    pub fn new(dtype: DType, shape: Shape) -> Self {
        Self { dtype, shape, shard: 0, offset: 0, size: 0, masked_crc: 0, slices: Vec::new() }
    }

    pub fn decode(message: &[u8]) -> Result<Self> {
        let dtype = DType::from_number(wire::int(message, field::DTYPE)? as i32);
        let shape = tensor::decode_known_shape(wire::bytes(message, field::SHAPE)?)?;
        let mut entry = Self::new(dtype, shape);
        for found in wire::fields(message) {
            match found? {
                (field::SHARD_ID, shard) => entry.shard = shard.int()? as u32,
                (field::OFFSET, offset) => entry.offset = offset.int()? as u64,
                (field::SIZE, size) => entry.size = size.int()? as u64,
                (field::CRC32C, Value::Fixed32(crc)) => entry.masked_crc = crc,
                (field::SLICES, slice) => {
                    entry.slices.push(Slice::decode(slice.bytes()?, &entry.shape)?);
                }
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

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Writer::default();
        out.int(field::DTYPE, self.dtype.number());
        out.message(field::SHAPE, |out| tensor::encode_shape(out, &(&self.shape).into()));
        out.number(field::OFFSET, Number::Varint, self.offset);
        out.number(field::SIZE, Number::Varint, self.size);
        out.number(field::CRC32C, Number::Fixed32, self.masked_crc.into());
        for slice in &self.slices {
            out.message(field::SLICES, |out| slice.encode(out));
        }
        out.finish()
    }
}
