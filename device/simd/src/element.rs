//! The element types, and branch-free scalar arithmetic on them that the compiler can vectorise.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};

use crate::Simd;

mod sealed {
    pub trait Sealed {}
}

/// A number that the loops of this crate work on.
pub trait Element: Pod + Send + Sync + sealed::Sealed {
    /// This type as a value.
    const TYPE: ElementType;
    /// The type that sums are kept in: `f32` for `f16` and `bf16`, otherwise the type itself.
    type Wide: Accumulator;

    /// Converts exactly. Unlike `half`'s conversions, it vectorises.
    fn widen(self) -> Self::Wide;

    /// Rounds to nearest, ties to even.
    fn narrow(wide: Self::Wide) -> Self;
}

/// An [`Element`] that is its own accumulator. Integers wrap around.
pub trait Accumulator: Element<Wide = Self> {
    /// The identity of [`plus`](Self::plus).
    const ZERO: Self;
    /// The identity of [`greater`](Self::greater).
    const LEAST: Self;
    /// The identity of [`lesser`](Self::lesser).
    const GREATEST: Self;

    /// The sum.
    fn plus(self, other: Self) -> Self;
    /// The product.
    fn times(self, other: Self) -> Self;
    /// The minimum. A NaN wins, and -0 is below +0.
    fn lesser(self, other: Self) -> Self;
    /// The maximum. A NaN wins, and +0 is above -0.
    fn greater(self, other: Self) -> Self;
    /// The quotient by a positive count; integers round towards zero.
    fn over(self, count: u32) -> Self;
    /// Replaces any NaN by the standard one. Processors differ in which payload an operation keeps.
    fn canonical(self) -> Self;
}

macro_rules! element_types {
    ($($variant:ident $ty:ident)*) => {
        /// An [`Element`] type as a value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ElementType {
            $(#[doc = concat!("`", stringify!($ty), "`")] $variant,)*
        }

        impl ElementType {
            /// Every type. A type's index is its value as an integer.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The size of one element in bytes.
            #[inline]
            pub fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$ty>(),)*
                }
            }

            /// The name in Rust.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($ty),)*
                }
            }
        }

        $(impl sealed::Sealed for $ty {})*
    };
}

element_types!(U8 u8 U16 u16 U32 u32 U64 u64 I8 i8 I16 i16 I32 i32 I64 i64 F16 f16 Bf16 bf16 F32 f32 F64 f64);

macro_rules! native {
    ($variant:ident $ty:ident) => {
        impl Element for $ty {
            const TYPE: ElementType = ElementType::$variant;
            type Wide = Self;

            #[inline(always)]
            fn widen(self) -> Self {
                self
            }

            #[inline(always)]
            fn narrow(wide: Self) -> Self {
                wide
            }
        }
    };
}

macro_rules! integers {
    ($($variant:ident $ty:ident $widest:ident,)*) => {$(
        native!($variant $ty);

        impl Accumulator for $ty {
            const ZERO: Self = 0;
            const LEAST: Self = Self::MIN;
            const GREATEST: Self = Self::MAX;

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }

            #[inline(always)]
            fn lesser(self, other: Self) -> Self {
                self.min(other)
            }

            #[inline(always)]
            fn greater(self, other: Self) -> Self {
                self.max(other)
            }

            #[inline(always)]
            fn over(self, count: u32) -> Self {
                (self as $widest / $widest::from(count)) as Self
            }

            #[inline(always)]
            fn canonical(self) -> Self {
                self
            }
        }
    )*};
}

integers!(U8 u8 u64, U16 u16 u64, U32 u32 u64, U64 u64 u64, I8 i8 i64, I16 i16 i64, I32 i32 i64, I64 i64 i64,);

#[cfg(target_pointer_width = "64")]
integers!(U64 usize u64, I64 isize i64,);
#[cfg(target_pointer_width = "32")]
integers!(U32 usize u64, I32 isize i64,);
impl sealed::Sealed for usize {}
impl sealed::Sealed for isize {}

macro_rules! floats {
    ($($variant:ident $ty:ident,)*) => {$(
        native!($variant $ty);

        impl Accumulator for $ty {
            const ZERO: Self = 0.0;
            const LEAST: Self = Self::NEG_INFINITY;
            const GREATEST: Self = Self::INFINITY;

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self + other
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self * other
            }

            #[inline(always)]
            fn lesser(self, other: Self) -> Self {
                // The two selections differ only for a NaN or for zeros of both signs. A NaN's bits
                // and a minus sign both survive the `or`.
                let a = if self < other { self } else { other };
                let b = if other < self { other } else { self };
                Self::from_bits(a.to_bits() | b.to_bits())
            }

            #[inline(always)]
            fn greater(self, other: Self) -> Self {
                -(-self).lesser(-other)
            }

            #[inline(always)]
            fn over(self, count: u32) -> Self {
                self / count as Self
            }

            #[inline(always)]
            fn canonical(self) -> Self {
                // Selecting between integers keeps the optimiser from treating all NaNs as one.
                Self::from_bits(if self.is_nan() { Self::NAN.to_bits() } else { self.to_bits() })
            }
        }
    )*};
}

floats!(F32 f32, F64 f64,);

impl Element for bf16 {
    const TYPE: ElementType = ElementType::Bf16;
    type Wide = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn narrow(wide: f32) -> Self {
        let bits = wide.to_bits();
        let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
        Self::from_bits((if wide.is_nan() { bits | 0x40_0000 } else { rounded } >> 16) as u16)
    }
}

/// The difference of the two exponent biases, in place in an f32.
const REBIAS: u32 = (127 - 15) << 23;
/// The smallest normal f16, as an f32.
const F16_MIN_NORMAL: u32 = REBIAS + (1 << 23);

impl Element for f16 {
    const TYPE: ElementType = ElementType::F16;
    type Wide = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        let bits = u32::from(self.to_bits());
        let magnitude = bits & 0x7fff;
        let normal = (magnitude << 13) + if magnitude >= 0x7c00 { 2 * REBIAS } else { REBIAS };
        let subnormal = (magnitude as i32 as f32 / (1 << 24) as f32).to_bits();
        f32::from_bits(if magnitude < 0x400 { subnormal } else { normal } | (bits & 0x8000) << 16)
    }

    #[inline(always)]
    fn narrow(wide: f32) -> Self {
        let magnitude = wide.abs().to_bits();
        // An f32 between 0.5 and 1 has the spacing of f16's subnormals, so the addition does the
        // rounding.
        let subnormal = (wide.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
        let normal = (magnitude.wrapping_sub(REBIAS).wrapping_add(0xfff + (magnitude >> 13 & 1))
            >> 13)
            .min(0x7c00);
        let number = if magnitude < F16_MIN_NORMAL { subnormal } else { normal };
        Self::from_bits(
            (if wide.is_nan() { 0x7e00 } else { number } | wide.to_bits() >> 16 & 0x8000) as u16,
        )
    }
}

impl Simd {
    /// Converts `f16` or `bf16` to `f32`.
    pub fn widen<T: Element>(self, input: &[T], output: &mut [T::Wide]) {
        self.each(input, output, T::widen);
    }

    /// Rounds `f32` to `f16` or `bf16`.
    pub fn narrow<T: Element>(self, input: &[T::Wide], output: &mut [T]) {
        self.each(input, output, T::narrow);
    }

    #[inline(always)]
    pub(crate) fn each<A: Copy, B>(self, input: &[A], output: &mut [B], f: impl Fn(A) -> B) {
        assert_eq!(input.len(), output.len());
        self.run(
            #[inline(always)]
            move || {
                for (y, &x) in output.iter_mut().zip(input) {
                    *y = f(x);
                }
            },
        );
    }

    #[inline(always)]
    pub(crate) fn each_in_place<T: Copy>(self, values: &mut [T], f: impl Fn(T) -> T) {
        self.run(
            #[inline(always)]
            move || {
                for x in values {
                    *x = f(*x);
                }
            },
        );
    }
}

/// For code that moves bytes, and so is not generic. Slices must be aligned for their types.
impl ElementType {
    /// Whether it is `f16` or `bf16`, whose sums are kept in `f32`.
    #[inline]
    pub fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16)
    }

    /// Converts halves of this type to `f32`. It panics for any other type.
    pub fn widen(self, halves: &[u8], wide: &mut [u8]) {
        let wide = cast_slice_mut(wide);
        match self {
            Self::F16 => Simd::best().widen::<f16>(cast_slice(halves), wide),
            Self::Bf16 => Simd::best().widen::<bf16>(cast_slice(halves), wide),
            _ => panic!("{self:?} is no half"),
        }
    }

    /// The inverse of [`widen`](Self::widen).
    pub fn narrow(self, wide: &[u8], halves: &mut [u8]) {
        let wide = cast_slice(wide);
        match self {
            Self::F16 => Simd::best().narrow::<f16>(wide, cast_slice_mut(halves)),
            Self::Bf16 => Simd::best().narrow::<bf16>(wide, cast_slice_mut(halves)),
            _ => panic!("{self:?} is no half"),
        }
    }
}
