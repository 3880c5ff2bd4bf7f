//! The values of one feature, over all the Examples of a batch.

use rondel_formats::wire::{self, Number};
use rondel_ops::support::prelude::*;
use rondel_ops::support::strings::Strings;

/// The fields of `Feature`, by number from 1. Each is a message with its values in field 1.
pub const KINDS: [(&str, DType); 3] =
    [("bytesList", DType::String), ("floatList", DType::F32), ("int64List", DType::I64)];

pub struct Column {
    values: Values,
    /// For each row, its number of values. It is `None` if the row lacks the feature.
    pub lengths: Vec<Option<usize>>,
}

enum Values {
    Strings(Strings),
    Floats(Vec<f32>),
    Integers(Vec<i64>),
}

impl Column {
    pub fn new(dtype: DType) -> Result<Self> {
        let values = match dtype {
            DType::String => Values::Strings(Strings::default()),
            DType::F32 => Values::Floats(Vec::new()),
            DType::I64 => Values::Integers(Vec::new()),
            _ => bail!(InvalidArgument, "a feature is string, float32 or int64, not {dtype}"),
        };
        Ok(Self { values, lengths: Vec::new() })
    }

    /// Adds a row from a `Feature` message.
    pub fn push(&mut self, feature: &[u8]) -> Result<()> {
        let Some(field) = wire::fields(feature).last() else {
            self.lengths.push(None);
            return Ok(());
        };
        let (number, list) = field?;
        let (dtype, before) = self.type_and_count();
        let Some(&(_, found)) = KINDS.get(number as usize - 1) else {
            bail!(InvalidArgument, "it is of an unknown kind")
        };
        ensure!(found == dtype, InvalidArgument, "it holds {found}, but the model expects {dtype}");
        for field in wire::fields(list.bytes()?) {
            let (1, value) = field? else { continue };
            match &mut self.values {
                Values::Strings(strings) => strings.push(value.bytes()?),
                Values::Floats(floats) => value.numbers(Number::Fixed32, |bits| {
                    floats.push(f32::from_bits(bits as u32));
                    Ok(())
                }),
                Values::Integers(integers) => value.numbers(Number::Varint, |bits| {
                    integers.push(bits as i64);
                    Ok(())
                }),
            }?;
        }
        self.lengths.push(Some(self.type_and_count().1 - before));
        Ok(())
    }

    /// All values as a vector, and the lengths.
    pub fn finish(self, context: &Context) -> Result<(Tensor, Vec<Option<usize>>)> {
        let values = match self.values {
            Values::Strings(strings) => strings.into_vector(),
            Values::Floats(floats) => values::vector(context, &floats),
            Values::Integers(integers) => values::vector(context, &integers),
        };
        Ok((values?, self.lengths))
    }

    fn type_and_count(&self) -> (DType, usize) {
        match &self.values {
            Values::Strings(strings) => (DType::String, strings.count()),
            Values::Floats(floats) => (DType::F32, floats.len()),
            Values::Integers(integers) => (DType::I64, integers.len()),
        }
    }
}
