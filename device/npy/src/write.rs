//! Writing arrays and archives, atomically.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Cursor, Seek, Write};
use std::path::Path;

use rondel_status::{Result, ResultExt, ensure};
use rondel_tensor::{DType, Tensor, bf16};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use crate::header;

trait Sink: Write + Seek {}
impl<T: Write + Seek> Sink for T {}

/// The bytes of a `.npy` file.
pub fn encode(tensor: &Tensor) -> Result<Vec<u8>> {
    Ok(parts(tensor)?.concat())
}

/// Writes a `.npy` file. A failure leaves an earlier file at `path` as it was.
pub fn write(path: impl AsRef<Path>, tensor: &Tensor) -> Result<()> {
    replace(path.as_ref(), &|sink| {
        parts(tensor)?.iter().try_for_each(|part| Ok(sink.write_all(part)?))
    })
}

/// Writes an `.npz` file, in which `numpy.load` finds each tensor under its name, whatever
/// characters that holds.
///
/// A name may repeat with an equal tensor. A failure leaves an earlier file at `path` as it was.
pub fn write_npz<'a, N: AsRef<str>>(
    path: impl AsRef<Path>,
    arrays: impl IntoIterator<Item = (N, &'a Tensor)>,
) -> Result<()> {
    let arrays: Vec<_> =
        arrays.into_iter().map(|(name, tensor)| (name.as_ref().to_owned(), tensor)).collect();
    replace(path.as_ref(), &|sink| archive(sink, &arrays))
}

fn archive(sink: &mut dyn Sink, arrays: &[(String, &Tensor)]) -> Result<()> {
    let mut seen = HashMap::new();
    let mut zip = ZipWriter::new(sink);
    for (name, tensor) in arrays {
        if let Some(earlier) = seen.insert(name, tensor) {
            ensure!(earlier == tensor, InvalidArgument, "two different arrays are called '{name}'");
            continue;
        }
        let fits = name.len() <= usize::from(u16::MAX) - 4 && !name.contains('\0');
        ensure!(fits, InvalidArgument, "an archive cannot hold the name {name:.80?}");
        let parts = parts(tensor).context(|| format!("the array '{name}'"))?;
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        zip.start_file(format!("{name}.npy"), options.large_file(parts[1].len() >= 1 << 31))
            .map_err(io::Error::from)?;
        parts.iter().try_for_each(|part| zip.write_all(part))?;
    }
    zip.finish().map_err(io::Error::from)?;
    Ok(())
}

/// The header and the elements.
fn parts(tensor: &Tensor) -> Result<[Cow<'_, [u8]>; 2]> {
    let header = |dtype, width| header::encode(dtype, width, tensor.dims()).map(Cow::from);
    Ok(match tensor.dtype() {
        DType::String => {
            let strings = tensor.as_strings()?;
            let width = strings.iter().map(|string| string.len()).max().unwrap_or(0).max(1);
            let fields = strings
                .iter()
                .flat_map(|string| string.iter().copied().chain(std::iter::repeat(0)).take(width));
            [header(DType::String, width)?, fields.collect()]
        }
        DType::BF16 => {
            let widened =
                tensor.as_slice::<bf16>()?.iter().flat_map(|value| value.to_f32().to_ne_bytes());
            [header(DType::F32, 4)?, widened.collect()]
        }
        dtype => [header(dtype, dtype.size().unwrap_or(0))?, tensor.as_bytes()?.into()],
    })
}

/// Writes beside `path`, then renames. What is not a regular file, such as a pipe, is written
/// directly.
fn replace(path: &Path, fill: &dyn Fn(&mut dyn Sink) -> Result<()>) -> Result<()> {
    let attempt = || -> Result<()> {
        let old = fs::metadata(path).ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            let mut bytes = Cursor::new(Vec::new());
            fill(&mut bytes)?;
            return Ok(File::create(path)?.write_all(bytes.get_ref())?);
        }
        let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?; // A link stays a link.
        let folder = target.parent().unwrap_or(&target);
        fs::metadata(folder).context(|| format!("the folder {}", folder.display()))?;
        let mut temporary = tempfile::Builder::new()
            .prefix(".npy-")
            .make_in(folder, |path| File::create_new(path))?;
        if let Some(old) = old {
            temporary.as_file().set_permissions(old.permissions())?;
        }
        let mut sink = BufWriter::new(temporary.as_file_mut());
        fill(&mut sink)?;
        sink.into_inner().map_err(io::IntoInnerError::into_error)?.sync_data()?;
        temporary.persist(&target).map_err(|failure| failure.error)?;
        Ok(())
    };
    attempt().context(|| format!("writing {}", path.display()))
}
