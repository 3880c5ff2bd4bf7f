//! The bytes of a new checkpoint.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Write};

use rondel_status::{Result, ResultExt, bail, ensure};
use rondel_tensor::Tensor;

use super::layout::{Entry, lengths_crc, mask};
use super::read::Checkpoint;
use super::slice::Slice;
use super::table;
use crate::limits::MAX_NAME_BYTES;
use crate::schema::{bundle_header, versions};
use crate::tensor::little_endian;
use crate::wire::{Writer, write_varint};

/// The version of the bundle format, which TensorFlow has never raised.
const BUNDLE_VERSION: i32 = 1;

/// Collects tensors and writes them as a checkpoint that TensorFlow reads. See [`Checkpoint`] for
/// an example.
#[derive(Debug, Default)]
pub struct CheckpointWriter {
    items: BTreeMap<Vec<u8>, Item>,
    merged: Vec<Checkpoint>,
}

#[derive(Debug)]
enum Item {
    Tensor(Tensor),
    /// A tensor of one of the merged checkpoints.
    Stored(usize, Entry),
    /// The list of a partitioned tensor's slices.
    Slices(Entry),
}

impl CheckpointWriter {
    /// A writer with no tensors.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tensor of numbers, booleans or strings under a new name.
    pub fn add(&mut self, name: &str, tensor: Tensor) -> Result<()> {
        self.insert(name.into(), Item::Tensor(tensor))
    }

    /// Adds a part of a partitioned tensor.
    pub fn add_slice(&mut self, name: &str, slice: &Slice, part: Tensor) -> Result<()> {
        let given = part.shape();
        let wanted = slice.shape();
        ensure!(
            *given == wanted,
            InvalidArgument,
            "the slice of '{name}' has the shape {wanted}, not {given}"
        );
        if wanted == *slice.whole() {
            return self.add(name, part);
        }
        let list = Entry {
            slices: vec![slice.clone()],
            ..Entry::new(part.dtype(), slice.whole().clone())
        };
        self.insert(slice.key(name.as_bytes()), Item::Tensor(part))?;
        self.insert(name.into(), Item::Slices(list))
    }

    /// Adds every tensor of another checkpoint. They are read one at a time, by
    /// [`write`](Self::write).
    pub fn merge(&mut self, checkpoint: Checkpoint) -> Result<()> {
        let index = self.merged.len();
        let entries = checkpoint.entries.clone();
        self.merged.push(checkpoint);
        for (key, entry) in entries {
            if entry.slices.is_empty() {
                self.insert(key, Item::Stored(index, entry))?;
            } else {
                self.insert(key, Item::Slices(entry))?;
            }
        }
        Ok(())
    }

    fn insert(&mut self, key: Vec<u8>, item: Item) -> Result<()> {
        let name = String::from_utf8_lossy(&key);
        ensure!(
            (1..=MAX_NAME_BYTES).contains(&key.len()),
            InvalidArgument,
            "a name needs 1 to {MAX_NAME_BYTES} bytes"
        );
        match (self.items.get_mut(&key), item) {
            (None, item) => {
                self.items.insert(key, item);
            }
            (Some(Item::Slices(list)), Item::Slices(more))
                if (list.dtype, &list.shape) == (more.dtype, &more.shape) =>
            {
                list.slices.extend(more.slices);
            }
            _ => bail!(InvalidArgument, "two tensors are called {name:?}"),
        }
        Ok(())
    }

    /// Writes the only shard, and returns the key and the encoded entry of each tensor.
    pub(super) fn write_data(&self, file: &File) -> Result<Vec<(&[u8], Vec<u8>)>> {
        let mut out = BufWriter::new(file);
        let mut offset = 0;
        let mut entries = Vec::new();
        for (key, item) in &self.items {
            let entry = match item {
                Item::Slices(list) => Ok(list.clone()),
                Item::Tensor(tensor) => write_tensor(&mut out, offset, tensor),
                Item::Stored(from, entry) => self.merged[*from]
                    .load(entry, None)
                    .and_then(|tensor| write_tensor(&mut out, offset, &tensor)),
            };
            let entry =
                entry.context(|| format!("the tensor '{}'", String::from_utf8_lossy(key)))?;
            offset += entry.size;
            entries.push((&key[..], entry.encode()));
        }
        out.flush()?;
        file.sync_data()?;
        Ok(entries)
    }
}

fn write_tensor(out: &mut impl Write, offset: u64, tensor: &Tensor) -> Result<Entry> {
    let (bytes, crc) = if let Ok(strings) = tensor.as_strings() {
        let lengths = strings.iter().map(|string| string.len() as u64);
        let mut bytes = Vec::new();
        for len in lengths.clone() {
            write_varint(&mut bytes, len);
        }
        let start = bytes.len();
        let crc = lengths_crc(lengths);
        bytes.extend(mask(crc).to_le_bytes());
        for string in strings {
            bytes.extend(&**string);
        }
        let crc = crc32c::crc32c_append(crc, &bytes[start..]);
        (bytes.into(), crc)
    } else {
        let bytes = little_endian(tensor.as_bytes()?, tensor.dtype().part().size().unwrap_or(1));
        let crc = crc32c::crc32c(&bytes);
        (bytes, crc)
    };
    out.write_all(&bytes)?;
    let entry = Entry::new(tensor.dtype(), tensor.shape().clone());
    Ok(Entry { offset, size: bytes.len() as u64, masked_crc: mask(crc), ..entry })
}

pub(super) fn encode_index(shards: u32, entries: &[(&[u8], Vec<u8>)]) -> Vec<u8> {
    let mut header = Writer::default();
    header.int(bundle_header::NUM_SHARDS, shards);
    header.message(bundle_header::VERSION, |out| out.int(versions::PRODUCER, BUNDLE_VERSION));
    table::write(&[&[(&[][..], header.finish())], entries].concat())
}
