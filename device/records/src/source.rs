//! Where data comes from, as a user writes it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fmt, slice};

use rondel_npy::Array;
use rondel_status::{Result, ResultExt, bail, ensure};
use rondel_tensor::DType;

use crate::format::Format;
use crate::names::list;
use crate::number::Number;
use crate::read::{Found, csv, files, json, lines, numpy, tfrecord};
use crate::stream::Stream;
use crate::{Feed, Input};

/// A literal in JSON, or `[FORMAT:]PATH[#NAME]`.
#[derive(Clone, Debug)]
pub struct Source(Origin);

#[derive(Clone, Debug)]
enum Origin {
    Literal(String),
    File(Location),
}

#[derive(Clone, Debug)]
struct Location {
    path: PathBuf,
    format: Option<Format>,
    /// The column, key or array to take, or several columns with commas between them.
    member: Option<String>,
}

impl Source {
    /// A path that exists is taken as it is, whatever else it looks like. `-` is standard input.
    pub fn parse(word: &OsStr) -> Self {
        let word = word.as_bytes();
        let mut location = Location { path: path_of(word), format: None, member: None };
        if location.path.exists() {
            return Self(Origin::File(location));
        }
        if let Ok(text) = str::from_utf8(word)
            && (text.trim_start().starts_with(['[', '{', '"'])
                || Number::parse(text, DType::F64).is_some())
        {
            return Self(Origin::Literal(text.into()));
        }
        let mut rest = word;
        if let Some(colon) = word.iter().position(|&byte| byte == b':')
            && let Some(format) = Format::of_prefix(&word[..colon])
        {
            rest = &word[colon + 1..];
            location = Location { path: path_of(rest), format: Some(format), member: None };
        }
        if !location.path.exists()
            && let Some(hash) = rest.iter().rposition(|&byte| byte == b'#')
        {
            location.path = path_of(&rest[..hash]);
            location.member = Some(String::from_utf8_lossy(&rest[hash + 1..]).into());
        }
        Self(Origin::File(location))
    }

    /// Whether this is a literal, or its path exists.
    pub fn exists(&self) -> bool {
        match &self.0 {
            Origin::Literal(_) => true,
            Origin::File(location) => location.path.exists(),
        }
    }

    /// The values of one input: the member with its name, or else all that there is.
    pub fn open(&self, input: &Input) -> Result<Feed> {
        Ok(self.open_all(slice::from_ref(input))?.remove(0).1)
    }

    /// The values of those inputs that have a column, a key or an array, each with its position in
    /// `inputs`. It is an error if none has.
    pub fn open_all(&self, inputs: &[Input]) -> Result<Vec<(usize, Feed)>> {
        match &self.0 {
            Origin::Literal(text) => json::read_literal(text, inputs),
            Origin::File(location) => {
                // NumPy's files name themselves in their errors.
                let format = location.format(inputs).context(|| self)?;
                let found = location.open(format, inputs);
                if format == Format::Numpy { found } else { found.context(|| self) }
            }
        }
    }

    /// The array for a tensor whose type is not known, or `None` if this is not one of NumPy's
    /// files, which alone state their types.
    pub fn open_as_stored(&self, name: &str) -> Result<Option<Feed>> {
        match &self.0 {
            Origin::File(location) if location.format(&[]).context(|| self)? == Format::Numpy => {
                let name = location.member.as_deref().unwrap_or(name);
                Ok(Some(Array::open_preferring(&location.path, name)?.into()))
            }
            _ => Ok(None),
        }
    }
}

fn path_of(word: &[u8]) -> PathBuf {
    if word == b"-" { "/dev/stdin".into() } else { OsStr::from_bytes(word).into() }
}

impl Location {
    fn format(&self, inputs: &[Input]) -> Result<Format> {
        if let [Input { dtype: DType::String, .. }] = inputs {
            let advice = "text itself goes in double quotes, as in 'NAME=\"some text\"'";
            ensure!(self.path.try_exists()?, NotFound, "there is no such file; {advice}");
        }
        self.format.map_or_else(|| Format::of(&self.path, inputs), Ok)
    }

    fn open(&self, format: Format, inputs: &[Input]) -> Result<Found> {
        let path = &*self.path;
        let Some(member) = &self.member else { return read(path, format, inputs) };
        let renamed = [Input { name: member.clone(), ..only(inputs)?.clone() }];
        match format {
            Format::Numpy => {
                Ok(vec![(0, numpy::feed(path, &inputs[0], Array::open_member(path, member)?)?)])
            }
            Format::Json => json::read(&Stream::open(path)?, &renamed, Match::Exactly),
            Format::JsonLines => json::read_lines(&Stream::open(path)?, &renamed, Match::Exactly),
            Format::Csv => csv::read(&Stream::open(path)?, &renamed, Match::Exactly),
            _ => bail!(InvalidArgument, "it has no named parts, so '#{member}' cannot choose one"),
        }
    }
}

/// What an input gets of a file in which nothing has its name.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Match {
    /// Nothing.
    Exactly,
    /// All that the file holds, if there is no other input.
    OrAll,
}

fn read(path: &Path, format: Format, inputs: &[Input]) -> Result<Found> {
    let feed = match format {
        Format::Numpy => return numpy::read(path, inputs),
        Format::Json => return json::read(&Stream::open(path)?, inputs, Match::OrAll),
        Format::JsonLines => return json::read_lines(&Stream::open(path)?, inputs, Match::OrAll),
        Format::Csv => return csv::read(&Stream::open(path)?, inputs, Match::OrAll),
        Format::Lines => lines::read(&Stream::open(path)?, only(inputs)?),
        Format::Rows => csv::read_rows(&Stream::open(path)?, of_strings(inputs)?),
        Format::TfRecord => tfrecord::read(path, of_strings(inputs)?),
        Format::Files => files::read_all(path, of_strings(inputs)?),
        Format::Bytes => files::read_one(path, of_strings(inputs)?),
    };
    Ok(vec![(0, feed?)])
}

fn only(inputs: &[Input]) -> Result<&Input> {
    let [input] = inputs else {
        let names = list(&Vec::from_iter(inputs.iter().map(|input| &input.name)));
        bail!(InvalidArgument, "it feeds one input; say with INPUT=FILE which of {names}");
    };
    Ok(input)
}

fn of_strings(inputs: &[Input]) -> Result<&Input> {
    let input @ Input { name, dtype, .. } = only(inputs)?;
    ensure!(
        *dtype == DType::String,
        InvalidArgument,
        "it gives strings of bytes, but '{name}' takes {dtype}"
    );
    Ok(input)
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Origin::Literal(text) => f.write_str(text),
            Origin::File(location) => location.path.display().fmt(f),
        }
    }
}
