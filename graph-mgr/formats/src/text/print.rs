//! From the binary encoding, as our own encoder writes it, to text.

use rondel_status::Result;

use crate::schema::{DATA_TYPES, Kind, Schema};
use crate::wire::{self, Value};

pub(crate) fn from_wire(message: &[u8], schema: &Schema) -> Result<String> {
    let mut out = String::new();
    print(&mut out, message, schema, 0)?;
    Ok(out)
}

fn print(out: &mut String, message: &[u8], schema: &Schema, depth: usize) -> Result<()> {
    let indent = "  ".repeat(depth);
    for field in wire::fields(message) {
        let (number, value) = field?;
        let Some(field) = schema.by_number(number) else { continue };
        let name = field.name();
        let text = match (field.kind, value) {
            (Kind::Message(schema), _) => {
                *out += &format!("{indent}{name} {{\n");
                print(out, value.bytes()?, schema, depth + 1)?;
                *out += &format!("{indent}}}\n");
                continue;
            }
            (_, Value::Bytes(bytes)) => quoted(bytes),
            (_, Value::Fixed32(bits)) => format!("{:?}", f32::from_bits(bits)).to_lowercase(),
            (_, Value::Fixed64(bits)) => format!("{:?}", f64::from_bits(bits)).to_lowercase(),
            (Kind::Bool, Value::Varint(bits)) => (bits != 0).to_string(),
            (Kind::Uint, Value::Varint(bits)) => bits.to_string(),
            (Kind::DataType, Value::Varint(bits)) => DATA_TYPES
                .split(' ')
                .nth(bits as usize)
                .map_or(bits.to_string(), |name| format!("DT_{name}")),
            (_, Value::Varint(bits)) => (bits as i64).to_string(),
        };
        *out += &format!("{indent}{name}: {text}\n");
    }
    Ok(())
}

fn quoted(bytes: &[u8]) -> String {
    let mut text = String::from('"');
    for &byte in bytes {
        match byte {
            b'"' | b'\\' => text.extend(['\\', byte.into()]),
            b' '..=b'~' => text.push(byte.into()),
            _ => text.extend(
                [b'\\', b'0' + (byte >> 6), b'0' + (byte >> 3 & 7), b'0' + (byte & 7)]
                    .map(char::from),
            ),
        }
    }
    text + "\""
}
