//! The gamma, Poisson, binomial and truncated normal distributions.
//!
//! The first three draw TensorFlow's numbers: each sample has a stretch of the generator to itself,
//! and takes the values of each block from the last.

use std::f64::consts::FRAC_1_SQRT_2;

use rondel_ops::support::philox::{Philox, normals_f64, unit_f64};
use rondel_ops::support::prelude::*;
use rondel_ops::support::source::Source;
use spec_math::cephes64::ndtri;

/// The blocks that are set aside for a sample.
const STRETCH: usize = 256;

/// Draws a sample, given the start of the whole generator, the sample's number and its parameters.
type Sampler = fn(Philox, u64, &[f64]) -> f64;

/// How an op's shape relates to that of its parameters.
#[derive(Clone, Copy)]
enum Layout {
    /// The parameters' axes are added to it.
    Appended,
    /// It ends in them.
    Included,
    /// They go with its first axis.
    ByRow,
}

pub fn define(ops: &mut Registry) {
    use Layout::*;
    let mut define = |signature: &str, layout, parameters: usize, sampler: Sampler| {
        ops.define(signature, move |spec| draw(spec, layout, parameters, sampler));
    };
    define(
        "stateful RandomGamma(shape: S, alpha: T) -> (output: T) { seed: int = 0, \
         seed2: int = 0, S: type, T: type }",
        Appended,
        1,
        gamma,
    );
    define(
        "StatelessRandomGammaV2(shape: T, seed: Tseed, alpha: dtype) -> (output: dtype) \
         { dtype: type, T: type, Tseed: type = int64 }",
        Included,
        1,
        gamma,
    );
    define(
        "StatelessRandomGammaV3(shape: shape_dtype, key: uint64, counter: uint64, alg: int32, \
         alpha: dtype) -> (output: dtype) { dtype: type, shape_dtype: type = int32 }",
        Included,
        1,
        gamma,
    );
    define(
        "stateful RandomPoisson(shape: S, rate: dtype) -> (output: dtype) { seed: int = 0, \
         seed2: int = 0, S: type, dtype: type }",
        Appended,
        1,
        poisson,
    );
    define(
        "stateful RandomPoissonV2(shape: S, rate: R) -> (output: dtype) { seed: int = 0, \
         seed2: int = 0, S: type, R: type = float64, dtype: type = int64 }",
        Appended,
        1,
        poisson,
    );
    define(
        "StatelessRandomPoisson(shape: T, seed: Tseed, lam: Rtype) -> (output: dtype) \
         { Rtype: type, dtype: type, T: type, Tseed: type = int64 }",
        Included,
        1,
        poisson,
    );
    define(
        "StatelessRandomBinomial(shape: S, seed: Tseed, counts: T, probs: T) \
         -> (output: dtype) { S: type, Tseed: type = int64, T: type = float64, \
         dtype: type = int64 }",
        Included,
        2,
        binomial,
    );
    define(
        "stateful StatefulRandomBinomial(resource: resource, algorithm: int64, shape: S, \
         counts: T, probs: T) -> (output: dtype) { S: type, T: type = float64, \
         dtype: type = int64 }",
        Included,
        2,
        binomial,
    );
    define(
        "stateful ParameterizedTruncatedNormal(shape: T, means: dtype, stdevs: dtype, \
         minvals: dtype, maxvals: dtype) -> (output: dtype) { seed: int = 0, seed2: int = 0, \
         dtype: type, T: type }",
        ByRow,
        4,
        truncated_normal,
    );
    define(
        "StatelessParameterizedTruncatedNormal(shape: S, seed: Tseed, means: dtype, \
         stddevs: dtype, minvals: dtype, maxvals: dtype) -> (output: dtype) { S: type, \
         Tseed: type = int64, dtype: type }",
        Included,
        4,
        truncated_normal,
    );
}

/// The parameters are the last inputs.
fn draw(spec: &KernelSpec, layout: Layout, parameters: usize, sampler: Sampler) -> Made {
    let source = Source::new(spec)?;
    let dtype = spec.node().output_types()[0];
    let inputs = &spec.node().signature().inputs;
    let shape_input = inputs.iter().position(|input| input.name == "shape").unwrap_or(0);
    single(move |context| {
        let given = args::shape(context.input(shape_input))?;
        let inputs = Vec::from_iter(context.inputs().skip(context.input_count() - parameters));
        let (batch, lists) = values::broadcast::<f64>(context, &inputs)?;
        let (shape, fits) = match layout {
            Layout::Appended => (args::joined(&[&given, &batch])?, true),
            Layout::Included => (given.clone(), given.ends_with(&batch)),
            Layout::ByRow => (
                given.clone(),
                batch.rank() <= 1 && (batch.elements() == 1 || given.starts_with(&batch)),
            ),
        };
        ensure!(
            fits,
            InvalidArgument,
            "the shape {shape} does not go with parameters of the shape {batch}"
        );
        let mut samples = values::zeros::<f64>(context, &shape)?;
        let start = source.take(context, samples.len() * STRETCH)?;
        let sets = batch.elements();
        let each = samples.len() / sets.max(1);
        for number in 0..samples.len() {
            let set = number / each;
            let parameters = Vec::from_iter(lists.iter().map(|list| list[set]));
            let place =
                if let Layout::ByRow = layout { number } else { number % each * sets + set };
            samples[place] = sampler(start, number as u64, &parameters);
        }
        values::tensor_as(context, dtype, shape, &samples)
    })
}

struct Draws {
    generator: Philox,
    uniforms: Vec<f64>,
    normals: Vec<f64>,
}

impl Draws {
    fn new(start: Philox, blocks: u64) -> Self {
        Self { generator: start.skip(blocks), uniforms: Vec::new(), normals: Vec::new() }
    }

    fn block(&mut self) -> [u32; 4] {
        let block = self.generator.block();
        self.generator = self.generator.skip(1);
        block
    }

    fn uniform(&mut self) -> f64 {
        if self.uniforms.is_empty() {
            let [a, b, c, d] = self.block();
            self.uniforms = vec![unit_f64(a, b), unit_f64(c, d)];
        }
        self.uniforms.pop().expect("it has been filled")
    }

    fn normal(&mut self) -> f64 {
        if self.normals.is_empty() {
            self.normals = normals_f64(self.block()).into();
        }
        self.normals.pop().expect("it has been filled")
    }
}

/// The method of Marsaglia and Tsang (2000).
fn gamma(start: Philox, number: u64, parameters: &[f64]) -> f64 {
    let alpha = parameters[0];
    let mut draws = Draws::new(start, number * STRETCH as u64);
    if !(alpha > 0.0 && alpha.is_finite()) {
        return if alpha >= 0.0 { alpha } else { f64::NAN };
    }
    if (alpha - 1.0).abs() < f64::EPSILON {
        let [high, low, ..] = draws.block();
        return -(1.0 - unit_f64(high, low)).ln();
    }
    let d = alpha + if alpha < 1.0 { 2.0 / 3.0 } else { -1.0 / 3.0 };
    loop {
        let x = draws.normal();
        let v = (1.0 + x / (3.0 * d.sqrt())).powi(3);
        if v <= 0.0 {
            continue;
        }
        let u = draws.uniform();
        if u < 1.0 - 0.0331 * x.powi(4) || u.ln() < 0.5 * x * x + d * (1.0 - v + v.ln()) {
            return d * v * if alpha < 1.0 { draws.uniform().powf(alpha.recip()) } else { 1.0 };
        }
    }
}

/// Knuth's products for small rates, and Hörmann's transformed rejection (1993) for the others.
fn poisson(start: Philox, number: u64, parameters: &[f64]) -> f64 {
    let rate = parameters[0];
    let mut draws = Draws::new(start, number * STRETCH as u64);
    if !rate.is_finite() {
        return rate;
    }
    if rate < 10.0 {
        let products = std::iter::repeat_with(|| draws.uniform()).scan(1.0, |product, u| {
            *product *= u;
            Some(*product)
        });
        return products.take_while(|&product| product > (-rate).exp()).count() as f64;
    }
    let b = 0.931 + 2.53 * rate.sqrt();
    let a = -0.059 + 0.02483 * b;
    loop {
        let u = draws.uniform() - 0.5;
        let v = draws.uniform();
        let margin = 0.5 - u.abs();
        let k = ((2.0 * a / margin + b) * u + rate + 0.43).floor();
        if margin >= 0.07 && v <= 0.9277 - 3.6224 / (b - 2.0) {
            return k;
        }
        let height = (v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (margin * margin) + b)).ln();
        if k >= 0.0
            && (margin >= 0.013 || v <= margin)
            && height <= k * rate.ln() - rate - libm::lgamma(k + 1.0)
        {
            return k;
        }
    }
}

/// Geometric waiting times for small means, and Hörmann's transformed rejection for the others.
fn binomial(start: Philox, number: u64, parameters: &[f64]) -> f64 {
    let [count, p] = [parameters[0], parameters[1]];
    if count <= 0.0 || p <= 0.0 {
        return 0.0;
    }
    if p >= 1.0 || !(count + p).is_finite() {
        return count * p.min(1.0) + 0.0 * p;
    }
    if p > 0.5 {
        return count - binomial(start, number, &[count, 1.0 - p]);
    }
    if count * p < 10.0 {
        let mut draws = Draws::new(start, number * 42);
        let times = std::iter::repeat_with(|| draws.uniform()).scan(0.0, |time, u| {
            *time += (u.ln() / (-p).ln_1p()).ceil();
            Some(*time)
        });
        return times.take_while(|&time| time <= count).count() as f64;
    }
    let mut draws = Draws::new(start, number * STRETCH as u64);
    let deviation = (count * p * (1.0 - p)).sqrt();
    let b = 1.15 + 2.53 * deviation;
    let a = -0.0873 + 0.0248 * b + 0.01 * p;
    let log_mass =
        |k: f64| k * (p / (1.0 - p)).ln() - libm::lgamma(k + 1.0) - libm::lgamma(count - k + 1.0);
    loop {
        let u = draws.uniform() - 0.5;
        let v = draws.uniform();
        let margin = 0.5 - u.abs();
        let k = ((2.0 * a / margin + b) * u + count * p + 0.5).floor();
        let height = (v * (2.83 + 5.1 / b) * deviation / (a / (margin * margin) + b)).ln();
        let is_under = || {
            (0.0..=count).contains(&k)
                && height <= log_mass(k) - log_mass(((count + 1.0) * p).floor())
        };
        if margin >= 0.07 && v <= 0.92 - 4.2 / b || is_under() {
            return k;
        }
    }
}

/// By the inverse of the distribution function, in the lower tail, where that is precise.
fn truncated_normal(start: Philox, number: u64, parameters: &[f64]) -> f64 {
    let [mean, deviation, min, max] = [0, 1, 2, 3].map(|at| parameters[at]);
    if !(deviation > 0.0 && min < max) {
        return f64::NAN;
    }
    let sign = if min > mean { -1.0 } else { 1.0 };
    let [a, b] = [min, max]
        .map(|bound| 0.5 * libm::erfc(-sign * (bound - mean) / deviation * FRAC_1_SQRT_2));
    let u = Draws::new(start, number).uniform();
    let x = mean + sign * deviation * ndtri(a + (b - a) * u);
    if x.is_finite() {
        return x.clamp(min, max);
    }
    // So far out, the density falls off exponentially from the nearer bound.
    let near = if min > mean { min } else { max };
    (near - (-u).ln_1p() * deviation * deviation / (near - mean)).clamp(min, max)
}
