//! The choice of a vector type for a number and an instruction set.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m256, __m256d, __m512, __m512d};

use rondel_simd::Simd;

use crate::{Matrix, MatrixMut, Product, Stencil, panel, product, stencil};

/// Seals [`Float`](crate::Float), and has the kernels compiled once, in this crate.
pub trait Dispatch: Copy {
    fn product(simd: Simd, product: &Product<Self>, output: &mut MatrixMut<Self>, accumulate: bool);
    fn stencil(simd: Simd, stencil: &Stencil<Self>, output: &mut MatrixMut<Self>);
    fn pack(simd: Simd, matrix: Matrix<Self>, packed: &mut [Self]);
}

/// Calls a kernel, which requires nothing but its vector's instruction set.
macro_rules! call {
    ($simd:expr, [$baseline:ty, $avx2:ty, $avx512:ty], $module:ident::$kernel:ident $arguments:tt) => {
        // SAFETY: a `Simd` proves that the processor has its instruction set, and arrays need none.
        unsafe {
            match $simd.instruction_set() {
                #[cfg(target_arch = "x86_64")]
                rondel_simd::InstructionSet::Avx512 => $module::$kernel::<$avx512> $arguments,
                #[cfg(target_arch = "x86_64")]
                rondel_simd::InstructionSet::Avx2 => $module::$kernel::<$avx2> $arguments,
                _ => $module::$kernel::<$baseline> $arguments,
            }
        }
    };
}

macro_rules! dispatch {
    ($($type:ty: $vectors:tt)*) => {$(
        impl Dispatch for $type {
            fn product(simd: Simd, product: &Product<Self>, output: &mut MatrixMut<Self>, accumulate: bool) {
                call!(simd, $vectors, product::compute(product, output, accumulate));
            }

            fn stencil(simd: Simd, stencil: &Stencil<Self>, output: &mut MatrixMut<Self>) {
                call!(simd, $vectors, stencil::compute(stencil, output));
            }

            fn pack(simd: Simd, matrix: Matrix<Self>, packed: &mut [Self]) {
                call!(simd, $vectors, panel::pack(matrix, packed));
            }
        }
    )*};
}

dispatch! {
    f32: [[f32; 4], __m256, __m512]
    f64: [[f64; 2], __m256d, __m512d]
}
