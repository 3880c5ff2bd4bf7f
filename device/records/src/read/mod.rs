//! A reader for each format.

pub(crate) mod csv;
pub(crate) mod files;
pub(crate) mod json;
pub(crate) mod lines;
mod nesting;
pub(crate) mod numpy;
pub(crate) mod tfrecord;

use rondel_status::{Result, status};

use crate::Feed;
use crate::names::quote;

/// The feeds that a file has, each with the position of its input. There is at least one.
pub(crate) type Found = Vec<(usize, Feed)>;

fn utf8(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|_| {
        let text = quote(&String::from_utf8_lossy(bytes));
        status!(InvalidArgument, "{text} is not UTF-8; save the file as UTF-8")
    })
}
