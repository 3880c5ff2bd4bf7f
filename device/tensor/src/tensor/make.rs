use std::any::Any;
use std::sync::Arc;

use rondel_status::{Result, ensure, status};

use super::{ByteString, Tensor, not_plain};
use crate::storage::{Body, Counted, INLINE_BYTES, Repr, Storage};
use crate::{Allocator, DType, DeviceBuffer, Element, Shape};

/// Making tensors.
impl Tensor {
    /// A scalar.
    #[inline]
    pub fn scalar<T: Element>(value: T) -> Self {
        let mut word = [0; 8];
        word[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        Self(Repr::scalar(T::DTYPE, u64::from_ne_bytes(word)).expect("elements are plain"))
    }

    /// A tensor of one dimension that holds a copy of `values`. Like a `Vec`, it panics if memory
    /// runs out.
    pub fn vector<T: Element>(values: &[T]) -> Self {
        Self::from_slice([values.len()], values).expect("memory for a copy of a slice")
    }

    /// A tensor that holds a copy of `values`, which must fill `shape`.
    pub fn from_slice<T: Element>(shape: impl Into<Shape>, values: &[T]) -> Result<Self> {
        Self::from_bytes(T::DTYPE, shape.into(), bytemuck::cast_slice(values))
    }

    /// A tensor that holds a copy of native-endian `bytes`, at any alignment. Any non-zero boolean
    /// is true.
    pub fn from_bytes(dtype: DType, shape: impl Into<Shape>, bytes: &[u8]) -> Result<Self> {
        Self::copy_of(None, dtype, shape.into(), bytes)
    }

    /// Like [`from_bytes`](Self::from_bytes), with memory from `allocator`.
    pub fn from_bytes_in(
        allocator: &Arc<dyn Allocator>,
        dtype: DType,
        shape: Shape,
        bytes: &[u8],
    ) -> Result<Self> {
        Self::copy_of(Some(allocator), dtype, shape, bytes)
    }

    fn copy_of(
        allocator: Option<&Arc<dyn Allocator>>,
        dtype: DType,
        shape: Shape,
        bytes: &[u8],
    ) -> Result<Self> {
        let wanted = byte_len(dtype, &shape)?;
        let given = bytes.len();
        ensure!(
            wanted == given,
            InvalidArgument,
            "{dtype}{shape} takes {wanted} bytes, but {given} were given"
        );
        let mut tensor = Self::plain(dtype, shape, allocator)?;
        let target = tensor.as_bytes_mut()?;
        target.copy_from_slice(bytes);
        if dtype == DType::Bool {
            for byte in target.iter_mut() {
                *byte = u8::from(*byte != 0);
            }
        }
        Ok(tensor)
    }

    /// A tensor of zeros, `false`s or empty strings.
    pub fn zeros(dtype: DType, shape: impl Into<Shape>) -> Result<Self> {
        let shape = shape.into();
        if dtype == DType::String {
            let mut strings = Vec::new();
            let count = shape.checked_elements()?;
            strings
                .try_reserve_exact(count)
                .map_err(|_| status!(ResourceExhausted, "no room for {count} strings"))?;
            strings.resize(count, ByteString::default());
            return Self::from_strings(shape, strings);
        }
        Self::plain(dtype, shape, None)
    }

    /// A tensor of numbers or booleans from `allocator`, with any contents: the caller writes every
    /// element.
    #[inline]
    pub fn allocate(allocator: &Arc<dyn Allocator>, dtype: DType, shape: Shape) -> Result<Self> {
        let mut tensor = Self::plain(dtype, shape, Some(allocator))?;
        if dtype == DType::Bool {
            tensor.as_bytes_mut()?.fill(0); // Not every byte is a boolean.
        }
        Ok(tensor)
    }

    /// Like [`allocate`](Self::allocate), in the shape of `model`, which needs no checks.
    #[inline(always)]
    pub fn allocate_like(
        allocator: &Arc<dyn Allocator>,
        dtype: DType,
        model: &Self,
    ) -> Result<Self> {
        match (model.body(), dtype.size()) {
            (Some(&Body { len, ref shape, .. }), Some(size))
                if len * size <= INLINE_BYTES && !shape.is_empty() =>
            {
                let storage = Storage::Inline([0; _]);
                Ok(Self(Repr::Body(Counted::new(Body {
                    dtype,
                    len,
                    shape: shape.clone(),
                    storage,
                }))))
            }
            _ => Self::allocate(allocator, dtype, model.shape().clone()),
        }
    }

    /// A scalar string.
    pub fn string(text: impl AsRef<[u8]>) -> Self {
        Self::with_body(
            DType::String,
            Shape::SCALAR,
            Storage::Strings(Arc::new(vec![text.as_ref().into()])),
        )
    }

    /// A tensor of `strings`, which must fill `shape`.
    pub fn from_strings(shape: impl Into<Shape>, strings: Vec<ByteString>) -> Result<Self> {
        let shape = shape.into();
        let given = strings.len();
        ensure!(
            shape.checked_elements()? == given,
            InvalidArgument,
            "{given} strings do not fill the shape {shape}"
        );
        Ok(Self::with_body(DType::String, shape, Storage::Strings(Arc::new(strings))))
    }

    /// A scalar [`DType::Resource`] that refers to `resource`.
    #[inline]
    pub fn resource(resource: Arc<dyn Any + Send + Sync>) -> Self {
        Self::with_body(DType::Resource, Shape::SCALAR, Storage::Object(resource))
    }

    /// A scalar [`DType::Variant`] that holds `value`.
    pub fn variant(value: impl Any + Send + Sync) -> Self {
        Self::with_body(DType::Variant, Shape::SCALAR, Storage::Object(Arc::new(value)))
    }

    /// A [`DType::Variant`] of any shape, from the scalar ones that fill it.
    pub fn from_variants(shape: impl Into<Shape>, mut variants: Vec<Self>) -> Result<Self> {
        let shape = shape.into();
        let is_scalar = |it: &Self| it.dtype() == DType::Variant && it.rank() == 0;
        ensure!(
            shape.checked_elements()? == variants.len() && variants.iter().all(is_scalar),
            InvalidArgument,
            "the shape {shape} needs as many scalar variants"
        );
        if shape.is_empty() {
            return Ok(variants.remove(0));
        }
        Ok(Self::with_body(DType::Variant, shape, Storage::Object(Arc::new(variants))))
    }

    /// A tensor of numbers or booleans in a device's own memory.
    pub fn on_device(dtype: DType, shape: Shape, buffer: Arc<dyn DeviceBuffer>) -> Result<Self> {
        byte_len(dtype, &shape)?;
        Ok(Self::with_body(dtype, shape, Storage::Device { buffer, offset: 0 }))
    }

    #[inline]
    pub(super) fn plain(
        dtype: DType,
        shape: Shape,
        allocator: Option<&Arc<dyn Allocator>>,
    ) -> Result<Self> {
        if shape.is_empty()
            && let Some(scalar) = Repr::scalar(dtype, 0)
        {
            return Ok(Self(scalar));
        }
        let storage = Storage::allocate(byte_len(dtype, &shape)?, allocator)?;
        Ok(Self::with_body(dtype, shape, storage))
    }
}

#[inline]
fn byte_len(dtype: DType, shape: &Shape) -> Result<usize> {
    Ok(dtype.size().ok_or_else(|| not_plain(dtype))? * shape.checked_elements()?)
}

impl<T: Element> From<T> for Tensor {
    fn from(value: T) -> Self {
        Self::scalar(value)
    }
}

impl<T: Element> From<&[T]> for Tensor {
    fn from(values: &[T]) -> Self {
        Self::vector(values)
    }
}

/// The elements are copied, since a tensor's buffer is aligned to a cache line.
impl<T: Element> From<Vec<T>> for Tensor {
    fn from(values: Vec<T>) -> Self {
        Self::vector(&values)
    }
}

impl<T: Element, const N: usize> From<[T; N]> for Tensor {
    fn from(values: [T; N]) -> Self {
        Self::vector(&values)
    }
}
