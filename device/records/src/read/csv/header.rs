//! Which columns of a table feed which input.

use rondel_status::{Result, ResultExt, bail, ensure};
use rondel_tensor::{DType, Shape};

use super::rows::{Row, Rows};
use crate::input::Layout;
use crate::names::{self, are_alike, list, quote};
use crate::number::Number;
use crate::source::Match;
use crate::{Input, escape};

/// How many rows are searched for the header, which may stand below a title or comments.
const SEARCHED_ROWS: usize = 32;

pub(super) struct Header {
    /// Of the columns. A table of bare numbers has none.
    names: Vec<String>,
    pub width: usize,
    pub selections: Vec<Selection>,
}

/// The columns that hold a row of one input.
pub(super) struct Selection {
    pub input: usize,
    pub columns: Vec<usize>,
    pub row_shape: Shape,
}

impl Header {
    /// Leaves `rows` at the first row of data.
    pub fn read(rows: &mut Rows<'_>, inputs: &[Input], matching: Match) -> Result<Self> {
        let mut searched: Vec<Row> = Vec::new();
        let mut row = Row::default();
        let mut title_width = 0;
        while searched.len() < SEARCHED_ROWS && rows.read(&mut row)? {
            // Below a row as wide, a name is just a value.
            if searched.is_empty() || row.filled_len() > title_width {
                let header =
                    Self::by_name(&row, inputs).context(|| format!("line {}", row.line))?;
                if !header.selections.is_empty() {
                    return Ok(header);
                }
            }
            if !row.is_comment() {
                title_width = title_width.max(row.filled_len());
            }
            searched.push(std::mem::take(&mut row));
        }

        searched.drain(..searched.iter().take_while(|row| row.is_comment()).count());
        let is_title = |row: &Row| row.filled_len() == 1 && !has_numbers(row);
        let titles = searched.iter().take_while(|row| is_title(row)).count();
        if searched.get(titles).is_some_and(|header| !has_numbers(header))
            && inputs.iter().all(|input| input.dtype != DType::String)
        {
            searched.drain(..titles);
        }
        let Some(first) = searched.first() else { bail!(InvalidArgument, "the file is empty") };
        let header = match (inputs, matching) {
            ([input], Match::OrAll) if input.dtype != DType::String => {
                Self::of_all_columns(first, searched.get(1), input)?
            }
            ([_], Match::OrAll) => bail!(
                NotFound,
                "{}; rows:FILE feeds each row below the header as one string, and lines:FILE every line",
                names::not_found("column", inputs, &names_in(first)).message()
            ),
            _ => return Err(names::not_found("column", inputs, &names_in(first))),
        };
        if !header.names.is_empty() {
            searched.remove(0);
        }
        rows.put_back(searched);
        Ok(header)
    }

    /// A column as an error names it.
    pub fn name(&self, column: usize) -> String {
        self.names.get(column).map_or_else(|| (column + 1).to_string(), |name| quote(name))
    }

    fn by_name(row: &Row, inputs: &[Input]) -> Result<Self> {
        let names = names_in(row);
        let mut selections = Vec::new();
        for (input, Input { name, .. }) in inputs.iter().enumerate() {
            let is_taken = |column: &str| inputs.iter().any(|other| other.name == column);
            let exactly = |one: &str, column: &str| one == column;
            let loosely = |one: &str, column: &str| are_alike(one, column) && !is_taken(column);
            let selected = match select(&names, name, exactly)? {
                None => select(&names, name, loosely)?,
                exact => exact,
            };
            if let Some((columns, row_shape)) = selected {
                selections.push(Selection { input, columns, row_shape });
            }
        }
        Ok(Self { width: names.len(), names, selections })
    }

    /// The whole table as one input of numbers. Its first row is a header if it has none.
    fn of_all_columns(first: &Row, second: Option<&Row>, input: &Input) -> Result<Self> {
        let mut names = names_in(first);
        let width = names.len();
        ensure!(
            !is_numbered_header(&names, second),
            InvalidArgument,
            "line {}: {} may be values, or the names that pandas gives to columns; save the table \
             with header=False and index=False, or write the 0 as 0.0",
            first.line,
            list(&names)
        );
        let mut columns = Vec::from_iter(0..width);
        if has_numbers(first) {
            names.clear();
        } else {
            columns.retain(|&column| !names[column].is_empty()); // The index of pandas has no name.
        }
        let row_shape = flat(columns.len());
        let mut shape = row_shape.clone();
        shape.insert(0, 1);
        if !names.is_empty()
            && !input.dtype.is_complex()
            && input.fit(&shape, Layout::Rows).is_err()
        {
            bail!(
                InvalidArgument,
                "line {}: no column is called '{}', and all {} together do not fit {}{}; choose among {} \
                 with FILE#NAME or FILE#NAME,NAME",
                first.line,
                input.name,
                columns.len(),
                input.dtype,
                input.shape,
                list(&names)
            );
        }
        Ok(Self { names, width, selections: vec![Selection { input: 0, columns, row_shape }] })
    }
}

fn names_in(row: &Row) -> Vec<String> {
    let name = |index| {
        escape::without_apostrophe(String::from_utf8_lossy(row.cell(index)).trim()).to_owned()
    };
    (0..row.filled_len()).map(name).collect()
}

/// The columns for `wanted`, and the shape that they make: that column, or `wanted[0]` and those
/// that follow, or else the columns that it lists with commas.
fn select(
    names: &[String],
    wanted: &str,
    matches: impl Fn(&str, &str) -> bool,
) -> Result<Option<(Vec<usize>, Shape)>> {
    let find = |wanted: &str| {
        let mut columns = (0..names.len()).filter(|&column| matches(wanted, &names[column]));
        let first = columns.next();
        let is_unique = columns.next().is_none();
        ensure!(is_unique, InvalidArgument, "several columns are called '{wanted}'");
        Ok(first)
    };
    if let Some(column) = find(wanted)? {
        return Ok(Some((vec![column], Shape::SCALAR)));
    }

    let mut elements = Vec::new();
    for (column, name) in names.iter().enumerate() {
        if let Some((_, index)) = split_index(name).filter(|(stem, _)| matches(wanted, stem)) {
            elements.push((index, column));
        }
    }
    elements.sort_unstable();
    if let Some((last, _)) = elements.last() {
        let shape = Shape::from_iter(last.iter().map(|position| position.saturating_add(1)));
        let is_inside = |index: &[usize]| {
            index.len() == shape.rank() && index.iter().zip(last).all(|(at, last)| at <= last)
        };
        let is_full = shape.checked_elements()? == elements.len()
            && elements.iter().all(|(index, _)| is_inside(index))
            && elements.windows(2).all(|pair| pair[0].0 != pair[1].0);
        ensure!(
            is_full,
            InvalidArgument,
            "the columns of '{wanted}' do not fill the shape {shape}"
        );
        return Ok(Some((elements.into_iter().map(|(_, column)| column).collect(), shape)));
    }

    let listed: Option<Vec<_>> = wanted.split(',').map(find).collect::<Result<_>>()?;
    Ok(listed.map(|columns| {
        let shape = flat(columns.len());
        (columns, shape)
    }))
}

/// `x[1][2]` as `x` and `[1, 2]`.
fn split_index(name: &str) -> Option<(&str, Vec<usize>)> {
    let mut stem = name;
    let mut index = Vec::new();
    while index.len() < Shape::MAX_RANK
        && let Some((before, digits)) = stem.strip_suffix(']').and_then(|it| it.rsplit_once('['))
        && let Ok(position) = digits.parse()
    {
        stem = before;
        index.insert(0, position);
    }
    (!index.is_empty()).then_some((stem, index))
}

fn flat(columns: usize) -> Shape {
    if columns == 1 { Shape::SCALAR } else { Shape::from([columns]) }
}

/// A mistyped or missing number counts too, so that it gets an error and is not dropped as a name.
fn has_numbers(row: &Row) -> bool {
    names_in(row).iter().any(|cell| {
        let digits = cell.trim_start_matches(['+', '-', '−', '.', ',']);
        Number::parse(cell, DType::F64).is_some()
            || digits.starts_with(char::is_numeric)
            || ["n/a", "#n/a", "null"].contains(&&*cell.to_lowercase())
            || cell.starts_with('#') && cell.ends_with(['!', '?'])
    })
}

/// Whether the cells count from 0, and are unlike the row below.
fn is_numbered_header(cells: &[String], below: Option<&Row>) -> bool {
    let counts = cells.iter().enumerate().all(|(column, cell)| *cell == column.to_string());
    let has_fractions = below.is_some_and(|row| row.written().contains(&b'.'));
    counts && (cells.len() > 3 || cells.len() > 1 && has_fractions)
}
