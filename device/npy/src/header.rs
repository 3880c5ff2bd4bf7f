//! The header of a `.npy` file: a magic string, a version, and a Python dictionary.

use rondel_status::{Result, Status, bail, ensure, status};
use rondel_tensor::{DType, Shape};

use crate::source::Source;

const MAGIC: &[u8] = b"\x93NUMPY";
const MAX_HEADER_BYTES: usize = 1 << 16;

const CODES: [(&str, DType); 15] = [
    ("b1", DType::Bool),
    ("i1", DType::I8),
    ("i2", DType::I16),
    ("i4", DType::I32),
    ("i8", DType::I64),
    ("u1", DType::U8),
    ("u2", DType::U16),
    ("u4", DType::U32),
    ("u8", DType::U64),
    ("f2", DType::F16),
    ("f4", DType::F32),
    ("f8", DType::F64),
    ("c8", DType::C64),
    ("c16", DType::C128),
    ("V2", DType::BF16),
];

pub(crate) struct Header {
    pub dtype: DType,
    pub shape: Shape,
    /// The bytes in an element.
    pub width: usize,
    /// Whether strings are UTF-32, not bytes.
    pub unicode: bool,
    /// Whether the byte order is not this machine's.
    pub swapped: bool,
    pub fortran: bool,
    /// Where the elements start.
    pub end: u64,
}

impl Header {
    pub fn read(source: &Source) -> Result<Self> {
        let head = source.head(64)?;
        ensure!(head.starts_with(MAGIC), InvalidArgument, "{}", foreign(&head));
        let (start, len) = match head[MAGIC.len()..] {
            [1, _, a, b, ..] => (10, u16::from_le_bytes([a, b]).into()),
            [2 | 3, _, a, b, c, d, ..] => (12, u32::from_le_bytes([a, b, c, d]) as usize),
            [major @ (0 | 4..), minor, ..] => {
                bail!(Unimplemented, "version {major}.{minor} of .npy is not supported")
            }
            _ => bail!(DataLoss, "the file is truncated inside its header"),
        };
        ensure!(
            len <= MAX_HEADER_BYTES,
            InvalidArgument,
            "the header exceeds the limit of {MAX_HEADER_BYTES} bytes"
        );
        let mut text = vec![0; len];
        source.read_at(start, &mut text)?;
        Self::parse(&String::from_utf8_lossy(&text), start + len as u64)
    }

    fn parse(text: &str, end: u64) -> Result<Self> {
        let descr = value(text, "descr")?;
        ensure!(
            !descr.starts_with('['),
            Unimplemented,
            "the array holds records; save each field as its own array"
        );
        let descr = descr.strip_prefix(['\'', '"']).and_then(|rest| rest.split(['\'', '"']).next());
        let descr = descr.ok_or_else(|| damaged("descr"))?;
        let code = descr.trim_start_matches(['<', '>', '|', '=']);
        let (dtype, width) = element(code)?;
        let fortran = match value(text, "fortran_order")? {
            flag if flag.starts_with("True") => true,
            flag if flag.starts_with("False") => false,
            _ => return Err(damaged("fortran_order")),
        };
        let dims = value(text, "shape")?.strip_prefix('(').and_then(|rest| rest.split_once(')'));
        let dims = dims
            .ok_or_else(|| damaged("shape"))?
            .0
            .split(',')
            .map(str::trim)
            .filter(|dim| !dim.is_empty());
        // Python 2 wrote sizes as `3L`.
        let shape = dims.map(|dim| dim.trim_end_matches('L').parse().map_err(|_| damaged("shape")));
        let shape: Shape = shape.collect::<Result<_>>()?;
        shape.checked_elements()?;
        let swapped = descr.starts_with(if cfg!(target_endian = "little") { '>' } else { '<' });
        Ok(Self {
            dtype,
            fortran: fortran && shape.rank() > 1,
            shape,
            width,
            unicode: code.starts_with('U'),
            swapped,
            end,
        })
    }
}

/// The text that follows `key` in the dictionary.
fn value<'a>(text: &'a str, key: &str) -> Result<&'a str> {
    let rest = text.split_once(key).and_then(|(_, rest)| rest.strip_prefix(['\'', '"']));
    rest.and_then(|rest| rest.trim_start().strip_prefix(':'))
        .map(str::trim_start)
        .ok_or_else(|| damaged(key))
}

fn element(code: &str) -> Result<(DType, usize)> {
    if let Some(&(_, dtype)) = CODES.iter().find(|row| row.0 == code) {
        return Ok((dtype, dtype.size().unwrap_or(1)));
    }
    let count =
        code.get(1..).and_then(|count| count.parse::<u32>().ok()).filter(|&count| count > 0);
    match (code.chars().next(), count) {
        (Some('S'), Some(count)) => Ok((DType::String, count as usize)),
        (Some('U'), Some(count)) => Ok((DType::String, (count as usize).saturating_mul(4))),
        (Some('O'), _) => bail!(
            Unimplemented,
            "the array holds pickled Python objects; convert it with astype() to numbers or str before saving"
        ),
        (Some('c'), _) => {
            bail!(Unimplemented, "the array holds complex numbers, which are not supported")
        }
        (Some('M' | 'm'), _) => {
            bail!(Unimplemented, "the array holds dates or durations; convert it with astype()")
        }
        _ => bail!(Unimplemented, "the element type {code:?} is not supported"),
    }
}

fn damaged(key: &str) -> Status {
    status!(InvalidArgument, "the header is damaged: it has no valid '{key}'")
}

fn foreign(head: &[u8]) -> &'static str {
    match head {
        [] => "the file is empty",
        _ if MAGIC.starts_with(head) => "the file is truncated inside its header",
        _ if head.starts_with(b"version https://git-lfs") => {
            "this is a Git LFS pointer; fetch it with `git lfs pull`"
        }
        [0x80, 2..=5, ..] => "this is a Python pickle, not a .npy file; write it with numpy.save",
        [0x89, b'H', b'D', b'F', ..] => {
            "this is an HDF5 file, not a .npy file; write it with numpy.save"
        }
        [0x1f, 0x8b, ..] => "this is a gzip file, not a .npy file; unpack it first",
        _ if head.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace()) => {
            "this is text, not a .npy file; its name should end in .csv, .json, .jsonl or .txt"
        }
        _ => "this is not a .npy file",
    }
}

/// The header for elements of `width` bytes, in this machine's byte order.
pub(crate) fn encode(dtype: DType, width: usize, dims: &[usize]) -> Result<Vec<u8>> {
    let order = if cfg!(target_endian = "little") { '<' } else { '>' };
    let descr = match CODES.iter().find(|row| row.1 == dtype) {
        Some((code, _)) => format!("{}{code}", if width == 1 { '|' } else { order }),
        None if dtype == DType::String => format!("|S{width}"),
        None => bail!(InvalidArgument, "NumPy cannot hold a tensor of {dtype}"),
    };
    let dims: String = dims.iter().map(|dim| format!("{dim},")).collect();
    let text = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({dims}), }}");
    let len = (10 + text.len() + 1).next_multiple_of(64) - 10; // `Shape::MAX_RANK` keeps it within 16 bits.
    Ok([MAGIC, &[1, 0], &(len as u16).to_le_bytes(), format!("{text:0$}\n", len - 1).as_bytes()]
        .concat())
}
