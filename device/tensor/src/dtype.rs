use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};
use rondel_status::{Status, status};

/// The type of a tensor's elements. It prints and parses as NumPy's names (`float32`).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum DType {
    Bool,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F16,
    BF16,
    F32,
    F64,
    /// A real and an imaginary `f32`.
    C64,
    /// A real and an imaginary `f64`.
    C128,
    /// Quantised integers. Tensors hold them, but only their own ops compute with them.
    QI8,
    QI16,
    QI32,
    QU8,
    QU16,
    /// Byte strings.
    String,
    /// A handle to mutable state, such as a variable.
    Resource,
    /// An immutable value of any Rust type, such as a list of tensors.
    Variant,
    /// A type that TensorFlow knows by this number. Graphs may mention it, but no tensor
    /// holds it.
    Foreign(u8),
}

/// Each type with its name and TensorFlow's number for it.
const TYPES: [(DType, &str, u8); 23] = [
    (DType::F32, "float32", 1),
    (DType::F64, "float64", 2),
    (DType::I32, "int32", 3),
    (DType::U8, "uint8", 4),
    (DType::I16, "int16", 5),
    (DType::I8, "int8", 6),
    (DType::String, "string", 7),
    (DType::C64, "complex64", 8),
    (DType::I64, "int64", 9),
    (DType::Bool, "bool", 10),
    (DType::QI8, "qint8", 11),
    (DType::QU8, "quint8", 12),
    (DType::QI32, "qint32", 13),
    (DType::BF16, "bfloat16", 14),
    (DType::QI16, "qint16", 15),
    (DType::QU16, "quint16", 16),
    (DType::U16, "uint16", 17),
    (DType::C128, "complex128", 18),
    (DType::F16, "float16", 19),
    (DType::Resource, "resource", 20),
    (DType::Variant, "variant", 21),
    (DType::U32, "uint32", 22),
    (DType::U64, "uint64", 23),
];

impl DType {
    /// The bytes in one element, for numbers and booleans.
    #[inline]
    pub const fn size(self) -> Option<usize> {
        match self {
            Self::Bool | Self::I8 | Self::U8 | Self::QI8 | Self::QU8 => Some(1),
            Self::I16 | Self::U16 | Self::F16 | Self::BF16 | Self::QI16 | Self::QU16 => Some(2),
            Self::I32 | Self::U32 | Self::F32 | Self::QI32 => Some(4),
            Self::I64 | Self::U64 | Self::F64 | Self::C64 => Some(8),
            Self::C128 => Some(16),
            Self::String | Self::Resource | Self::Variant | Self::Foreign(_) => None,
        }
    }

    /// Whether this is one of the four floating-point types.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// Whether this is a signed or unsigned integer type.
    pub const fn is_integer(self) -> bool {
        use DType::*;
        matches!(self, I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64)
    }

    /// Whether this is one of the two complex types.
    pub const fn is_complex(self) -> bool {
        matches!(self, Self::C64 | Self::C128)
    }

    /// The type that an element is stored as: that of a complex number's two parts, or a quantised
    /// number's integer. For any other, it is the type itself.
    pub const fn part(self) -> Self {
        match self {
            Self::C64 => Self::F32,
            Self::C128 => Self::F64,
            Self::QI8 => Self::I8,
            Self::QI16 => Self::I16,
            Self::QI32 => Self::I32,
            Self::QU8 => Self::U8,
            Self::QU16 => Self::U16,
            _ => self,
        }
    }

    /// The type with this number in TensorFlow's `DataType`. A reference type gives the type that
    /// it refers to.
    pub fn from_number(number: i32) -> Self {
        let base = if (101..200).contains(&number) { number - 100 } else { number };
        let base = u8::try_from(base).unwrap_or(0);
        TYPES.iter().find(|row| row.2 == base).map_or(Self::Foreign(base), |row| row.0)
    }

    /// The type's number in TensorFlow's `DataType`.
    pub fn number(self) -> i32 {
        match self {
            Self::Foreign(number) => number.into(),
            _ => TYPES.iter().find(|row| row.0 == self).map_or(0, |row| row.2.into()),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match TYPES.iter().find(|row| row.0 == *self) {
            Some(row) => f.pad(row.1),
            None => write!(f, "TensorFlow's type {}", self.number()),
        }
    }
}

impl FromStr for DType {
    type Err = Status;

    fn from_str(name: &str) -> Result<Self, Status> {
        let row = TYPES.iter().find(|row| row.1 == name);
        row.map(|row| row.0)
            .ok_or_else(|| status!(InvalidArgument, "no element type is called {name:?}"))
    }
}

/// A Rust type that tensors store as plain bytes: `bool`, the integers and the floats. It is
/// sealed.
pub trait Element:
    bytemuck::CheckedBitPattern
    + bytemuck::NoUninit
    + Default
    + PartialOrd
    + fmt::Debug
    + fmt::Display
    + Send
    + Sync
    + sealed::Sealed
{
    /// The element type that stands for `Self`.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(bool => Bool, i8 => I8, i16 => I16, i32 => I32, i64 => I64, u8 => U8, u16 => U16, u32 => U32, u64 => U64);
elements!(f16 => F16, bf16 => BF16, f32 => F32, f64 => F64);

/// Evaluates an expression with a type alias bound to the [`Element`] of a [`DType`], or else a
/// fallback.
///
/// ```
/// use rondel_tensor::{DType, with_element};
///
/// assert_eq!(with_element!(DType::I16, T => size_of::<T>(), _ => 0), 2);
/// ```
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr, _ => $fallback:expr $(,)?) => {
        $crate::with_element!(@match $dtype, $T, $body, $fallback;
            Bool bool, I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64,
            F16 $crate::f16, BF16 $crate::bf16, F32 f32, F64 f64)
    };
    (@match $dtype:expr, $T:ident, $body:expr, $fallback:expr; $($variant:ident $type:ty),*) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $T = $type;
                $body
            })*
            _ => $fallback,
        }
    };
}
