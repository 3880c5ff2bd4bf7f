//! Filling a table from the lines of a file, as from a model's vocabulary.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use rondel_kernel::FileAccess;
use rondel_ops::support::prelude::*;
use rondel_ops::support::strings::{self, Parsed, Strings, quoted};

use crate::handles::with_table;
use crate::table::Table;

pub fn define(ops: &mut Registry) {
    for signature in [
        "InitializeTableFromTextFile(table_handle: ref string, filename: string) \
         { key_index: int, value_index: int, vocab_size: int = -1, delimiter: string = '\t', \
         offset: int = 0 }",
        "stateful InitializeTableFromTextFileV2(table_handle: resource, filename: string) \
         { key_index: int, value_index: int, vocab_size: int = -1, delimiter: string = '\t', \
         offset: int = 0 }",
    ] {
        ops.define(signature, |spec| {
            let layout = Layout::new(spec)?;
            let access = spec.service::<FileAccess>().unwrap_or_default();
            with_table(spec, move |context, table| {
                let name = String::from_utf8_lossy(strings::scalar(context.input(1))?);
                if !table.is_filled() {
                    access.check_read(Path::new(&*name))?;
                    layout.fill(table, Path::new(&*name)).context(|| &name)?;
                }
                Ok(Vec::new())
            })
        });
    }
}

/// Where a line has its key or its value.
#[derive(Clone, Copy)]
enum Field {
    WholeLine,
    LineNumber,
    Column(usize),
}

struct Layout {
    fields: [Field; 2],
    delimiter: u8,
    line_count: Option<usize>,
    first_number: i64,
}

impl Layout {
    fn new(spec: &KernelSpec) -> Result<Self> {
        let field = |name| match spec.attr::<i64>(name)? {
            -2 => Ok(Field::WholeLine),
            -1 => Ok(Field::LineNumber),
            _ => spec.attr(name).map(Field::Column),
        };
        let &[delimiter] = spec.attr::<&[u8]>("delimiter")? else {
            bail!(InvalidArgument, "the delimiter must be one byte")
        };
        Ok(Self {
            fields: [field("key_index")?, field("value_index")?],
            delimiter,
            line_count: spec.attr("vocab_size").ok(),
            first_number: spec.attr("offset")?,
        })
    }

    fn fill(&self, table: &Table, path: &Path) -> Result<()> {
        let lines = BufReader::new(File::open(path)?).split(b'\n');
        let mut columns = [Strings::default(), Strings::default()];
        for (index, line) in lines.take(self.line_count.unwrap_or(usize::MAX)).enumerate() {
            let mut line = line?;
            line.retain(|&byte| byte != b'\r');
            let number = index + 1;
            ensure!(!line.is_empty(), InvalidArgument, "line {number} is empty");
            for (column, field) in columns.iter_mut().zip(self.fields) {
                match field {
                    Field::WholeLine => column.push(&line),
                    Field::LineNumber => {
                        column.push(self.first_number.wrapping_add(index as i64).to_string())
                    }
                    Field::Column(at) => match line.split(|&byte| byte == self.delimiter).nth(at) {
                        Some(cell) => column.push(cell),
                        None => bail!(InvalidArgument, "line {number} has no column {at}"),
                    },
                }?;
            }
        }
        let found = columns[0].count();
        let wanted = self.line_count.unwrap_or(found);
        ensure!(
            found == wanted,
            InvalidArgument,
            "it has {found} lines, but vocab_size is {wanted}"
        );
        let [keys, values] = columns;
        table.import(&convert(keys, table.key.dtype)?, &convert(values, table.value.dtype)?)
    }
}

fn convert(cells: Strings, dtype: DType) -> Result<Tensor> {
    fn parse<T: Parsed>(cells: &Tensor) -> Result<Tensor> {
        let mut numbers = Vec::<T>::new();
        for (cell, line) in cells.as_strings()?.iter().zip(1..) {
            let wrong =
                || status!(InvalidArgument, "line {line}: {} is no {}", quoted(cell), T::DTYPE);
            numbers.push(strings::parse(cell).ok_or_else(wrong)?);
        }
        Ok(numbers.into())
    }
    let cells = cells.into_vector()?;
    match dtype {
        DType::String => Ok(cells),
        DType::I32 => parse::<i32>(&cells),
        DType::I64 => parse::<i64>(&cells),
        DType::F32 => parse::<f32>(&cells),
        DType::F64 => parse::<f64>(&cells),
        _ => bail!(InvalidArgument, "a table of {dtype} cannot be read from text"),
    }
}
