//! Results as JSON: an object with a nested list for each fetch.
//!
//! JSON has no word for a number that is not finite, so those are the strings `"NaN"`, `"Infinity"`
//! and `"-Infinity"`. Bytes that are not UTF-8 are `{"b64": "…"}`, as TensorFlow Serving has them.

use std::fmt::Debug;
use std::io::{self, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use rondel_npy::Chunks;
use rondel_status::Result;
use rondel_tensor::{Tensor, with_element};
use serde_json::json;

pub fn write(sink: &mut dyn Write, arrays: &[(&str, &dyn Chunks)]) -> Result<()> {
    sink.write_all(b"{")?;
    for (index, &(name, array)) in arrays.iter().enumerate() {
        write!(sink, "{}\n  {}: ", if index == 0 { "" } else { "," }, json!(name))?;
        write_array(sink, array)?;
    }
    Ok(sink.write_all(b"\n}\n")?)
}

/// Each row gets a line.
fn write_array(sink: &mut dyn Write, array: &dyn Chunks) -> Result<()> {
    let Some((_, row_dims)) = array.shape().split_first() else {
        return array.for_each_chunk(&mut |scalar| write_element(sink, scalar, 0));
    };
    let mut separator = "";
    sink.write_all(b"[")?;
    array.for_each_chunk(&mut |chunk| {
        let mut next = 0;
        for _ in 0..chunk.dims()[0] {
            write!(sink, "{separator}\n    ")?;
            separator = ",";
            write_nested(sink, chunk, row_dims, &mut next)?;
        }
        Ok(())
    })?;
    Ok(sink.write_all(b"\n  ]")?)
}

/// Writes a block of the shape `dims`, which starts at the element `next`.
fn write_nested(
    sink: &mut dyn Write,
    chunk: &Tensor,
    dims: &[usize],
    next: &mut usize,
) -> Result<()> {
    let Some((&count, inner)) = dims.split_first() else {
        *next += 1;
        return write_element(sink, chunk, *next - 1);
    };
    sink.write_all(b"[")?;
    for index in 0..count {
        if index > 0 {
            sink.write_all(b", ")?;
        }
        write_nested(sink, chunk, inner, next)?;
    }
    Ok(sink.write_all(b"]")?)
}

fn write_element(sink: &mut dyn Write, chunk: &Tensor, index: usize) -> Result<()> {
    with_element!(
        chunk.dtype(),
        T => write_number(sink, chunk.as_slice::<T>()?[index])?,
        _ => write_string(sink, &chunk.as_strings()?[index])?
    );
    Ok(())
}

/// `Debug` gives the fewest digits that read back as the same number.
fn write_number(sink: &mut dyn Write, number: impl Debug) -> io::Result<()> {
    sink.write_all(match format!("{number:?}").as_bytes() {
        b"NaN" => b"\"NaN\"",
        b"inf" => b"\"Infinity\"",
        b"-inf" => b"\"-Infinity\"",
        digits => digits,
    })
}

fn write_string(sink: &mut dyn Write, bytes: &[u8]) -> io::Result<()> {
    match str::from_utf8(bytes) {
        Ok(text) => write!(sink, "{}", json!(text)),
        Err(_) => write!(sink, "{}", json!({"b64": BASE64_STANDARD.encode(bytes)})),
    }
}
