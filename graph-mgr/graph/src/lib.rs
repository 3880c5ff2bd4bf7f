//! Dataflow graphs in two forms, and the signatures that relate them. This crate knows no list of ops.
//!
//! A [`GraphDef`] is a graph as files and users write it: nodes name their inputs, and nothing is checked. Against
//! a set of [`Signatures`] it resolves to a [`Graph`], whose edges are indices and whose types are known to match.
//!
//! ```
//! use rondel_graph::{Graph, GraphBuilder, Signature};
//! use rondel_tensor::DType;
//!
//! let ops: Vec<Signature> = vec![
//!     "Const() -> (output: dtype) { value: tensor, dtype: type }".parse()?,
//!     "Neg(x: T) -> (y: T) { T: type }".parse()?,
//! ];
//! let mut builder = GraphBuilder::new();
//! let one = builder.constant(1.0f32);
//! builder.op("Neg").name("minus_one").input(&one).finish();
//!
//! let graph = Graph::resolve(&builder.finish(), &ops)?;
//! assert_eq!(graph.nodes()[1].output_types(), [DType::F32]); // `T` was inferred from the input.
//! # Ok::<(), rondel_status::Status>(())
//! ```
#![forbid(unsafe_code)]

mod attr;
mod def;
mod signature;

pub use attr::{Attr, Attrs, FromAttr, FunctionRef};
pub use def::{FunctionDef, GraphDef, Library, NodeDef, TensorName};
pub use signature::{Arg, ArgType, AttrKind, AttrSpec, Signature};
