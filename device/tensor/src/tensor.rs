use std::any::Any;
use std::sync::Arc;

use bytemuck::checked;
use rondel_status::{Result, Status, ensure, status};

use crate::storage::{Body, INLINE_BYTES, Parts, Repr, Storage};
use crate::{Allocator, DType, DeviceBuffer, Element, Shape};

/// An element of a string tensor.
pub type ByteString = Arc<[u8]>;

/// A typed, shaped, row-major array, with value semantics.
///
/// Clones share their buffer, and writing to a shared buffer copies it first. So the only owner of a tensor updates
/// it in place, and nobody sees another's write. A tensor is two words wide, and a scalar needs no allocation.
#[derive(Clone)]
pub struct Tensor(Repr);

static SCALAR: Shape = Shape::SCALAR;

/// Making tensors.
impl Tensor {
    /// A scalar.
    #[inline]
    pub fn scalar<T: Element>(value: T) -> Self {
        let mut word = [0; 8];
        word[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        Self(Repr::scalar(T::DTYPE, u64::from_ne_bytes(word)).expect("elements are plain"))
    }

    /// A tensor of one dimension that holds a copy of `values`. Like a `Vec`, it panics if memory runs out.
    pub fn vector<T: Element>(values: &[T]) -> Self {
        Self::from_slice([values.len()], values).expect("memory for a copy of a slice")
    }

    /// A tensor that holds a copy of `values`, which must fill `shape`.
    pub fn from_slice<T: Element>(shape: impl Into<Shape>, values: &[T]) -> Result<Self> {
        Self::from_bytes(T::DTYPE, shape.into(), bytemuck::cast_slice(values))
    }

    /// A tensor that holds a copy of native-endian `bytes`, at any alignment. Any non-zero boolean is true.
    pub fn from_bytes(dtype: DType, shape: impl Into<Shape>, bytes: &[u8]) -> Result<Self> {
        let shape = shape.into();
        let (wanted, given) = (byte_len(dtype, &shape)?, bytes.len());
        ensure!(wanted == given, InvalidArgument, "{dtype}{shape} takes {wanted} bytes, but {given} were given");
        let mut tensor = Self::zeros(dtype, shape)?;
        let target = tensor.as_bytes_mut()?;
        target.copy_from_slice(bytes);
        if dtype == DType::Bool {
            target.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        Ok(tensor)
    }

    /// A tensor of zeros, `false`s or empty strings.
    pub fn zeros(dtype: DType, shape: impl Into<Shape>) -> Result<Self> {
        let shape = shape.into();
        if dtype == DType::String {
            let (mut strings, count) = (Vec::new(), shape.checked_elements()?);
            strings.try_reserve_exact(count).map_err(|_| status!(ResourceExhausted, "no room for {count} strings"))?;
            strings.resize(count, ByteString::default());
            return Self::from_strings(shape, strings);
        }
        Self::plain(dtype, shape, None)
    }

    /// A tensor of numbers or booleans from `allocator`, with any contents: the caller writes every element.
    #[inline]
    pub fn allocate(allocator: &Arc<dyn Allocator>, dtype: DType, shape: Shape) -> Result<Self> {
        let mut tensor = Self::plain(dtype, shape, Some(allocator))?;
        if dtype == DType::Bool {
            tensor.as_bytes_mut()?.fill(0); // Not every byte is a boolean.
        }
        Ok(tensor)
    }

    /// A scalar string.
    pub fn string(text: impl AsRef<[u8]>) -> Self {
        Self::with_body(DType::String, Shape::SCALAR, Storage::Strings(Arc::new(vec![text.as_ref().into()])))
    }

    /// A tensor of `strings`, which must fill `shape`.
    pub fn from_strings(shape: impl Into<Shape>, strings: Vec<ByteString>) -> Result<Self> {
        let (shape, given) = (shape.into(), strings.len());
        ensure!(shape.checked_elements()? == given, InvalidArgument, "{given} strings do not fill the shape {shape}");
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

    /// A tensor of numbers or booleans in a device's own memory.
    pub fn on_device(dtype: DType, shape: Shape, buffer: Arc<dyn DeviceBuffer>) -> Result<Self> {
        byte_len(dtype, &shape)?;
        Ok(Self::with_body(dtype, shape, Storage::Device { buffer, offset: 0 }))
    }

    #[inline]
    fn plain(dtype: DType, shape: Shape, allocator: Option<&Arc<dyn Allocator>>) -> Result<Self> {
        if shape.is_empty()
            && let Some(scalar) = Repr::scalar(dtype, 0)
        {
            return Ok(Self(scalar));
        }
        let storage = Storage::allocate(byte_len(dtype, &shape)?, allocator)?;
        Ok(Self::with_body(dtype, shape, storage))
    }

    #[inline]
    fn with_body(dtype: DType, shape: Shape, storage: Storage) -> Self {
        Self(Repr::Body(Arc::new(Body { dtype, len: shape.elements(), shape, storage })))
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
        if let Repr::Body(body) = &mut self.0 { Some(Arc::make_mut(body)) } else { None }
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
        ensure!(fits, InvalidArgument, "cannot reshape {} ({} elements) to {shape}", self.shape(), self.len());
        if self.body().is_none() || shape.is_empty() && self.storage().and_then(Storage::bytes).is_some() {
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

    /// The run of elements that starts at flat index `start` and fills `shape`. It shares this tensor's buffer.
    pub fn view(&self, start: usize, shape: impl Into<Shape>) -> Result<Self> {
        let (shape, dtype) = (shape.into(), self.dtype());
        let end = start.saturating_add(shape.checked_elements()?);
        ensure!(end <= self.len(), OutOfRange, "elements {start}..{end} lie outside the shape {}", self.shape());
        let size = dtype.size().unwrap_or(0);
        match self.storage() {
            Some(Storage::Strings(strings)) => Self::from_strings(shape, strings[start..end].to_vec()),
            Some(Storage::Host { buffer, offset }) if (end - start) * size > INLINE_BYTES => Ok(Self::with_body(
                dtype,
                shape,
                Storage::Host { buffer: buffer.clone(), offset: offset + start * size },
            )),
            Some(Storage::Device { buffer, offset }) => Ok(Self::with_body(
                dtype,
                shape,
                Storage::Device { buffer: buffer.clone(), offset: offset + start * size },
            )),
            _ => Self::from_bytes(dtype, shape, &self.as_bytes()?[start * size..end * size]),
        }
    }
}

/// Reading and writing. These fail on another element type, and on memory that the host cannot read.
impl Tensor {
    /// Whether no other tensor shares the elements, so that writing copies nothing.
    #[inline]
    pub fn is_unique(&self) -> bool {
        match self.0.parts() {
            Parts::Scalar(_) => true,
            Parts::Body(body) => Arc::strong_count(body) == 1 && body.storage.is_unique(),
        }
    }

    /// The value of a host scalar of type `T`, and otherwise `None`. It is the fast path of scalar kernels.
    #[inline]
    pub fn as_scalar<T: Element>(&self) -> Option<T> {
        checked::try_pod_read_unaligned(&self.0.word_of(T::DTYPE)?.to_ne_bytes()[..size_of::<T>()]).ok()
    }

    /// The only element, whatever the rank.
    #[inline]
    pub fn item<T: Element>(&self) -> Result<T> {
        match self.as_slice()? {
            [value] => Ok(*value),
            _ => Err(status!(InvalidArgument, "expected one element, but the shape is {}", self.shape())),
        }
    }

    /// The elements.
    #[inline]
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.expect(T::DTYPE)?;
        checked::try_cast_slice(self.bytes(self.len() * size_of::<T>())?).map_err(not_booleans)
    }

    /// The elements, for writing. A shared buffer is copied first.
    #[inline]
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.expect(T::DTYPE)?;
        checked::try_cast_slice_mut(self.bytes_mut(self.len() * size_of::<T>())?).map_err(not_booleans)
    }

    /// The native-endian bytes of numbers or booleans, aligned to the element.
    #[inline]
    pub fn as_bytes(&self) -> Result<&[u8]> {
        self.bytes(self.byte_len())
    }

    /// The bytes, for writing. A shared buffer is copied first.
    #[inline]
    pub fn as_bytes_mut(&mut self) -> Result<&mut [u8]> {
        self.bytes_mut(self.byte_len())
    }

    /// The elements of a string tensor.
    pub fn as_strings(&self) -> Result<&[ByteString]> {
        match self.storage() {
            Some(Storage::Strings(strings)) => Ok(strings),
            _ => Err(self.wrong_type(DType::String)),
        }
    }

    /// The elements of a string tensor, for writing. Shared ones are copied first.
    pub fn as_mut_strings(&mut self) -> Result<&mut [ByteString]> {
        self.expect(DType::String)?;
        let Some(Body { storage: Storage::Strings(strings), .. }) = self.body_mut() else {
            unreachable!("string tensors hold strings")
        };
        Ok(&mut Arc::make_mut(strings)[..])
    }

    /// What a resource refers to, or what a variant holds.
    #[inline]
    pub fn as_object<T: Any>(&self) -> Result<&T> {
        match self.storage() {
            Some(Storage::Object(object)) => object.downcast_ref(),
            _ => None,
        }
        .ok_or_else(|| self.wrong_object(std::any::type_name::<T>()))
    }

    /// What a variant holds, for writing. A shared value is cloned first.
    pub fn as_mut_object<T: Any + Clone + Send + Sync>(&mut self) -> Result<&mut T> {
        self.expect(DType::Variant)?;
        let value: &T = self.as_object()?;
        if !self.is_unique() {
            *self = Self::with_body(DType::Variant, self.shape().clone(), Storage::Object(Arc::new(value.clone())));
        }
        let Some(Body { storage: Storage::Object(object), .. }) = self.body_mut() else {
            unreachable!("variants hold objects")
        };
        Ok(Arc::get_mut(object).and_then(|object| object.downcast_mut()).expect("checked above"))
    }

    /// The buffer, if it lies in a device's own memory.
    #[inline]
    pub fn device_buffer(&self) -> Option<&Arc<dyn DeviceBuffer>> {
        match self.storage() {
            Some(Storage::Device { buffer, .. }) => Some(buffer),
            _ => None,
        }
    }

    /// The bytes between the start of the [device's buffer](Self::device_buffer) and the first element.
    #[inline]
    pub fn device_offset(&self) -> usize {
        if let Some(Storage::Device { offset, .. }) = self.storage() { *offset } else { 0 }
    }

    #[inline]
    fn bytes(&self, len: usize) -> Result<&[u8]> {
        match self.0.parts() {
            Parts::Scalar(word) => Ok(&bytemuck::bytes_of(word)[..len]),
            Parts::Body(body) => body.storage.bytes().map(|bytes| &bytes[..len]).ok_or_else(|| self.no_bytes()),
        }
    }

    #[inline]
    fn bytes_mut(&mut self, len: usize) -> Result<&mut [u8]> {
        if !matches!(self.storage(), None | Some(Storage::Inline(_) | Storage::Host { .. })) {
            return Err(self.no_bytes());
        }
        match self.0.parts_mut() {
            Parts::Scalar(word) => Ok(&mut bytemuck::bytes_of_mut(word)[..len]),
            Parts::Body(body) => Arc::make_mut(body).storage.bytes_mut(len),
        }
    }

    #[inline]
    fn expect(&self, dtype: DType) -> Result<()> {
        if self.dtype() == dtype { Ok(()) } else { Err(self.wrong_type(dtype)) }
    }

    #[cold]
    fn wrong_type(&self, wanted: DType) -> Status {
        status!(InvalidArgument, "expected a tensor of {wanted}, but got {}{}", self.dtype(), self.shape())
    }

    #[cold]
    fn wrong_object(&self, wanted: &str) -> Status {
        let wanted = wanted.rsplit("::").next().unwrap_or(wanted);
        status!(InvalidArgument, "expected a {wanted}, but got another kind of {}{}", self.dtype(), self.shape())
    }

    #[cold]
    fn no_bytes(&self) -> Status {
        match self.device_buffer() {
            Some(buffer) => status!(FailedPrecondition, "the tensor is in the memory of {}", buffer.device()),
            None => not_plain(self.dtype()),
        }
    }
}

#[inline]
fn byte_len(dtype: DType, shape: &Shape) -> Result<usize> {
    Ok(dtype.size().ok_or_else(|| not_plain(dtype))? * shape.checked_elements()?)
}

#[cold]
fn not_plain(dtype: DType) -> Status {
    match dtype {
        DType::Foreign(_) => status!(Unimplemented, "tensors of {dtype} are not supported"),
        _ => status!(InvalidArgument, "expected a tensor of numbers or booleans, but got {dtype}"),
    }
}

/// Buffers are aligned and whole, so only the validity of booleans can fail a cast.
#[cold]
fn not_booleans(_: checked::CheckedCastError) -> Status {
    status!(InvalidArgument, "a boolean tensor holds a byte other than 0 and 1")
}

/// Tensors are equal when type, shape and bits are, so a NaN equals itself. Others' memory compares by identity.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        (self.dtype(), self.shape()) == (other.dtype(), other.shape())
            && match (self.storage(), other.storage()) {
                (Some(Storage::Strings(a)), Some(Storage::Strings(b))) => a == b,
                (Some(Storage::Object(a)), Some(Storage::Object(b))) => Arc::ptr_eq(a, b),
                (Some(Storage::Device { buffer: a, offset: i }), Some(Storage::Device { buffer: b, offset: j })) => {
                    Arc::ptr_eq(a, b) && i == j
                }
                _ => matches!((self.as_bytes(), other.as_bytes()), (Ok(a), Ok(b)) if a == b),
            }
    }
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

impl<T: Element, const N: usize> From<[T; N]> for Tensor {
    fn from(values: [T; N]) -> Self {
        Self::vector(&values)
    }
}
