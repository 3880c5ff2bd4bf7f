//! An array in a file, read on demand.

use std::fmt;
use std::ops::Range;

use rondel_status::{Result, ResultExt, ensure, status};
use rondel_tensor::{ByteString, DType, Shape, Tensor};

use crate::chunks::Chunks;
use crate::header::Header;
use crate::source::Source;

/// In a column of a Fortran array, rows this near each other are fetched by one read.
const NEAR_BYTES: usize = 16 << 10;
/// The most that one such read takes.
const SPAN_BYTES: usize = 4 << 20;

/// An open array. Only the rows that are asked for are read, so it may be larger than memory.
///
/// A member of a compressed archive is the exception: it is inflated when it is opened.
pub struct Array {
    label: String,
    header: Header,
    data: Source,
}

impl Array {
    pub(crate) fn new(label: String, source: Source) -> Result<Self> {
        let header = Header::read(&source).context(|| &label)?;
        let len = (header.shape.elements() as u64).saturating_mul(header.width as u64);
        let data = source
            .window(header.end, len)
            .context(|| format!("{label}: {}{}", header.dtype, header.shape))?;
        Ok(Self { label, header, data })
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.header.dtype
    }

    /// The shape of the whole array.
    pub fn shape(&self) -> &Shape {
        &self.header.shape
    }

    /// The whole array.
    pub fn read(&self) -> Result<Tensor> {
        match self.shape().first() {
            Some(&rows) => self.rows(0..rows),
            None => self.build(Shape::SCALAR, |bytes| self.data.read_at(0, bytes)),
        }
    }

    /// A range of the first axis.
    pub fn rows(&self, range: Range<usize>) -> Result<Tensor> {
        let shape = self.batch_shape(range.len(), range.end)?;
        self.build(shape, |bytes| {
            if self.header.fortran {
                self.read_columns(range.zip(0..).collect(), bytes)
            } else {
                self.data.read_at((range.start * (bytes.len() / range.len())) as u64, bytes)
            }
        })
    }

    /// The given positions of the first axis, in the given order.
    pub fn take(&self, rows: &[usize]) -> Result<Tensor> {
        let shape = self
            .batch_shape(rows.len(), rows.iter().max().map_or(0, |last| last.saturating_add(1)))?;
        self.build(shape, |bytes| {
            if self.header.fortran {
                return self.read_columns(rows.iter().copied().zip(0..).collect(), bytes);
            }
            let row_bytes = bytes.len() / rows.len();
            let mut done = 0;
            for run in rows.chunk_by(|a, b| a + 1 == *b) {
                self.data.read_at(
                    (run[0] * row_bytes) as u64,
                    &mut bytes[done..][..run.len() * row_bytes],
                )?;
                done += run.len() * row_bytes;
            }
            Ok(())
        })
    }

    fn batch_shape(&self, count: usize, end: usize) -> Result<Shape> {
        let label = &self.label;
        let mut shape = self.shape().clone();
        ensure!(shape.rank() > 0, InvalidArgument, "{label}: a scalar has no rows");
        ensure!(
            end <= shape[0],
            OutOfRange,
            "{label}: row {} lies outside the shape {shape}",
            end - 1
        );
        shape[0] = count;
        Ok(shape)
    }

    /// Fills `target` in C order from a Fortran array, whose first axis is contiguous. A pair is a
    /// row and its place.
    fn read_columns(&self, mut rows: Vec<(usize, usize)>, target: &mut [u8]) -> Result<()> {
        rows.sort_unstable();
        let width = self.header.width;
        let dims = &self.shape()[..];
        let columns: usize = dims[1..].iter().product();
        let near = |a: &(usize, usize), b: &(usize, usize)| {
            (b.0 - a.0) * width <= NEAR_BYTES
                && a.0 * width / SPAN_BYTES == b.0 * width / SPAN_BYTES
        };
        let mut span = Vec::new();
        for run in rows.chunk_by(near) {
            let first = run[0].0;
            span.resize((run[run.len() - 1].0 + 1 - first) * width, 0);
            for column in 0..columns {
                let (_, place) = dims[1..]
                    .iter()
                    .fold((column, 0), |(rest, at), dim| (rest / dim, at * dim + rest % dim));
                self.data.read_at(((column * dims[0] + first) * width) as u64, &mut span)?;
                for (row, index) in run {
                    target[(index * columns + place) * width..][..width]
                        .copy_from_slice(&span[(row - first) * width..][..width]);
                }
            }
        }
        Ok(())
    }

    /// A tensor from the file's elements, which `fill` writes unless there are none.
    fn build(&self, shape: Shape, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Tensor> {
        let Header { dtype, width, swapped, unicode, .. } = self.header;
        let attempt = || {
            let mut tensor = match dtype {
                DType::String => Tensor::zeros(DType::U8, [shape.checked_elements()?, width])?,
                _ => Tensor::zeros(dtype, &shape)?,
            };
            let bytes = tensor.as_bytes_mut()?;
            if !bytes.is_empty() {
                fill(bytes)?;
            }
            if swapped && (unicode || dtype != DType::String) {
                bytes.chunks_exact_mut(dtype.part().size().unwrap_or(4)).for_each(<[u8]>::reverse);
            }
            match dtype {
                DType::Bool => bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0)),
                DType::String => {
                    let strings = bytes.chunks_exact(width).map(|field| text(field, unicode));
                    return Tensor::from_strings(shape, strings.collect::<Result<_>>()?);
                }
                _ => {}
            }
            Ok(tensor)
        };
        attempt().context(|| &self.label)
    }
}

/// A field of fixed width without its padding, with UTF-32 turned into UTF-8.
fn text(field: &[u8], unicode: bool) -> Result<ByteString> {
    if !unicode {
        return Ok(
            field[..field.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)].into()
        );
    }
    let text: Option<String> =
        field.as_chunks().0.iter().map(|&unit| char::from_u32(u32::from_ne_bytes(unit))).collect();
    let text = text.ok_or_else(|| status!(InvalidArgument, "a string is not valid Unicode"))?;
    Ok(text.trim_end_matches('\0').as_bytes().into())
}

impl Chunks for Array {
    fn dtype(&self) -> DType {
        self.header.dtype
    }

    fn shape(&self) -> &Shape {
        &self.header.shape
    }

    fn element_bytes(&self) -> usize {
        self.header.width
    }

    fn rows(&self, range: Range<usize>) -> Result<Tensor> {
        Array::rows(self, range)
    }

    fn whole(&self) -> Result<Tensor> {
        self.read()
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{} in {}", self.dtype(), self.shape(), self.label)
    }
}
