//! TensorFlow's ops on complex numbers and on sound: Fourier transforms, WAV files, spectrograms,
//! and connectionist temporal classification (CTC).
//!
//! Complex kernels compute in double precision, and round once.
#![forbid(unsafe_code)]

mod arithmetic;
mod audio;
mod complex;
mod ctc_decode;
mod ctc_loss;
mod fft;
mod linear;
#[cfg(test)]
mod tests;
mod wav;

/// Adds the ops, and gives those of `rondel-ops`, which `ops` must have, their complex kernels.
pub fn define(ops: &mut rondel_kernel::Registry) {
    complex::define(ops);
    arithmetic::define(ops);
    linear::define(ops);
    fft::define(ops);
    wav::define(ops);
    audio::define(ops);
    ctc_decode::define(ops);
    ctc_loss::define(ops);
}
