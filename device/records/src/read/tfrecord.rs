//! TFRecord files. A record is its length, a checksum of that, its bytes and a checksum of those.

use std::io::{BufReader, Read};
use std::ops::Range;
use std::path::Path;

use rondel_status::{Result, ResultExt, bail, ensure};
use rondel_tensor::ByteString;

use super::files;
use crate::feed::{Sizes, Strings};
use crate::stream::{Stream, head};
use crate::{Feed, Input, limits};

const HEADER_BYTES: usize = 12;
const CHECKSUM_BYTES: usize = 4;

/// Records are read in place, when their rows are.
#[derive(Default)]
struct Records {
    shards: Vec<Stream>,
    spans: Vec<Span>,
    sizes: Sizes,
}

struct Span {
    start: u64,
    len: u32,
    shard: u32,
}

/// `path` is a file, or a folder of shards.
pub(crate) fn read(path: &Path, input: &Input) -> Result<Feed> {
    let mut records = Records::default();
    if path.is_dir() {
        for shard in files::in_folder(path)? {
            records.add_shard(&shard).context(|| shard.display())?;
        }
    } else {
        records.add_shard(path)?;
    }
    Feed::of_strings(input, records)
}

/// Whether this is a regular file that starts with a record, perhaps under gzip.
pub(crate) fn is_one(path: &Path) -> bool {
    let check =
        |stream: Stream| starts_with_record(stream.raw()) || starts_with_record(stream.inflated());
    path.is_file() && Stream::open(path).is_ok_and(check)
}

fn starts_with_record(content: Result<impl Read>) -> bool {
    content.and_then(|content| length(&head(content, HEADER_BYTES)?)).is_ok()
}

fn length(header: &[u8]) -> Result<u64> {
    let Some((length, checksum)) = header.split_first_chunk() else {
        bail!(DataLoss, "the file is truncated");
    };
    ensure!(
        checksum == masked_checksum(length),
        DataLoss,
        "its length does not match its checksum: the file is damaged, or is not a TFRecord file"
    );
    Ok(u64::from_le_bytes(*length))
}

pub(crate) fn masked_checksum(bytes: &[u8]) -> [u8; CHECKSUM_BYTES] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

impl Records {
    fn add_shard(&mut self, path: &Path) -> Result<()> {
        let mut stream = Stream::open(path)?;
        // A record's length may begin like gzip's magic, so the plain reading comes first.
        if !starts_with_record(stream.raw()) && starts_with_record(stream.inflated()) {
            let inflated = Stream::copy_of(stream.inflated()?).context(|| "inflating it")?;
            stream = inflated;
        }
        let end = stream.len()?;
        let mut content = BufReader::with_capacity(1 << 16, stream.raw()?);
        let mut offset = 0;
        let earlier = self.spans.len();
        while offset < end {
            let place = || format!("record {}, at byte {offset}", self.spans.len() - earlier + 1);
            let len = verify(&mut content, end - offset).context(place)?;
            let start = offset + HEADER_BYTES as u64;
            self.spans.push(Span { start, len: len as u32, shard: self.shards.len() as u32 });
            self.sizes.add(len);
            offset = start + len + CHECKSUM_BYTES as u64;
        }
        self.shards.push(stream);
        Ok(())
    }
}

/// Reads a record from the `left` bytes of `content`, and returns its length.
fn verify(content: &mut impl Read, left: u64) -> Result<u64> {
    let len = length(&head(&mut *content, HEADER_BYTES)?)?;
    limits::RECORD.check(len)?;
    let framed = len + (HEADER_BYTES + CHECKSUM_BYTES) as u64;
    ensure!(framed <= left, DataLoss, "the file is truncated");
    let mut record = vec![0; len as usize + CHECKSUM_BYTES];
    content.read_exact(&mut record)?;
    let (bytes, checksum) = record.split_at(len as usize);
    ensure!(checksum == masked_checksum(bytes), DataLoss, "its bytes do not match their checksum");
    Ok(len)
}

impl Strings for Records {
    fn sizes(&self) -> Sizes {
        self.sizes
    }

    fn read(&self, range: Range<usize>, strings: &mut Vec<ByteString>) -> Result<()> {
        let mut record = Vec::new();
        for span in &self.spans[range] {
            record.resize(span.len as usize, 0);
            self.shards[span.shard as usize].read_at(span.start, &mut record)?;
            strings.push(record[..].into());
        }
        Ok(())
    }
}
