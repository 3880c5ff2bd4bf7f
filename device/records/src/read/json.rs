//! JSON and JSON Lines, parsed as a stream.
//!
//! A value is nested lists. An object chooses among inputs by its keys: it is either the whole
//! document, with a column under each key, or one row. If no key names an input and there is only one,
//! as in TensorFlow Serving's `{"instances": …}`, a second pass reads what is under it.

use std::cell::Cell;
use std::fmt;
use std::io::{self, BufReader, Read};

use rondel_status::{Result, ResultExt, Status, ensure, status};
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Deserializer;

use super::nesting::Nesting;
use super::{Found, lines};
use crate::builder::Builder;
use crate::escape::from_base64;
use crate::input::Layout;
use crate::number::Number;
use crate::source::Match;
use crate::stream::Stream;
use crate::{Input, limits, names};

pub(crate) fn read(stream: &Stream, inputs: &[Input], matching: Match) -> Result<Found> {
    let mut is_one_of_many = false;
    let found = read_in_passes(inputs, matching, Layout::Nested, |columns, pass| {
        let mut json =
            Deserializer::from_reader(BufReader::new(Metered { text: stream.text()?, pass }));
        Value { columns, pass, depth: 0 }.deserialize(&mut json).map_err(invalid)?;
        let end = json.end();
        is_one_of_many = end.as_ref().is_err_and(serde_json::Error::is_syntax);
        end.map_err(invalid)
    });
    // Spark and pandas write JSON Lines under this name.
    if is_one_of_many { read_lines(stream, inputs, matching).or(found) } else { found }
}

pub(crate) fn read_lines(stream: &Stream, inputs: &[Input], matching: Match) -> Result<Found> {
    read_in_passes(inputs, matching, Layout::Rows, |columns, pass| {
        let mut rows = 0;
        lines::for_each(stream, |line| {
            let mut json = Deserializer::from_slice(line);
            let row = Value { columns, pass, depth: 1 }.deserialize(&mut json);
            row.and_then(|()| json.end()).map_err(invalid_line)?;
            rows += 1;
            end_row(columns, rows)
        })?;
        end_rows(columns, rows)
    })
}

pub(crate) fn read_literal(text: &str, inputs: &[Input]) -> Result<Found> {
    read_in_passes(inputs, Match::OrAll, Layout::Nested, |columns, pass| {
        let value = Value { columns, pass, depth: 0 };
        // A shell's user writes `.5`, `nan` and `True`, which JSON does not have.
        if !text.trim_start().starts_with(['[', '{', '"']) {
            return value.element(|builder| builder.push_text(text)).map_err(invalid);
        }
        let mut json = Deserializer::from_str(text);
        value.deserialize(&mut json).and_then(|()| json.end()).map_err(invalid)
    })
}

fn read_in_passes(
    inputs: &[Input],
    matching: Match,
    layout: Layout,
    mut parse: impl FnMut(&mut [Column<'_>], &Pass) -> Result<()>,
) -> Result<Found> {
    let mut pass = Pass::default();
    loop {
        let mut columns = inputs.iter().map(Column::new).collect::<Result<Vec<_>>>()?;
        parse(&mut columns, &pass)?;
        let mut found = Found::new();
        for (index, Column { builder, nesting }) in columns.into_iter().enumerate() {
            if nesting.is_whole {
                found.push((index, builder.finish(nesting.shape(), layout)?));
            }
        }
        if !found.is_empty() {
            return Ok(found);
        }
        let keys = pass.other_keys.take();
        match &keys[..] {
            [only] if pass.envelope.is_none() && (matching == Match::OrAll || is_serving(only)) => {
                pass = Pass { envelope: Some(only.clone()), ..Pass::default() };
            }
            _ => return Err(names::not_found("key", inputs, &keys)),
        }
    }
}

/// Whether TensorFlow Serving puts this key around a request or a response.
fn is_serving(key: &str) -> bool {
    matches!(key, "instances" | "inputs" | "predictions" | "outputs")
}

fn invalid(error: serde_json::Error) -> Status {
    if error.is_io() {
        return io::Error::from(error).into();
    }
    let lacks_value = error.to_string().starts_with("expected value");
    let advice = "; JSON has no comments, and text, NaN and Infinity need double quotes";
    status!(InvalidArgument, "{error}{}", if lacks_value { advice } else { "" })
}

/// The parser counts from the line's start.
fn invalid_line(error: serde_json::Error) -> Status {
    if error.is_eof() {
        return status!(
            InvalidArgument,
            "it ends inside a value; json:FILE reads one over many lines"
        );
    }
    status!(InvalidArgument, "{}", invalid(error).message().replace("at line 1 col", "at col"))
}

struct Column<'a> {
    builder: Builder<'a>,
    nesting: Nesting,
}

impl<'a> Column<'a> {
    fn new(input: &'a Input) -> Result<Self> {
        Ok(Self { builder: Builder::new(input)?, nesting: Nesting::default() })
    }

    fn name(&self) -> &str {
        &self.builder.input.name
    }
}

fn end_row(columns: &[Column<'_>], rows: usize) -> Result<()> {
    for column in columns {
        ensure!(
            [0, rows].contains(&column.nesting.rows),
            InvalidArgument,
            "every row needs '{}' once, but the first {rows} rows have {} of it",
            column.name(),
            column.nesting.rows
        );
    }
    Ok(())
}

fn end_rows(columns: &mut [Column<'_>], rows: usize) -> Result<()> {
    for column in columns.iter_mut().filter(|column| column.nesting.rows == rows) {
        column.nesting.list(0, rows).context(|| format!("'{}'", column.builder.input.name))?;
    }
    Ok(())
}

/// What all the values of one pass over a file share.
#[derive(Default)]
struct Pass {
    /// A key to look through.
    envelope: Option<String>,
    /// The first few keys that name no input.
    other_keys: Cell<Vec<String>>,
    /// The bytes read since a value began. Those of a value that is skipped are not counted.
    value_bytes: Cell<Option<u64>>,
}

impl Pass {
    fn note_other(&self, key: String) {
        let mut keys = self.other_keys.take();
        if keys.len() <= names::LISTED && key != "signature_name" && !keys.contains(&key) {
            keys.push(key);
        }
        self.other_keys.set(keys);
    }
}

/// Text that ends in an error before the parser has buffered too long a string.
struct Metered<'a, R> {
    text: R,
    pass: &'a Pass,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        let count = self.text.read(target)?;
        if let Some(earlier) = self.pass.value_bytes.get() {
            let bytes = earlier + count as u64;
            let too_long = |error: Status| error.message().to_owned();
            let checked = limits::TEXT.check(bytes).map_err(too_long);
            checked.map_err(|why| io::Error::new(io::ErrorKind::OutOfMemory, why))?;
            self.pass.value_bytes.set(Some(bytes));
        }
        Ok(count)
    }
}

/// The next value of the text, which is inside `depth` lists, and is for one of `columns`.
struct Value<'a, 'i> {
    columns: &'a mut [Column<'i>],
    pass: &'a Pass,
    depth: usize,
}

impl<'i> Value<'_, 'i> {
    fn element<E: de::Error>(
        self,
        push: impl FnOnce(&mut Builder<'_>) -> Result<()>,
    ) -> Result<(), E> {
        let depth = self.depth;
        self.in_only_column(|column| {
            push(&mut column.builder)?;
            column.nesting.element(depth)
        })
    }

    fn in_only_column<E: de::Error>(
        self,
        act: impl FnOnce(&mut Column<'i>) -> Result<()>,
    ) -> Result<(), E> {
        let [column] = self.columns else {
            let names = names::list(&Vec::from_iter(self.columns.iter().map(Column::name)));
            return Err(E::custom(format!("expected an object with the keys {names}")));
        };
        act(column).map_err(|error| E::custom(format!("'{}': {}", column.name(), error.message())))
    }

    fn position(&self, key: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name() == key)
    }
}

impl<'de> DeserializeSeed<'de> for Value<'_, '_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        self.pass.value_bytes.set(Some(0));
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Value<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value")
    }

    fn visit_unit<E: de::Error>(self) -> Result<(), E> {
        self.element(|builder| builder.refuse_missing())
    }

    fn visit_bool<E: de::Error>(self, truth: bool) -> Result<(), E> {
        self.visit_u64(truth.into())
    }

    fn visit_i64<E: de::Error>(self, integer: i64) -> Result<(), E> {
        self.element(|builder| builder.push_number(Number::Integer(integer.into())))
    }

    fn visit_u64<E: de::Error>(self, integer: u64) -> Result<(), E> {
        self.element(|builder| builder.push_number(Number::Integer(integer.into())))
    }

    fn visit_f64<E: de::Error>(self, float: f64) -> Result<(), E> {
        self.element(|builder| builder.push_number(Number::Float(float)))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.element(|builder| builder.push_text(text))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let Self { pass, depth, .. } = self;
        let custom = |error: Status| de::Error::custom(error.message());
        let mut len = 0;
        while items
            .next_element_seed(Value { columns: self.columns, pass, depth: depth + 1 })?
            .is_some()
        {
            len += 1;
            if depth == 0 {
                end_row(self.columns, len).map_err(custom)?;
            }
        }
        match depth {
            0 => end_rows(self.columns, len).map_err(custom),
            _ => self.in_only_column(|column| column.nesting.list(depth, len)),
        }
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        let Self { pass, depth, .. } = self;
        let mut key = members.next_key::<String>()?;
        if key.as_deref() == Some("b64") && self.position("b64").is_none() {
            let encoded: String = members.next_value()?;
            return self.element(|builder| builder.push_bytes(&from_base64(&encoded)?));
        }
        if depth > 1 {
            return Err(de::Error::custom(
                "expected a list or a single value, but found an object",
            ));
        }
        while let Some(name) = key {
            if let Some(index) = self.position(&name) {
                let columns = &mut self.columns[index..=index];
                members.next_value_seed(Value { columns, pass, depth })?;
            } else if pass.envelope.as_ref() == Some(&name) {
                members.next_value_seed(Value { columns: self.columns, pass, depth })?;
            } else {
                pass.note_other(name);
                pass.value_bytes.set(None);
                members.next_value::<IgnoredAny>()?;
            }
            pass.value_bytes.set(Some(0));
            key = members.next_key()?;
        }
        Ok(())
    }
}
