//! Reading a checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rondel_status::{Result, ResultExt, bail, ensure, status};
use rondel_tensor::{Allocator, DType, Shape, Tensor};

use super::folder::is_at;
use super::latest::CheckpointState;
use super::layout::{Entry, index_path, lengths_crc, mask, shard_path};
use super::slice::Slice;
use super::table;
use crate::schema::bundle_header;
use crate::{limits, wire};

/// How often `open` starts again because a writer got in between. A writer must reach the disk in
/// each round and a reader need not, so it seldom takes more than two.
const OPEN_ATTEMPTS: usize = 50;

/// The most shards that stay open. Others are opened for each read, and if a writer has replaced
/// them by then, their checksums show it.
const MAX_OPEN_SHARDS: usize = 64;

/// How much of a tensor is in memory at once while it is only verified.
const VERIFY_CHUNK_BYTES: u64 = 256 << 10;

/// An open checkpoint. Tensors are read on demand, and each is verified against its checksum.
///
/// It keeps its files open, so it goes on reading the same checkpoint when a writer replaces that.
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
    /// It stays open so that no newer index can get its inode number.
    index: File,
    shard_count: u32,
    open_shards: BTreeMap<u32, Arc<File>>,
    fingerprint: u64,
    pub(super) entries: BTreeMap<Vec<u8>, Entry>,
}

impl Checkpoint {
    /// The prefix that a user means by `path`, which may also be one of a checkpoint's files, a
    /// folder whose `checkpoint` file names the latest, or a SavedModel's folder.
    pub fn locate(path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        let mut candidates = vec![path.to_owned()];
        let extension = path.extension().and_then(|extension| extension.to_str()).unwrap_or("");
        if extension == "index" || extension.starts_with("data-") {
            candidates.push(path.with_extension(""));
        }
        if let Some(state) = CheckpointState::read(path) {
            candidates.push(state.latest_in(path));
        }
        candidates.extend([path.join("variables"), path.join("variables/variables")]);
        let found = candidates.into_iter().find(|prefix| index_path(prefix).exists());
        found.unwrap_or_else(|| path.into())
    }

    /// Opens the checkpoint with this prefix, and reads its index.
    pub fn open(prefix: impl AsRef<Path>) -> Result<Self> {
        let prefix = prefix.as_ref();
        let mut checkpoint = Self::open_files(prefix)?;
        for _ in 1..OPEN_ATTEMPTS {
            if !checkpoint.is_replaced() {
                break;
            }
            checkpoint = Self::open_files(prefix)?;
        }
        Ok(checkpoint)
    }

    fn open_files(prefix: &Path) -> Result<Self> {
        let path = index_path(prefix);
        let index = match File::open(&path) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                let prefix = prefix.display();
                bail!(
                    NotFound,
                    "no checkpoint has the prefix {prefix}: {} is missing",
                    path.display()
                )
            }
            opened => opened.context(|| path.display())?,
        };
        let mut checkpoint = Self {
            prefix: prefix.into(),
            index,
            shard_count: 0,
            open_shards: BTreeMap::new(),
            fingerprint: 0,
            entries: BTreeMap::new(),
        };
        checkpoint.read_index().context(|| path.display())?;
        for shard in checkpoint.used_shards().into_iter().take(MAX_OPEN_SHARDS) {
            // A shard that cannot be opened is reported when a tensor of it is read.
            if let Ok(file) = File::open(checkpoint.shard_path(shard)) {
                checkpoint.open_shards.insert(shard, Arc::new(file));
            }
        }
        Ok(checkpoint)
    }

    fn read_index(&mut self) -> Result<()> {
        let bytes = limits::read_to_end(&self.index)?;
        ensure!(
            !bytes.starts_with(b"version https://git-lfs"),
            InvalidArgument,
            "this is a Git LFS pointer"
        );
        let mut hasher = DefaultHasher::new();
        table::read(&bytes, &mut |key, value| {
            if key.is_empty() {
                ensure!(
                    wire::int(value, bundle_header::ENDIANNESS)? == 0,
                    Unimplemented,
                    "the checkpoint is from a big-endian machine"
                );
                self.shard_count = wire::int(value, bundle_header::NUM_SHARDS)? as u32;
            } else {
                (key, value).hash(&mut hasher);
                self.entries.insert(key.into(), Entry::decode(value)?);
            }
            Ok(())
        })?;
        self.fingerprint = hasher.finish();
        Ok(())
    }

    /// The prefix that it was opened by.
    pub fn prefix(&self) -> &Path {
        &self.prefix
    }

    /// Whether a writer has put another checkpoint under its prefix since it was opened.
    pub fn is_replaced(&self) -> bool {
        !is_at(&self.index, &index_path(&self.prefix))
    }

    /// A hash of the names, shapes and checksums of its tensors, by which the processes of one
    /// program can tell whether they have opened the same checkpoint.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    /// The name, type and shape of every tensor, by name.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, DType, &Shape)> {
        // The key of a slice starts with a zero.
        let named = self.entries.iter().filter(|(key, _)| key[0] != 0);
        named
            .filter_map(|(key, entry)| Some((str::from_utf8(key).ok()?, entry.dtype, &entry.shape)))
    }

    /// Whether there is a tensor of this name.
    pub fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name.as_bytes())
    }

    /// The type and the shape of a tensor.
    pub fn describe(&self, name: &str) -> Result<(DType, &Shape)> {
        let entry = self.entry(name).context(|| self.name_in_errors(name))?;
        Ok((entry.dtype, &entry.shape))
    }

    /// A whole tensor, joined if it was saved in parts.
    pub fn read(&self, name: &str) -> Result<Tensor> {
        self.assemble(name, None, None).context(|| self.name_in_errors(name))
    }

    /// A part of a tensor, however that was partitioned when it was saved.
    pub fn read_slice(&self, name: &str, slice: &Slice) -> Result<Tensor> {
        self.assemble(name, Some(slice), None).context(|| self.name_in_errors(name))
    }

    /// A tensor, or a slice of it, in memory from `allocator`.
    pub fn read_in(
        &self,
        allocator: &Arc<dyn Allocator>,
        name: &str,
        slice: Option<&Slice>,
    ) -> Result<Tensor> {
        self.assemble(name, slice, Some(allocator)).context(|| self.name_in_errors(name))
    }

    /// Fails unless the files hold the bytes of a tensor, or of a slice of it. It reads none.
    pub fn check_present(&self, name: &str, slice: Option<&Slice>) -> Result<()> {
        self.check_parts(name, slice, |part| self.shard_of(part).map(drop))
    }

    /// Fails if reading a tensor, or a slice of it, would find damage. It keeps nothing in memory.
    pub fn verify(&self, name: &str, slice: Option<&Slice>) -> Result<()> {
        self.check_parts(name, slice, |part| self.verify_part(part))
    }

    /// The paths of its files: the index, then the shards that hold data.
    pub fn files(&self) -> Vec<PathBuf> {
        let mut files = vec![index_path(&self.prefix)];
        files.extend(self.used_shards().into_iter().map(|shard| self.shard_path(shard)));
        files
    }

    pub(super) fn shard_count(&self) -> u32 {
        self.shard_count
    }

    fn used_shards(&self) -> BTreeSet<u32> {
        self.entries.values().map(|entry| entry.shard).chain([0]).collect()
    }

    fn shard_path(&self, shard: u32) -> PathBuf {
        shard_path(&self.prefix, shard, self.shard_count)
    }

    fn name_in_errors(&self, name: &str) -> String {
        format!("the tensor '{name}' of {}", self.prefix.display())
    }

    fn entry(&self, name: &str) -> Result<&Entry> {
        let missing = || status!(NotFound, "the checkpoint has no tensor of that name");
        self.entries.get(name.as_bytes()).ok_or_else(missing)
    }

    /// The stored pieces that together cover `wanted`, or else the whole tensor.
    fn parts(&self, name: &str, wanted: Option<&Slice>) -> Result<Vec<(Slice, &Entry)>> {
        let entry = self.entry(name)?;
        let whole = Slice::all(&entry.shape);
        let wanted = wanted.unwrap_or(&whole);
        ensure!(
            entry.shape == *wanted.whole(),
            InvalidArgument,
            "it has the shape {}, not {}",
            entry.shape,
            wanted.whole()
        );
        if entry.slices.is_empty() {
            return Ok(vec![(whole, entry)]);
        }
        let mut parts = Vec::<(Slice, &Entry)>::new();
        let mut covered = 0;
        for slice in &entry.slices {
            let common = slice.overlap(wanted).shape().elements();
            let Some(part) = self.entries.get(&slice.key(name.as_bytes())) else { continue };
            if common == 0 || part.dtype != entry.dtype || part.shape != slice.shape() {
                continue;
            }
            let apart = parts.iter().all(|(other, _)| slice.overlap(other).shape().elements() == 0);
            ensure!(apart, DataLoss, "its slices overlap");
            parts.push((slice.clone(), part));
            covered += common;
        }
        ensure!(covered == wanted.shape().elements(), DataLoss, "some of its slices are missing");
        Ok(parts)
    }

    fn check_parts(
        &self,
        name: &str,
        slice: Option<&Slice>,
        check: impl Fn(&Entry) -> Result<()>,
    ) -> Result<()> {
        for (_, part) in self.parts(name, slice).context(|| self.name_in_errors(name))? {
            check(part).context(|| self.name_in_errors(name))?;
        }
        Ok(())
    }

    fn assemble(
        &self,
        name: &str,
        wanted: Option<&Slice>,
        allocator: Option<&Arc<dyn Allocator>>,
    ) -> Result<Tensor> {
        let entry = self.entry(name)?;
        let parts = self.parts(name, wanted)?;
        let whole = Slice::all(&entry.shape);
        let wanted = wanted.unwrap_or(&whole);
        if let [(_, only)] = parts[..]
            && only.shape == wanted.shape()
        {
            return self.load(only, allocator);
        }
        // Only sizes that the files bear out may be allocated.
        for (_, part) in &parts {
            self.shard_of(part)?;
        }
        let mut tensor = allocate(entry.dtype, wanted.shape(), allocator)?;
        for (slice, part) in &parts {
            slice.copy(&self.load(part, allocator)?, wanted, &mut tensor)?;
        }
        Ok(tensor)
    }

    /// The file with the bytes of `entry`, once their number fits both its shape and the file.
    fn shard_of(&self, entry: &Entry) -> Result<Shard> {
        let Entry { dtype, shape, size, .. } = entry;
        let path = self.shard_path(entry.shard);
        let file = match self.open_shards.get(&entry.shard) {
            Some(file) => file.clone(),
            None => Arc::new(File::open(&path).context(|| path.display())?),
        };
        let len = file.metadata()?.len();
        let end = entry.offset + size;
        ensure!(
            end <= len,
            DataLoss,
            "{} is truncated: it has {len} bytes, but needs {end}",
            path.display()
        );
        let count = shape.elements() as u64;
        let fits = match dtype.size() {
            Some(width) => count * width as u64 == *size,
            None if *dtype == DType::String => count <= *size,
            None => bail!(Unimplemented, "saved tensors of {dtype} are not supported"),
        };
        ensure!(fits, DataLoss, "{size} bytes do not fit {dtype}{shape}");
        Ok(Shard { path, file })
    }

    fn verify_part(&self, entry: &Entry) -> Result<()> {
        if entry.dtype == DType::String {
            return self.load(entry, None).map(drop);
        }
        let shard = self.shard_of(entry)?;
        let mut buffer = vec![0; entry.size.min(VERIFY_CHUNK_BYTES) as usize];
        let mut crc = 0;
        for start in (0..entry.size).step_by(VERIFY_CHUNK_BYTES as usize) {
            let chunk = &mut buffer[..(entry.size - start).min(VERIFY_CHUNK_BYTES) as usize];
            shard.read(chunk, entry.offset + start)?;
            crc = crc32c::crc32c_append(crc, chunk);
        }
        shard.check_crc(crc, entry)
    }

    /// The tensor whose bytes `entry` points to.
    pub(super) fn load(
        &self,
        entry: &Entry,
        allocator: Option<&Arc<dyn Allocator>>,
    ) -> Result<Tensor> {
        let shard = self.shard_of(entry)?;
        let Some(width) = entry.dtype.size() else {
            let mut stored = allocate(DType::U8, [entry.size as usize].into(), allocator)?;
            shard.read(stored.as_bytes_mut()?, entry.offset)?;
            return decode_strings(stored.as_bytes()?, entry, &shard);
        };
        let mut tensor = allocate(entry.dtype, entry.shape.clone(), allocator)?;
        let bytes = tensor.as_bytes_mut()?;
        shard.read(bytes, entry.offset)?;
        shard.check_crc(crc32c::crc32c(bytes), entry)?;
        if cfg!(target_endian = "big") {
            for element in bytes.chunks_exact_mut(width) {
                element.reverse();
            }
        }
        if entry.dtype == DType::Bool {
            for byte in bytes {
                *byte = u8::from(*byte != 0);
            }
        }
        Ok(tensor)
    }
}

/// An open data file.
struct Shard {
    path: PathBuf,
    file: Arc<File>,
}

impl Shard {
    fn read(&self, target: &mut [u8], offset: u64) -> Result<()> {
        self.file.read_exact_at(target, offset).context(|| self.path.display())
    }

    fn check_crc(&self, crc: u32, entry: &Entry) -> Result<()> {
        let path = self.path.display();
        ensure!(mask(crc) == entry.masked_crc, DataLoss, "{path} is damaged: the checksum differs");
        Ok(())
    }
}

fn allocate(dtype: DType, shape: Shape, allocator: Option<&Arc<dyn Allocator>>) -> Result<Tensor> {
    match allocator {
        Some(allocator) if dtype != DType::String => Tensor::allocate(allocator, dtype, shape),
        _ => Tensor::zeros(dtype, shape),
    }
}

/// Strings are stored as their lengths, the checksum of those, and then their bytes.
fn decode_strings(mut stored: &[u8], entry: &Entry, shard: &Shard) -> Result<Tensor> {
    let lengths = (0..entry.shape.elements()).map(|_| wire::read_varint(&mut stored));
    let lengths = lengths.collect::<Result<Vec<u64>>>()?;
    shard.check_crc(crc32c::crc32c_append(lengths_crc(lengths.iter().copied()), stored), entry)?;
    wire::read_bytes(&mut stored, size_of::<u32>() as u64)?;
    let strings = lengths.into_iter().map(|len| Ok(wire::read_bytes(&mut stored, len)?.into()));
    Tensor::from_strings(&entry.shape, strings.collect::<Result<_>>()?)
}
