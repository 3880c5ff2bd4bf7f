//! The values of one input, read on demand.

use std::fmt;
use std::ops::Range;

use rondel_npy::{Array, Chunks};
use rondel_status::{Result, ResultExt, ensure};
use rondel_tensor::{ByteString, DType, Shape, Tensor};

use crate::convert::{self, convert};
use crate::input::{Input, Layout};
use crate::limits;
use crate::scratch::Scratch;

/// The values of one input, in its type and shape. Only the rows that are asked for are in memory.
pub struct Feed {
    dtype: DType,
    shape: Shape,
    storage: Storage,
}

enum Storage {
    /// It has the feed's rows, but perhaps another type.
    Array(Array),
    Flat(Elements),
}

/// Elements in row-major order, which can take any shape.
pub(crate) enum Elements {
    Numbers(Scratch),
    Strings(Box<dyn Strings>),
}

pub(crate) trait Strings: Send + Sync {
    fn sizes(&self) -> Sizes;

    /// Appends the strings at these positions.
    fn read(&self, range: Range<usize>, strings: &mut Vec<ByteString>) -> Result<()>;
}

/// How many strings there are, and their bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sizes {
    pub count: usize,
    longest: u64,
    total: u64,
}

impl Sizes {
    pub fn add(&mut self, len: u64) {
        self.count += 1;
        self.longest = self.longest.max(len);
        self.total += len;
    }
}

impl Feed {
    pub(crate) fn new(
        input: &Input,
        shape: Shape,
        layout: Layout,
        elements: Elements,
    ) -> Result<Self> {
        let mut feed = Self { dtype: input.dtype, shape, storage: Storage::Flat(elements) };
        // A table can hold a scalar only by repeating it in each row.
        let is_scalar = input.shape.dims() == Some(&[]) && feed.repeats_one_value()?;
        feed.shape = if is_scalar { Shape::SCALAR } else { input.fit(&feed.shape, layout)? };
        Ok(feed)
    }

    /// A row for each string.
    pub(crate) fn of_strings(input: &Input, strings: impl Strings + 'static) -> Result<Self> {
        let shape = Shape::from([strings.sizes().count]);
        Self::new(input, shape, Layout::Rows, Elements::Strings(Box::new(strings)))
    }

    /// An array has a type and a shape of its own, and keeps those that cannot become the input's.
    pub(crate) fn of_array(input: &Input, array: Array) -> Result<Self> {
        let mut feed = Self::from(array);
        let mut column = feed.shape.clone();
        column.push(1);
        if column.rank() == 2 && !input.admits_rows(&feed.shape) && input.admits_rows(&column) {
            feed.shape = column;
        }
        if feed.dtype != input.dtype && convert::is_allowed(feed.dtype, input.dtype) {
            let may_not_fit = input.dtype.size() <= feed.dtype.size() || !input.dtype.is_float();
            feed.dtype = input.dtype;
            if may_not_fit {
                feed.for_each_chunk(&mut |_| Ok(()))?;
            }
        }
        Ok(feed)
    }

    /// All the values.
    pub fn read(&self) -> Result<Tensor> {
        match &self.storage {
            Storage::Array(array) => convert(array.read()?, self.dtype)?.reshape(&self.shape),
            Storage::Flat(elements) => {
                if let Elements::Strings(strings) = elements {
                    limits::UNBATCHED.check(strings.sizes().total).context(|| "without batches")?;
                }
                self.gather(elements, self.shape.clone(), std::iter::once(0..self.shape.elements()))
            }
        }
    }

    /// The given positions of the first axis, in the given order.
    pub fn take(&self, rows: &[usize]) -> Result<Tensor> {
        let mut shape = self.shape.clone();
        ensure!(shape.rank() > 0, InvalidArgument, "a scalar has no rows");
        let exist = rows.iter().all(|&row| row < shape[0]);
        ensure!(exist, OutOfRange, "a row lies outside the shape {shape}");
        shape[0] = rows.len();
        match &self.storage {
            Storage::Array(array) => convert(array.take(rows)?, self.dtype)?.reshape(shape),
            Storage::Flat(elements) => {
                let width: usize = shape[1..].iter().product();
                let runs = rows.chunk_by(|row, next| row + 1 == *next);
                let runs = runs.map(|run| run[0] * width..(run[0] + run.len()) * width);
                self.gather(elements, shape, runs)
            }
        }
    }

    fn gather(
        &self,
        elements: &Elements,
        shape: Shape,
        runs: impl Iterator<Item = Range<usize>>,
    ) -> Result<Tensor> {
        match elements {
            Elements::Numbers(scratch) => {
                let size = self.element_bytes();
                let mut tensor = Tensor::zeros(self.dtype, shape)?;
                let mut rest = tensor.as_bytes_mut()?;
                for run in runs {
                    let target;
                    (target, rest) = rest.split_at_mut(run.len() * size);
                    scratch.read_at((run.start * size) as u64, target)?;
                }
                Ok(tensor)
            }
            Elements::Strings(source) => {
                let mut strings = Vec::new();
                for run in runs {
                    source.read(run, &mut strings)?;
                }
                Tensor::from_strings(shape, strings)
            }
        }
    }

    fn repeats_one_value(&self) -> Result<bool> {
        let [rows @ (2..)] = self.shape[..] else { return Ok(false) };
        let first = self.take(&[0])?;
        for row in 1..rows {
            if self.take(&[row])? != first {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// The array as it is stored.
impl From<Array> for Feed {
    fn from(array: Array) -> Self {
        Self { dtype: array.dtype(), shape: array.shape().clone(), storage: Storage::Array(array) }
    }
}

impl Chunks for Feed {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &Shape {
        &self.shape
    }

    fn element_bytes(&self) -> usize {
        match &self.storage {
            Storage::Array(array) => array.element_bytes(),
            Storage::Flat(Elements::Numbers(_)) => self.dtype.size().unwrap_or(0),
            Storage::Flat(Elements::Strings(strings)) => {
                size_of::<ByteString>() + strings.sizes().longest as usize
            }
        }
    }

    fn rows(&self, range: Range<usize>) -> Result<Tensor> {
        self.take(&Vec::from_iter(range))
    }

    fn whole(&self) -> Result<Tensor> {
        self.read()
    }
}

impl fmt::Debug for Feed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a feed of {}{}", self.dtype, self.shape)
    }
}
