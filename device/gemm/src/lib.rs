//! Matrix products of `f32` and `f64` on one thread, with the instruction set chosen at run time.
//!
//! ```
//! use rondel_gemm::{Matrix, MatrixMut, multiply};
//!
//! let (a, mut product) = ([1.0f32, 2.0, 3.0, 4.0], [0.0; 4]);
//! let a = Matrix::new(&a, 2, 2);
//! multiply(&mut MatrixMut::new(&mut product, 2, 2), a, a.transposed(), false);
//! assert_eq!(product, [5.0, 11.0, 11.0, 25.0]);
//! ```
//!
//! A [`Product`] does more for a neural network's layers: it reads a convolution's windows in
//! place, takes weights that were [`Packed`] once, and applies [`Step`]s while the sums are in
//! registers. A [`Stencil`] is the same for a depthwise convolution.
//!
//! A call allocates nothing and sets up next to nothing, so it suits small products too. To use
//! several threads, split the output by rows or by columns. Each element is summed in an order that
//! depends on the inner size alone, so neither that split, nor the form of an operand, nor the
//! choice among AVX-512, AVX2 and NEON changes a bit of it.

#[allow(unsafe_code)]
mod dispatch;
mod left;
#[allow(unsafe_code)]
mod matrix;
#[allow(unsafe_code)]
mod panel;
#[allow(unsafe_code)]
mod product;
#[allow(unsafe_code)]
mod stencil;
#[cfg(test)]
mod tests;
#[allow(unsafe_code)]
mod tile;
#[allow(unsafe_code)]
mod vector;

pub use left::Left;
pub use matrix::{Matrix, MatrixMut};
pub use panel::{PANEL_COLUMNS, Packed, Right};
pub use product::Product;
use rondel_simd::Simd;
pub use stencil::{Line, Slide, Stencil};
pub use tile::Step;

/// `f32` or `f64`.
pub trait Float: dispatch::Dispatch {}

impl Float for f32 {}
impl Float for f64 {}

/// Sets `output` to `a b`, or adds that to it. Panics unless the three sizes agree.
#[inline]
pub fn multiply<T: Float>(output: &mut MatrixMut<T>, a: Matrix<T>, b: Matrix<T>, accumulate: bool) {
    let product = Product { left: a.into(), right: Right::Matrix(b), steps: &[] };
    T::product(Simd::best(), &product, output, accumulate);
}
