//! Between encoded text and code points.

use encoding_rs::DecoderResult;
use rondel_ops::support::prelude::*;
use rondel_ops::support::strings::{Strings, quoted};

use crate::edit::each;

pub fn define(ops: &mut Registry) {
    for signature in [
        "UnicodeDecode(input: string) -> (row_splits: Tsplits, char_values: int32) \
         { input_encoding: string, errors: string = 'replace', replacement_char: int = 65533, \
         replace_control_characters: bool = false, Tsplits: type = int64 }",
        "UnicodeDecodeWithOffsets(input: string) -> (row_splits: Tsplits, char_values: int32, \
         char_to_byte_starts: int64) { input_encoding: string, errors: string = 'replace', \
         replacement_char: int = 65533, replace_control_characters: bool = false, \
         Tsplits: type = int64 }",
    ] {
        ops.define(signature, |spec| {
            let encoding = Encoding::of(spec, "input_encoding")?;
            let policy = Policy::new(spec)?;
            let splits_type = spec.attr("Tsplits")?;
            several(move |context| {
                let mut splits = vec![0];
                let mut points = Vec::new();
                let mut offsets = Vec::new();
                for string in context.input(0).as_strings()? {
                    policy.decode(encoding, string, |offset, point| {
                        points.push(point as i32);
                        offsets.push(offset as i64);
                    })?;
                    splits.push(points.len());
                }
                let splits = args::size_vector(context, splits_type, &splits)?;
                Ok([splits, values::vector(context, &points)?, values::vector(context, &offsets)?])
            })
        });
    }
    ops.define(
        "UnicodeTranscode(input: string) -> (output: string) { input_encoding: string, \
         output_encoding: string, errors: string = 'replace', replacement_char: int = 65533, \
         replace_control_characters: bool = false }",
        |spec| {
            let from = Encoding::of(spec, "input_encoding")?;
            let encode = encoder(spec)?;
            let policy = Policy { refuses_controls: true, ..Policy::new(spec)? };
            each(move |string, out| policy.decode(from, string, |_, point| encode(point, out)))
        },
    );
    ops.define(
        "UnicodeEncode(input_values: int32, input_splits: Tsplits) -> (output: string) \
         { errors: string = 'replace', output_encoding: string, replacement_char: int = 65533, \
         Tsplits: type = int64 }",
        |spec| {
            let encode = encoder(spec)?;
            let policy = Policy::new(spec)?;
            single(move |context| {
                args::dims::<1>(context.input(0), "the code points")?;
                let points = context.input(0).as_slice::<i32>()?;
                let mut strings = Strings::default();
                let mut string = Vec::new();
                for bounds in args::splits(context.input(1), points.len())?.windows(2) {
                    string.clear();
                    for &point in &points[bounds[0]..bounds[1]] {
                        let valid = char::from_u32(point as u32);
                        let allowed = valid.is_some() || !policy.is_strict;
                        ensure!(allowed, InvalidArgument, "{point} is no character's code point");
                        if let Some(point) = valid.or(policy.replacement) {
                            encode(point, &mut string);
                        }
                    }
                    strings.push(&string)?;
                }
                strings.into_vector()
            })
        },
    );
}

fn encoder(spec: &KernelSpec) -> Result<fn(char, &mut Vec<u8>)> {
    Ok(match spec.attr("output_encoding")? {
        "UTF-8" => |point, out| out.extend(point.encode_utf8(&mut [0; 4]).bytes()),
        "UTF-16-BE" => |point, out| {
            out.extend(point.encode_utf16(&mut [0; 2]).iter().flat_map(|unit| unit.to_be_bytes()));
        },
        "UTF-32-BE" => |point, out| out.extend(u32::from(point).to_be_bytes()),
        other => bail!(InvalidArgument, "{other:?} is none of UTF-8, UTF-16-BE and UTF-32-BE"),
    })
}

/// What becomes of invalid text.
struct Policy {
    is_strict: bool,
    /// `None` drops it.
    replacement: Option<char>,
    replaces_controls: bool,
    /// Whether a control character that is replaced counts as invalid text.
    refuses_controls: bool,
}

impl Policy {
    fn new(spec: &KernelSpec) -> Result<Self> {
        let errors: &str = spec.attr("errors")?;
        ensure!(
            ["strict", "replace", "ignore"].contains(&errors),
            InvalidArgument,
            "errors must be strict, replace or ignore, not {errors:?}"
        );
        let replacement = char::from_u32(spec.attr::<i32>("replacement_char")? as u32)
            .ok_or_else(|| status!(InvalidArgument, "replacement_char is no code point"))?;
        Ok(Self {
            is_strict: errors == "strict",
            replacement: (errors != "ignore").then_some(replacement),
            replaces_controls: spec.attr("replace_control_characters").unwrap_or(false),
            refuses_controls: false,
        })
    }

    /// Visits each code point with its offset.
    fn decode(
        &self,
        encoding: Encoding,
        text: &[u8],
        mut visit: impl FnMut(usize, char),
    ) -> Result<()> {
        let mut is_valid = true;
        encoding.decode(text, &mut |offset, point| {
            is_valid &= point.is_some();
            let point = point.filter(|&point| !(self.replaces_controls && point < ' '));
            is_valid &= point.is_some() || !self.refuses_controls;
            if let Some(point) = point.or(self.replacement) {
                visit(offset, point);
            }
        });
        ensure!(
            is_valid || !self.is_strict,
            InvalidArgument,
            "{} is not validly encoded",
            quoted(text)
        );
        Ok(())
    }
}

#[derive(Clone, Copy)]
enum Encoding {
    Utf8,
    /// The web's names for these two mean Windows-1252, so `encoding_rs` cannot serve them.
    Latin {
        last: u8,
    },
    Utf32(fn([u8; 4]) -> u32),
    Other(&'static encoding_rs::Encoding),
}

impl Encoding {
    fn of(spec: &KernelSpec, attr: &str) -> Result<Self> {
        let name: &str = spec.attr(attr)?;
        let plain = name.replace(['-', '_', ' '], "").to_ascii_lowercase();
        Ok(match &*plain {
            "utf8" => Self::Utf8,
            "ascii" | "usascii" => Self::Latin { last: 0x7f },
            "latin1" | "iso88591" => Self::Latin { last: 0xff },
            "utf16be" | "utf16" => Self::Other(encoding_rs::UTF_16BE),
            "utf16le" => Self::Other(encoding_rs::UTF_16LE),
            "utf32be" | "utf32" => Self::Utf32(u32::from_be_bytes),
            "utf32le" => Self::Utf32(u32::from_le_bytes),
            _ => Self::Other(
                encoding_rs::Encoding::for_label(name.as_bytes())
                    .ok_or_else(|| status!(InvalidArgument, "the encoding {name:?} is unknown"))?,
            ),
        })
    }

    /// Visits each code point or invalid sequence, with its offset.
    fn decode(self, text: &[u8], visit: &mut dyn FnMut(usize, Option<char>)) {
        match self {
            Self::Utf8 => {
                let mut start = 0;
                for chunk in text.utf8_chunks() {
                    for (offset, point) in chunk.valid().char_indices() {
                        visit(start + offset, Some(point));
                    }
                    start += chunk.valid().len();
                    if !chunk.invalid().is_empty() {
                        visit(start, None);
                    }
                    start += chunk.invalid().len();
                }
            }
            Self::Latin { last } => {
                for (offset, &byte) in text.iter().enumerate() {
                    visit(offset, (byte <= last).then_some(byte.into()));
                }
            }
            Self::Utf32(read) => {
                for (index, unit) in text.chunks(4).enumerate() {
                    visit(4 * index, unit.try_into().ok().map(read).and_then(char::from_u32));
                }
            }
            Self::Other(encoding) => decode_bytewise(encoding, text, visit),
        }
    }
}

/// The decoder gets one byte at a time, which shows where each code point starts.
fn decode_bytewise(
    encoding: &'static encoding_rs::Encoding,
    text: &[u8],
    visit: &mut dyn FnMut(usize, Option<char>),
) {
    let mut decoder = encoding.new_decoder_without_bom_handling();
    let mut decoded = String::with_capacity(16);
    let mut start = 0;
    let mut read = 0;
    loop {
        let next = &text[read..text.len().min(read + 1)];
        let is_last = next.is_empty();
        let (result, consumed) =
            decoder.decode_to_string_without_replacement(next, &mut decoded, is_last);
        read += consumed;
        if !decoded.is_empty() {
            decoded.drain(..).for_each(|point| visit(start, Some(point)));
            start = read;
        }
        match result {
            DecoderResult::Malformed(_, after) => {
                visit(start, None);
                start = read.saturating_sub(after.into());
            }
            _ if is_last => return,
            _ => {}
        }
    }
}
