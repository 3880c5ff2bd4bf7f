//! TensorFlow's ops on strings.
//!
//! ```
//! use rondel_graph::Attrs;
//! use rondel_ops::support::evaluate;
//! use rondel_tensor::Tensor;
//!
//! let attrs = Attrs::new().with("pattern", "[aeiou]").with("rewrite", r"<\0>");
//! let inputs = [Tensor::string("ring")];
//! let outputs = evaluate(rondel_ops_text::define, "StaticRegexReplace", attrs, inputs)?;
//! assert_eq!(outputs, [Tensor::string("r<i>ng")]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod cross;
mod edit;
mod farmhash;
mod hash;
mod join;
mod numbers;
mod patterns;
mod script;
mod split;
#[cfg(test)]
mod tests;
mod tokens;
mod unicode;

/// Adds the ops.
pub fn define(ops: &mut rondel_kernel::Registry) {
    cross::define(ops);
    edit::define(ops);
    hash::define(ops);
    join::define(ops);
    numbers::define(ops);
    patterns::define(ops);
    script::define(ops);
    split::define(ops);
    unicode::define(ops);
}
