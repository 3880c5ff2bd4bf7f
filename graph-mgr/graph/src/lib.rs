//! Dataflow graphs in two forms, and the signatures that relate them. This crate knows no list of
//! ops.
//!
//! A [`GraphDef`] is a graph as files and users write it: nodes name their inputs, and nothing is
//! checked. Against a set of [`Signatures`] it resolves to a [`Graph`], whose edges are indices and
//! whose types are known to match.
//!
//! ```
//! use rondel_graph::{Graph, GraphBuilder, Signature};
//! use rondel_tensor::DType;
//!
//! let ops = vec![std::sync::Arc::new("Neg(x: T) -> (y: T) { T: type }".parse::<Signature>()?)];
//! let mut builder = GraphBuilder::new();
//! let one = builder.constant(1.0f32);
//! builder.op("Neg").name("minus_one").input(&one).finish();
//!
//! let graph = Graph::resolve(builder.finish().nodes, &ops)?;
//! assert_eq!(graph.nodes()[1].output_types(), [DType::F32]); // `T` was inferred from the input.
//! # Ok::<(), rondel_status::Status>(())
//! ```
#![forbid(unsafe_code)]

mod attr;
mod builder;
mod def;
mod frames;
mod graph;
mod primitives;
mod resolve;
mod signature;
mod suggest;
#[cfg(test)]
mod tests;

pub use attr::{Attr, Attrs, FromAttr, FunctionRef};
pub use builder::{GraphBuilder, NodeBuilder, Output};
pub use def::{FunctionDef, GraphDef, Library, NodeDef, TensorName};
pub use frames::{Frame, Frames};
pub use graph::{Endpoint, Graph, Node, NodeId};
pub use primitives::{Role, primitive};
pub use resolve::Signatures;
pub use signature::{Arg, ArgType, AttrKind, AttrSpec, Signature};
pub use suggest::did_you_mean;
