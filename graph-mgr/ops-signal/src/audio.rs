//! Spectrograms, and mel-frequency cepstral coefficients.

use std::f64::consts::{PI, TAU};

use num_complex::Complex64;
use rondel_ops::support::prelude::*;
use rustfft::FftDirection;

use crate::fft::Plans;

/// The most bands of a mel filter bank.
const MAX_BANDS: usize = 1 << 10;

pub fn define(ops: &mut Registry) {
    ops.define(
        "AudioSpectrogram(input: float32) -> (spectrogram: float32) { window_size: int, \
         stride: int, magnitude_squared: bool = false }",
        |spec| {
            let spectrogram = Spectrogram {
                window: spec.attr("window_size")?,
                stride: spec.attr("stride")?,
                is_squared: spec.attr("magnitude_squared")?,
                plans: Plans::default(),
            };
            let is_valid = (2..1 << 30).contains(&spectrogram.window) && spectrogram.stride > 0;
            ensure!(is_valid, InvalidArgument, "window_size must be above 1, and stride above 0");
            single(move |context| spectrogram.compute(context))
        },
    );
    ops.define(
        "Mfcc(spectrogram: float32, sample_rate: int32) -> (output: float32) \
         { upper_frequency_limit: float = 4000, lower_frequency_limit: float = 20, \
         filterbank_channel_count: int = 40, dct_coefficient_count: int = 13 }",
        |spec| {
            let limit = |name| spec.attr::<f32>(name).map(f64::from);
            let cepstrum = Cepstrum {
                limits: [limit("lower_frequency_limit")?, limit("upper_frequency_limit")?],
                bands: spec.attr("filterbank_channel_count")?,
                coefficients: spec.attr("dct_coefficient_count")?,
            };
            let [lower, upper] = cepstrum.limits;
            ensure!(
                0.0 <= lower && lower < upper,
                InvalidArgument,
                "the frequency limits must rise from 0 or more"
            );
            ensure!(
                (1..=cepstrum.bands).contains(&cepstrum.coefficients)
                    && cepstrum.bands <= MAX_BANDS,
                InvalidArgument,
                "there must be up to {MAX_BANDS} channels, and from 1 to as many coefficients"
            );
            single(move |context| cepstrum.compute(context))
        },
    );
}

struct Spectrogram {
    window: usize,
    stride: usize,
    is_squared: bool,
    plans: Plans,
}

impl Spectrogram {
    fn compute(&self, context: &Context) -> Result<Tensor> {
        let [len, channels] = args::dims(context.input(0), "the audio")?;
        let samples = context.input(0).as_slice::<f32>()?;
        let frames = len.checked_sub(self.window).map_or(0, |room| room / self.stride + 1);
        let padded = self.window.next_power_of_two();
        let bins = padded / 2 + 1;
        let mut output =
            context.allocate(DType::F32, args::joined(&[&[channels, frames, bins]])?)?;
        if output.is_empty() {
            return Ok(output);
        }
        let hann = Vec::from_iter(
            (0..self.window).map(|at| 0.5 - 0.5 * (TAU * at as f64 / self.window as f64).cos()),
        );
        let plan = self.plans.get(padded, FftDirection::Forward);
        let mut line = Vec::new();
        for (index, spectrum) in output.as_mut_slice::<f32>()?.chunks_mut(bins).enumerate() {
            let frame = samples[index % frames * self.stride * channels + index / frames..]
                .iter()
                .step_by(channels);
            line.clear();
            line.extend(
                frame
                    .zip(&hann)
                    .map(|(&sample, weight)| Complex64::from(f64::from(sample) * weight)),
            );
            line.resize(padded, Complex64::ZERO);
            plan.process(&mut line);
            for (bin, value) in spectrum.iter_mut().zip(&line) {
                *bin =
                    if self.is_squared { value.norm_sqr() } else { value.norm_sqr().sqrt() } as f32;
            }
        }
        Ok(output)
    }
}

struct Cepstrum {
    /// In hertz.
    limits: [f64; 2],
    bands: usize,
    coefficients: usize,
}

fn mel(hertz: f64) -> f64 {
    1127.0 * (hertz / 700.0).ln_1p()
}

impl Cepstrum {
    fn compute(&self, context: &Context) -> Result<Tensor> {
        let [channels, frames, bins] = args::dims(context.input(0), "the spectrogram")?;
        let rate = values::scalar::<f64>(context, 1, "sample_rate")?;
        ensure!(
            bins >= 2 && rate > 0.0,
            InvalidArgument,
            "it needs two bins or more, and a positive rate"
        );
        let shape = args::joined(&[&[channels, frames, self.coefficients]])?;
        let mut output = context.allocate(DType::F32, shape)?;
        let bin_width = 0.5 * rate / (bins - 1) as f64;
        let [low, high] = self.limits.map(mel);
        let used =
            (1.5 + self.limits[0] / bin_width) as usize..=(self.limits[1] / bin_width) as usize;
        ensure!(
            *used.end() < bins,
            InvalidArgument,
            "upper_frequency_limit is above half the rate"
        );

        let spectra = context.input(0).as_slice::<f32>()?.chunks(bins);
        for (spectrum, cepstrum) in
            spectra.zip(output.as_mut_slice::<f32>()?.chunks_mut(self.coefficients))
        {
            // Each bin lies between the centres of two triangles. The outermost two are no bands.
            let mut sums = vec![0.0; self.bands + 2];
            for bin in used.clone() {
                let place =
                    (mel(bin as f64 * bin_width) - low) / (high - low) * (self.bands + 1) as f64;
                let below = (place as usize).min(self.bands);
                let magnitude = f64::from(spectrum[bin]).sqrt();
                sums[below] += magnitude * (below as f64 + 1.0 - place);
                sums[below + 1] += magnitude * (place - below as f64);
            }
            let logs = Vec::from_iter(sums[1..=self.bands].iter().map(|sum| sum.max(1e-12).ln()));
            let bands = self.bands as f64;
            for (order, coefficient) in cepstrum.iter_mut().enumerate() {
                let term = |(band, log): (usize, &f64)| {
                    log * (PI / bands * order as f64 * (band as f64 + 0.5)).cos()
                };
                *coefficient =
                    ((2.0 / bands).sqrt() * logs.iter().enumerate().map(term).sum::<f64>()) as f32;
            }
        }
        Ok(output)
    }
}
