//! NumPy's `.npy` and `.npz` files as tensors, whole or a batch of rows at a time.
//!
//! ```
//! use rondel_npy::Array;
//! use rondel_tensor::Tensor;
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("data.npz");
//! let images = Tensor::from_slice([3, 2], &[0.0f32, 0.1, 1.0, 1.1, 2.0, 2.1])?;
//! rondel_npy::write_npz(&path, [("images", &images)])?;
//!
//! let array = Array::open_member(&path, "images")?; // Reads the header alone.
//! assert_eq!(array.take(&[2, 0])?.as_slice::<f32>()?, [2.0, 2.1, 0.0, 0.1]);
//! assert_eq!(array.read()?, images);
//! # Ok::<(), rondel_status::Status>(())
//! ```
//!
//! Reading takes versions 1 to 3 of the format, either byte order, C or Fortran order, and stored
//! or compressed archives. Text (`S` and `U`) becomes string tensors, and `V2`, which is how NumPy
//! saves `bfloat16`, becomes that. Pickled objects are refused. Writing is atomic, and widens
//! `bfloat16` to `float32`, since NumPy has no such type. A
//! [`Spool`] collects an array that is larger than memory.
#![forbid(unsafe_code)]

mod archive;
mod array;
mod chunks;
mod destination;
mod header;
mod open;
mod source;
mod spool;
#[cfg(test)]
mod tests;
mod write;

use std::path::Path;

pub use archive::Archive;
pub use array::Array;
pub use chunks::Chunks;
pub use destination::Destination;
use rondel_status::Result;
use rondel_tensor::Tensor;
pub use source::MAX_INFLATED_BYTES;
pub use spool::Spool;
pub use write::{check_encodable, encode, encode_npz_to, encode_to, write, write_npz};

/// Reads a `.npy` file, or an `.npz` file that holds one array.
pub fn read(path: impl AsRef<Path>) -> Result<Tensor> {
    Array::open(path)?.read()
}

/// Reads the bytes of a `.npy` file.
pub fn decode(bytes: &[u8]) -> Result<Tensor> {
    Array::new("the array".into(), source::Source::memory(bytes.to_vec()))?.read()
}

/// Reads every array of an `.npz` file, in the file's order, with the names that `numpy.load` gives
/// them.
pub fn read_npz(path: impl AsRef<Path>) -> Result<Vec<(String, Tensor)>> {
    let label = path.as_ref().display();
    let mut archive = Archive::open(&path)?;
    let names = archive.names();
    let member = |name: String| Ok((name.clone(), archive.array(&label, &name)?.read()?));
    names.into_iter().map(member).collect()
}
