//! From text to the binary encoding.

use rondel_status::Result;

use super::lex::Lexer;
use crate::limits::check_depth;
use crate::schema::{DATA_TYPES, Kind, Schema, unknown};
use crate::wire::{Number, Writer};

pub(crate) fn to_wire(text: &[u8], schema: &Schema) -> Result<Vec<u8>> {
    let mut out = Writer::default();
    Parser { lexer: Lexer::new(text), scratch: Vec::new() }.fields(&mut out, schema, None, 0)?;
    Ok(out.finish())
}

/// The name of the first field, if the text starts like a message.
pub(crate) fn first_field(text: &[u8]) -> Option<&str> {
    let mut lexer = Lexer::new(text);
    let name = lexer.word();
    (!name.is_empty() && matches!(lexer.peek(), Some(b':' | b'{' | b'<') | None)).then_some(name)
}

struct Parser<'a> {
    lexer: Lexer<'a>,
    scratch: Vec<u8>,
}

impl Parser<'_> {
    /// Fields up to the byte `close`, or to the end of the text.
    fn fields(
        &mut self,
        out: &mut Writer,
        schema: &Schema,
        close: Option<u8>,
        depth: usize,
    ) -> Result<()> {
        check_depth(depth).map_err(|error| self.lexer.error(error.message()))?;
        loop {
            match (self.lexer.peek(), close) {
                (None, None) => return Ok(()),
                (None, Some(close)) => {
                    return Err(self.lexer.expected(format_args!("'{}'", char::from(close))));
                }
                (_, Some(close)) if self.lexer.eat(close) => return Ok(()),
                _ => {}
            }
            let name = self.lexer.field_name()?;
            let field = schema.by_name(name).map(|field| (field.number, field.kind));
            if !self.lexer.eat(b':') && !matches!(self.lexer.peek(), Some(b'{' | b'<' | b'[')) {
                return Err(self.lexer.expected("':' or '{'"));
            }
            if self.lexer.eat(b'[') {
                while !self.lexer.eat(b']') {
                    self.value(out, field, depth)?;
                    if !self.lexer.eat(b',') && self.lexer.peek() != Some(b']') {
                        return Err(self.lexer.expected("',' or ']'"));
                    }
                }
            } else {
                self.value(out, field, depth)?;
            }
            let _separator = self.lexer.eat(b',') || self.lexer.eat(b';');
        }
    }

    fn value(&mut self, out: &mut Writer, field: Option<(u32, Kind)>, depth: usize) -> Result<()> {
        self.scratch.clear();
        match field {
            Some((number, Kind::Message(schema))) => {
                out.message(number, |out| self.message(out, schema, depth))
            }
            Some((number, Kind::Bytes)) => {
                self.lexer.string(&mut self.scratch)?;
                out.bytes(number, &self.scratch);
                Ok(())
            }
            Some((number, kind)) => {
                let (encoding, bits) = self.number(kind)?;
                out.number(number, encoding, bits);
                Ok(())
            }
            None if matches!(self.lexer.peek(), Some(b'{' | b'<')) => {
                self.message(out, &unknown::SCHEMA, depth)
            }
            None if self.lexer.at_string() => self.lexer.string(&mut self.scratch),
            None => self.signed_word().map(drop),
        }
    }

    fn message(&mut self, out: &mut Writer, schema: &Schema, depth: usize) -> Result<()> {
        let close = if self.lexer.eat(b'{') {
            b'}'
        } else if self.lexer.eat(b'<') {
            b'>'
        } else {
            return Err(self.lexer.expected("'{'"));
        };
        self.fields(out, schema, Some(close), depth + 1)
    }

    /// Whether there is a minus sign, and the word after it.
    fn signed_word(&mut self) -> Result<(bool, &str)> {
        let negative = self.lexer.eat(b'-');
        let word = self.lexer.word();
        if word.is_empty() { Err(self.lexer.expected("a value")) } else { Ok((negative, word)) }
    }

    fn number(&mut self, kind: Kind) -> Result<(Number, u64)> {
        let (negative, word) = self.signed_word()?;
        let sign = if negative { -1 } else { 1 };
        let signed = || integer(word).map(|magnitude| i128::from(magnitude) * i128::from(sign));
        let real = || word.parse().or_else(|_| word.trim_end_matches(['f', 'F']).parse()).ok();
        let real = || real().map(|magnitude: f64| if negative { -magnitude } else { magnitude });
        let (wanted, encoding, bits) = match kind {
            Kind::Float => {
                ("a number", Number::Fixed32, real().map(|value| (value as f32).to_bits().into()))
            }
            Kind::Double => ("a number", Number::Fixed64, real().map(f64::to_bits)),
            Kind::Bool => ("true or false", Number::Varint, boolean(word)),
            Kind::DataType => ("a type such as DT_FLOAT", Number::Varint, data_type(word)),
            Kind::Uint => (
                "an unsigned integer",
                Number::Varint,
                signed().and_then(|value| value.try_into().ok()),
            ),
            _ => (
                "an integer",
                Number::Varint,
                signed().and_then(|value| Some(i64::try_from(value).ok()? as u64)),
            ),
        };
        let Some(bits) = bits else {
            let message = format!(
                "expected {wanted}, but found \"{}{word:.40}\"",
                if negative { "-" } else { "" }
            );
            return Err(self.lexer.error(message));
        };
        Ok((encoding, bits))
    }
}

fn integer(word: &str) -> Option<u64> {
    match word.as_bytes() {
        [b'0', b'x' | b'X', ..] => u64::from_str_radix(&word[2..], 16).ok(),
        [b'0', _, ..] => u64::from_str_radix(word, 8).ok(),
        _ => word.parse().ok(),
    }
}

fn boolean(word: &str) -> Option<u64> {
    match word {
        "true" | "True" | "t" | "1" => Some(1),
        "false" | "False" | "f" | "0" => Some(0),
        _ => None,
    }
}

fn data_type(word: &str) -> Option<u64> {
    let Some(name) = word.strip_prefix("DT_") else { return integer(word) };
    let name = name.strip_suffix("_REF").unwrap_or(name);
    DATA_TYPES.split(' ').position(|known| known == name).map(|number| number as u64)
}
