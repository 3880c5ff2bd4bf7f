//! From the logits of each time step to a transcript.

use std::collections::HashMap;

use rondel_ops::support::prelude::*;

pub fn define(ops: &mut Registry) {
    ops.define(
        "CTCGreedyDecoder(inputs: T, sequence_length: int32) -> (decoded_indices: int64, \
         decoded_values: int64, decoded_shape: int64, log_probability: T) \
         { merge_repeated: bool = false, blank_index: int = -1, T: type = float32 }",
        |spec| {
            let merges = spec.attr("merge_repeated")?;
            let blank = spec.attr("blank_index")?;
            several(move |context| greedy(context, merges, blank))
        },
    );
    ops.define(
        "CTCBeamSearchDecoder(inputs: T, sequence_length: int32) \
         -> (decoded_indices: top_paths*int64, decoded_values: top_paths*int64, \
         decoded_shape: top_paths*int64, log_probability: T) { beam_width: int, \
         top_paths: int, merge_repeated: bool = true, T: type = float32 }",
        |spec| {
            let merges = spec.attr("merge_repeated")?;
            let width: usize = spec.attr("beam_width")?;
            let paths: usize = spec.attr("top_paths")?;
            ensure!(
                (1..=width).contains(&paths),
                InvalidArgument,
                "top_paths must be from 1 to beam_width"
            );
            several(move |context| beam_search(context, merges, width, paths))
        },
    );
}

/// Logits by time, sequence and class, in input 0.
pub struct Logits {
    pub values: Vec<f64>,
    pub lengths: Vec<usize>,
    pub classes: usize,
}

impl Logits {
    /// `too_long` is the op's code for a length beyond the steps.
    pub fn read(context: &Context, lengths: &Tensor, too_long: Code) -> Result<Self> {
        let [time, batch, classes] = args::dims(context.input(0), "the logits")?;
        ensure!(time.min(classes) > 0, InvalidArgument, "the logits have no steps or no classes");
        args::expect_shape(lengths, "sequence_length", &[batch])?;
        let lengths =
            Vec::from_iter(lengths.as_slice::<i32>()?.iter().map(|&len| len.max(0) as usize));
        if lengths.iter().any(|&len| len > time) {
            return Err(Status::new(
                too_long,
                format!("a sequence is longer than the {time} steps"),
            ));
        }
        Ok(Self { values: values::read(context, context.input(0))?, lengths, classes })
    }

    pub fn start(&self, sequence: usize, time: usize) -> usize {
        (time * self.lengths.len() + sequence) * self.classes
    }

    fn steps(&self, sequence: usize) -> impl Iterator<Item = &[f64]> {
        (0..self.lengths[sequence])
            .map(move |time| &self.values[self.start(sequence, time)..][..self.classes])
    }

    /// The logarithms of each step's probabilities.
    pub fn normalised(&self, sequence: usize) -> Vec<Vec<f64>> {
        let normalise = |step: &[f64]| {
            let total = step.iter().copied().fold(NEVER, log_add);
            step.iter().map(|logit| logit - total).collect()
        };
        self.steps(sequence).map(normalise).collect()
    }
}

/// The logarithm of zero.
pub const NEVER: f64 = f64::NEG_INFINITY;

pub fn log_add(a: f64, b: f64) -> f64 {
    if a.min(b) == NEVER { a.max(b) } else { a.max(b) + (-(a - b).abs()).exp().ln_1p() }
}

/// The indices, the values and the shape of a sparse matrix with a transcript in each row.
fn sparse(context: &Context, transcripts: &[Vec<usize>]) -> Result<[Tensor; 3]> {
    let places = transcripts
        .iter()
        .enumerate()
        .flat_map(|(row, it)| (0..it.len()).flat_map(move |at| [row, at]));
    let labels = transcripts.concat();
    let longest = transcripts.iter().map(Vec::len).max().unwrap_or(0);
    let vector = |sizes: &[usize]| args::size_vector(context, DType::I64, sizes);
    Ok([
        vector(&Vec::from_iter(places))?.reshape([labels.len(), 2])?,
        vector(&labels)?,
        vector(&[transcripts.len(), longest])?,
    ])
}

fn greedy(context: &Context, merges: bool, blank: i64) -> Result<[Tensor; 4]> {
    let logits = Logits::read(context, context.input(1), Code::FailedPrecondition)?;
    let blank = args::axis(blank, logits.classes).context(|| "blank_index")?;
    let mut transcripts = Vec::new();
    let mut costs = Vec::new();
    for sequence in 0..logits.lengths.len() {
        let best = |step: &[f64]| {
            (0..step.len()).fold(0, |best, at| if step[at] > step[best] { at } else { best })
        };
        let mut labels = Vec::from_iter(logits.steps(sequence).map(best));
        costs.push(
            -logits.steps(sequence).zip(&labels).map(|(step, &label)| step[label]).sum::<f64>(),
        );
        labels.dedup_by(|a, b| merges && a == b);
        labels.retain(|&label| label != blank);
        transcripts.push(labels);
    }
    let [indices, labels, shape] = sparse(context, &transcripts)?;
    Ok([
        indices,
        labels,
        shape,
        values::tensor_as(context, context.input(0).dtype(), [costs.len(), 1], &costs)?,
    ])
}

fn beam_search(context: &Context, merges: bool, width: usize, paths: usize) -> Result<Vec<Tensor>> {
    let logits = Logits::read(context, context.input(1), Code::FailedPrecondition)?;
    let mut transcripts = vec![Vec::new(); paths];
    let mut scores = Vec::new();
    for sequence in 0..logits.lengths.len() {
        let mut search = Search::new();
        logits.normalised(sequence).iter().for_each(|step| search.advance(step, width));
        ensure!(
            search.beam.len() >= paths,
            InvalidArgument,
            "sequence {sequence} has fewer than {paths} paths"
        );
        for (transcripts, entry) in transcripts.iter_mut().zip(&search.beam) {
            let mut labels = search.labels(entry.prefix);
            labels.dedup_by(|a, b| merges && a == b);
            transcripts.push(labels);
            scores.push(entry.total());
        }
    }
    let parts = transcripts.iter().map(|it| sparse(context, it)).collect::<Result<Vec<_>>>()?;
    let mut outputs =
        Vec::from_iter((0..3).flat_map(|part| parts.iter().map(move |it| it[part].clone())));
    outputs.push(values::tensor_as(
        context,
        context.input(0).dtype(),
        [logits.lengths.len(), paths],
        &scores,
    )?);
    Ok(outputs)
}

/// A transcript so far: the number of the one that it extends, and its last label. `None` is empty.
type Prefix = Option<(usize, usize)>;

#[derive(Clone, Copy)]
struct Entry {
    prefix: Prefix,
    /// The logarithms of the probabilities of its paths that end in a blank, and in its last label.
    blank: f64,
    label: f64,
}

impl Entry {
    fn total(&self) -> f64 {
        log_add(self.blank, self.label)
    }
}

/// Prefix beam search. The last class is the blank.
struct Search {
    /// The best first.
    beam: Vec<Entry>,
    /// The prefixes that have been extended, by number and the other way round.
    prefixes: Vec<Prefix>,
    numbers: HashMap<Prefix, usize>,
}

impl Search {
    fn new() -> Self {
        let beam = vec![Entry { prefix: None, blank: 0.0, label: NEVER }];
        Self { beam, prefixes: Vec::new(), numbers: HashMap::new() }
    }

    fn advance(&mut self, step: &[f64], width: usize) {
        let blank = step.len() - 1;
        let last = |entry: &Entry| entry.prefix.map(|(_, label)| label);
        let stay = |entry: &Entry| Entry {
            prefix: entry.prefix,
            blank: entry.total() + step[blank],
            label: last(entry).map_or(NEVER, |label| entry.label + step[label]),
        };
        let mut next = Vec::from_iter(self.beam.iter().map(stay));
        let places: HashMap<Prefix, usize> =
            self.beam.iter().map(|entry| entry.prefix).zip(0..).collect();
        let grown = |from: &Entry, label: usize| {
            step[label] + if last(from) == Some(label) { from.blank } else { from.total() }
        };
        for entry in &mut next {
            if let Some((parent, label)) = entry.prefix
                && let Some(&place) = places.get(&self.prefixes[parent])
            {
                entry.label = log_add(entry.label, grown(&self.beam[place], label));
            }
        }
        next.sort_by(|a, b| b.total().total_cmp(&a.total()));

        // As in TensorFlow, a prefix is not extended once its parent has found it pushed out.
        let mut is_dropped = vec![false; self.beam.len()];
        for (place, entry) in self.beam.iter().enumerate() {
            if is_dropped[place] {
                continue;
            }
            let number = *self.numbers.entry(entry.prefix).or_insert_with(|| {
                self.prefixes.push(entry.prefix);
                self.prefixes.len() - 1
            });
            for label in 0..blank {
                let prefix = Some((number, label));
                let score = grown(entry, label);
                let least = next.get(width - 1).map_or(NEVER, Entry::total);
                if let Some(&child) = places.get(&prefix) {
                    is_dropped[child] = next.iter().all(|kept| kept.prefix != prefix);
                } else if score > least {
                    let rank = next.partition_point(|kept| kept.total() >= score);
                    next.insert(rank, Entry { prefix, blank: NEVER, label: score });
                    next.truncate(width);
                }
            }
        }
        self.beam = next;
    }

    fn labels(&self, prefix: Prefix) -> Vec<usize> {
        let steps = std::iter::successors(prefix, |&(number, _)| self.prefixes[number]);
        let mut labels = Vec::from_iter(steps.map(|(_, label)| label));
        labels.reverse();
        labels
    }
}
