//! Protobuf's binary encoding, without a schema. Reading borrows and never allocates.

use rondel_status::{Result, Status, status};

use crate::schema::entry;

// The low three bits of a field's key say how its value is encoded.
const VARINT: u64 = 0;
const FIXED64: u64 = 1;
const LENGTH_DELIMITED: u64 = 2;
const FIXED32: u64 = 5;

/// The value of one occurrence of a field.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Value<'a> {
    Varint(u64),
    Fixed32(u32),
    Fixed64(u64),
    Bytes(&'a [u8]),
}

/// How a number is encoded.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Number {
    Varint,
    Fixed32,
    Fixed64,
}

#[cold]
pub(crate) fn damaged(why: &str) -> Status {
    status!(DataLoss, "the data is truncated or damaged: {why}")
}

#[inline(always)]
pub(crate) fn read_varint(bytes: &mut &[u8]) -> Result<u64> {
    if let [byte @ 0..0x80, rest @ ..] = *bytes {
        *bytes = rest;
        return Ok((*byte).into());
    }
    let mut value = 0;
    for (index, &byte) in bytes.iter().take(10).enumerate() {
        value |= u64::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            *bytes = &bytes[index + 1..];
            return Ok(value);
        }
    }
    Err(damaged("a number does not end"))
}

#[inline]
pub(crate) fn read_bytes<'a>(bytes: &mut &'a [u8], len: u64) -> Result<&'a [u8]> {
    let taken = usize::try_from(len).ok().and_then(|len| bytes.split_off(..len));
    taken.ok_or_else(|| damaged("a field runs past the end"))
}

#[inline]
fn read_number(bytes: &mut &[u8], encoding: Number) -> Result<u64> {
    let len = match encoding {
        Number::Varint => return read_varint(bytes),
        Number::Fixed32 => 4,
        Number::Fixed64 => 8,
    };
    let mut word = [0; 8];
    word[..len].copy_from_slice(read_bytes(bytes, len as u64)?);
    Ok(u64::from_le_bytes(word))
}

#[inline(always)] // Examples are mostly tiny fields, whose results should stay in registers.
fn read_field<'a>(bytes: &mut &'a [u8]) -> Result<(u32, Value<'a>)> {
    let key = read_varint(bytes)?;
    let number = u32::try_from(key >> 3).ok().filter(|&number| number > 0);
    let value = match key & 7 {
        VARINT => Value::Varint(read_varint(bytes)?),
        FIXED64 => Value::Fixed64(read_number(bytes, Number::Fixed64)?),
        LENGTH_DELIMITED => {
            Value::Bytes(read_varint(bytes).and_then(|len| read_bytes(bytes, len))?)
        }
        FIXED32 => Value::Fixed32(read_number(bytes, Number::Fixed32)? as u32),
        _ => return Err(damaged("a field has an unknown encoding")),
    };
    Ok((number.ok_or_else(|| damaged("a field has no number"))?, value))
}

/// The fields of a message with their numbers. It ends after an error.
#[inline]
pub fn fields(mut bytes: &[u8]) -> impl Iterator<Item = Result<(u32, Value<'_>)>> {
    std::iter::from_fn(
        #[inline(always)]
        move || {
            if bytes.is_empty() {
                return None;
            }
            Some(read_field(&mut bytes).inspect_err(|_| bytes = &[]))
        },
    )
}

/// Every occurrence of a string or message field.
#[inline]
pub fn repeated(bytes: &[u8], number: u32) -> impl Iterator<Item = Result<&[u8]>> {
    fields(bytes).filter_map(move |field| match field {
        Ok((found, value)) => (found == number).then(|| value.bytes()),
        Err(error) => Some(Err(error)),
    })
}

/// A string or message field. Of several occurrences, the last counts.
pub fn optional(message: &[u8], number: u32) -> Result<Option<&[u8]>> {
    let mut last = None;
    for found in repeated(message, number) {
        last = Some(found?);
    }
    Ok(last)
}

/// A string or message field, which is empty if it is missing.
pub fn bytes(message: &[u8], number: u32) -> Result<&[u8]> {
    Ok(optional(message, number)?.unwrap_or_default())
}

/// A text field, which is empty if it is missing.
pub(crate) fn text(message: &[u8], number: u32) -> Result<&str> {
    Value::Bytes(bytes(message, number)?).text()
}

/// An integer field, which is zero if it is missing.
pub(crate) fn int(message: &[u8], number: u32) -> Result<i64> {
    let mut last = 0;
    for field in fields(message) {
        let (found, value) = field?;
        if found == number {
            last = value.int()?;
        }
    }
    Ok(last)
}

/// The key and the value of an entry of a map.
pub(crate) fn entry(message: &[u8]) -> Result<(&str, &[u8])> {
    Ok((text(message, entry::KEY)?, bytes(message, entry::VALUE)?))
}

impl<'a> Value<'a> {
    /// A string or a message.
    #[inline]
    pub fn bytes(self) -> Result<&'a [u8]> {
        if let Self::Bytes(bytes) = self {
            Ok(bytes)
        } else {
            Err(damaged("a field holds a number in place of bytes"))
        }
    }

    /// A string that must be UTF-8.
    pub fn text(self) -> Result<&'a str> {
        str::from_utf8(self.bytes()?).map_err(|_| damaged("a name is not UTF-8"))
    }

    /// An integer.
    pub fn int(self) -> Result<i64> {
        if let Self::Varint(value) = self {
            Ok(value as i64)
        } else {
            Err(damaged("a field is not an integer"))
        }
    }

    /// Visits the bits of one number, or of each in a packed list.
    pub fn numbers(self, encoding: Number, mut visit: impl FnMut(u64) -> Result<()>) -> Result<()> {
        match (self, encoding) {
            (Self::Varint(bits), Number::Varint) | (Self::Fixed64(bits), Number::Fixed64) => {
                visit(bits)
            }
            (Self::Fixed32(bits), Number::Fixed32) => visit(bits.into()),
            (Self::Bytes(mut packed), _) => {
                while !packed.is_empty() {
                    visit(read_number(&mut packed, encoding)?)?;
                }
                Ok(())
            }
            _ => Err(damaged("a number has the wrong encoding")),
        }
    }
}

/// The byte that starts a message field, for numbers up to 15.
pub(crate) fn key_of_message(number: u32) -> u8 {
    (u64::from(number) << 3 | LENGTH_DELIMITED) as u8
}

pub(crate) fn write_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// Appends fields to a message.
#[derive(Debug, Default)]
pub struct Writer(Vec<u8>);

impl Writer {
    /// Writes the bits of a number.
    pub fn number(&mut self, field: u32, encoding: Number, bits: u64) {
        let key = u64::from(field) << 3;
        match encoding {
            Number::Varint => {
                write_varint(&mut self.0, key | VARINT);
                write_varint(&mut self.0, bits);
            }
            Number::Fixed32 => {
                write_varint(&mut self.0, key | FIXED32);
                self.0.extend((bits as u32).to_le_bytes());
            }
            Number::Fixed64 => {
                write_varint(&mut self.0, key | FIXED64);
                self.0.extend(bits.to_le_bytes());
            }
        }
    }

    /// Writes an integer.
    pub fn int(&mut self, field: u32, value: impl Into<i64>) {
        self.number(field, Number::Varint, value.into() as u64);
    }

    /// Writes a string.
    pub fn bytes(&mut self, field: u32, bytes: impl AsRef<[u8]>) {
        write_varint(&mut self.0, u64::from(field) << 3 | LENGTH_DELIMITED);
        write_varint(&mut self.0, bytes.as_ref().len() as u64);
        self.0.extend(bytes.as_ref());
    }

    /// Writes a nested message, and returns what `fill` does.
    pub fn message<R>(&mut self, field: u32, fill: impl FnOnce(&mut Self) -> R) -> R {
        self.bytes(field, []);
        let start = self.0.len();
        let result = fill(self);
        match self.0.len() - start {
            len @ ..0x80 => self.0[start - 1] = len as u8,
            len => {
                let mut prefix = Vec::new();
                write_varint(&mut prefix, len as u64);
                self.0.splice(start - 1..start, prefix);
            }
        }
        result
    }

    /// The message.
    pub fn finish(self) -> Vec<u8> {
        self.0
    }
}
