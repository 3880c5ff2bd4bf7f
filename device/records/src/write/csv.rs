//! CSV. Text is always in quotes, which keeps its spaces and tells it from an empty row.

use std::io::Write;

use rondel_npy::Chunks;
use rondel_status::{Result, ensure};
use rondel_tensor::DType;

use super::spell;
use super::table::{Block, for_each_row, row_shape};
use crate::escape::to_cell;

/// Writes a header and a line for each row. An array whose rows have several elements has a column
/// for each, such as `scores[0]`.
pub fn csv(sink: &mut dyn Write, arrays: &[(&str, &dyn Chunks)]) -> Result<()> {
    let mut cells = Vec::new();
    for &(name, array) in arrays {
        let shape = row_shape(array);
        ensure!(
            shape.elements() > 0,
            InvalidArgument,
            "the rows of '{name}' are empty, and so have no columns; write a .json or .npz file"
        );
        cells.extend((0..shape.elements()).map(|element| column_name(name, &shape, element)));
    }
    writeln!(sink, "{}", cells.join(","))?;
    for_each_row(arrays, |row| {
        cells.clear();
        for &Block { chunk, start, dims } in row {
            for index in start..start + dims.iter().product::<usize>() {
                cells.push(match chunk.dtype() {
                    DType::String => quoted(&chunk.as_strings()?[index]),
                    _ => spell(chunk, index)?,
                });
            }
        }
        Ok(writeln!(sink, "{}", cells.join(","))?)
    })
}

fn column_name(array: &str, dims: &[usize], mut element: usize) -> String {
    let mut name = array.to_owned();
    for size in dims.iter().rev() {
        name.insert_str(array.len(), &format!("[{}]", element % size));
        element /= size;
    }
    let is_plain = name.chars().all(|c| c.is_alphanumeric() || "_/:.[]".contains(c));
    if is_plain { name } else { quoted(name.as_bytes()) }
}

fn quoted(string: &[u8]) -> String {
    format!("\"{}\"", to_cell(string).replace('"', "\"\""))
}
