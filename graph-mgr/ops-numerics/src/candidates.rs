//! Sampling classes for a sampled softmax, or for noise-contrastive estimation.

use std::collections::{HashMap, HashSet};

use rondel_ops::support::philox::unit_f64;
use rondel_ops::support::prelude::*;
use rondel_ops::support::source::Source;

/// The most draws for each distinct class that is wanted.
const MAX_TRIES: usize = 1 << 12;

enum Classes {
    /// Each once, in order.
    All,
    Uniform(u32),
    /// Zipf's law.
    LogUniform(u32),
    /// By the running sums of their weights.
    Weighted(Vec<f64>),
}

pub fn define(ops: &mut Registry) {
    let range = |spec: &KernelSpec| match spec.attr::<i32>("range_max")? {
        range @ 1.. => Ok(range as u32),
        _ => bail!(InvalidArgument, "range_max must be positive"),
    };
    ops.define(
        "stateful AllCandidateSampler(true_classes: int64) -> (sampled_candidates: int64, \
         true_expected_count: float32, sampled_expected_count: float32) { num_true: int, \
         num_sampled: int, unique: bool, seed: int = 0, seed2: int = 0 }",
        |spec| sampler(spec, Classes::All),
    );
    ops.define(
        "stateful UniformCandidateSampler(true_classes: int64) -> (sampled_candidates: int64, \
         true_expected_count: float32, sampled_expected_count: float32) { num_true: int, \
         num_sampled: int, unique: bool, range_max: int, seed: int = 0, seed2: int = 0 }",
        move |spec| sampler(spec, Classes::Uniform(range(spec)?)),
    );
    ops.define(
        "stateful LogUniformCandidateSampler(true_classes: int64) \
         -> (sampled_candidates: int64, true_expected_count: float32, \
         sampled_expected_count: float32) { num_true: int, num_sampled: int, unique: bool, \
         range_max: int, seed: int = 0, seed2: int = 0 }",
        move |spec| sampler(spec, Classes::LogUniform(range(spec)?)),
    );
    ops.define(
        "stateful FixedUnigramCandidateSampler(true_classes: int64) \
         -> (sampled_candidates: int64, true_expected_count: float32, \
         sampled_expected_count: float32) { num_true: int, num_sampled: int, unique: bool, \
         range_max: int, vocab_file: string = '', distortion: float = 1, \
         num_reserved_ids: int = 0, num_shards: int = 1, shard: int = 0, \
         unigrams: list(float) = [], seed: int = 0, seed2: int = 0 }",
        move |spec| sampler(spec, unigrams(spec, range(spec)?)?),
    );
    ops.define(
        "ComputeAccidentalHits(true_classes: int64, sampled_candidates: int64) \
         -> (indices: int32, ids: int64, weights: float32) { num_true: int, seed: int = 0, \
         seed2: int = 0 }",
        |_| several(accidental_hits),
    );
}

fn unigrams(spec: &KernelSpec, range: u32) -> Result<Classes> {
    let is_plain =
        spec.attr::<&str>("vocab_file")?.is_empty() && spec.attr("num_shards") == Ok(1i64);
    ensure!(is_plain, Unimplemented, "it takes its weights only from `unigrams`, and in one shard");
    let counts: Vec<f32> = spec.attr("unigrams")?;
    let reserved: usize = spec.attr("num_reserved_ids")?;
    let fits = reserved <= 1 << 20 && reserved + counts.len() == range as usize;
    ensure!(fits, InvalidArgument, "range_max must count the reserved ids and the unigrams");
    let distortion = spec.attr("distortion")?;
    let mut sums = vec![0.0; reserved + 1];
    for count in counts {
        sums.push(sums[sums.len() - 1] + f64::from(count.powf(distortion)));
    }
    Ok(Classes::Weighted(sums))
}

impl Classes {
    fn draw(&self, tries: usize, next: &mut impl FnMut() -> u32) -> i64 {
        match self {
            Self::All => tries as i64,
            Self::Uniform(range) => {
                ((u64::from(next()) | u64::from(next()) << 32) % u64::from(*range)) as i64
            }
            Self::LogUniform(range) => {
                let class = (unit_f64(next(), next()) * f64::from(*range).ln_1p()).exp() as i64 - 1;
                class % i64::from(*range)
            }
            Self::Weighted(sums) => {
                let point = unit_f64(next(), next()) * sums[sums.len() - 1];
                sums[1..sums.len() - 1].partition_point(|&sum| sum <= point) as i64
            }
        }
    }

    fn probability(&self, class: i64, wanted: usize) -> Option<f64> {
        let is_below = |range: u32| (0..range.into()).contains(&class);
        match self {
            Self::All => Some((wanted as f64).recip()),
            Self::Uniform(range) => is_below(*range).then(|| f64::from(*range).recip()),
            Self::LogUniform(range) => is_below(*range)
                .then(|| (class as f64 + 1.0).recip().ln_1p() / f64::from(*range).ln_1p()),
            Self::Weighted(sums) => {
                let bounds = sums.get(class as usize..)?.first_chunk::<2>()?;
                Some((bounds[1] - bounds[0]) / sums[sums.len() - 1])
            }
        }
    }
}

fn sampler(spec: &KernelSpec, classes: Classes) -> Made {
    let source = Source::new(spec)?;
    let wanted: usize = spec.attr("num_sampled")?;
    let is_unique: bool = spec.attr("unique")?;
    let fits =
        !is_unique || spec.attr::<usize>("range_max").ok().is_none_or(|range| wanted <= range);
    ensure!(fits, InvalidArgument, "there are fewer classes than num_sampled");
    several(move |context| {
        args::dims::<2>(context.input(0), "true_classes")?;
        values::check_room(context, wanted, 4 * size_of::<i64>())?;
        let mut next = source.take(context, 512 * wanted)?.words();
        let mut sampled = Vec::new();
        let mut seen = HashSet::new();
        let mut tries = 0;
        while sampled.len() < wanted {
            ensure!(
                tries < MAX_TRIES * wanted,
                InvalidArgument,
                "too few classes are likely to draw {wanted}"
            );
            let class = classes.draw(tries, &mut next);
            sampled.extend((!is_unique || seen.insert(class)).then_some(class));
            tries += 1;
        }
        let expected_count = |&class: &i64| {
            let p = classes
                .probability(class, wanted)
                .ok_or_else(|| status!(InvalidArgument, "there is no class {class}"))?;
            Ok(if tries == wanted {
                p * wanted as f64
            } else {
                -(tries as f64 * (-p).ln_1p()).exp_m1()
            } as f32)
        };
        let counts = |classes: &Tensor| {
            let counts =
                classes.as_slice()?.iter().map(expected_count).collect::<Result<Vec<_>>>()?;
            values::tensor(context, classes.shape(), &counts)
        };
        let sampled = values::vector(context, &sampled)?;
        Ok([sampled.clone(), counts(context.input(0))?, counts(&sampled)?])
    })
}

/// The rows and the places of the sampled classes that are true ones, with logits that rule them
/// out.
fn accidental_hits(context: &Context) -> Result<[Tensor; 3]> {
    let [_, width] = args::dims(context.input(0), "true_classes")?;
    args::dims::<1>(context.input(1), "sampled_candidates")?;
    let places: HashMap<&i64, i64> = context.input(1).as_slice()?.iter().zip(0..).collect();
    let classes = context.input(0).as_slice::<i64>()?.iter().enumerate();
    let hits = classes.filter_map(|(at, class)| Some(((at / width) as i32, *places.get(class)?)));
    let (rows, places): (Vec<_>, Vec<_>) = hits.unzip();
    let logits = values::vector(context, &vec![f32::MIN; rows.len()])?;
    Ok([values::vector(context, &rows)?, values::vector(context, &places)?, logits])
}
