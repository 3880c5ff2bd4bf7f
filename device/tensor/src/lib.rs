//! Dense, row-major tensors that are cheap to clone and safe to overwrite.
//!
//! ```
//! use rondel_tensor::{DType, Tensor};
//!
//! let a = Tensor::from_slice([2, 3], &[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
//! let mut b = a.clone(); // Shares the buffer...
//! b.as_mut_slice::<f32>()?[0] = 9.0; // ...until one of them is written.
//!
//! assert_eq!((a.dtype(), a.dims()), (DType::F32, &[2, 3][..]));
//! assert_eq!(a.as_slice::<f32>()?[0], 1.0);
//! assert_eq!(b.to_string(), "float32[2,3] [[9 2 3] [4 5 6]]");
//! # Ok::<(), rondel_status::Status>(())
//! ```
#![forbid(unsafe_code)]

mod allocator;
mod display;
mod dtype;
mod shape;
mod storage;
mod tensor;
#[cfg(test)]
mod tests;

pub use allocator::{Allocator, AllocatorStats, Block, HostAllocator, MemoryBudget};
pub use dtype::{DType, Element};
pub use half::{bf16, f16};
pub use shape::{PartialShape, Shape};
pub use storage::{ByteString, DeviceBuffer};
pub use tensor::Tensor;
