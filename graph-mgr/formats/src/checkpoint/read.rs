//! Reading a checkpoint.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use rondel_status::{Result, ResultExt, bail, ensure, status};
use rondel_tensor::{DType, Shape, Tensor};

use super::{Entry, Slice, index_path, lengths_crc, mask, shard_path, table};
use crate::{model, wire};

/// An open checkpoint. Tensors are read on demand, and each is verified against its checksum.
///
/// ```
/// use rondel_formats::{Checkpoint, CheckpointWriter};
/// use rondel_tensor::Tensor;
///
/// # let folder = tempfile::tempdir()?;
/// # let prefix = folder.path().join("model");
/// let mut writer = CheckpointWriter::new();
/// writer.add("weights", Tensor::from([0.5f32, 1.5]))?;
/// writer.write(&prefix)?;
///
/// assert_eq!(Checkpoint::open(&prefix)?.read("weights")?.as_slice::<f32>()?, [0.5, 1.5]);
/// # Ok::<(), rondel_status::Status>(())
/// ```
#[derive(Debug)]
pub struct Checkpoint {
    prefix: PathBuf,
    pub(super) shards: u32,
    pub(super) entries: BTreeMap<Vec<u8>, Entry>,
}

impl Checkpoint {
    /// The prefix that a user means by `path`, which may also be one of a checkpoint's files, a
    /// folder whose `checkpoint` file names the latest, or a SavedModel's folder.
    pub fn locate(path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        let is_part = path
            .extension()
            .and_then(|it| it.to_str())
            .is_some_and(|it| it == "index" || it.starts_with("data-"));
        let latest = fs::read_to_string(path.join("checkpoint")).ok().and_then(|list| {
            let name = list.lines().find_map(|line| line.strip_prefix("model_checkpoint_path:"))?;
            Some(path.join(Path::new(name.trim().trim_matches('"')).file_name()?))
        });
        let guesses = [Some(path.into()), is_part.then(|| path.with_extension("")), latest];
        let mut guesses = guesses
            .into_iter()
            .flatten()
            .chain([path.join("variables"), path.join("variables/variables")]);
        guesses.find(|prefix| index_path(prefix).exists()).unwrap_or_else(|| path.into())
    }

    /// Reads the index of the checkpoint with this prefix.
    pub fn open(prefix: impl AsRef<Path>) -> Result<Self> {
        let (prefix, index) = (prefix.as_ref(), index_path(prefix.as_ref()));
        ensure!(
            index.exists(),
            NotFound,
            "no checkpoint has the prefix {}: {} is missing",
            prefix.display(),
            index.display()
        );
        let mut checkpoint = Self { prefix: prefix.into(), shards: 0, entries: BTreeMap::new() };
        let mut visit = |key: &[u8], value: &[u8]| {
            if key.is_empty() {
                ensure!(
                    wire::int(value, 2)? == 0,
                    Unimplemented,
                    "the checkpoint is from a big-endian machine"
                );
                checkpoint.shards = wire::int(value, 1)? as u32;
            } else {
                checkpoint.entries.insert(key.into(), Entry::decode(value)?);
            }
            Ok(())
        };
        let table = model::read(&index).and_then(|table| {
            ensure!(
                !table.starts_with(b"version https://git-lfs"),
                InvalidArgument,
                "this is a Git LFS pointer"
            );
            table::read(&table, &mut visit)
        });
        table.context(|| index.display())?;
        Ok(checkpoint)
    }

    /// The name, type and shape of every tensor, by name.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, DType, &Shape)> {
        let named = self.entries.iter().filter(|(key, _)| key[0] != 0);
        named
            .filter_map(|(key, entry)| Some((str::from_utf8(key).ok()?, entry.dtype, &entry.shape)))
    }

    /// Whether there is a tensor of this name.
    pub fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name.as_bytes())
    }

    /// A whole tensor, joined if it was saved in parts.
    pub fn read(&self, name: &str) -> Result<Tensor> {
        self.read_slice(name, &Slice::all(&self.entry(name)?.shape))
    }

    /// A part of a tensor, however that was partitioned when it was saved.
    pub fn read_slice(&self, name: &str, slice: &Slice) -> Result<Tensor> {
        let entry = self.entry(name)?;
        self.assemble(name, entry, slice)
            .context(|| format!("the tensor '{name}' of {}", self.prefix.display()))
    }

    /// The paths of its files: the index, then the shards that hold data.
    pub fn files(&self) -> Vec<PathBuf> {
        let used: std::collections::BTreeSet<u32> =
            self.entries.values().map(|entry| entry.shard).chain([0]).collect();
        let shards = used.into_iter().map(|shard| shard_path(&self.prefix, shard, self.shards));
        [index_path(&self.prefix)].into_iter().chain(shards).collect()
    }

    fn entry(&self, name: &str) -> Result<&Entry> {
        let missing =
            || status!(NotFound, "the checkpoint {} has no tensor '{name}'", self.prefix.display());
        self.entries.get(name.as_bytes()).ok_or_else(missing)
    }

    fn assemble(&self, name: &str, entry: &Entry, wanted: &Slice) -> Result<Tensor> {
        ensure!(
            entry.shape == *wanted.whole(),
            InvalidArgument,
            "it has the shape {}, not {}",
            entry.shape,
            wanted.whole()
        );
        let mut parts = Vec::new();
        if entry.slices.is_empty() {
            parts.push((Slice::all(&entry.shape), self.load(entry)?));
        }
        let mut covered = if parts.is_empty() { 0 } else { wanted.shape().elements() };
        for slice in &entry.slices {
            let common = slice.overlap(wanted).shape().elements();
            let part = self.entries.get(&slice.key(name.as_bytes()));
            let part =
                part.filter(|part| (part.dtype, &part.shape) == (entry.dtype, &slice.shape()));
            if let (1.., Some(part)) = (common, part) {
                let apart =
                    parts.iter().all(|(other, _)| slice.overlap(other).shape().elements() == 0);
                ensure!(apart, DataLoss, "its slices overlap");
                parts.push((slice.clone(), self.load(part)?));
                covered += common;
            }
        }
        ensure!(covered == wanted.shape().elements(), DataLoss, "some of its slices are missing");
        if let [(_, only)] = &parts[..]
            && *only.shape() == wanted.shape()
        {
            return Ok(only.clone());
        }
        let mut tensor = Tensor::zeros(entry.dtype, wanted.shape())?;
        parts.iter().try_for_each(|(slice, part)| slice.copy(part, wanted, &mut tensor))?;
        Ok(tensor)
    }

    /// The tensor whose bytes `entry` points to.
    pub(super) fn load(&self, entry: &Entry) -> Result<Tensor> {
        let Entry { dtype, shape, size, .. } = entry;
        let path = shard_path(&self.prefix, entry.shard, self.shards);
        let mut file = File::open(&path).context(|| path.display())?;
        let len = file.metadata()?.len();
        let end = entry.offset + size;
        ensure!(
            end <= len,
            DataLoss,
            "{} is truncated: it has {len} bytes, but needs {end}",
            path.display()
        );
        let count = shape.elements() as u64;
        let mut tensor = match dtype.size() {
            Some(width) if count * width as u64 == *size => Tensor::zeros(*dtype, shape)?,
            None if *dtype == DType::String && count <= *size => {
                Tensor::zeros(DType::U8, [*size as usize])?
            }
            None if *dtype != DType::String => {
                bail!(Unimplemented, "saved tensors of {dtype} are not supported")
            }
            _ => bail!(DataLoss, "{size} bytes do not fit {dtype}{shape}"),
        };
        let bytes = tensor.as_bytes_mut()?;
        file.seek(SeekFrom::Start(entry.offset))
            .and_then(|_| file.read_exact(bytes))
            .context(|| path.display())?;
        let verify = |crc| {
            ensure!(
                mask(crc) == entry.masked_crc,
                DataLoss,
                "{} is damaged: the checksum differs",
                path.display()
            );
            Ok(())
        };
        let Some(width) = dtype.size() else {
            // The lengths, their checksum, then the strings.
            let mut rest = &*bytes;
            let lengths: Vec<u64> =
                (0..count).map(|_| wire::read_varint(&mut rest)).collect::<Result<_>>()?;
            verify(crc32c::crc32c_append(lengths_crc(lengths.iter().copied()), rest))?;
            wire::read_bytes(&mut rest, 4)?;
            let strings =
                lengths.into_iter().map(|len| Ok(wire::read_bytes(&mut rest, len)?.into()));
            return Tensor::from_strings(shape, strings.collect::<Result<_>>()?);
        };
        verify(crc32c::crc32c(bytes))?;
        if cfg!(target_endian = "big") {
            bytes.chunks_exact_mut(width).for_each(<[u8]>::reverse);
        }
        if *dtype == DType::Bool {
            bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        Ok(tensor)
    }
}
