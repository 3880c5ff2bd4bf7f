//! A table's rows as cells, without padding, quotes and empty rows.

use std::collections::VecDeque;
use std::io::BufRead;

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};
use rondel_status::{Result, ResultExt, bail};

use crate::names::are_alike;
use crate::stream::{Stream, head};
use crate::{Input, limits};

/// Numbers may hold commas, so that comes last.
const DELIMITERS: [u8; 4] = *b"\t;|,";
/// No UTF-8 has this byte.
const NO_DELIMITER: u8 = 0xff;

#[derive(Default)]
pub(super) struct Row {
    /// The line on which it starts, from 1.
    pub line: u64,
    written: Vec<u8>,
    cells: Vec<u8>,
    ends: Vec<usize>,
    /// `""` is a value, even in a row that has no other.
    has_quotes: bool,
}

impl Row {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// The number of cells without the empty ones at the end.
    pub fn filled_len(&self) -> usize {
        (0..self.len()).rfind(|&index| !self.cell(index).is_empty()).map_or(0, |last| last + 1)
    }

    pub fn cell(&self, index: usize) -> &[u8] {
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.cells[start..self.ends[index]]
    }

    /// The row as the file has it.
    pub fn written(&self) -> &[u8] {
        &self.written
    }

    /// A spreadsheet's `#DIV/0!` is none.
    pub fn is_comment(&self) -> bool {
        matches!(self.written[..], [b'#'] | [b'#', b' ', ..])
    }
}

pub(super) struct Rows<'a> {
    text: Box<dyn BufRead + 'a>,
    parser: Reader,
    delimiter: u8,
    place: Place,
    put_back: VecDeque<Row>,
}

/// How far the text has been read.
struct Place {
    line: u64,
    last_byte: u8,
}

impl Place {
    fn pass(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            self.line += u64::from(byte == b'\r' || (byte == b'\n' && self.last_byte != b'\r'));
            self.last_byte = byte;
        }
    }
}

impl<'a> Rows<'a> {
    /// The delimiter is the one that Excel's `sep=` line states, or else one that the first rows have.
    /// Under a header that is just the name of one of `inputs`, there is none.
    pub fn open(stream: &'a Stream, inputs: &[Input]) -> Result<Self> {
        let start = head(stream.text()?, 7)?;
        if let [b's', b'e', b'p', b'=', delimiter, b'\r' | b'\n', ..]
        | [b'"', b's', b'e', b'p', b'=', delimiter, b'"'] = start[..]
        {
            let mut rows = Self::new(stream, delimiter)?;
            rows.read(&mut Row::default())?;
            return Ok(rows);
        }
        let header = Self::new(stream, NO_DELIMITER)?.first_rows(1).pop();
        let is_input = |name: &str| inputs.iter().any(|input| are_alike(&input.name, name));
        if header.is_some_and(|row| str::from_utf8(row.cell(0)).is_ok_and(is_input)) {
            return Self::new(stream, NO_DELIMITER);
        }
        // The first row may be a title.
        for count in [1, 2] {
            for delimiter in DELIMITERS {
                if Self::new(stream, delimiter)?.first_rows(count).iter().any(|row| row.len() > 1) {
                    return Self::new(stream, delimiter);
                }
            }
        }
        Self::new(stream, b',')
    }

    fn new(stream: &'a Stream, delimiter: u8) -> Result<Self> {
        Ok(Self {
            text: stream.text()?,
            parser: ReaderBuilder::new().delimiter(delimiter).build(),
            delimiter,
            place: Place { line: 1, last_byte: 0 },
            put_back: VecDeque::new(),
        })
    }

    /// Up to `count` rows that are no comments. An error ends them, as the delimiter may be wrong.
    fn first_rows(mut self, count: usize) -> Vec<Row> {
        let mut rows = Vec::new();
        let mut row = Row::default();
        while rows.len() < count && self.read(&mut row).unwrap_or(false) {
            if !row.is_comment() {
                rows.push(std::mem::take(&mut row));
            }
        }
        rows
    }

    pub fn delimiter(&self) -> u8 {
        self.delimiter
    }

    /// Makes these the next rows.
    pub fn put_back(&mut self, rows: Vec<Row>) {
        self.put_back = rows.into();
    }

    /// Returns whether there was another row.
    pub fn read(&mut self, row: &mut Row) -> Result<bool> {
        if let Some(earlier) = self.put_back.pop_front() {
            *row = earlier;
            return Ok(true);
        }
        loop {
            while self.peek()?.is_some_and(|byte| byte == b'\r' || byte == b'\n') {
                self.skip()?;
            }
            if self.peek()?.is_none() {
                return Ok(false);
            }
            row.line = self.place.line;
            row.written.clear();
            row.cells.clear();
            row.ends.clear();
            row.has_quotes = false;
            while self.read_cell(row).context(|| format!("line {}", row.line))? {}
            if row.has_quotes || !row.cells.is_empty() {
                return Ok(true);
            }
        }
    }

    /// Returns whether the row goes on.
    fn read_cell(&mut self, row: &mut Row) -> Result<bool> {
        limits::COLUMNS.check(row.len() as u64 + 1)?;
        // The parser would take a quote after padding for a letter.
        while self.delimiter != b' ' && self.peek()? == Some(b' ') {
            limits::TEXT.check(row.written.len() as u64 + 1)?;
            row.written.push(self.skip()?);
        }
        let start = row.written.len();
        let goes_on = match self.peek()? {
            // The parser would skip a line of padding, and read on.
            None | Some(b'\r' | b'\n') if row.len() == 0 => false,
            _ => self.read_field(&mut row.written)?,
        };
        let field = row.written[start..].trim_ascii();
        row.has_quotes |= field.starts_with(b"\"");
        unquote(field, &mut row.cells)?;
        row.ends.push(row.cells.len());
        if goes_on {
            row.written.push(self.delimiter);
        }
        Ok(goes_on)
    }

    /// Appends a field as it is written, and returns whether the row goes on.
    fn read_field(&mut self, written: &mut Vec<u8>) -> Result<bool> {
        let mut unused = [0; 256];
        loop {
            let buffer = self.text.fill_buf()?;
            let (result, read, _) = self.parser.read_field(buffer, &mut unused);
            limits::TEXT.check((written.len() + read) as u64)?;
            written.extend_from_slice(&buffer[..read]);
            self.place.pass(&buffer[..read]);
            self.text.consume(read);
            match result {
                ReadFieldResult::InputEmpty | ReadFieldResult::OutputFull => {}
                ReadFieldResult::Field { record_end } => {
                    written.truncate(written.len() - read.min(1)); // The byte that ended it.
                    return Ok(!record_end);
                }
                ReadFieldResult::End => return Ok(false),
            }
        }
    }

    fn peek(&mut self) -> Result<Option<u8>> {
        Ok(self.text.fill_buf()?.first().copied())
    }

    /// Takes the byte that [`peek`](Self::peek) has shown.
    fn skip(&mut self) -> Result<u8> {
        let byte = self.text.fill_buf()?[0];
        self.place.pass(&[byte]);
        self.text.consume(1);
        Ok(byte)
    }
}

/// The parser forgives a quote that is never closed, and would make one value of the file's rest.
fn unquote(field: &[u8], cell: &mut Vec<u8>) -> Result<()> {
    let Some(mut rest) = field.strip_prefix(b"\"") else {
        cell.extend_from_slice(field);
        return Ok(());
    };
    let start = cell.len();
    while let Some(quote) = rest.iter().position(|&byte| byte == b'"') {
        cell.extend_from_slice(&rest[..quote]);
        match &rest[quote + 1..] {
            [] => return Ok(()),
            [b'"', after @ ..] => {
                cell.push(b'"');
                rest = after;
            }
            // Text that merely starts with a quotation, as in `"Great" they said`.
            _ if !field.contains(&b'\n') && !field.contains(&b'\r') => {
                cell.truncate(start);
                cell.extend_from_slice(field);
                return Ok(());
            }
            _ => break,
        }
    }
    bail!(InvalidArgument, "a quote is never closed; inside quotes, write \" as \"\"")
}
