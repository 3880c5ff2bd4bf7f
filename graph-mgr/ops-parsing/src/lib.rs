//! TensorFlow's ops that parse records: `tf.train.Example` and `SequenceExample`, CSV, raw bytes
//! and serialised tensors.
#![forbid(unsafe_code)]

mod column;
mod csv;
mod example;
mod json;
mod outputs;
mod raw;
mod request;
#[cfg(test)]
mod tests;

/// Adds the ops.
pub fn define(ops: &mut rondel_kernel::Registry) {
    request::define(ops);
    json::define(ops);
    csv::define(ops);
    raw::define(ops);
}
