//! A number on its way into a tensor of any type.

use std::fmt;

use rondel_status::{Result, Status, bail, status};
use rondel_tensor::{DType, bf16, f16};

/// Beyond this, a float no longer says which integer was written.
const EXACT_INTEGERS: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;

#[derive(Clone, Copy)]
pub(crate) enum Number {
    Integer(i128),
    Float(f64),
}

impl Number {
    /// Reads a number, or `true` or `false`, that is meant for a tensor of `dtype`.
    pub fn parse(text: &str, dtype: DType) -> Option<Self> {
        if !dtype.is_float()
            && let Ok(integer) = text.parse()
        {
            return Some(Self::Integer(integer));
        }
        // Going through `f64` would round twice.
        if dtype == DType::F32
            && let Ok(float) = text.parse::<f32>()
            && float.is_finite()
        {
            return Some(Self::Float(float.into()));
        }
        if let Ok(float) = text.parse::<f64>() {
            let overflows = float.is_infinite() && text.ends_with(|c: char| c.is_ascii_digit());
            return (!overflows).then_some(Self::Float(float));
        }
        let truth = ["false", "true"].iter().position(|word| text.eq_ignore_ascii_case(word))?;
        Some(Self::Integer(truth as i128))
    }

    /// Appends the bytes of an element of `dtype`. A float is rounded, but must stay finite, and an
    /// integer must be exact.
    pub fn append_to(self, bytes: &mut Vec<u8>, dtype: DType) -> Result<()> {
        macro_rules! integer {
            ($type:ty) => {{
                let integer = self.integer().and_then(|integer| <$type>::try_from(integer).ok());
                bytes.extend(integer.ok_or_else(|| self.misfit(dtype))?.to_ne_bytes())
            }};
        }
        macro_rules! float {
            ($rounded:expr) => {{
                let rounded = $rounded;
                if rounded.is_infinite() && self.float().is_finite() {
                    return Err(self.misfit(dtype));
                }
                bytes.extend(rounded.to_ne_bytes())
            }};
        }
        match dtype {
            DType::Bool => match self.integer() {
                Some(truth @ (0 | 1)) => bytes.push(truth as u8),
                _ => return Err(self.misfit(dtype)),
            },
            DType::I8 => integer!(i8),
            DType::I16 => integer!(i16),
            DType::I32 => integer!(i32),
            DType::I64 => integer!(i64),
            DType::U8 => integer!(u8),
            DType::U16 => integer!(u16),
            DType::U32 => integer!(u32),
            DType::U64 => integer!(u64),
            DType::F16 => float!(f16::from_f64(self.float())),
            DType::BF16 => float!(bf16::from_f64(self.float())),
            DType::F32 => float!(self.float() as f32),
            DType::F64 => float!(self.float()),
            _ => bail!(InvalidArgument, "expected a {dtype}, but found the number {self}"),
        }
        Ok(())
    }

    fn integer(self) -> Option<i128> {
        match self {
            Self::Integer(integer) => Some(integer),
            Self::Float(float) => {
                (float.fract() == 0.0 && float.abs() < EXACT_INTEGERS).then_some(float as i128)
            }
        }
    }

    fn float(self) -> f64 {
        match self {
            Self::Integer(integer) => integer as f64,
            Self::Float(float) => float,
        }
    }

    fn misfit(self, dtype: DType) -> Status {
        status!(InvalidArgument, "{self} does not fit {dtype}")
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(integer) => write!(f, "{integer}"),
            Self::Float(float) => write!(f, "{float:?}"),
        }
    }
}
