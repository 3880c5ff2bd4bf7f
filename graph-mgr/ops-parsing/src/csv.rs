//! `DecodeCSV`. Its dialect is stricter than a CSV library's: each string is one record, and a
//! stray quote is an error.

use std::borrow::Cow;

use rondel_ops::support::copy::blank;
use rondel_ops::support::prelude::*;
use rondel_ops::support::strings::{self, Parsed, quoted};

pub fn define(ops: &mut Registry) {
    ops.define(
        "DecodeCSV(records: string, record_defaults: OUT_TYPE) -> (output: OUT_TYPE) \
         { OUT_TYPE: list(type), field_delim: string = ',', use_quote_delim: bool = true, \
         na_value: string = '', select_cols: list(int) = [] }",
        |spec| {
            let dialect = Dialect::new(spec)?;
            several(move |context| dialect.decode(context))
        },
    );
}

struct Dialect {
    delimiter: u8,
    has_quotes: bool,
    missing: Vec<u8>,
    /// The fields that become outputs. If there are none, all do.
    selected: Vec<usize>,
}

impl Dialect {
    fn new(spec: &KernelSpec) -> Result<Self> {
        let &[delimiter] = spec.attr::<&[u8]>("field_delim")? else {
            bail!(InvalidArgument, "field_delim must be one byte")
        };
        let selected: Vec<usize> = spec.attr("select_cols")?;
        let fits = selected.is_empty() || selected.len() == spec.node().output_types().len();
        ensure!(
            fits && selected.is_sorted_by(|a, b| a < b),
            InvalidArgument,
            "select_cols must rise, and name a column for each output"
        );
        let missing = spec.attr::<&[u8]>("na_value")?.into();
        Ok(Self { delimiter, has_quotes: spec.attr("use_quote_delim")?, missing, selected })
    }

    fn decode(&self, context: &Context) -> Result<Vec<Tensor>> {
        let records = context.input(0);
        let defaults = Vec::from_iter(context.inputs().skip(1));
        let mut outputs = Vec::new();
        for default in &defaults {
            ensure!(
                default.rank() <= 1 && default.len() <= 1,
                InvalidArgument,
                "a column has at most one default"
            );
            outputs.push(blank(context, default.dtype(), records.shape().clone())?);
        }
        for (row, record) in records.as_strings()?.iter().enumerate() {
            let fields = self.split(record).context(|| format!("record {row}"))?;
            ensure!(
                fields.len() == outputs.len(),
                InvalidArgument,
                "record {row}, {}, has {} of the {} fields",
                quoted(record),
                fields.len(),
                outputs.len()
            );
            for (column, field) in fields.iter().enumerate() {
                let field = Some(&**field).filter(|it| !it.is_empty() && **it != self.missing);
                store(&mut outputs[column], row, field, defaults[column])
                    .context(|| format!("field {column} of record {row}"))?;
            }
        }
        Ok(outputs)
    }

    fn split<'a>(&self, record: &'a [u8]) -> Result<Vec<Cow<'a, [u8]>>> {
        let mut fields = Vec::new();
        let mut rest = Some(record).filter(|record| !record.is_empty());
        let mut index = 0;
        while let Some(mut text) = rest {
            while let [b'\n' | b'\r', after @ ..] = text {
                text = after;
            }
            if text.is_empty() && record.last() != Some(&self.delimiter) {
                break;
            }
            let (field, len) = self.first_field(text)?;
            if self.selected.is_empty() || self.selected.contains(&index) {
                fields.push(field);
            }
            rest = text.get(len + 1..).filter(|_| self.selected.last() != Some(&index));
            index += 1;
        }
        Ok(fields)
    }

    /// The first field, and how many bytes it takes.
    fn first_field<'a>(&self, text: &'a [u8]) -> Result<(Cow<'a, [u8]>, usize)> {
        if !(self.has_quotes && text.starts_with(b"\"")) {
            let field = text.split(|&byte| byte == self.delimiter).next().unwrap_or_default();
            let is_special = |byte: &u8| b"\r\n".contains(byte) || self.has_quotes && *byte == b'"';
            ensure!(
                !field.iter().any(is_special),
                InvalidArgument,
                "{} must be quoted",
                quoted(field)
            );
            return Ok((field.into(), field.len()));
        }
        let mut field = Vec::new();
        let mut at = 1;
        loop {
            match text[at..] {
                [b'"', b'"', ..] => at += 1,
                [b'"'] => return Ok((field.into(), at + 1)),
                [b'"', next, ..] if next == self.delimiter => return Ok((field.into(), at + 1)),
                [b'"', ..] | [] => {
                    bail!(InvalidArgument, "the quotes in {} do not match", quoted(text))
                }
                _ => {}
            }
            field.push(text[at]);
            at += 1;
        }
    }
}

fn store(output: &mut Tensor, row: usize, field: Option<&[u8]>, default: &Tensor) -> Result<()> {
    fn number<T: Parsed>(
        slots: &mut [T],
        row: usize,
        field: Option<&[u8]>,
        default: &Tensor,
    ) -> Result<()> {
        slots[row] = match field {
            Some(field) => strings::parse(field)
                .ok_or_else(|| status!(InvalidArgument, "{} is no {}", quoted(field), T::DTYPE))?,
            None => default.item()?,
        };
        Ok(())
    }
    ensure!(
        field.is_some() || !default.is_empty(),
        InvalidArgument,
        "it is empty, and has no default"
    );
    match output.dtype() {
        DType::I32 => number::<i32>(output.as_mut_slice()?, row, field, default),
        DType::I64 => number::<i64>(output.as_mut_slice()?, row, field, default),
        DType::F32 => number::<f32>(output.as_mut_slice()?, row, field, default),
        DType::F64 => number::<f64>(output.as_mut_slice()?, row, field, default),
        _ => {
            output.as_mut_strings()?[row] =
                field.map_or_else(|| strings::scalar(default), Ok)?.into();
            Ok(())
        }
    }
}
