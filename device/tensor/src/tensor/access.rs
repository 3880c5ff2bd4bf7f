use std::any::Any;
use std::sync::Arc;

use bytemuck::checked;
use rondel_status::{Result, Status, status};

use super::{ByteString, Tensor, not_plain, unshared};
use crate::storage::{Body, Parts, Storage};
use crate::{DType, DeviceBuffer, Element};

/// Reading and writing. These fail on another element type, and on memory that the host cannot
/// read.
impl Tensor {
    /// Whether no other tensor shares the elements, so that writing copies nothing.
    #[inline]
    pub fn is_unique(&self) -> bool {
        match self.0.parts() {
            Parts::Scalar(_) => true,
            Parts::Body(body) => body.is_unique() && body.storage.is_unique(),
        }
    }

    /// A place for what is derived from the elements, such as a copy in another layout. It belongs
    /// to the buffer, so all clones and views see it, and it is dropped when that is next written.
    /// `None` if the elements are not in a host buffer, or if that already has another type's.
    pub fn attachment<A: Any + Default + Send + Sync>(&self) -> Option<&A> {
        let Storage::Host { buffer, .. } = self.storage()? else { return None };
        buffer.attachment.get_or_init(|| Box::new(A::default())).downcast_ref()
    }

    /// The value of a host scalar of type `T`, and otherwise `None`. It is the fast path of scalar
    /// kernels.
    #[inline]
    pub fn as_scalar<T: Element>(&self) -> Option<T> {
        checked::try_pod_read_unaligned(&self.0.word_of(T::DTYPE)?.to_ne_bytes()[..size_of::<T>()])
            .ok()
    }

    /// The only element, whatever the rank.
    #[inline]
    pub fn item<T: Element>(&self) -> Result<T> {
        match self.as_slice()? {
            [value] => Ok(*value),
            _ => Err(status!(
                InvalidArgument,
                "expected one element, but the shape is {}",
                self.shape()
            )),
        }
    }

    /// The elements.
    #[inline]
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.expect(T::DTYPE)?;
        checked::try_cast_slice(self.bytes(self.len() * size_of::<T>())?).map_err(not_booleans)
    }

    /// A copy of the elements, in row-major order.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.as_slice().map(<[T]>::to_vec)
    }

    /// The elements, for writing. A shared buffer is copied first.
    #[inline]
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.expect(T::DTYPE)?;
        checked::try_cast_slice_mut(self.bytes_mut(self.len() * size_of::<T>())?)
            .map_err(not_booleans)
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

    /// The elements of a variant of any shape, each as a scalar.
    pub fn as_variants(&self) -> Result<&[Self]> {
        self.expect(DType::Variant)?;
        match self.rank() {
            0 => Ok(std::slice::from_ref(self)),
            _ => self.as_object::<Vec<Self>>().map(Vec::as_slice),
        }
    }

    /// The real and imaginary parts of complex numbers, along a new last axis, or the integers
    /// behind quantised ones. Any other tensor is returned as it is.
    pub fn parts(&self) -> Result<Self> {
        let dtype = self.dtype();
        if dtype.is_complex() {
            let mut shape = self.shape().clone();
            shape.push(2);
            return Self::from_bytes(dtype.part(), shape, self.as_bytes()?);
        }
        if dtype.part() == dtype { Ok(self.clone()) } else { self.clone().bitcast(dtype.part()) }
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
            *self = Self::with_body(
                DType::Variant,
                self.shape().clone(),
                Storage::Object(Arc::new(value.clone())),
            );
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

    /// The bytes between the start of the [device's buffer](Self::device_buffer) and the first
    /// element.
    #[inline]
    pub fn device_offset(&self) -> usize {
        if let Some(Storage::Device { offset, .. }) = self.storage() { *offset } else { 0 }
    }

    #[inline(always)]
    fn bytes(&self, len: usize) -> Result<&[u8]> {
        match self.0.parts() {
            Parts::Scalar(word) => Ok(&bytemuck::bytes_of(word)[..len]),
            Parts::Body(body) => match body.storage.bytes() {
                Some(bytes) => Ok(&bytes[..len]),
                None => Err(self.no_bytes()),
            },
        }
    }

    #[inline]
    fn bytes_mut(&mut self, len: usize) -> Result<&mut [u8]> {
        if !matches!(self.storage(), None | Some(Storage::Inline(_) | Storage::Host { .. })) {
            return Err(self.no_bytes());
        }
        match self.0.parts_mut() {
            Parts::Scalar(word) => Ok(&mut bytemuck::bytes_of_mut(word)[..len]),
            Parts::Body(body) => unshared(body).storage.bytes_mut(len),
        }
    }

    #[inline]
    fn expect(&self, dtype: DType) -> Result<()> {
        if self.dtype() == dtype { Ok(()) } else { Err(self.wrong_type(dtype)) }
    }

    #[cold]
    fn wrong_type(&self, wanted: DType) -> Status {
        status!(
            InvalidArgument,
            "expected a tensor of {wanted}, but got {}{}",
            self.dtype(),
            self.shape()
        )
    }

    #[cold]
    fn wrong_object(&self, wanted: &str) -> Status {
        let wanted = wanted.rsplit("::").next().unwrap_or(wanted);
        status!(
            InvalidArgument,
            "expected a {wanted}, but got another kind of {}{}",
            self.dtype(),
            self.shape()
        )
    }

    #[cold]
    fn no_bytes(&self) -> Status {
        match self.device_buffer() {
            Some(buffer) => {
                status!(FailedPrecondition, "the tensor is in the memory of {}", buffer.device())
            }
            None => not_plain(self.dtype()),
        }
    }
}

/// Buffers are aligned and whole, so only the validity of booleans can fail a cast.
#[cold]
fn not_booleans(_: checked::CheckedCastError) -> Status {
    status!(InvalidArgument, "a boolean tensor holds a byte other than 0 and 1")
}
