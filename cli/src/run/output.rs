//! Where the fetches go, and in which format.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use rondel_npy::{Chunks, Destination};
use rondel_status::{Result, bail, ensure};
use rondel_tensor::{DType, Tensor};

use super::args::Args;
use super::json;
use crate::failure::{Failure, Outcome};

/// What `--out` names.
pub enum Output {
    /// JSON on standard output.
    Standard,
    File(Destination, Format),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Npz,
    Npy,
    Json,
}

impl Output {
    /// Finds out whether the file can be written, and leaves it as it is.
    pub fn open(path: &Path, args: &Args) -> Outcome<Self> {
        if path == "-" {
            if !args.watch.is_empty() {
                let why = "--watch and `--out -` cannot share standard output; give --out a file";
                return Err(Failure::Usage(why.into()));
            }
            return Ok(Self::Standard);
        }
        let destination = Destination::open(path)?;
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        let format = match extension.as_encoded_bytes() {
            b"npz" | b"" => Format::Npz,
            b"npy" => Format::Npy,
            b"json" => Format::Json,
            _ => {
                return Err(Failure::Usage(format!(
                    "--out writes .npz, .npy and .json files, but {} is none of them",
                    path.display()
                )));
            }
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

    /// Where rows wait until all have been computed.
    pub fn scratch_folder(&self) -> PathBuf {
        match self {
            Self::Standard => std::env::temp_dir(),
            Self::File(destination, _) => destination.folder(),
        }
    }

    pub fn write(&self, arrays: &[(&str, &dyn Chunks)]) -> Outcome {
        let Self::File(destination, format) = self else {
            let mut stdout = BufWriter::new(io::stdout().lock());
            let written = json::write(&mut stdout, arrays).and_then(|()| Ok(stdout.flush()?));
            return written.map_err(Failure::of_standard_output);
        };
        Ok(destination.write(|file| match (format, arrays) {
            (Format::Npz, _) => rondel_npy::encode_npz_to(file, arrays),
            (Format::Json, _) => json::write(file, arrays),
            (Format::Npy, [(_, only)]) => rondel_npy::encode_to(file, *only),
            (Format::Npy, _) => bail!(InvalidArgument, "no step ran, so there is no array"),
        })?)
    }
}
