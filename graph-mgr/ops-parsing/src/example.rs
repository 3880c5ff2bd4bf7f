//! One pass over a batch of Examples, which fills a column for each wanted feature.
//!
//! An `Example` is a `SequenceExample` without feature lists, so one reader serves both.

use foldhash::HashMap;
use rondel_formats::wire;
use rondel_ops::support::prelude::*;
use rondel_ops::support::strings::quoted;
use rondel_tensor::ByteString;

use crate::column::Column;

/// The two maps of a `SequenceExample`, by their field numbers.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Features = 1,
    FeatureLists = 2,
}

/// A feature that has been read. A feature list has a row for each step of each Example.
pub struct Feature<'a> {
    pub key: &'a [u8],
    pub values: Tensor,
    /// For each row, its number of values. It is `None` if the row lacks the feature.
    pub lengths: Vec<Option<usize>>,
    /// For each Example, its number of rows. It is `None` if the Example lacks the key.
    pub steps: Vec<Option<usize>>,
}

pub fn read<'a>(
    context: &Context,
    examples: &[ByteString],
    part: Part,
    wanted: &[(&'a [u8], DType)],
) -> Result<Vec<Feature<'a>>> {
    let mut slots = HashMap::default();
    let mut columns = Vec::new();
    for &(key, dtype) in wanted {
        let next = slots.len();
        columns.push((*slots.entry(key).or_insert(next), Column::new(dtype)?, Vec::new()));
    }
    let mut found = vec![None; slots.len()];
    for (index, example) in examples.iter().enumerate() {
        found.fill(None);
        find(example, part, &slots, &mut found).map_err(|_| {
            status!(InvalidArgument, "input {index}, {}, is no serialised Example", quoted(example))
        })?;
        for ((slot, column, steps), (key, _)) in columns.iter_mut().zip(wanted) {
            let before = column.lengths.len();
            let message = found[*slot].unwrap_or_default();
            let pushed = match part {
                Part::Features => column.push(message),
                Part::FeatureLists => {
                    wire::repeated(message, 1).try_for_each(|it| column.push(it?))
                }
            };
            pushed.map_err(|error| {
                let key = quoted(key);
                status!(
                    InvalidArgument,
                    "the feature {key} of Example {index}: {}",
                    error.message()
                )
            })?;
            steps.push(found[*slot].map(|_| column.lengths.len() - before));
        }
    }
    let finish = |((_, column, steps), &(key, _)): ((_, Column, _), _)| {
        let (values, lengths) = column.finish(context)?;
        Ok(Feature { key, values, lengths, steps })
    };
    columns.into_iter().zip(wanted).map(finish).collect()
}

/// Of several entries under one key, the last counts.
fn find<'a>(
    example: &'a [u8],
    part: Part,
    slots: &HashMap<&[u8], usize>,
    found: &mut [Option<&'a [u8]>],
) -> Result<()> {
    for map in wire::repeated(example, part as u32) {
        for entry in wire::repeated(map?, 1) {
            let mut key_and_value = [&[][..]; 2];
            for field in wire::fields(entry?) {
                if let (number @ 1..=2, value) = field? {
                    key_and_value[number as usize - 1] = value.bytes()?;
                }
            }
            if let Some(&slot) = slots.get(key_and_value[0]) {
                found[slot] = Some(key_and_value[1]);
            }
        }
    }
    Ok(())
}
