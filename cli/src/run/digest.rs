//! Short names for the contents of files and arrays. Checkpoints keep them, so they never change.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use rondel_npy::Chunks;
use rondel_status::{Result, ResultExt};
use rondel_sync::CancelToken;
use rondel_tensor::DType;
use twox_hash::XxHash3_128;

/// It depends on the array's type, shape and values, and not on how its file stores them.
pub fn of_array(array: &dyn Chunks, interrupt: &CancelToken) -> Result<String> {
    let mut hasher = XxHash3_128::new();
    array.for_each_chunk(&mut |chunk| {
        if chunk.dtype() == DType::String {
            for string in chunk.as_strings()? {
                write_with_length(&mut hasher, string);
            }
        } else {
            hasher.write(chunk.as_bytes()?);
        }
        interrupt.check()
    })?;
    Ok(format!("{}{} with the digest {}", array.dtype(), array.shape(), hex(&hasher)))
}

pub fn of_file(path: &Path) -> Result<String> {
    let read = || {
        let mut hasher = XxHash3_128::new();
        let mut file = BufReader::with_capacity(1 << 18, File::open(path)?);
        loop {
            let bytes = file.fill_buf()?;
            if bytes.is_empty() {
                return std::io::Result::Ok(hex(&hasher));
            }
            hasher.write(bytes);
            let count = bytes.len();
            file.consume(count);
        }
    };
    read().context(|| path.display())
}

pub fn of_parts(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    let mut hasher = XxHash3_128::new();
    for part in parts {
        write_with_length(&mut hasher, part.as_ref());
    }
    hex(&hasher)
}

fn write_with_length(hasher: &mut XxHash3_128, bytes: &[u8]) {
    hasher.write(&(bytes.len() as u64).to_le_bytes());
    hasher.write(bytes);
}

fn hex(hasher: &XxHash3_128) -> String {
    format!("{:032x}", hasher.finish_128())
}
