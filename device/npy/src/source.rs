//! Bytes that can be read at any offset, from many threads.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use rondel_status::{Result, ensure};

/// The most bytes that a compressed array, or one from a pipe, may take, since it is held in
/// memory: 4 GiB.
pub const MAX_INFLATED_BYTES: u64 = 4 << 30;

enum Store {
    /// Positioned reads, unlike a mapping, keep the process small and turn a file that shrinks into
    /// an error.
    File(File),
    Memory(Vec<u8>),
}

/// A window on a file or on memory.
#[derive(Clone)]
pub(crate) struct Source {
    store: Arc<Store>,
    start: u64,
    len: u64,
    position: u64,
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        if metadata.is_file() {
            return Ok(Self {
                store: Arc::new(Store::File(file)),
                start: 0,
                len: metadata.len(),
                position: 0,
            });
        }
        Self::drain(file) // A pipe.
    }

    /// Reads a stream into memory.
    pub fn drain(stream: impl Read) -> Result<Self> {
        let mut bytes = Vec::new();
        let limit = MAX_INFLATED_BYTES;
        stream.take(limit + 1).read_to_end(&mut bytes)?;
        ensure!(
            bytes.len() as u64 <= limit,
            ResourceExhausted,
            "the stream exceeds the limit of {limit} bytes"
        );
        Ok(Self::memory(bytes))
    }

    pub fn memory(bytes: Vec<u8>) -> Self {
        Self {
            len: bytes.len() as u64,
            store: Arc::new(Store::Memory(bytes)),
            start: 0,
            position: 0,
        }
    }

    pub fn window(&self, start: u64, len: u64) -> Result<Self> {
        self.check(start, len)?;
        Ok(Self { store: self.store.clone(), start: self.start + start, len, position: 0 })
    }

    pub fn read_at(&self, offset: u64, target: &mut [u8]) -> Result<()> {
        self.check(offset, target.len() as u64)?;
        let offset = self.start + offset;
        match &*self.store {
            Store::Memory(bytes) => {
                target.copy_from_slice(&bytes[offset as usize..][..target.len()]);
            }
            Store::File(file) => file.read_exact_at(target, offset)?,
        }
        Ok(())
    }

    /// Up to `len` bytes from the start.
    pub fn head(&self, len: usize) -> Result<Vec<u8>> {
        let mut head = vec![0; self.len.min(len as u64) as usize];
        self.read_at(0, &mut head)?;
        Ok(head)
    }

    fn check(&self, offset: u64, len: u64) -> Result<()> {
        let end = offset.saturating_add(len);
        ensure!(
            end <= self.len,
            DataLoss,
            "the file is truncated: it has {} bytes, but needs {end}",
            self.len
        );
        Ok(())
    }
}

impl Read for Source {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        let count = self.len.saturating_sub(self.position).min(target.len() as u64);
        if count > 0 {
            self.read_at(self.position, &mut target[..count as usize]).map_err(io::Error::other)?;
        }
        self.position += count;
        Ok(count as usize)
    }
}

impl Seek for Source {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(delta) => self.len.checked_add_signed(delta),
            SeekFrom::Current(delta) => self.position.checked_add_signed(delta),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
