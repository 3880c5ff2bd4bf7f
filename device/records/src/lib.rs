//! Data as people have it, as tensors: CSV, JSON, JSON Lines, lines of text, TFRecord files, folders
//! and NumPy's files.
//!
//! ```
//! use rondel_records::{Input, Source};
//! use rondel_tensor::{DType, PartialShape};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("flats.csv");
//! std::fs::write(&path, "town;area\nUlm;71,5\nGraz;48\n")?;
//!
//! let area = Input::new("area", DType::F32, PartialShape::new([None, Some(1)]));
//! let feed = Source::parse(path.as_os_str()).open(&area)?;
//! assert_eq!(feed.take(&[1, 0])?.to_string(), "float32[2,1] [[48] [71.5]]");
//! # Ok::<(), rondel_status::Status>(())
//! ```
//!
//! A [`Source`] says where the data is, and an [`Input`] which type and shape it is to take. Opening
//! checks the whole file, so a [`Feed`] has no bad row left to find. Text is parsed once, into
//! nameless temporary files, and a feed may thus be larger than memory. What [`write`](mod@write)
//! writes is read back unchanged.
#![forbid(unsafe_code)]

mod builder;
mod convert;
mod escape;
mod feed;
mod format;
mod input;
mod limits;
mod names;
mod number;
mod read;
mod scratch;
mod source;
mod stream;
#[cfg(test)]
mod tests;
pub mod write;

pub use feed::Feed;
pub use input::Input;
pub use source::Source;
