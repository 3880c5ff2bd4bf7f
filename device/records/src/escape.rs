//! How strings are written where not every string can stand for itself.
//!
//! Bytes that are not UTF-8 are `{"b64": "…"}`, as TensorFlow Serving has them. In CSV, an apostrophe
//! goes before text that would be taken for that, or that a spreadsheet would run as a formula. Such
//! text gets one even if it already starts with some, so that taking one away restores it.

use std::borrow::Cow;

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use rondel_status::{Result, status};

use crate::names::quote;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);
const OPENING: &str = r#"{"b64": ""#;
const CLOSING: &str = r#""}"#;

pub(crate) fn to_base64_object(bytes: &[u8]) -> String {
    format!("{OPENING}{}{CLOSING}", BASE64.encode(bytes))
}

/// Takes the alphabet for URLs too, and lines that were wrapped.
pub(crate) fn from_base64(text: &str) -> Result<Vec<u8>> {
    let standard = text.replace('-', "+").replace('_', "/").replace(['\r', '\n'], "");
    let decoded = BASE64.decode(standard);
    decoded.map_err(|error| status!(InvalidArgument, "{} is not base64: {error}", quote(text)))
}

pub(crate) fn to_cell(bytes: &[u8]) -> Cow<'_, str> {
    match str::from_utf8(bytes) {
        Ok(text) if needs_apostrophe(text) => format!("'{text}").into(),
        Ok(text) => text.into(),
        Err(_) => to_base64_object(bytes).into(),
    }
}

pub(crate) fn from_cell(cell: &str) -> Result<Cow<'_, [u8]>> {
    match cell.strip_prefix(OPENING).and_then(|rest| rest.strip_suffix(CLOSING)) {
        Some(encoded) => Ok(from_base64(encoded)?.into()),
        None => Ok(without_apostrophe(cell).as_bytes().into()),
    }
}

pub(crate) fn without_apostrophe(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|text| needs_apostrophe(text)).unwrap_or(cell)
}

fn needs_apostrophe(text: &str) -> bool {
    let text = text.trim_start_matches('\'');
    text.starts_with(['\t', '\r'])
        || text.starts_with(OPENING)
        || text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠'])
}
