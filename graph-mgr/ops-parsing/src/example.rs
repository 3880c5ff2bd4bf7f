//! Reading a batch of Examples: first where each has the wanted features, and then a column of
//! values for each feature. The threads share the Examples in the first pass, and the features in
//! the second.
//!
//! An `Example` is a `SequenceExample` without feature lists, so one reader serves both.

use std::slice::Chunks;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use foldhash::HashMap;
use rondel_formats::wire;
use rondel_ops::support::prelude::*;
use rondel_ops::support::strings::quoted;
use rondel_tensor::ByteString;

use crate::column::Column;

/// The features that are worth a task of their own.
const GRAIN: usize = 1 << 10;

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
    let mut readers = Vec::new();
    for &(key, dtype) in wanted {
        let next = slots.len();
        let slot = *slots.entry(key).or_insert(next);
        readers.push(Reader {
            key,
            slot,
            column: Column::new(dtype)?,
            steps: Vec::new(),
            outcome: Ok(()),
        });
    }
    let width = slots.len().max(1);
    let found = find_all(context, examples, part, &slots, width)?;
    context.pool().for_each_chunk(
        &mut readers,
        GRAIN.div_ceil(examples.len().max(1)),
        |_, readers| {
            for reader in readers {
                reader.outcome = reader.read(part, found.chunks(width));
            }
        },
    );
    readers.into_iter().map(|reader| reader.finish(context)).collect()
}

/// The message of a feature or a feature list, if an Example has its key.
type Found<'a> = Option<&'a [u8]>;

struct Reader<'a> {
    key: &'a [u8],
    /// Its place among what is found in an Example.
    slot: usize,
    column: Column,
    steps: Vec<Option<usize>>,
    outcome: Result<()>,
}

impl<'a> Reader<'a> {
    fn read(&mut self, part: Part, examples: Chunks<Found>) -> Result<()> {
        self.steps.reserve(examples.len());
        self.column.lengths.reserve(examples.len());
        for (index, found) in examples.enumerate() {
            let before = self.column.lengths.len();
            let message = found[self.slot].unwrap_or_default();
            let pushed = match part {
                Part::Features => self.column.push(message),
                Part::FeatureLists => {
                    wire::repeated(message, 1).try_for_each(|it| self.column.push(it?))
                }
            };
            if let Err(error) = pushed {
                let key = quoted(self.key);
                bail!(InvalidArgument, "the feature {key} of Example {index}: {}", error.message());
            }
            self.steps.push(found[self.slot].map(|_| self.column.lengths.len() - before));
        }
        Ok(())
    }

    fn finish(self, context: &Context) -> Result<Feature<'a>> {
        self.outcome?;
        let (values, lengths) = self.column.finish(context)?;
        Ok(Feature { key: self.key, values, lengths, steps: self.steps })
    }
}

/// A row of `width` slots for each Example.
fn find_all<'a>(
    context: &Context,
    examples: &'a [ByteString],
    part: Part,
    slots: &HashMap<&[u8], usize>,
    width: usize,
) -> Result<Vec<Found<'a>>> {
    let mut found = values::zeros(context, &[examples.len(), width])?;
    let first_damaged = AtomicUsize::new(usize::MAX);
    context.pool().for_each_chunk(&mut found, GRAIN.next_multiple_of(width), |start, rows| {
        for (row, index) in rows.chunks_mut(width).zip(start / width..) {
            if find(&examples[index], part, slots, row).is_err() {
                first_damaged.fetch_min(index, Relaxed);
            }
        }
    });
    let index = first_damaged.into_inner();
    if let Some(example) = examples.get(index) {
        bail!(InvalidArgument, "input {index}, {}, is no serialised Example", quoted(example));
    }
    Ok(found)
}

/// Of several entries under one key, the last counts.
fn find<'a>(
    example: &'a [u8],
    part: Part,
    slots: &HashMap<&[u8], usize>,
    found: &mut [Found<'a>],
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
