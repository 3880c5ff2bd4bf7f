mod access;
mod make;
#[cfg(feature = "ndarray")]
mod ndarray;

use std::sync::Arc;

use rondel_status::{Result, Status, ensure, status};

use crate::storage::ByteString;
use crate::storage::{Body, Counted, INLINE_BYTES, Repr, Storage};
use crate::{DType, Shape};

/// A typed, shaped, row-major array, with value semantics.
///
/// Clones share their buffer, and writing to a shared buffer copies it first. So the only owner of
/// a tensor updates it in place, and nobody sees another's write. A tensor is two words wide, and a
/// scalar needs no allocation.
#[derive(Clone)]
pub struct Tensor(Repr);

static SCALAR: Shape = Shape::SCALAR;

impl Tensor {
    #[inline]
    fn with_body(dtype: DType, shape: Shape, storage: Storage) -> Self {
        Self(Repr::Body(Counted::new(Body { dtype, len: shape.elements(), shape, storage })))
    }

    #[inline]
    fn body(&self) -> Option<&Body> {
        if let Repr::Body(body) = &self.0 { Some(body) } else { None }
    }

    #[inline]
    fn storage(&self) -> Option<&Storage> {
        self.body().map(|body| &body.storage)
    }

    /// The body, for changing. A shared one is cloned, which copies no buffer.
    #[inline]
    fn body_mut(&mut self) -> Option<&mut Body> {
        if let Repr::Body(body) = &mut self.0 { Some(unshared(body)) } else { None }
    }
}

/// Type and shape.
impl Tensor {
    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.0.dtype()
    }

    /// The shape.
    #[inline]
    pub fn shape(&self) -> &Shape {
        self.body().map_or(&SCALAR, |body| &body.shape)
    }

    /// The shape as a slice.
    #[inline]
    pub fn dims(&self) -> &[usize] {
        self.body().map_or(&[], |body| &body.shape)
    }

    /// The number of dimensions.
    #[inline]
    pub fn rank(&self) -> usize {
        self.dims().len()
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.body().map_or(1, |body| body.len)
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes in the elements: for strings their text, and none for resources and variants.
    #[inline]
    pub fn byte_len(&self) -> usize {
        match self.storage() {
            Some(Storage::Strings(strings)) => strings.iter().map(|string| string.len()).sum(),
            _ => self.len() * self.dtype().size().unwrap_or(0),
        }
    }

    /// The same elements in another shape. Nothing is copied.
    #[inline]
    pub fn reshape(mut self, shape: impl Into<Shape>) -> Result<Self> {
        let shape = shape.into();
        if shape == *self.shape() {
            return Ok(self);
        }
        let fits = shape.checked_elements()? == self.len();
        ensure!(
            fits,
            InvalidArgument,
            "cannot reshape {} ({} elements) to {shape}",
            self.shape(),
            self.len()
        );
        if self.dtype() == DType::Variant {
            return Self::from_variants(shape, self.as_variants()?.into());
        }
        if self.body().is_none()
            || shape.is_empty() && self.storage().and_then(Storage::bytes).is_some()
        {
            return Self::from_bytes(self.dtype(), shape, self.as_bytes()?); // To or from a scalar.
        }
        self.body_mut().expect("checked above").shape = shape;
        Ok(self)
    }

    /// The same bytes as another type of the same size. Nothing is copied.
    #[inline]
    pub fn bitcast(mut self, dtype: DType) -> Result<Self> {
        let fits = dtype.size().is_some() && dtype.size() == self.dtype().size();
        ensure!(fits, InvalidArgument, "cannot read {} as {dtype}", self.dtype());
        if self.rank() == 0 && self.device_buffer().is_none() {
            let mut scalar = Self::plain(dtype, Shape::SCALAR, None)?;
            scalar.as_bytes_mut()?.copy_from_slice(self.as_bytes()?);
            return Ok(scalar);
        }
        self.body_mut().expect("only host scalars have none").dtype = dtype;
        Ok(self)
    }

    /// A clone with a reference count of its own. Threads that each clone their own alias of one
    /// tensor do not slow each other down. Like a clone, it shares the buffer.
    pub fn alias(&self) -> Self {
        self.body()
            .map_or_else(|| self.clone(), |body| Self(Repr::Body(Counted::new(body.clone()))))
    }

    /// The run of elements that starts at flat index `start` and fills `shape`. It shares this
    /// tensor's buffer.
    pub fn view(&self, start: usize, shape: impl Into<Shape>) -> Result<Self> {
        let shape = shape.into();
        let dtype = self.dtype();
        let end = start.saturating_add(shape.checked_elements()?);
        ensure!(
            end <= self.len(),
            OutOfRange,
            "elements {start}..{end} lie outside the shape {}",
            self.shape()
        );
        let size = dtype.size().unwrap_or(0);
        match self.storage() {
            Some(Storage::Strings(strings)) => {
                Self::from_strings(shape, strings[start..end].to_vec())
            }
            Some(Storage::Object(_)) if dtype == DType::Variant => {
                Self::from_variants(shape, self.as_variants()?[start..end].into())
            }
            Some(Storage::Host { buffer, offset }) if (end - start) * size > INLINE_BYTES => {
                Ok(Self::with_body(
                    dtype,
                    shape,
                    Storage::Host { buffer: buffer.clone(), offset: offset + start * size },
                ))
            }
            Some(Storage::Device { buffer, offset }) => Ok(Self::with_body(
                dtype,
                shape,
                Storage::Device { buffer: buffer.clone(), offset: offset + start * size },
            )),
            _ => Self::from_bytes(dtype, shape, &self.as_bytes()?[start * size..end * size]),
        }
    }
}

/// `make_mut`, with its usual case inlined.
#[inline(always)]
fn unshared(body: &mut Counted<Body>) -> &mut Body {
    #[cold]
    fn copy(body: &mut Counted<Body>) {
        *body = Counted::new(Body::clone(body));
    }
    if !body.is_unique() {
        copy(body);
    }
    Counted::get_mut(body).expect("no other owner")
}

#[cold]
fn not_plain(dtype: DType) -> Status {
    match dtype {
        DType::Foreign(_) => status!(Unimplemented, "tensors of {dtype} are not supported"),
        _ => status!(InvalidArgument, "expected a tensor of numbers or booleans, but got {dtype}"),
    }
}

/// Tensors are equal when type, shape and bits are, so a NaN equals itself. Others' memory compares
/// by identity.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        (self.dtype(), self.shape()) == (other.dtype(), other.shape())
            && match (self.storage(), other.storage()) {
                (Some(Storage::Strings(a)), Some(Storage::Strings(b))) => a == b,
                (Some(Storage::Object(a)), Some(Storage::Object(b))) => Arc::ptr_eq(a, b),
                (
                    Some(Storage::Device { buffer: a, offset: i }),
                    Some(Storage::Device { buffer: b, offset: j }),
                ) => Arc::ptr_eq(a, b) && i == j,
                _ => matches!((self.as_bytes(), other.as_bytes()), (Ok(a), Ok(b)) if a == b),
            }
    }
}
