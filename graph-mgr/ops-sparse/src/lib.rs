//! TensorFlow's ops on sparse and ragged tensors.
//!
//! Each is several plain tensors. A sparse one is its indices, its values and its shape; a ragged
//! one is the row splits of each level, and its values. Kernels check those as they read them.
#![forbid(unsafe_code)]

mod arithmetic;
mod counts;
mod layout;
mod products;
mod ragged;
mod ragged_to_dense;
mod segments;
mod serialize;
mod sets;
mod sparse;
#[cfg(test)]
mod tests;
mod variants;

/// Adds the ops.
pub fn define(ops: &mut rondel_kernel::Registry) {
    layout::define(ops);
    arithmetic::define(ops);
    products::define(ops);
    segments::define(ops);
    counts::define(ops);
    sets::define(ops);
    serialize::define(ops);
    ragged::define(ops);
    ragged_to_dense::define(ops);
    variants::define(ops);
}
