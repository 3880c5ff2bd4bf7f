//! A 64-32-10 perceptron for handwritten digits.
//!
//! The data is *Optical Recognition of Handwritten Digits* by E. Alpaydin and C. Kaynak, from the
//! UCI Machine Learning Repository, under CC BY 4.0. `digits.u8` is scikit-learn's copy as bytes:
//! 64 pixels from 0 to 16, then the label.

use candle_core::{D, DType, Device, Result, Tensor, Var};

const DATA: &[u8] = include_bytes!("digits.u8");
const PIXELS: usize = 64;
const HIDDEN: usize = 32;
const CLASSES: usize = 10;
/// The rest are held out.
const TRAINING_ROWS: usize = 1500;
/// The joined batch, which 1 to 6 ranks can share equally.
pub const BATCH: usize = 60;
const RATE: f64 = 0.5;

pub struct Batch {
    images: Tensor,
    labels: Tensor,
}

impl Batch {
    fn of(rows: impl Iterator<Item = usize>) -> Result<Self> {
        let bytes: Vec<u8> =
            rows.flat_map(|row| &DATA[row * (PIXELS + 1)..][..=PIXELS]).copied().collect();
        let table = Tensor::from_vec(bytes, ((), PIXELS + 1), &Device::Cpu)?;
        let images = table.narrow(1, 0, PIXELS)?.to_dtype(DType::F32)?.affine(1.0 / 16.0, -0.3)?;
        Ok(Self { images, labels: table.narrow(1, PIXELS, 1)?.to_dtype(DType::U32)? })
    }

    /// One rank's share of a step's batch. A stride that is coprime to the number of rows mixes the
    /// writers.
    pub fn training(step: usize, rank: usize, size: usize) -> Result<Self> {
        Self::of(
            (step * BATCH..(step + 1) * BATCH)
                .skip(rank)
                .step_by(size)
                .map(|index| index * 617 % TRAINING_ROWS),
        )
    }

    pub fn held_out() -> Result<Self> {
        Self::of(TRAINING_ROWS..DATA.len() / (PIXELS + 1))
    }
}

pub struct Model {
    pub variables: [(&'static str, Var); 4],
}

impl Model {
    /// candle cannot seed its generator on the CPU, so the weights come from a small one of our
    /// own.
    pub fn new(mut seed: u64) -> Result<Self> {
        let mut uniform = |rows: usize, columns: usize| {
            let mut next = || {
                seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                ((seed >> 40) as f32 / (1 << 24) as f32 - 0.5) * 0.5
            };
            Var::from_vec(
                (0..rows * columns).map(|_| next()).collect(),
                (rows, columns),
                &Device::Cpu,
            )
        };
        let variables = [
            ("hidden.weight", uniform(PIXELS, HIDDEN)?),
            ("hidden.bias", uniform(1, HIDDEN)?),
            ("output.weight", uniform(HIDDEN, CLASSES)?),
            ("output.bias", uniform(1, CLASSES)?),
        ];
        Ok(Self { variables })
    }

    fn logits(&self, batch: &Batch) -> Result<Tensor> {
        let [w1, b1, w2, b2] = self.variables.each_ref().map(|(_, var)| var);
        batch.images.matmul(w1)?.broadcast_add(b1)?.tanh()?.matmul(w2)?.broadcast_add(b2)
    }

    /// The mean cross-entropy.
    pub fn loss(&self, batch: &Batch) -> Result<Tensor> {
        let logits = self.logits(batch)?;
        let log_total = logits.exp()?.sum_keepdim(D::Minus1)?.log()?;
        (log_total - logits.gather(&batch.labels, 1)?)?.mean_all()
    }

    pub fn accuracy(&self, batch: &Batch) -> Result<f32> {
        self.logits(batch)?
            .argmax_keepdim(1)?
            .eq(&batch.labels)?
            .to_dtype(DType::F32)?
            .mean_all()?
            .to_scalar()
    }

    /// One step of gradient descent.
    pub fn descend(&self, gradients: &candle_core::backprop::GradStore) -> Result<()> {
        self.variables.iter().try_for_each(|(_, var)| match gradients.get(var) {
            Some(gradient) => var.set(&var.sub(&(gradient * RATE)?)?),
            None => Ok(()),
        })
    }
}
