//! Text with a row on each line: a string, or numbers with spaces between them.

use std::io::BufRead;

use rondel_status::{Result, ResultExt, ensure};
use rondel_tensor::Shape;

use super::utf8;
use crate::builder::Builder;
use crate::input::Layout;
use crate::stream::Stream;
use crate::{Feed, Input, limits};

pub(crate) fn read(stream: &Stream, input: &Input) -> Result<Feed> {
    let mut builder = Builder::new(input)?;
    let mut rows = 0;
    let mut width = None;
    for_each(stream, |line| {
        let line = utf8(line)?;
        if builder.takes_strings() {
            builder.push_text(line.trim_end_matches(' '))?;
        } else if line.starts_with('#') {
            return Ok(());
        } else {
            let count = line.split_ascii_whitespace().count();
            let earlier = *width.get_or_insert(count);
            ensure!(
                count == earlier,
                InvalidArgument,
                "it has {count} values, but earlier lines have {earlier}"
            );
            for word in line.split_ascii_whitespace() {
                builder.push_text(word)?;
            }
        }
        rows += 1;
        Ok(())
    })?;
    let mut shape = Shape::from([rows]);
    shape.extend(width.filter(|&width| width > 1));
    builder.finish(shape, Layout::Rows)
}

/// Visits the lines that are not blank, of which there must be one. They end in LF, CRLF or CR.
pub(super) fn for_each(stream: &Stream, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let mut text = stream.text()?;
    let mut line = Vec::new();
    let mut is_empty = true;
    for number in 1u64.. {
        let place = || format!("line {number}");
        if !next(&mut text, &mut line).context(place)? {
            break;
        }
        if !line.trim_ascii().is_empty() {
            is_empty = false;
            visit(&line).context(place)?;
        }
    }
    ensure!(!is_empty, InvalidArgument, "the file is empty");
    Ok(())
}

/// Returns whether there was another line.
fn next(text: &mut dyn BufRead, line: &mut Vec<u8>) -> Result<bool> {
    line.clear();
    loop {
        let buffer = text.fill_buf()?;
        if buffer.is_empty() {
            return Ok(!line.is_empty());
        }
        let end = buffer.iter().position(|byte| b"\n\r\0".contains(byte));
        let len = end.unwrap_or(buffer.len());
        limits::TEXT.check((line.len() + len) as u64)?;
        line.extend_from_slice(&buffer[..len]);
        let ending = end.map(|end| buffer[end]);
        text.consume(len + usize::from(end.is_some()));
        let Some(ending) = ending else { continue };
        ensure!(
            ending != 0,
            InvalidArgument,
            "it holds a NUL byte, as binary data and UTF-16 without a byte order mark do; save the \
             file as UTF-8"
        );
        if ending == b'\r' && text.fill_buf()?.starts_with(b"\n") {
            text.consume(1);
        }
        return Ok(true);
    }
}
