//! A sparse tensor as a kernel reads it and makes it.

use rondel_ops::support::copy::{Mover, blank, take_rows};
use rondel_ops::support::prelude::*;

/// Where the entries of a sparse tensor are.
#[derive(Clone, Default)]
pub struct Pattern {
    pub shape: Vec<i64>,
    /// The coordinates of one entry follow those of the one before.
    coordinates: Vec<i64>,
    len: usize,
}

impl Pattern {
    pub fn empty(shape: Vec<i64>) -> Self {
        Self { shape, ..Self::default() }
    }

    /// It does not check the indices against the shape.
    pub fn read(context: &Context, indices: &Tensor, shape: &Tensor) -> Result<Self> {
        let [len, rank] = args::dims(indices, "the indices")?;
        args::expect_shape(shape, "the sparse shape", &[rank])?;
        values::check_room(context, len, size_of::<usize>())?;
        let shape = values::read::<i64>(context, shape)?;
        ensure!(shape.iter().all(|&size| size >= 0), InvalidArgument, "{shape:?} is no shape");
        Ok(Self { shape, coordinates: values::read(context, indices)?, len })
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn index(&self, entry: usize) -> &[i64] {
        &self.coordinates[entry * self.rank()..][..self.rank()]
    }

    pub fn indices(&self) -> impl Iterator<Item = &[i64]> + Clone {
        (0..self.len).map(|entry| self.index(entry))
    }

    pub fn push(&mut self, index: impl IntoIterator<Item = i64>) {
        self.coordinates.extend(index);
        self.len += 1;
    }

    pub fn check_bounds(&self) -> Result<()> {
        let is_inside = |index: &&[i64]| {
            index.iter().zip(&self.shape).all(|(at, &size)| (0..size).contains(at))
        };
        match self.indices().find(|index| !is_inside(index)) {
            Some(index) => {
                bail!(InvalidArgument, "the index {index:?} is outside the shape {:?}", self.shape)
            }
            None => Ok(()),
        }
    }

    /// The entries in row-major order. Equal ones keep theirs.
    pub fn order(&self) -> Vec<usize> {
        let mut order = Vec::from_iter(0..self.len);
        order.sort_by_key(|&entry| self.index(entry));
        order
    }

    /// The pattern of some entries.
    pub fn select(&self, entries: &[usize]) -> Self {
        let coordinates = entries.iter().flat_map(|&entry| self.index(entry)).copied().collect();
        Self { shape: self.shape.clone(), coordinates, len: entries.len() }
    }

    /// The indices, the values and the shape.
    pub fn with_values(&self, context: &Context, values: Tensor) -> Result<[Tensor; 3]> {
        let indices = values::tensor(context, [self.len, self.rank()], &self.coordinates)?;
        Ok([indices, values, values::vector(context, &self.shape)?])
    }
}

#[derive(Clone)]
pub struct Sparse {
    pub pattern: Pattern,
    pub values: Tensor,
}

impl Sparse {
    pub fn new(context: &Context, [indices, values, shape]: [&Tensor; 3]) -> Result<Self> {
        let pattern = Pattern::read(context, indices, shape)?;
        args::expect_shape(values, "the values", &[pattern.len])?;
        Ok(Self { pattern, values: values.clone() })
    }

    /// From three inputs in a row.
    pub fn at(context: &Context, first: usize) -> Result<Self> {
        Self::new(context, [0, 1, 2].map(|part| context.input(first + part)))
    }

    /// Like [`at`](Self::at), with all indices inside the shape.
    pub fn checked_at(context: &Context, first: usize) -> Result<Self> {
        let sparse = Self::at(context, first)?;
        sparse.pattern.check_bounds().map(|()| sparse)
    }

    pub fn select(&self, context: &Context, entries: &[usize]) -> Result<Self> {
        let values = take_rows(context, &self.values, entries)?;
        Ok(Self { pattern: self.pattern.select(entries), values })
    }

    pub fn sorted(&self, context: &Context) -> Result<Self> {
        self.select(context, &self.pattern.order())
    }

    pub fn into_outputs(self, context: &Context) -> Result<[Tensor; 3]> {
        self.pattern.with_values(context, self.values)
    }
}

/// The position of an index among the elements of a dense tensor, which must have it.
pub fn offset(index: &[i64], dims: &[usize]) -> usize {
    index.iter().zip(dims).fold(0, |offset, (&at, size)| offset * size + at as usize)
}

/// Tensors joined along their first axis. Their other sizes must be `inner`.
pub fn concatenate(
    context: &Context,
    dtype: DType,
    inner: &[usize],
    parts: &[&Tensor],
) -> Result<Tensor> {
    let mut rows = 0usize;
    for part in parts {
        let fits = part.rank() > 0 && part.dims()[1..] == *inner;
        ensure!(fits, InvalidArgument, "{} has no rows of {}", part.shape(), Shape::from(inner));
        rows = rows.saturating_add(part.dims()[0]);
    }
    let mut joined = blank(context, dtype, args::joined(&[&[rows], inner])?)?;
    let mut start = 0;
    for part in parts {
        Mover::new(&mut joined, part)?.run(start, 0, part.len());
        start += part.len();
    }
    Ok(joined)
}
