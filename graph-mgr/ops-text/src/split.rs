//! From strings to tokens, and from tokens to n-grams.

use memchr::memmem::Finder;
use rondel_ops::support::prelude::*;
use rondel_ops::support::strings::{self, Strings};

use crate::edit::is_space;
use crate::tokens::Tokens;

pub fn define(ops: &mut Registry) {
    ops.define(
        "StringSplit(input: string, delimiter: string) -> (indices: int64, values: string, \
         shape: int64) { skip_empty: bool = true }",
        |spec| {
            let skips_empty: bool = spec.attr("skip_empty")?;
            several(move |context| {
                let delimiters = strings::scalar(context.input(1))?;
                split_each(context, |string, tokens| {
                    if delimiters.is_empty() || string.is_empty() {
                        return string.chunks(1).try_for_each(|byte| tokens.push(byte));
                    }
                    let parts = string.split(|byte| delimiters.contains(byte));
                    parts
                        .filter(|it| !(skips_empty && it.is_empty()))
                        .try_for_each(|it| tokens.push(it))
                })
            })
        },
    );
    ops.define(
        "StringSplitV2(input: string, sep: string) -> (indices: int64, values: string, \
         shape: int64) { maxsplit: int = -1 }",
        |spec| {
            let splits = spec.attr("maxsplit").unwrap_or(usize::MAX);
            several(move |context| match strings::scalar(context.input(1))? {
                _ if splits == 0 => split_each(context, |string, tokens| tokens.push(string)),
                [] => split_each(context, |string, tokens| split_at_spaces(string, splits, tokens)),
                separator => {
                    let finder = Finder::new(separator);
                    split_each(context, |string, tokens| {
                        let mut start = 0;
                        for found in finder.find_iter(string).take(splits) {
                            tokens.push(&string[start..found])?;
                            start = found + separator.len();
                        }
                        tokens.push(&string[start..])
                    })
                }
            })
        },
    );
    ops.define(
        "StringNGrams(data: string, data_splits: Tsplits) -> (ngrams: string, \
         ngrams_splits: Tsplits) { separator: string, ngram_widths: list(int), \
         left_pad: string, right_pad: string, pad_width: int, preserve_short_sequences: bool, \
         Tsplits: type = int64 }",
        |spec| {
            let grams = NGrams::new(spec)?;
            several(move |context| grams.compute(context))
        },
    );
}

/// A sparse matrix with the tokens of each string in a row.
fn split_each(
    context: &Context,
    split: impl Fn(&[u8], &mut Tokens) -> Result<()>,
) -> Result<[Tensor; 3]> {
    let [rows] = args::dims(context.input(0), "the input")?;
    let Tokens { all, counts, .. } = Tokens::of(context.input(0).as_strings()?, split)?;
    let mut indices = context.allocate(DType::I64, [all.count(), 2])?;
    let places = counts
        .iter()
        .zip(0..)
        .flat_map(|(&count, row)| (0..count).map(move |column| [row, column]));
    for (index, place) in indices.as_mut_slice::<i64>()?.as_chunks_mut().0.iter_mut().zip(places) {
        *index = place;
    }
    let widest = counts.iter().copied().max().unwrap_or(0);
    Ok([indices, all.into_vector()?, [rows as i64, widest].into()])
}

fn split_at_spaces(mut rest: &[u8], mut splits: usize, tokens: &mut Tokens) -> Result<()> {
    loop {
        rest = &rest[rest.iter().take_while(|byte| is_space(byte)).count()..];
        if splits == 0 {
            return tokens.push(rest);
        }
        if rest.is_empty() {
            return Ok(());
        }
        let (token, after) = rest.split_at(rest.iter().position(is_space).unwrap_or(rest.len()));
        tokens.push(token)?;
        rest = after;
        splits -= 1;
    }
}

struct NGrams {
    separator: Vec<u8>,
    widths: Vec<usize>,
    pads: [Vec<u8>; 2],
    /// `None` pads as far as a gram still holds a token.
    pad_width: Option<usize>,
    keeps_short_rows: bool,
}

impl NGrams {
    fn new(spec: &KernelSpec) -> Result<Self> {
        let bytes = |name| spec.attr::<&[u8]>(name).map(Vec::from);
        let widths: Vec<usize> = spec.attr("ngram_widths")?;
        ensure!(!widths.contains(&0), InvalidArgument, "ngram_widths must be positive");
        Ok(Self {
            separator: bytes("separator")?,
            widths,
            pads: [bytes("left_pad")?, bytes("right_pad")?],
            pad_width: spec.attr("pad_width").ok(),
            keeps_short_rows: spec.attr("preserve_short_sequences")?,
        })
    }

    fn compute(&self, context: &Context) -> Result<[Tensor; 2]> {
        let tokens = context.input(0).as_strings()?;
        let splits = args::splits(context.input(1), tokens.len())?;
        let mut grams = Strings::default();
        let mut ends = vec![0];
        for bounds in splits.windows(2) {
            let row = Vec::from_iter(tokens[bounds[0]..bounds[1]].iter().map(|token| &**token));
            let before = grams.count();
            for &width in self.widths.iter().filter(|_| !tokens.is_empty()) {
                self.add(&mut grams, &row, width, self.pad_width.unwrap_or(width).min(width - 1))?;
            }
            if self.keeps_short_rows && grams.count() == before && !row.is_empty() {
                let Some(padding) = self.pad_width else {
                    bail!(InvalidArgument, "short sequences can be kept only with a pad_width")
                };
                self.add(
                    &mut grams,
                    &row,
                    padding.saturating_mul(2).saturating_add(row.len()),
                    padding,
                )?;
            }
            ends.push(grams.count());
        }
        Ok([grams.into_vector()?, args::size_vector(context, context.input(1).dtype(), &ends)?])
    }

    fn add(&self, grams: &mut Strings, row: &[&[u8]], width: usize, padding: usize) -> Result<()> {
        let padded_len = padding.saturating_mul(2).saturating_add(row.len());
        let count = padded_len.saturating_add(1).saturating_sub(width);
        grams.check_room(padded_len, count.saturating_mul(width))?;
        let [left, right] = self.pads.each_ref().map(|pad| std::iter::repeat_n(&**pad, padding));
        let padded = Vec::from_iter(left.chain(row.iter().copied()).chain(right));
        padded.windows(width).try_for_each(|gram| grams.push_joined(gram, &self.separator))
    }
}
