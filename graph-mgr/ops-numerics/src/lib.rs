//! TensorFlow's special functions, its quantisation, and the random distributions beyond the
//! uniform and the normal one.
#![forbid(unsafe_code)]

mod candidates;
mod cells;
mod distributions;
mod fake_quant;
mod quantize;
mod special;
#[cfg(test)]
mod tests;

/// Adds the ops.
pub fn define(ops: &mut rondel_kernel::Registry) {
    special::define(ops);
    fake_quant::define(ops);
    quantize::define(ops);
    distributions::define(ops);
    candidates::define(ops);
    cells::define(ops);
}
