//! A feed in the making, from elements that arrive in row-major order.

use rondel_status::{Result, bail, ensure};
use rondel_tensor::{DType, Shape};

use crate::feed::{Elements, Feed, Sizes};
use crate::input::{Input, Layout};
use crate::names::quote;
use crate::number::Number;
use crate::scratch::{ScratchStrings, ScratchWriter};

pub(crate) struct Builder<'a> {
    pub input: &'a Input,
    bytes: ScratchWriter,
    /// Of the strings in `bytes`.
    offsets: ScratchWriter,
    sizes: Sizes,
    element: Vec<u8>,
}

impl<'a> Builder<'a> {
    pub fn new(input: &'a Input) -> Result<Self> {
        let Input { name, dtype, .. } = input;
        let is_data = dtype.size().is_some() || *dtype == DType::String;
        ensure!(is_data, InvalidArgument, "'{name}' takes a {dtype}, which no file holds");
        let mut offsets = ScratchWriter::new();
        offsets.append(&0u64.to_ne_bytes())?;
        let bytes = ScratchWriter::new();
        Ok(Self { input, bytes, offsets, sizes: Sizes::default(), element: Vec::new() })
    }

    pub fn takes_strings(&self) -> bool {
        self.input.dtype == DType::String
    }

    pub fn push_number(&mut self, number: Number) -> Result<()> {
        self.element.clear();
        number.append_to(&mut self.element, self.input.dtype.part())?;
        self.bytes.append(&self.element).map(drop)
    }

    pub fn push_bytes(&mut self, string: &[u8]) -> Result<()> {
        ensure!(self.takes_strings(), InvalidArgument, "expected a number, but found bytes");
        self.sizes.add(string.len() as u64);
        let end = self.bytes.append(string)?;
        self.offsets.append(&end.to_ne_bytes()).map(drop)
    }

    /// Pushes the text itself, or the number that it spells.
    pub fn push_text(&mut self, text: &str) -> Result<()> {
        if self.takes_strings() {
            return self.push_bytes(text.as_bytes());
        }
        let dtype = self.input.dtype.part();
        match Number::parse(text.trim(), dtype) {
            Some(number) => self.push_number(number),
            None if text.is_empty() => self.refuse_missing(),
            None => bail!(InvalidArgument, "expected {dtype}, but found {}", quote(text)),
        }
    }

    pub fn refuse_missing(&self) -> Result<()> {
        let is_float = self.input.dtype.is_float();
        let advice = if is_float { " (an unknown number is \"NaN\")" } else { "" };
        bail!(InvalidArgument, "the value is missing{advice}")
    }

    /// `shape` is that of what was pushed, which has two parts for each complex number.
    pub fn finish(self, mut shape: Shape, layout: Layout) -> Result<Feed> {
        if self.input.dtype.is_complex() && shape.elements() > 0 {
            ensure!(
                shape.last() == Some(&2),
                InvalidArgument,
                "'{}' takes complex numbers, each as its real and imaginary part, but the values \
                 have the shape {shape}",
                self.input.name
            );
            shape.remove(shape.rank() - 1);
        }
        let elements = if self.takes_strings() {
            let text = self.bytes.finish()?;
            let offsets = self.offsets.finish()?;
            Elements::Strings(Box::new(ScratchStrings { text, offsets, sizes: self.sizes }))
        } else {
            Elements::Numbers(self.bytes.finish()?)
        };
        Feed::new(self.input, shape, layout, elements)
    }
}
