//! Writing arrays and archives.

use std::collections::HashSet;
use std::io::{self, Read, Seek, Write};
use std::path::Path;

use rondel_status::{Result, ResultExt, ensure};
use rondel_tensor::{DType, Tensor, bf16};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use crate::{Chunks, Destination, header};

/// A member from this size on needs the archive's 64-bit fields, with room to spare.
const LARGE_MEMBER_BYTES: u64 = 1 << 31;

/// The bytes of a `.npy` file.
pub fn encode(tensor: &Tensor) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    encode_to(&mut bytes, tensor)?;
    Ok(bytes)
}

/// Writes the bytes of a `.npy` file.
pub fn encode_to(sink: &mut dyn Write, array: &dyn Chunks) -> Result<()> {
    Encoding::of(array)?.write(sink, array)
}

/// Writes a `.npy` file. A failure leaves an earlier file at `path` as it was.
pub fn write(path: impl AsRef<Path>, tensor: &Tensor) -> Result<()> {
    Destination::open(path)?.write(|file| encode_to(file, tensor))
}

/// Writes an `.npz` file, in which `numpy.load` finds each tensor under its name, whatever
/// characters that holds. A failure leaves an earlier file at `path` as it was.
pub fn write_npz<'a>(
    path: impl AsRef<Path>,
    arrays: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
) -> Result<()> {
    let arrays = Vec::from_iter(arrays.into_iter().map(|(name, array)| (name, array as _)));
    Destination::open(path)?.write(|file| encode_npz_to(file, &arrays))
}

/// Writes the bytes of an `.npz` file.
pub fn encode_npz_to(sink: impl Write + Seek, arrays: &[(&str, &dyn Chunks)]) -> Result<()> {
    let mut names = HashSet::new();
    let mut zip = ZipWriter::new(sink);
    for &(name, array) in arrays {
        ensure!(names.insert(name), InvalidArgument, "two arrays are called '{name}'");
        let file_name = format!("{name}.npy");
        let fits = file_name.len() <= u16::MAX.into() && !name.contains('\0');
        ensure!(fits, InvalidArgument, "an archive cannot hold the name {name:.80?}");
        let mut add = || {
            let encoding = Encoding::of(array)?;
            let size = (array.shape().elements() as u64).saturating_mul(encoding.width as u64);
            let options = SimpleFileOptions::default()
                .compression_method(CompressionMethod::Stored)
                .large_file(size >= LARGE_MEMBER_BYTES);
            zip.start_file(&file_name, options).map_err(io::Error::from)?;
            encoding.write(&mut zip, array)
        };
        add().context(|| format!("the array '{name}'"))?;
    }
    zip.finish().map_err(io::Error::from)?;
    Ok(())
}

/// Fails if NumPy's format would alter a value. It pads strings with NULs, so it would drop those
/// at a string's end.
pub fn check_encodable(tensor: &Tensor) -> Result<()> {
    if tensor.dtype() == DType::String {
        let is_exact = tensor.as_strings()?.iter().all(|string| !string.ends_with(b"\0"));
        ensure!(is_exact, InvalidArgument, "a string ends in a NUL byte, which NumPy would drop");
    }
    Ok(())
}

/// How a file stores an array's elements.
struct Encoding {
    dtype: DType,
    width: usize,
}

impl Encoding {
    fn of(array: &dyn Chunks) -> Result<Self> {
        match array.dtype() {
            DType::String => {
                let mut width = 1;
                array.for_each_chunk(&mut |chunk| {
                    for string in chunk.as_strings()? {
                        width = width.max(string.len());
                    }
                    check_encodable(chunk)
                })?;
                Ok(Self { dtype: DType::String, width })
            }
            DType::BF16 => Ok(Self { dtype: DType::F32, width: size_of::<f32>() }),
            dtype => {
                let stored = if dtype.is_complex() { dtype } else { dtype.part() };
                Ok(Self { dtype: stored, width: dtype.size().unwrap_or(0) })
            }
        }
    }

    fn write(&self, sink: &mut dyn Write, array: &dyn Chunks) -> Result<()> {
        let mut sink = io::BufWriter::new(sink);
        sink.write_all(&header::encode(self.dtype, self.width, array.shape())?)?;
        array.for_each_chunk(&mut |chunk| {
            match chunk.dtype() {
                DType::String => {
                    for string in chunk.as_strings()? {
                        let padded = string.chain(io::repeat(0));
                        io::copy(&mut padded.take(self.width as u64), &mut sink)?;
                    }
                }
                DType::BF16 => {
                    for value in chunk.as_slice::<bf16>()? {
                        sink.write_all(&value.to_f32().to_ne_bytes())?;
                    }
                }
                _ => sink.write_all(chunk.as_bytes()?)?,
            }
            Ok(())
        })?;
        Ok(sink.flush()?)
    }
}
