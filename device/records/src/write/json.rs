//! JSON and JSON Lines.

use std::io::Write;

use rondel_npy::Chunks;
use rondel_status::Result;
use rondel_tensor::{DType, Tensor};
use serde_json::json;

use super::spell;
use super::table::{Block, for_each_row};
use crate::escape::to_base64_object;

/// Writes an object with a nested list for each array. Each row gets a line.
pub fn json(sink: &mut dyn Write, arrays: &[(&str, &dyn Chunks)]) -> Result<()> {
    sink.write_all(b"{")?;
    for (index, &(name, array)) in arrays.iter().enumerate() {
        write!(sink, "{}\n  {}: ", if index == 0 { "" } else { "," }, json!(name))?;
        let is_list = array.shape().rank() > 0;
        let mut separator = if is_list { "\n    " } else { "" };
        sink.write_all(if is_list { b"[" } else { b"" })?;
        for_each_row(&[(name, array)], |row| {
            sink.write_all(separator.as_bytes())?;
            separator = ",\n    ";
            write_block(sink, &row[0])
        })?;
        sink.write_all(if is_list { b"\n  ]" } else { b"" })?;
    }
    Ok(sink.write_all(b"\n}\n")?)
}

/// Writes a line for each row, with an object that has that row of each array.
pub fn json_lines(sink: &mut dyn Write, arrays: &[(&str, &dyn Chunks)]) -> Result<()> {
    let keys = Vec::from_iter(arrays.iter().map(|(name, _)| json!(name).to_string()));
    for_each_row(arrays, |row| {
        for (index, (key, block)) in keys.iter().zip(row).enumerate() {
            write!(sink, "{}{key}: ", if index == 0 { "{" } else { ", " })?;
            write_block(sink, block)?;
        }
        Ok(sink.write_all(b"}\n")?)
    })
}

fn write_block(sink: &mut dyn Write, &Block { chunk, start, dims }: &Block<'_>) -> Result<()> {
    let Some((&count, dims)) = dims.split_first() else { return write_element(sink, chunk, start) };
    let stride: usize = dims.iter().product();
    sink.write_all(b"[")?;
    for index in 0..count {
        if index > 0 {
            sink.write_all(b", ")?;
        }
        write_block(sink, &Block { chunk, start: start + index * stride, dims })?;
    }
    Ok(sink.write_all(b"]")?)
}

fn write_element(sink: &mut dyn Write, chunk: &Tensor, index: usize) -> Result<()> {
    let text = if chunk.dtype() == DType::String {
        let bytes = &chunk.as_strings()?[index];
        str::from_utf8(bytes).map_or_else(|_| to_base64_object(bytes), |it| json!(it).to_string())
    } else {
        let number = spell(chunk, index)?;
        let is_finite = !matches!(&*number, "NaN" | "Infinity" | "-Infinity");
        if is_finite { number } else { format!("\"{number}\"") }
    };
    Ok(sink.write_all(text.as_bytes())?)
}
