//! Where the fetches go, and in which format.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use rondel_npy::{Chunks, Destination};
use rondel_records::write;
use rondel_status::{Result, bail, ensure};
use rondel_tensor::{DType, Tensor};

use super::args::Args;
use crate::failure::{Failure, Outcome};

/// What `--out` names.
pub enum Output {
    Standard(Text),
    File(Destination, Format),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Npz,
    Npy,
    Text(Text),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Text {
    Json,
    JsonLines,
    Csv,
}

impl Text {
    fn named(name: &[u8]) -> Option<Self> {
        match name {
            b"json" => Some(Self::Json),
            b"jsonl" | b"ndjson" => Some(Self::JsonLines),
            b"csv" => Some(Self::Csv),
            _ => None,
        }
    }

    fn write(self, sink: &mut dyn Write, arrays: &[(&str, &dyn Chunks)]) -> Result<()> {
        match self {
            Self::Json => write::json(sink, arrays),
            Self::JsonLines => write::json_lines(sink, arrays),
            Self::Csv => write::csv(sink, arrays),
        }
    }
}

impl Output {
    /// Finds out whether the file can be written, and leaves it as it is.
    pub fn open(path: &Path, args: &Args) -> Outcome<Self> {
        let standard = match path.as_os_str().as_encoded_bytes() {
            b"-" => Some(Text::Json),
            word => word.strip_suffix(b":-").and_then(Text::named),
        };
        if let Some(text) = standard {
            if !args.watch.is_empty() {
                let why = "--watch and `--out -` cannot share standard output; give --out a file";
                return Err(Failure::Usage(why.into()));
            }
            return Ok(Self::Standard(text));
        }
        let destination = Destination::open(path)?;
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        let format = match extension.as_encoded_bytes() {
            b"npz" | b"" => Format::Npz,
            b"npy" => Format::Npy,
            other => Format::Text(Text::named(other).ok_or_else(|| {
                Failure::Usage(format!(
                    "--out writes .npz, .npy, .json, .jsonl and .csv files, but {} is none of them",
                    path.display()
                ))
            })?),
        };
        Ok(Self::File(destination, format))
    }

    /// Refuses fetches that no values could make writable.
    pub fn check_fetches(&self, fetches: &[(&str, DType)]) -> Result<()> {
        if let Self::File(_, Format::Npy) = self {
            ensure!(
                fetches.len() == 1,
                InvalidArgument,
                "a .npy file holds one array, but {} are fetched; use --fetch, or write a .npz file",
                fetches.len()
            );
        }
        for &(name, dtype) in fetches {
            ensure!(
                dtype.size().is_some() || dtype == DType::String,
                InvalidArgument,
                "--out cannot write '{name}', which holds a {dtype}"
            );
        }
        Ok(())
    }

    /// Refuses a value that the format would alter.
    pub fn check_value(&self, name: &str, value: &Tensor) -> Result<()> {
        if let Self::File(_, Format::Npz | Format::Npy) = self
            && let Err(error) = rondel_npy::check_encodable(value)
        {
            bail!(
                InvalidArgument,
                "--out cannot write '{name}': {}; write a .json file",
                error.message()
            );
        }
        Ok(())
    }

    /// Refuses fetches with these numbers of rows if the format puts them side by side.
    pub fn check_rows<'a>(
        &self,
        fetches: impl Iterator<Item = (&'a str, Option<usize>)>,
    ) -> Result<()> {
        if let Self::Standard(text) | Self::File(_, Format::Text(text)) = self
            && *text != Text::Json
        {
            write::count_rows(fetches)?;
        }
        Ok(())
    }

    /// Where rows wait until all have been computed.
    pub fn scratch_folder(&self) -> PathBuf {
        match self {
            Self::Standard(_) => std::env::temp_dir(),
            Self::File(destination, _) => destination.folder(),
        }
    }

    pub fn write(&self, arrays: &[(&str, &dyn Chunks)]) -> Outcome {
        let (destination, format) = match self {
            Self::File(destination, format) => (destination, format),
            Self::Standard(text) => {
                let mut stdout = BufWriter::new(io::stdout().lock());
                let written = text.write(&mut stdout, arrays).and_then(|()| Ok(stdout.flush()?));
                return written.map_err(Failure::of_standard_output);
            }
        };
        Ok(destination.write(|file| match (format, arrays) {
            (Format::Npz, _) => rondel_npy::encode_npz_to(file, arrays),
            (Format::Text(text), _) => text.write(file, arrays),
            (Format::Npy, [(_, only)]) => rondel_npy::encode_to(file, *only),
            (Format::Npy, _) => bail!(InvalidArgument, "no step ran, so there is no array"),
        })?)
    }
}
