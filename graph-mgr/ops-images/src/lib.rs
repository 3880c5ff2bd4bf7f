//! TensorFlow's ops on images: codecs, resampling, colour, and the boxes of detectors.
//!
//! Bilinear, bicubic and nearest resizing are in `rondel-ops`, since networks use them as layers.
#![forbid(unsafe_code)]

mod boxes;
mod colour;
mod crop;
mod decode;
mod encode;
mod jpeg;
mod random_crop;
mod resample;
mod suppress;
#[cfg(test)]
mod tests;

/// Adds the ops.
pub fn define(ops: &mut rondel_kernel::Registry) {
    decode::define(ops);
    encode::define(ops);
    jpeg::define(ops);
    resample::define(ops);
    crop::define(ops);
    random_crop::define(ops);
    colour::define(ops);
    suppress::define(ops);
    boxes::define(ops);
}
