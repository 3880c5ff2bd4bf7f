//! A linear classifier of handwritten digits.
//!
//! The data is *Optical Recognition of Handwritten Digits* by E. Alpaydin and C. Kaynak, from the
//! UCI Machine Learning Repository, under CC BY 4.0.

use std::hash::{DefaultHasher, Hasher};

/// Each row is 64 pixels from 0 to 16, and then the label.
const ROWS: &[[u8; PIXELS + 1]] = include_bytes!("digits.u8").as_chunks().0;
const PIXELS: usize = 64;
const CLASSES: usize = 10;
/// The rest are held out.
const TRAINING_ROWS: usize = 1500;
const RATE: f32 = 0.5;

/// The pixels, and a constant for the bias.
type Inputs = [f32; PIXELS + 1];

fn example(row: usize) -> (Inputs, usize) {
    let mut inputs = ROWS[row].map(|pixel| f32::from(pixel) / 16.0);
    inputs[PIXELS] = 1.0;
    (inputs, ROWS[row][PIXELS].into())
}

pub struct Model {
    /// A row for each class.
    pub weights: Vec<f32>,
}

impl Model {
    pub fn new() -> Self {
        Self { weights: vec![0.0; CLASSES * (PIXELS + 1)] }
    }

    fn probabilities(&self, inputs: &Inputs) -> [f32; CLASSES] {
        let rows: &[Inputs] = self.weights.as_chunks().0;
        let logit = |class: usize| rows[class].iter().zip(inputs).map(|(w, x)| w * x).sum::<f32>();
        let odds: [f32; CLASSES] = std::array::from_fn(|class| logit(class).exp());
        let total: f32 = odds.iter().sum();
        odds.map(|odds| odds / total)
    }

    /// The gradient of the cross-entropy, summed over some of an endless stream of examples.
    pub fn gradients(&self, examples: impl Iterator<Item = usize>) -> Vec<f32> {
        let mut gradients = vec![0.0; self.weights.len()];
        for index in examples {
            // A stride that is coprime to the number of rows mixes the writers.
            let (inputs, label) = example(index * 617 % TRAINING_ROWS);
            let mut errors = self.probabilities(&inputs);
            errors[label] -= 1.0;
            for (row, error) in gradients.chunks_mut(inputs.len()).zip(errors) {
                for (gradient, input) in row.iter_mut().zip(inputs) {
                    *gradient += error * input;
                }
            }
        }
        gradients
    }

    pub fn descend(&mut self, gradients: &[f32], batch: usize) {
        for (weight, gradient) in self.weights.iter_mut().zip(gradients) {
            *weight -= RATE * gradient / batch as f32;
        }
    }

    pub fn accuracy(&self) -> f32 {
        let is_right = |&(inputs, label): &(Inputs, usize)| {
            let probabilities = self.probabilities(&inputs);
            probabilities.iter().all(|&other| other <= probabilities[label])
        };
        let held_out = TRAINING_ROWS..ROWS.len();
        held_out.clone().map(example).filter(is_right).count() as f32 / held_out.len() as f32
    }

    pub fn checksum(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.weights.iter().for_each(|weight| hasher.write_u32(weight.to_bits()));
        hasher.finish()
    }
}
