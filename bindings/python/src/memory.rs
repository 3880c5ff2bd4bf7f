//! Python's memory as slices.
//!
//! A tensor's memory is lent under torch.distributed's own rule: until a call has ended, its caller
//! neither uses nor resizes what it passed.

use std::ptr::NonNull;

use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use rondel_collectives::Element;
use rondel_status::{Result, status};

/// The bytes of a contiguous CPU tensor of torch's, whose storage this keeps alive.
pub struct Span {
    start: NonNull<u8>,
    len: usize,
    _storage: Py<PyAny>,
}

// SAFETY: the memory belongs to no thread, and `Py` may be dropped on any.
unsafe impl Send for Span {}
// SAFETY: a shared reference only reads.
unsafe impl Sync for Span {}

impl FromPyObject<'_, '_> for Span {
    type Error = PyErr;

    fn extract(tensor: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let py = tensor.py();
        let call =
            |object: &Bound<'_, PyAny>, method| object.call_method0(method)?.extract::<usize>();
        let refusal = || PyValueError::new_err("the tensor has no contiguous memory on the CPU");
        if !tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?
            || !tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()?
        {
            return Err(refusal());
        }
        let len: usize = tensor.getattr(intern!(py, "nbytes"))?.extract()?;
        if len == 0 {
            return Ok(Self { start: NonNull::<u64>::dangling().cast(), len, _storage: py.None() });
        }

        // A wrapper's address is an offset from null, and a storage may have been freed under its tensor.
        let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
        let base = call(&storage, intern!(py, "data_ptr")).map_err(|_| refusal())?;
        let room = call(&storage, intern!(py, "nbytes"))?;
        let address = call(&tensor, intern!(py, "data_ptr"))?;
        let end = address.checked_sub(base).and_then(|offset| offset.checked_add(len));
        let start = NonNull::new(std::ptr::with_exposed_provenance_mut(address))
            .filter(|_| base != 0 && end.is_some_and(|end| end <= room))
            .ok_or_else(refusal)?;
        Ok(Self { start, len, _storage: storage.unbind() })
    }
}

impl Span {
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the storage lives, these bytes are inside it, and nothing else writes to them while they
        // are lent.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`. A call that has a second span reaches both through `apart`.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }

    pub fn elements<T: Element>(&mut self) -> Result<&mut [T]> {
        bytemuck::try_cast_slice_mut(self.bytes_mut()).map_err(misaligned)
    }

    /// Gives `work` an input and an output. An input that overlaps the output is copied first.
    pub fn apart<T: Element>(
        &self,
        output: &mut Self,
        work: impl FnOnce(&[T], &mut [T]) -> Result<()>,
    ) -> Result<()> {
        let ours = self.start.addr().get();
        let theirs = output.start.addr().get();
        let input: &[T] = bytemuck::try_cast_slice(self.bytes()).map_err(misaligned)?;
        if ours < theirs + output.len && theirs < ours + self.len {
            let copy = input.to_vec();
            return work(&copy, output.elements()?);
        }
        work(input, output.elements()?)
    }
}

fn misaligned(_: bytemuck::PodCastError) -> rondel_status::Status {
    status!(InvalidArgument, "the tensor's memory is not aligned for its type")
}

/// Shows `read` the bytes of a contiguous buffer. It must not call Python.
pub fn with_bytes<R>(object: &Bound<'_, PyAny>, read: impl FnOnce(&[u8]) -> R) -> PyResult<R> {
    let buffer = PyBuffer::<u8>::get(object)?;
    let bytes = buffer
        .as_slice_ptr()
        .ok_or_else(|| PyValueError::new_err("the array is not contiguous"))?;
    // SAFETY: the buffer is held, and so is the GIL. As with NumPy's own reads, no thread without
    // it may write meanwhile.
    Ok(read(unsafe { bytes.as_ref() }))
}
