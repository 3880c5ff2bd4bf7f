//! Tables whose fields are separated by commas, semicolons, tabs or bars.

mod decimals;
mod header;
mod rows;

use rondel_status::{Result, ResultExt, ensure};
use rondel_tensor::Shape;

use self::decimals::Decimals;
use self::header::Header;
use self::rows::{Row, Rows};
use super::{Found, utf8};
use crate::builder::Builder;
use crate::input::Layout;
use crate::source::Match;
use crate::stream::Stream;
use crate::{Feed, Input, escape};

pub(crate) fn read(stream: &Stream, inputs: &[Input], matching: Match) -> Result<Found> {
    let mut rows = Rows::open(stream, inputs)?;
    let mut decimals = Decimals::new(rows.delimiter());
    let header = Header::read(&mut rows, inputs, matching)?;
    let mut builders = Vec::new();
    for selection in &header.selections {
        builders.push(Builder::new(&inputs[selection.input])?);
    }

    let mut count = 0;
    let mut row = Row::default();
    while rows.read(&mut row)? {
        check_width(&row, header.width)?;
        for (selection, builder) in header.selections.iter().zip(&mut builders) {
            for &column in &selection.columns {
                let pushed = push(builder, row.cell(column), row.line, &mut decimals);
                pushed.context(|| format!("line {}, column {}", row.line, header.name(column)))?;
            }
        }
        count += 1;
    }
    decimals.finish()?;

    let mut found = Found::new();
    for (selection, builder) in header.selections.into_iter().zip(builders) {
        let mut shape = selection.row_shape;
        shape.insert(0, count);
        found.push((selection.input, builder.finish(shape, Layout::Rows)?));
    }
    Ok(found)
}

/// Each row below the first as it is written, for a model that parses CSV itself.
pub(crate) fn read_rows(stream: &Stream, input: &Input) -> Result<Feed> {
    let mut rows = Rows::open(stream, &[])?;
    let mut builder = Builder::new(input)?;
    let mut row = Row::default();
    ensure!(rows.read(&mut row)?, InvalidArgument, "the file is empty");
    let mut count = 0;
    while rows.read(&mut row)? {
        builder.push_text(utf8(row.written()).context(|| format!("line {}", row.line))?)?;
        count += 1;
    }
    builder.finish(Shape::from([count]), Layout::Rows)
}

fn check_width(row: &Row, width: usize) -> Result<()> {
    let fields = if row.len() < width { row.len() } else { row.filled_len().max(width) };
    ensure!(
        fields == width,
        InvalidArgument,
        "line {}: expected {width} fields, but found {fields}; a value that holds the \
         separator needs double quotes",
        row.line
    );
    Ok(())
}

fn push(builder: &mut Builder<'_>, cell: &[u8], line: u64, decimals: &mut Decimals) -> Result<()> {
    let cell = utf8(cell)?;
    if builder.takes_strings() {
        builder.push_bytes(&escape::from_cell(cell)?)
    } else {
        builder.push_text(&decimals.with_point(cell.trim(), line)?)
    }
}
