//! The ops that use files. They reach only the folders that the runtime's [`FileAccess`] permits,
//! and none without it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rondel_formats::{Checkpoint, CheckpointWriter, Slice};
use rondel_kernel::FileAccess;
use rondel_status::ResultExt;
use rondel_tensor::ByteString;

use crate::support::prelude::*;
use crate::text::scalar;

fn access(spec: &KernelSpec) -> Arc<FileAccess> {
    spec.service().unwrap_or_default()
}

fn text(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes)
        .map_err(|_| status!(InvalidArgument, "{:?} is not UTF-8", String::from_utf8_lossy(bytes)))
}

fn path(tensor: &Tensor) -> Result<&Path> {
    text(scalar(tensor)?).map(Path::new)
}

/// A prefix may name a folder while its files lie beside that, so it is a file's path that must be
/// checked.
fn index_of(prefix: &Path) -> PathBuf {
    let mut path = prefix.as_os_str().to_owned();
    path.push(".index");
    path.into()
}

fn open(access: &FileAccess, prefix: &Path) -> Result<Checkpoint> {
    access.check_read(index_of(prefix).parent().unwrap_or(prefix))?; // The folder, since caches link the files.
    Checkpoint::open(prefix)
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
    let entry = |(name, slice): (&'a ByteString, &ByteString)| {
        Ok((text(name)?, (!slice.is_empty()).then(|| text(slice)?.parse()).transpose()?))
    };
    names.iter().zip(slices).map(entry).collect()
}

pub(crate) fn define(ops: &mut Registry) {
    let inputs = "prefix: string, tensor_names: string, shape_and_slices: string";
    ops.define(
        &format!("stateful SaveV2({inputs}, tensors: dtypes) {{ dtypes: list(type) }}"),
        |spec| {
            let access = access(spec);
            kernel(move |context| {
                let prefix = path(context.input(0))?;
                let mut writer = CheckpointWriter::new();
                access.check_write(&index_of(prefix))?;
                for ((name, slice), tensor) in entries(context, context.input_count() - 3)?
                    .into_iter()
                    .zip(context.inputs().skip(3))
                {
                    match slice {
                        Some(slice) => writer.add_slice(name, &slice, tensor.clone())?,
                        None => writer.add(name, tensor.clone())?,
                    }
                }
                writer.write(prefix)
            })
        },
    );
    ops.define(
        &format!("stateful RestoreV2({inputs}) -> (tensors: dtypes) {{ dtypes: list(type) }}"),
        |spec| {
            let access = access(spec);
            let dtypes: Vec<DType> = spec.attr("dtypes")?;
            kernel(move |context| {
                let checkpoint = open(&access, path(context.input(0))?)?;
                let mut tensors = Vec::new();
                for ((name, slice), &dtype) in
                    entries(context, dtypes.len())?.into_iter().zip(&dtypes)
                {
                    let tensor = slice.map_or_else(
                        || checkpoint.read(name),
                        |slice| checkpoint.read_slice(name, &slice),
                    )?;
                    ensure!(
                        tensor.dtype() == dtype,
                        InvalidArgument,
                        "'{name}' was saved as {}, not {dtype}",
                        tensor.dtype()
                    );
                    tensors.push(tensor);
                }
                tensors
                    .into_iter()
                    .enumerate()
                    .for_each(|(index, tensor)| context.set_output(index, tensor));
                Ok(())
            })
        },
    );
    ops.define(
        "stateful MergeV2Checkpoints(checkpoint_prefixes: string, destination_prefix: string) \
         { delete_old_dirs: bool = true, allow_missing_files: bool = false }",
        |spec| {
            let access = access(spec);
            let tidy = spec.attr("delete_old_dirs")?;
            let lenient = spec.attr("allow_missing_files")?;
            kernel(move |context| merge(context, &access, tidy, lenient))
        },
    );
    ops.define("stateful ReadFile(filename: string) -> (contents: string)", |spec| {
        let access = access(spec);
        single(move |context| {
            let path = path(context.input(0))?;
            access.check_read(path)?;
            ensure!(path.is_file(), NotFound, "{} is not a file", path.display());
            std::fs::read(path).map(Tensor::string).context(|| path.display())
        })
    });
}

/// Moves the parts that devices saved into one checkpoint.
fn merge(context: &Context, access: &FileAccess, tidy: bool, lenient: bool) -> Result<()> {
    let destination = path(context.input(1))?;
    let mut writer = CheckpointWriter::new();
    let mut parts = Vec::new();
    access.check_write(&index_of(destination))?;
    for prefix in context.input(0).as_strings()? {
        let prefix = Path::new(text(prefix)?);
        access.check_write(&index_of(prefix))?;
        if !lenient || index_of(prefix).exists() {
            let part = Checkpoint::open(prefix)?;
            parts.push(part.files());
            writer.merge(part)?;
        }
    }
    ensure!(!parts.is_empty(), NotFound, "there is no checkpoint to merge");
    writer.write(destination)?;
    // The checkpoint is complete, so a part that will not go is no failure.
    let kept = index_of(destination).canonicalize()?;
    for files in
        parts.iter().filter(|files| files[0].canonicalize().is_ok_and(|index| index != kept))
    {
        files.iter().for_each(|file| drop(std::fs::remove_file(file)));
        let folder = files[0]
            .parent()
            .filter(|folder| tidy && access.check_write(&folder.join("..")).is_ok());
        folder.into_iter().for_each(|folder| drop(std::fs::remove_dir(folder)));
    }
    Ok(())
}
