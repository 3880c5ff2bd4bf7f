//! Writing a checkpoint atomically.
//!
//! A checkpoint is two files, and no call renames two at once. But a shard's name includes the
//! number of shards, which the index states. So renaming an index is the only commit, and a shard
//! is only ever replaced while the current index does not name it. To replace a checkpoint of one
//! shard by another, we commit the new data as the first of *two* shards, link it to its usual
//! name, and commit again. A kill at any point leaves the old or the new checkpoint, whole.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

use rondel_status::{Result, ResultExt, ensure};
use rondel_tensor::Tensor;
use tempfile::NamedTempFile;

use super::{Checkpoint, Entry, Slice, index_path, lengths_crc, mask, shard_path, table};
use crate::limits::MAX_NAME_BYTES;
use crate::tensor::little_endian;
use crate::wire::{Writer, write_varint};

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
        entries.into_iter().try_for_each(|(key, entry)| {
            self.insert(
                key,
                if entry.slices.is_empty() {
                    Item::Stored(index, entry)
                } else {
                    Item::Slices(entry)
                },
            )
        })
    }

    fn insert(&mut self, key: Vec<u8>, item: Item) -> Result<()> {
        let name = String::from_utf8_lossy(&key);
        ensure!(
            (1..=MAX_NAME_BYTES).contains(&key.len()),
            InvalidArgument,
            "a name needs 1 to {MAX_NAME_BYTES} bytes"
        );
        match (self.items.get_mut(&key), item) {
            (None, item) => drop(self.items.insert(key, item)),
            (Some(Item::Slices(list)), Item::Slices(more))
                if (list.dtype, &list.shape) == (more.dtype, &more.shape) =>
            {
                list.slices.extend(more.slices);
            }
            _ => rondel_status::bail!(InvalidArgument, "two tensors are called {name:?}"),
        }
        Ok(())
    }

    /// Writes `prefix.index` and `prefix.data-00000-of-00001`, making their folder if need be.
    ///
    /// A failure, a full disk or a kill leaves either the earlier checkpoint with this prefix or
    /// the new one. Two writers must not use one prefix at once.
    pub fn write(&self, prefix: impl AsRef<Path>) -> Result<()> {
        let prefix = prefix.as_ref();
        self.write_in_stages(prefix, &mut || Ok(()))
            .context(|| format!("saving {}", prefix.display()))
    }

    /// Calls `staged` after each change that a reader can see, so that a test can stop there.
    pub(super) fn write_in_stages(
        &self,
        prefix: &Path,
        staged: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        let index = std::path::absolute(index_path(prefix))?;
        let folder = index.parent().unwrap_or(&index);
        fs::create_dir_all(folder)?;
        let old = Checkpoint::open(prefix).ok();
        let data = temporary(folder)?;
        let entries = self.write_data(data.as_file())?;
        let prepare = |shards| -> Result<_> {
            let mut file = temporary(folder)?;
            file.write_all(&encode_index(shards, &entries))?;
            file.as_file().sync_data()?;
            Ok(file)
        };
        let last_index = prepare(1)?;
        let mut install = |file: NamedTempFile, path: &Path| {
            file.persist(path).map_err(|failure| failure.error)?;
            // This orders the renames on disk. Where folders cannot be synced, they stay ordered
            // for processes.
            let _ = File::open(folder).and_then(|folder| folder.sync_all());
            staged()
        };

        let usual = shard_path(prefix, 0, 1);
        let detour = shard_path(prefix, 0, 2);
        let mut stale = old.as_ref().map_or(Vec::new(), |old| old.files().split_off(1));
        if old.is_some_and(|old| old.shards == 1) {
            let twin = twin(folder, data.path())?;
            let first_index = prepare(2)?;
            install(twin, &detour)?;
            install(first_index, &index)?;
            stale = vec![detour];
        }
        install(data, &usual)?;
        install(last_index, &index)?;
        // The checkpoint is complete, so a file that will not go is no failure.
        stale.iter().for_each(|path| drop(fs::remove_file(path)));
        Ok(())
    }

    fn write_data(&self, file: &File) -> Result<Vec<(&[u8], Vec<u8>)>> {
        let mut out = BufWriter::new(file);
        let mut offset = 0;
        let mut entries = Vec::new();
        for (key, item) in &self.items {
            let entry = match item {
                Item::Slices(list) => Ok(list.clone()),
                Item::Tensor(tensor) => write_tensor(&mut out, offset, tensor),
                Item::Stored(from, entry) => self.merged[*from]
                    .load(entry)
                    .and_then(|it| write_tensor(&mut out, offset, &it)),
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

fn temporary(folder: &Path) -> Result<NamedTempFile> {
    Ok(tempfile::Builder::new()
        .prefix(".saving-")
        .make_in(folder, |path| File::create_new(path))?)
}

/// A second name for a file, or a copy where the file system has no links.
fn twin(folder: &Path, original: &Path) -> Result<NamedTempFile> {
    let twin = tempfile::Builder::new().prefix(".saving-").make_in(folder, |path| {
        fs::hard_link(original, path).or_else(|_| {
            std::io::copy(&mut File::open(original)?, &mut File::create_new(path)?).map(drop)
        })?;
        File::options().append(true).open(path)
    })?;
    twin.as_file().sync_data()?;
    Ok(twin)
}

fn write_tensor(out: &mut impl Write, offset: u64, tensor: &Tensor) -> Result<Entry> {
    let (bytes, crc) = if let Ok(strings) = tensor.as_strings() {
        let lengths = strings.iter().map(|string| string.len() as u64);
        let mut bytes = Vec::new();
        lengths.clone().for_each(|len| write_varint(&mut bytes, len));
        let start = bytes.len();
        let crc = lengths_crc(lengths);
        bytes.extend(mask(crc).to_le_bytes());
        strings.iter().for_each(|string| bytes.extend(&**string));
        let crc = crc32c::crc32c_append(crc, &bytes[start..]);
        (bytes.into(), crc)
    } else {
        let bytes = little_endian(tensor.as_bytes()?, tensor.dtype().size().unwrap_or(1));
        let crc = crc32c::crc32c(&bytes);
        (bytes, crc)
    };
    out.write_all(&bytes)?;
    let entry = Entry::new(tensor.dtype(), tensor.shape().clone());
    Ok(Entry { offset, size: bytes.len() as u64, masked_crc: mask(crc), ..entry })
}

fn encode_index(shards: u32, entries: &[(&[u8], Vec<u8>)]) -> Vec<u8> {
    let mut header = Writer::default();
    header.int(1, shards);
    header.message(3, |version| version.int(1, 1));
    table::write(&[&[(&[][..], header.finish())], entries].concat())
}
