//! TensorFlow's ops, each with its signature, its defaults and its CPU kernel in one place.
//!
//! ```
//! use rondel_device::Client;
//! use rondel_graph::Attrs;
//! use rondel_tensor::Tensor;
//!
//! let (ops, client) = (rondel_ops::registry(), Client::builder().build()?);
//! let a = Tensor::from_slice([1, 2], &[3.0f32, 4.0])?;
//! let attrs = Attrs::new().with("transpose_b", true);
//! let product = ops.evaluate(&client.devices()[0], "MatMul", attrs, vec![a.clone(), a])?;
//! assert_eq!(product[0].item::<f32>()?, 25.0);
//! # Ok::<(), rondel_status::Status>(())
//! ```
//!
//! Add your own with [`Registry::define`]. Every kernel here keeps these rules:
//!
//! - Any shapes and attributes give a result or an error, never a panic.
//! - Sums are ordered by shape alone, so the bits of a result do not depend on the number of
//!   threads.
//! - Data moves by element size. Arithmetic is compiled for `f32`, `f64`, `i32`, `i64` and `u64`;
//!   narrower types compute in the next of these and round or wrap at the end.
#![forbid(unsafe_code)]

mod array;
mod collective;
mod debug;
mod files;
mod math;
mod nn;
mod random;
mod replicas;
mod rewrite;
mod state;
pub mod support;
#[cfg(test)]
mod tests;
mod text;

pub use debug::Printer;
pub use files::{OpenCheckpoints, Pin};
use rondel_kernel::Registry;
pub use state::parts::{variant_from_parts, variant_parts};
pub use state::variant::RaggedVariant;

/// Adds a family of ops.
pub type Define = fn(&mut Registry);

/// This crate's families of ops, by their titles.
pub const FAMILIES: [(&str, Define); 10] = [
    ("Arrays", array::define),
    ("Arithmetic", math::define),
    ("Neural networks", nn::define),
    ("State and containers", state::define),
    ("Random numbers", random::define),
    ("Collectives", collective::register),
    ("What replicas add to a step", replicas::define),
    ("Strings", text::define),
    ("Files", files::define),
    ("Checks and prints", debug::define),
];

/// Every op of this crate. Control flow, function calls and transfers belong to the runtime, which
/// adds them.
pub fn registry() -> Registry {
    let mut ops = Registry::new();
    for (_, define) in FAMILIES {
        define(&mut ops);
    }
    rewrite::define(&mut ops); // After the ops that it makes.
    advise(&mut ops);
    ops
}

/// Says why whole families are missing, and what to do instead.
fn advise(ops: &mut Registry) {
    ops.add_advice(
        |op| ["Dataset", "Iterator", "Queue", "Reader"].iter().any(|word| op.contains(word)),
        "tf.data and input queues are not supported; export a signature that takes a batch, \
         or feed the outputs of the node that reads it",
    );
    ops.add_advice(
        |op| op.contains("PyFunc"),
        "it calls Python code, which the graph does not hold",
    );
    ops.add_advice(
        |op| op == "XlaCallModule",
        "it holds a program that JAX has compiled for XLA; export from Keras with \
         KERAS_BACKEND=tensorflow, or write the model in TensorFlow's ops",
    );
    ops.add_advice(
        |op| op.starts_with("Xla"),
        "only XLA has a kernel for it; write that step in TensorFlow's own ops, in place of \
         `tensorflow.compiler.tf2xla` or jax2tf",
    );
}
