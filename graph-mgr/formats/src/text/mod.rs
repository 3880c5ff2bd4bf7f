//! Protobuf's text format, translated to and from the binary one by a small schema.

mod lex;
mod parse;
mod print;

pub(crate) use parse::{first_field, to_wire};
pub(crate) use print::from_wire;
