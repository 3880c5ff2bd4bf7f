//! The few operations that the kernels need of a vector register, for each instruction set.

use std::ops::{Add, Mul};

/// A register of `LANES` numbers.
///
/// Every method requires the instruction set of its type. Pointers need not be aligned to the
/// vector, and must be valid for `LANES` elements, or for `count` where one is given, which must be
/// at most `LANES`.
pub(crate) trait Vector: Copy {
    type Lane: Copy + Default;
    const LANES: usize;
    /// The vectors in a row of a panel: 4 with 32 registers, and 2 with 16.
    const WIDEST: usize;
    /// The columns of a panel.
    const PANEL: usize = Self::WIDEST * Self::LANES;

    /// Runs `work`, which must be inlined, with the instruction set. It is out of line, so that a
    /// loop has the registers to itself.
    unsafe fn enter(work: impl FnOnce());
    unsafe fn splat(value: Self::Lane) -> Self;
    unsafe fn load(from: *const Self::Lane) -> Self;
    /// The other lanes are zero.
    unsafe fn load_first(from: *const Self::Lane, count: usize) -> Self;
    unsafe fn store(self, to: *mut Self::Lane);
    unsafe fn store_first(self, to: *mut Self::Lane, count: usize);
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn mul(self, other: Self) -> Self;
    /// A NaN stays.
    unsafe fn clamp(self, least: Self, most: Self) -> Self;
    /// `self * factor + term`.
    unsafe fn mul_add(self, factor: Self, term: Self) -> Self;
    /// A lane of each in turn.
    unsafe fn interleave(self, other: Self) -> [Self; 2];
}

/// A number whose multiply-add is fused wherever every processor of the target can do that.
pub(crate) trait Scalar:
    Copy + Default + PartialOrd + Add<Output = Self> + Mul<Output = Self>
{
    fn multiply_add(self, factor: Self, term: Self) -> Self;
}

macro_rules! scalars {
    ($($type:ty),*) => {$(
        impl Scalar for $type {
            #[inline(always)]
            fn multiply_add(self, factor: Self, term: Self) -> Self {
                if cfg!(target_arch = "aarch64") { self.mul_add(factor, term) } else { self * factor + term }
            }
        }
    )*};
}

scalars!(f32, f64);

/// Arrays of 16 bytes, which the compiler keeps in the registers that the target always has: NEON's
/// or SSE2's.
impl<T: Scalar, const N: usize> Vector for [T; N] {
    type Lane = T;
    const LANES: usize = N;
    const WIDEST: usize = if cfg!(target_arch = "aarch64") { 4 } else { 2 };

    #[inline(never)]
    unsafe fn enter(work: impl FnOnce()) {
        work();
    }

    #[inline(always)]
    unsafe fn splat(value: T) -> Self {
        [value; N]
    }

    #[inline(always)]
    unsafe fn load(from: *const T) -> Self {
        // SAFETY: the caller vouches for `N` elements.
        unsafe { from.cast::<Self>().read() }
    }

    #[inline(always)]
    unsafe fn load_first(from: *const T, count: usize) -> Self {
        if count == N {
            // SAFETY: the caller vouches for that many elements.
            return unsafe { Self::load(from) };
        }
        std::array::from_fn(|lane| {
            // SAFETY: the caller vouches for `count` elements.
            if lane < count { unsafe { *from.add(lane) } } else { T::default() }
        })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut T) {
        // SAFETY: the caller vouches for `N` elements.
        unsafe { to.cast::<Self>().write(self) }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut T, count: usize) {
        // SAFETY: the caller vouches for `count` elements.
        (0..N)
            .filter(|&lane| lane < count)
            .for_each(|lane| unsafe { to.add(lane).write(self[lane]) });
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        std::array::from_fn(|lane| self[lane] + other[lane])
    }

    #[inline(always)]
    unsafe fn mul(self, other: Self) -> Self {
        std::array::from_fn(|lane| self[lane] * other[lane])
    }

    #[inline(always)]
    unsafe fn clamp(self, least: Self, most: Self) -> Self {
        std::array::from_fn(|lane| {
            let raised = if self[lane] < least[lane] { least[lane] } else { self[lane] };
            if raised > most[lane] { most[lane] } else { raised }
        })
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, term: Self) -> Self {
        std::array::from_fn(|lane| self[lane].multiply_add(factor[lane], term[lane]))
    }

    #[inline(always)]
    unsafe fn interleave(self, other: Self) -> [Self; 2] {
        [0, N / 2].map(|half| std::array::from_fn(|lane| [self, other][lane % 2][half + lane / 2]))
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::Vector;

    #[inline(never)]
    #[target_feature(enable = "avx512f")]
    fn with_avx512(work: impl FnOnce()) {
        work();
    }

    #[inline(never)]
    #[target_feature(enable = "avx2,fma")]
    fn with_avx2(work: impl FnOnce()) {
        work();
    }

    macro_rules! vector {
        (
            $type:ty, $lane:ty, $enter:ident, $widest:literal, $splat:ident, $load:ident, $store:ident,
            $add:ident, $mul:ident, $max:ident, $min:ident, $mul_add:ident,
            |$from:ident, $to:ident, $count:ident, $a:ident, $b:ident| $load_first:expr, $store_first:expr, $interleave:expr
        ) => {
            #[allow(unsafe_op_in_unsafe_fn)] // Each body is an intrinsic that requires just what the method does.
            impl Vector for $type {
                type Lane = $lane;
                const LANES: usize = size_of::<Self>() / size_of::<$lane>();
                const WIDEST: usize = $widest;

                #[inline(always)]
                unsafe fn enter(work: impl FnOnce()) {
                    $enter(work);
                }

                #[inline(always)]
                unsafe fn splat(value: $lane) -> Self {
                    $splat(value)
                }

                #[inline(always)]
                unsafe fn load(from: *const $lane) -> Self {
                    $load(from)
                }

                #[inline(always)]
                unsafe fn load_first($from: *const $lane, $count: usize) -> Self {
                    $load_first
                }

                #[inline(always)]
                unsafe fn store(self, to: *mut $lane) {
                    $store(to, self)
                }

                #[inline(always)]
                unsafe fn store_first(self, $to: *mut $lane, $count: usize) {
                    let $a = self;
                    $store_first
                }

                #[inline(always)]
                unsafe fn add(self, other: Self) -> Self {
                    $add(self, other)
                }

                #[inline(always)]
                unsafe fn mul(self, other: Self) -> Self {
                    $mul(self, other)
                }

                #[inline(always)]
                unsafe fn clamp(self, least: Self, most: Self) -> Self {
                    // Both give their second operand if it is a NaN.
                    $min(most, $max(least, self))
                }

                #[inline(always)]
                unsafe fn mul_add(self, factor: Self, term: Self) -> Self {
                    $mul_add(self, factor, term)
                }

                #[inline(always)]
                unsafe fn interleave(self, $b: Self) -> [Self; 2] {
                    let $a = self;
                    $interleave
                }
            }
        };
    }

    vector! {
        __m512, f32, with_avx512, 4, _mm512_set1_ps, _mm512_loadu_ps, _mm512_storeu_ps,
        _mm512_add_ps, _mm512_mul_ps, _mm512_max_ps, _mm512_min_ps, _mm512_fmadd_ps,
        |from, to, count, a, b|
        _mm512_maskz_loadu_ps(((1u32 << count) - 1) as u16, from),
        _mm512_mask_storeu_ps(to, ((1u32 << count) - 1) as u16, a),
        {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [_mm512_permutex2var_ps(a, low, b), _mm512_permutex2var_ps(a, high, b)]
        }
    }

    vector! {
        __m512d, f64, with_avx512, 4, _mm512_set1_pd, _mm512_loadu_pd, _mm512_storeu_pd,
        _mm512_add_pd, _mm512_mul_pd, _mm512_max_pd, _mm512_min_pd, _mm512_fmadd_pd,
        |from, to, count, a, b|
        _mm512_maskz_loadu_pd(((1u32 << count) - 1) as u8, from),
        _mm512_mask_storeu_pd(to, ((1u32 << count) - 1) as u8, a),
        {
            let low = _mm512_setr_epi64(0, 8, 1, 9, 2, 10, 3, 11);
            let high = _mm512_add_epi64(low, _mm512_set1_epi64(4));
            [_mm512_permutex2var_pd(a, low, b), _mm512_permutex2var_pd(a, high, b)]
        }
    }

    /// An AVX2 mask of the first `count` of eight words.
    #[inline(always)]
    unsafe fn words(count: usize) -> __m256i {
        // SAFETY: the caller has AVX2.
        unsafe {
            _mm256_cmpgt_epi32(
                _mm256_set1_epi32(count as i32),
                _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7),
            )
        }
    }

    vector! {
        __m256, f32, with_avx2, 2, _mm256_set1_ps, _mm256_loadu_ps, _mm256_storeu_ps,
        _mm256_add_ps, _mm256_mul_ps, _mm256_max_ps, _mm256_min_ps, _mm256_fmadd_ps,
        |from, to, count, a, b|
        _mm256_maskload_ps(from, words(count)),
        _mm256_maskstore_ps(to, words(count), a),
        {
            let low = _mm256_unpacklo_ps(a, b);
            let high = _mm256_unpackhi_ps(a, b);
            [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
        }
    }

    vector! {
        __m256d, f64, with_avx2, 2, _mm256_set1_pd, _mm256_loadu_pd, _mm256_storeu_pd,
        _mm256_add_pd, _mm256_mul_pd, _mm256_max_pd, _mm256_min_pd, _mm256_fmadd_pd,
        |from, to, count, a, b|
        _mm256_maskload_pd(from, words(2 * count)),
        _mm256_maskstore_pd(to, words(2 * count), a),
        {
            let low = _mm256_unpacklo_pd(a, b);
            let high = _mm256_unpackhi_pd(a, b);
            [_mm256_permute2f128_pd::<0x20>(low, high), _mm256_permute2f128_pd::<0x31>(low, high)]
        }
    }
}
