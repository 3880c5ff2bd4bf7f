//! An array that is collected on disk.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;

use rondel_status::{Result, bail, ensure};
use rondel_tensor::{ByteString, DType, Shape, Tensor};

use crate::chunks::Chunks;

/// A string's start in the file of text, and its length.
type Span = [[u8; 8]; 2];

/// An array whose rows arrive in batches, in any order. They are kept in nameless files, so they
/// take no memory and even a kill leaves nothing behind.
#[derive(Debug)]
pub struct Spool {
    dtype: DType,
    shape: Shape,
    /// The elements in C order. Of a string, it has the [`Span`].
    elements: File,
    element_bytes: usize,
    /// The strings, in the order of their arrival.
    text: File,
    longest_string: usize,
}

impl Spool {
    /// An array of zeros or empty strings, with at least one axis, on the disk of `folder`.
    pub fn new(folder: &Path, dtype: DType, shape: Shape) -> Result<Self> {
        ensure!(shape.rank() > 0, InvalidArgument, "a scalar has no rows");
        let element_bytes = match dtype.size() {
            Some(size) => size,
            None if dtype == DType::String => size_of::<Span>(),
            None => bail!(InvalidArgument, "a file cannot hold a tensor of {dtype}"),
        };
        let elements = tempfile::tempfile_in(folder)?;
        elements.set_len(shape.checked_elements()? as u64 * element_bytes as u64)?;
        let text = tempfile::tempfile_in(folder)?;
        Ok(Self { dtype, shape, elements, element_bytes, text, longest_string: 0 })
    }

    /// Stores row `i` of `batch` as row `places[i]`.
    pub fn put(&mut self, places: &[usize], batch: &Tensor) -> Result<()> {
        let mut expected = self.shape.clone();
        expected[0] = places.len();
        ensure!(
            batch.dtype() == self.dtype
                && *batch.shape() == expected
                && places.iter().all(|&place| place < self.shape[0]),
            InvalidArgument,
            "{}{} does not fit into those rows of {}{}",
            batch.dtype(),
            batch.shape(),
            self.dtype,
            self.shape
        );
        let spans;
        let mut bytes = if self.dtype == DType::String {
            spans = self.append_text(batch.as_strings()?)?;
            spans.as_flattened().as_flattened()
        } else {
            batch.as_bytes()?
        };
        for run in places.chunk_by(|place, next| place + 1 == *next) {
            let (rows, rest) = bytes.split_at(run.len() * self.row_bytes());
            self.seek_row(run[0])?.write_all(rows)?;
            bytes = rest;
        }
        Ok(())
    }

    fn append_text(&mut self, strings: &[ByteString]) -> Result<Vec<Span>> {
        let start = self.text.seek(SeekFrom::End(0))?;
        let mut text = Vec::new();
        let mut spans = Vec::new();
        for string in strings {
            spans.push([start + text.len() as u64, string.len() as u64].map(u64::to_ne_bytes));
            text.extend_from_slice(string);
            self.longest_string = self.longest_string.max(string.len());
        }
        self.text.write_all(&text)?;
        Ok(spans)
    }

    fn row_bytes(&self) -> usize {
        self.shape.elements() / self.shape[0].max(1) * self.element_bytes
    }

    fn seek_row(&self, row: usize) -> Result<&File> {
        (&self.elements).seek(SeekFrom::Start(row as u64 * self.row_bytes() as u64))?;
        Ok(&self.elements)
    }
}

impl Chunks for Spool {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &Shape {
        &self.shape
    }

    fn element_bytes(&self) -> usize {
        self.element_bytes + self.longest_string
    }

    fn rows(&self, range: Range<usize>) -> Result<Tensor> {
        let mut shape = self.shape.clone();
        shape[0] = range.len();
        if self.dtype != DType::String {
            let mut rows = Tensor::zeros(self.dtype, shape)?;
            self.seek_row(range.start)?.read_exact(rows.as_bytes_mut()?)?;
            return Ok(rows);
        }
        let mut spans = vec![Span::default(); shape.elements()];
        self.seek_row(range.start)?.read_exact(spans.as_flattened_mut().as_flattened_mut())?;
        let mut strings = Vec::new();
        for span in spans {
            let [start, len] = span.map(u64::from_ne_bytes);
            let mut string = vec![0; len as usize];
            (&self.text).seek(SeekFrom::Start(start))?;
            (&self.text).read_exact(&mut string)?;
            strings.push(string[..].into());
        }
        Tensor::from_strings(shape, strings)
    }

    fn whole(&self) -> Result<Tensor> {
        self.rows(0..self.shape[0])
    }
}
