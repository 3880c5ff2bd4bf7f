use std::fmt;
use std::ops::{Deref, DerefMut};

use rondel_status::{Result, bail, ensure, status};
use smallvec::SmallVec;

/// The sizes of a tensor's dimensions. It dereferences to a slice; the default is a scalar's.
#[derive(Default, Eq, Hash)]
#[allow(clippy::derived_hash_with_manual_eq)] // The manual `eq` compares the same slice, without calling `memcmp`.
pub struct Shape(SmallVec<[usize; 4]>);

impl Shape {
    /// The most dimensions that a tensor may have, as in TensorFlow.
    pub const MAX_RANK: usize = 254;

    /// The limit on the product of a tensor's non-zero dimensions. Below it, no index arithmetic
    /// overflows.
    pub const MAX_ELEMENTS: usize = usize::MAX >> 8;

    /// The shape with no dimensions and one element.
    pub const SCALAR: Self = Self(SmallVec::new_const());

    /// A shape from signed sizes, as graphs and files hold them. It fails on a negative size or
    /// beyond the limits.
    pub fn from_signed(dims: &[i64]) -> Result<Self> {
        let dim = |&dim: &i64| {
            usize::try_from(dim)
                .map_err(|_| status!(InvalidArgument, "the shape {dims:?} has a negative size"))
        };
        let shape: Self = dims.iter().map(dim).collect::<Result<_>>()?;
        shape.checked_elements()?;
        Ok(shape)
    }

    /// The number of dimensions.
    #[inline]
    pub fn rank(&self) -> usize {
        self.0.len()
    }

    /// The number of elements, saturating.
    #[inline]
    pub fn elements(&self) -> usize {
        self.iter().fold(1, |product, &dim| product.saturating_mul(dim))
    }

    /// The number of elements, or an error beyond [`MAX_RANK`](Self::MAX_RANK) or
    /// [`MAX_ELEMENTS`](Self::MAX_ELEMENTS).
    #[inline]
    pub fn checked_elements(&self) -> Result<usize> {
        let rank = self.rank();
        let limit = Self::MAX_ELEMENTS;
        ensure!(
            rank <= Self::MAX_RANK,
            InvalidArgument,
            "{rank} dimensions exceed the limit of {}",
            Self::MAX_RANK
        );
        let span = self.iter().fold(1usize, |product, &dim| product.saturating_mul(dim.max(1)));
        ensure!(
            span <= limit,
            InvalidArgument,
            "the shape {self} exceeds the limit of {limit} elements"
        );
        Ok(self.elements())
    }

    /// Appends a dimension.
    #[inline]
    pub fn push(&mut self, size: usize) {
        self.0.push(size);
    }

    /// Inserts a dimension before `axis`. Panics if `axis` exceeds the rank.
    pub fn insert(&mut self, axis: usize, size: usize) {
        self.0.insert(axis, size);
    }

    /// Removes a dimension and returns its size. Panics if there is none at `axis`.
    pub fn remove(&mut self, axis: usize) -> usize {
        self.0.remove(axis)
    }
}

impl Clone for Shape {
    #[inline]
    fn clone(&self) -> Self {
        Self::from(&self[..])
    }
}

impl PartialEq for Shape {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.rank() == other.rank() && self.iter().zip(other.iter()).all(|(a, b)| a == b)
    }
}

impl Deref for Shape {
    type Target = [usize];

    #[inline]
    fn deref(&self) -> &[usize] {
        &self.0
    }
}

impl DerefMut for Shape {
    #[inline]
    fn deref_mut(&mut self) -> &mut [usize] {
        &mut self.0
    }
}

impl From<&[usize]> for Shape {
    #[inline]
    fn from(dims: &[usize]) -> Self {
        // Spelt out so that the usual ranks need no call to `memcpy`.
        Self(match *dims {
            [] => SmallVec::new_const(),
            [a] => SmallVec::from_buf_and_len([a, 0, 0, 0], 1),
            [a, b] => SmallVec::from_buf_and_len([a, b, 0, 0], 2),
            _ => SmallVec::from_slice(dims),
        })
    }
}

impl<const N: usize> From<[usize; N]> for Shape {
    #[inline]
    fn from(dims: [usize; N]) -> Self {
        Self::from(&dims[..])
    }
}

impl From<Vec<usize>> for Shape {
    fn from(dims: Vec<usize>) -> Self {
        Self::from(&dims[..])
    }
}

impl From<&Shape> for Shape {
    #[inline]
    fn from(shape: &Shape) -> Self {
        shape.clone()
    }
}

impl FromIterator<usize> for Shape {
    fn from_iter<I: IntoIterator<Item = usize>>(dims: I) -> Self {
        Self(dims.into_iter().collect())
    }
}

impl Extend<usize> for Shape {
    fn extend<I: IntoIterator<Item = usize>>(&mut self, dims: I) {
        self.0.extend(dims);
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_dims(f, self.iter().copied().map(Some))
    }
}

fn write_dims(
    f: &mut fmt::Formatter<'_>,
    dims: impl Iterator<Item = Option<usize>>,
) -> fmt::Result {
    f.write_str("[")?;
    for (axis, size) in dims.enumerate() {
        f.write_str(if axis == 0 { "" } else { "," })?;
        match size {
            Some(size) => write!(f, "{size}")?,
            None => f.write_str("?")?,
        }
    }
    f.write_str("]")
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A declared shape, in which any size or the rank itself may be unknown. The default knows
/// nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PartialShape(Option<Vec<Option<usize>>>);

impl PartialShape {
    /// The shape of unknown rank, which admits every tensor.
    pub const UNKNOWN: Self = Self(None);

    /// A shape of known rank; `None` is an unknown size.
    pub fn new(dims: impl IntoIterator<Item = Option<usize>>) -> Self {
        Self(Some(dims.into_iter().collect()))
    }

    /// A shape of known rank, in which a negative size is unknown.
    pub fn from_signed(dims: &[i64]) -> Self {
        Self::new(dims.iter().map(|&dim| usize::try_from(dim).ok()))
    }

    /// The sizes, if the rank is known.
    pub fn dims(&self) -> Option<&[Option<usize>]> {
        self.0.as_deref()
    }

    /// The shape, if every size is known.
    pub fn to_shape(&self) -> Option<Shape> {
        self.dims()?.iter().copied().collect()
    }

    /// Whether a tensor of this shape fits the declaration.
    pub fn admits(&self, shape: &[usize]) -> bool {
        self.dims().is_none_or(|dims| {
            dims.len() == shape.len()
                && dims.iter().zip(shape).all(|(dim, size)| dim.is_none_or(|dim| dim == *size))
        })
    }

    /// What both declarations know together. It fails if they contradict each other.
    pub fn merge(&self, other: &Self) -> Result<Self> {
        let (Some(ours), Some(theirs)) = (self.dims(), other.dims()) else {
            return Ok(Self(self.0.clone().or_else(|| other.0.clone())));
        };
        if ours.len() != theirs.len()
            || ours.iter().zip(theirs).any(|(a, b)| a.is_some() && b.is_some() && a != b)
        {
            bail!(InvalidArgument, "the shapes {self} and {other} are incompatible");
        }
        Ok(Self::new(ours.iter().zip(theirs).map(|(a, b)| a.or(*b))))
    }
}

impl<S: Into<Shape>> From<S> for PartialShape {
    fn from(shape: S) -> Self {
        Self::new(shape.into().iter().copied().map(Some))
    }
}

impl fmt::Display for PartialShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(dims) = self.dims() else { return f.write_str("[..]") };
        write_dims(f, dims.iter().copied())
    }
}
