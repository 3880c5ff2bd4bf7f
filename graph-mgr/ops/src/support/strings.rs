//! Making tensors of strings. Those live outside the device's allocator, so they have limits of
//! their own.

use rondel_tensor::ByteString;

use super::copy::MAX_STRINGS;
use super::prelude::*;

/// The most bytes of text that one op makes.
pub const MAX_TEXT_BYTES: usize = 1 << 30;

/// The strings of a tensor that is being made.
#[derive(Debug, Default)]
pub struct Strings {
    strings: Vec<ByteString>,
    bytes: usize,
}

impl Strings {
    /// Fails unless `count` more strings, of `bytes` in all, are within the limits.
    pub fn check_room(&self, count: usize, bytes: usize) -> Result<()> {
        ensure!(
            count <= MAX_STRINGS - self.strings.len(),
            ResourceExhausted,
            "the result exceeds the limit of {MAX_STRINGS} strings"
        );
        ensure!(
            bytes <= self.room(),
            ResourceExhausted,
            "the result exceeds the limit of {MAX_TEXT_BYTES} bytes of text"
        );
        Ok(())
    }

    /// The bytes that may still be added.
    pub fn room(&self) -> usize {
        MAX_TEXT_BYTES - self.bytes
    }

    /// Adds a string.
    #[inline]
    pub fn push(&mut self, string: impl AsRef<[u8]>) -> Result<()> {
        let string = string.as_ref();
        self.check_room(1, string.len())?;
        self.bytes += string.len();
        self.strings.push(string.into());
        Ok(())
    }

    /// Adds a string without copying it.
    #[inline]
    pub fn push_shared(&mut self, string: ByteString) -> Result<()> {
        self.check_room(1, string.len())?;
        self.bytes += string.len();
        self.strings.push(string);
        Ok(())
    }

    /// Adds the string that `parts` make, with `separator` between them.
    pub fn push_joined<S: AsRef<[u8]>>(&mut self, parts: &[S], separator: &[u8]) -> Result<()> {
        let len = parts.iter().map(|part| part.as_ref().len() + separator.len()).sum();
        self.check_room(1, len)?;
        let mut joined = Vec::with_capacity(len);
        for (index, part) in parts.iter().enumerate() {
            joined.extend_from_slice(if index > 0 { separator } else { b"" });
            joined.extend_from_slice(part.as_ref());
        }
        self.push(joined)
    }

    /// The number of strings so far.
    pub fn count(&self) -> usize {
        self.strings.len()
    }

    /// The tensor, which they must fill.
    pub fn into_tensor(self, shape: impl Into<Shape>) -> Result<Tensor> {
        Tensor::from_strings(shape, self.strings)
    }

    /// A tensor of one dimension.
    pub fn into_vector(self) -> Result<Tensor> {
        Tensor::from_strings([self.strings.len()], self.strings)
    }
}

/// A tensor like `input`, in which `convert` has written each string anew.
pub fn map(
    input: &Tensor,
    mut convert: impl FnMut(&[u8], &mut Vec<u8>) -> Result<()>,
) -> Result<Tensor> {
    let mut strings = Strings::default();
    let mut converted = Vec::new();
    for string in input.as_strings()? {
        converted.clear();
        convert(string, &mut converted)?;
        strings.push(&converted)?;
    }
    strings.into_tensor(input.shape())
}

/// The only string of a tensor.
pub fn scalar(tensor: &Tensor) -> Result<&[u8]> {
    let [text] = tensor.as_strings()? else {
        bail!(InvalidArgument, "expected one string, not {}", tensor.shape())
    };
    Ok(text)
}

/// A string as an error shows it: quoted, and cut short.
pub fn quoted(string: &[u8]) -> String {
    const SHOWN: usize = 60;
    let more = if string.len() > SHOWN { "..." } else { "" };
    format!("{:?}{more}", String::from_utf8_lossy(&string[..string.len().min(SHOWN)]))
}

/// Reads a number as TensorFlow does, which allows spaces around it, and a float in hexadecimal.
pub fn parse<T: Parsed>(text: &[u8]) -> Option<T> {
    T::parse(str::from_utf8(text).ok()?.trim_matches([' ', '\t', '\n', '\x0b', '\x0c', '\r']))
}

/// A number that [`parse`] reads.
pub trait Parsed: rondel_tensor::Element {
    #[doc(hidden)]
    fn parse(text: &str) -> Option<Self>;
}

macro_rules! parsed {
    ($($type:ty)*; $($float:ty)*) => {
        $(impl Parsed for $type {
            fn parse(text: &str) -> Option<Self> {
                text.parse().ok()
            }
        })*
        $(impl Parsed for $float {
            fn parse(text: &str) -> Option<Self> {
                text.parse().ok().or_else(|| {
                    let (sign, digits) =
                        text.strip_prefix('-').map_or((1.0, text), |it| (-1.0, it));
                    let digits = digits.strip_prefix("0x").or(digits.strip_prefix("0X"))?;
                    Some(sign * <$float as num_traits::Num>::from_str_radix(digits, 16).ok()?)
                })
            }
        })*
    };
}

parsed!(i32 i64 u32 u64; f32 f64);
