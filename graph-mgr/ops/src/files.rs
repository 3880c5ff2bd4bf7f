//! The ops that use files. They reach only the folders that the runtime's [`FileAccess`] permits,
//! and none without it.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rondel_formats::{Checkpoint, CheckpointWriter, Slice};
use rondel_kernel::FileAccess;
use rondel_status::ResultExt;
use rondel_sync::Mutex;

use crate::support::prelude::*;
use crate::support::strings::scalar;

/// A service through which `RestoreV2` reads checkpoints that are open already. All the nodes of a
/// restore then see the same one, whatever a writer does to its prefix meanwhile.
#[derive(Debug, Default)]
pub struct OpenCheckpoints(Mutex<Vec<Arc<Checkpoint>>>);

/// Keeps a checkpoint among the [`OpenCheckpoints`] until it is dropped.
#[derive(Debug)]
#[must_use]
pub struct Pin<'a> {
    among: &'a OpenCheckpoints,
    checkpoint: Arc<Checkpoint>,
}

impl OpenCheckpoints {
    /// Makes its prefix mean `checkpoint`, which ops may read even if its folder is closed to them.
    pub fn pin(&self, checkpoint: &Arc<Checkpoint>) -> Pin<'_> {
        self.0.lock().push(checkpoint.clone());
        Pin { among: self, checkpoint: checkpoint.clone() }
    }

    fn find(&self, prefix: &Path) -> Option<Arc<Checkpoint>> {
        self.0.lock().iter().find(|checkpoint| checkpoint.prefix() == prefix).cloned()
    }
}

impl Drop for Pin<'_> {
    fn drop(&mut self) {
        self.among.0.lock().retain(|other| !Arc::ptr_eq(other, &self.checkpoint));
    }
}

pub(crate) fn define(ops: &mut Registry) {
    let inputs = "prefix: string, tensor_names: string, shape_and_slices: string";
    ops.define(
        &format!("stateful SaveV2({inputs}, tensors: dtypes) {{ dtypes: list(type) }}"),
        save,
    );
    ops.define(
        &format!("stateful RestoreV2({inputs}) -> (tensors: dtypes) {{ dtypes: list(type) }}"),
        restore,
    );
    ops.define(
        "stateful MergeV2Checkpoints(checkpoint_prefixes: string, destination_prefix: string) \
         { delete_old_dirs: bool = true, allow_missing_files: bool = false }",
        merge,
    );
    ops.define("stateful ReadFile(filename: string) -> (contents: string)", read_file);
}

fn save(spec: &KernelSpec) -> Made {
    let access = access(spec);
    kernel(move |context| {
        let prefix = path(scalar(context.input(0))?);
        access.check_write(&index_of(prefix))?;
        let entries = entries(context, context.input_count() - 3)?;
        let mut writer = CheckpointWriter::new();
        for ((name, slice), tensor) in entries.into_iter().zip(context.inputs().skip(3)) {
            match slice {
                Some(slice) => writer.add_slice(name, &slice, tensor.clone())?,
                None => writer.add(name, tensor.clone())?,
            }
        }
        writer.write(prefix)
    })
}

fn restore(spec: &KernelSpec) -> Made {
    let access = access(spec);
    let open: Arc<OpenCheckpoints> = spec.service().unwrap_or_default();
    let dtypes: Vec<DType> = spec.attr("dtypes")?;
    kernel(move |context| {
        let prefix = path(scalar(context.input(0))?);
        let checkpoint = match open.find(prefix) {
            Some(checkpoint) => checkpoint,
            None => {
                // It is the folder that counts, since a model hub's cache links the files.
                access.check_read(index_of(prefix).parent().unwrap_or(prefix))?;
                Arc::new(Checkpoint::open(prefix)?)
            }
        };
        let allocator = context.device().allocator();
        let mut tensors = Vec::new();
        for ((name, slice), &dtype) in entries(context, dtypes.len())?.into_iter().zip(&dtypes) {
            let (saved, _) = checkpoint.describe(name)?;
            ensure!(saved == dtype, InvalidArgument, "'{name}' was saved as {saved}, not {dtype}");
            tensors.push(match dtype {
                // No op takes it, and it must not keep the other tensors from theirs.
                DType::Foreign(_) => Tensor::zeros(DType::U8, [0])?,
                _ => checkpoint.read_in(allocator, name, slice.as_ref())?,
            });
        }
        for (index, tensor) in tensors.into_iter().enumerate() {
            context.set_output(index, tensor);
        }
        Ok(())
    })
}

/// Moves the parts that devices saved into one checkpoint.
fn merge(spec: &KernelSpec) -> Made {
    let access = access(spec);
    let delete_old_dirs: bool = spec.attr("delete_old_dirs")?;
    let allow_missing_files: bool = spec.attr("allow_missing_files")?;
    kernel(move |context| {
        let destination = path(scalar(context.input(1))?);
        access.check_write(&index_of(destination))?;
        let mut writer = CheckpointWriter::new();
        let mut parts = Vec::new();
        for prefix in context.input(0).as_strings()? {
            let prefix = path(prefix);
            access.check_write(&index_of(prefix))?;
            if !allow_missing_files || index_of(prefix).exists() {
                let part = Checkpoint::open(prefix)?;
                parts.push(part.files());
                writer.merge(part)?;
            }
        }
        ensure!(!parts.is_empty(), NotFound, "there is no checkpoint to merge");
        writer.write(destination)?;

        // The checkpoint is complete, so a part that will not go is no failure.
        let merged = index_of(destination).canonicalize()?;
        for files in parts {
            if !files[0].canonicalize().is_ok_and(|index| index != merged) {
                continue;
            }
            for file in &files {
                _ = fs::remove_file(file);
            }
            if let Some(folder) = files[0].parent()
                && delete_old_dirs
                && access.check_write(&folder.join("..")).is_ok()
            {
                _ = fs::remove_dir(folder);
            }
        }
        Ok(())
    })
}

fn read_file(spec: &KernelSpec) -> Made {
    let access = access(spec);
    single(move |context| {
        let path = path(scalar(context.input(0))?);
        access.check_read(path)?;
        ensure!(path.is_file(), NotFound, "{} is not a file", path.display());
        fs::read(path).map(Tensor::string).context(|| path.display())
    })
}

fn access(spec: &KernelSpec) -> Arc<FileAccess> {
    spec.service().unwrap_or_default()
}

fn text(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes)
        .map_err(|_| status!(InvalidArgument, "{:?} is not UTF-8", String::from_utf8_lossy(bytes)))
}

fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// A prefix may name a folder while its files lie beside that, so it is a file's path that must be
/// checked.
fn index_of(prefix: &Path) -> PathBuf {
    let mut path = prefix.as_os_str().to_owned();
    path.push(".index");
    path.into()
}

/// The names in input 1 with their slices in input 2, for `count` tensors.
fn entries<'a>(context: &'a Context, count: usize) -> Result<Vec<(&'a str, Option<Slice>)>> {
    let names = context.input(1).as_strings()?;
    let slices = context.input(2).as_strings()?;
    ensure!(
        names.len() == count && slices.len() == count,
        InvalidArgument,
        "{count} tensors need as many names"
    );
    let mut entries = Vec::new();
    for (name, slice) in names.iter().zip(slices) {
        let slice = if slice.is_empty() { None } else { Some(text(slice)?.parse()?) };
        entries.push((text(name)?, slice));
    }
    Ok(entries)
}
