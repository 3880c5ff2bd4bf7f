//! Vector loops on slices, with the instruction set chosen at run time: AVX-512, AVX2, NEON or
//! none.
//!
//! ```
//! use rondel_simd::{ElementType, Function, Merge, Reducer, Simd, vectorize};
//!
//! // Your own loop, compiled once for each instruction set.
//! let mut values = vec![-1.0f32, 0.0, 1.0];
//! vectorize(#[inline(always)] || values.iter_mut().for_each(|x| *x = x.max(0.0)));
//!
//! // Ready-made loops.
//! let simd = Simd::best();
//! simd.map_in_place(Function::Exp, &mut values);
//! assert!((simd.sum(&values) - (2.0 + 1f32.exp())).abs() < 1e-6);
//!
//! // The mean of two ranks' slices, as a collective takes it.
//! let (mut mine, theirs) = ([1.0f32, 2.0], [3.0f32, 6.0]);
//! let mean = Reducer::new(ElementType::F32, Merge::Sum).divide_by(2);
//! mean.merge(bytemuck::cast_slice_mut(&mut mine), bytemuck::cast_slice(&theirs));
//! assert_eq!(mine, [2.0, 4.0]);
//! ```
//!
//! Every loop is plain Rust with a fixed order of operations, so all instruction sets give the same
//! bits. A test runs on each one present through [`Simd::available`]. Slices of unequal length are
//! the caller's bug, and panic.
#![forbid(unsafe_code)]

mod dispatch;
mod element;
mod horizontal;
pub mod math;
mod reducer;
#[cfg(test)]
mod tests;

pub use dispatch::{InstructionSet, Simd, vectorize};
pub use element::{Accumulator, Element, ElementType};
pub use half::{bf16, f16};
pub use math::Function;
pub use reducer::{Merge, Reducer};
