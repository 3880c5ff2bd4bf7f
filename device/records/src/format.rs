//! The ways to read a path, and which one it calls for.

use std::fs;
use std::path::Path;

use rondel_status::{Result, bail};
use rondel_tensor::DType;

use crate::Input;
use crate::read::{files, tfrecord};
use crate::stream::{Stream, head};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Format {
    Numpy,
    Json,
    JsonLines,
    Csv,
    /// Each row of a CSV file below its header, as one string.
    Rows,
    Lines,
    TfRecord,
    /// A folder's files, or those that a file lists.
    Files,
    /// The file as one string.
    Bytes,
}

impl Format {
    /// The format that a user asks for by writing this and a colon before a path.
    pub fn of_prefix(prefix: &[u8]) -> Option<Self> {
        Some(match prefix {
            b"npy" | b"npz" => Self::Numpy,
            b"json" => Self::Json,
            b"jsonl" => Self::JsonLines,
            b"csv" | b"tsv" => Self::Csv,
            b"rows" => Self::Rows,
            b"lines" => Self::Lines,
            b"tfrecord" => Self::TfRecord,
            b"files" => Self::Files,
            b"bytes" => Self::Bytes,
            _ => return None,
        })
    }

    /// Binary formats are known by their content, and text by its name. A pipe cannot be looked into.
    pub fn of(path: &Path, inputs: &[Input]) -> Result<Self> {
        let metadata = fs::metadata(path)?;
        if metadata.is_dir() {
            let holds_shards = tfrecord::is_one(&files::in_folder(path)?[0]);
            return Ok(if holds_shards { Self::TfRecord } else { Self::Files });
        }
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let (_, extension) = name.trim_end_matches(".gz").rsplit_once('.').unwrap_or_default();
        if let "xlsx" | "xls" | "ods" | "parquet" = extension {
            bail!(Unimplemented, ".{extension} files are not supported; save the table as CSV");
        }
        if metadata.is_file() {
            let magic = head(Stream::open(path)?.raw()?, 6)?;
            if magic == b"\x93NUMPY" || magic.starts_with(b"PK\x03\x04") {
                return Ok(Self::Numpy);
            }
            if tfrecord::is_one(path) {
                return Ok(Self::TfRecord);
            }
        }
        let takes_bytes = matches!(inputs, [Input { dtype: DType::String, .. }]);
        Ok(match extension {
            "npy" | "npz" => Self::Numpy,
            "json" => Self::Json,
            "jsonl" | "ndjson" => Self::JsonLines,
            "csv" | "tsv" => Self::Csv,
            "txt" => Self::Lines,
            _ if extension.starts_with("tfrec") => Self::TfRecord,
            _ if takes_bytes && metadata.is_file() => Self::Bytes,
            _ => Self::Numpy,
        })
    }
}
