//! From a graph as it was written to one graph for each device. Every pass is a pure function.
//!
//! ```
//! use rondel_graph::{Graph, GraphBuilder};
//! use rondel_partition::{Placement, Request, Source, Target, place, split};
//! use rondel_tensor::DType;
//!
//! let mut builder = GraphBuilder::new();
//! let x = builder.on("/cpu:0").placeholder("x", DType::F32, [3]);
//! let y = builder.on("/cpu:1").apply("Identity", &[&x]);
//!
//! let ops = Vec::new(); // `Identity` is one of the primitives.
//! let request = Request::new().feed(&x, DType::F32).fetch(&y);
//! let mut graph = Graph::resolve(Source::new(builder.finish())?.extract(&request, &ops)?, &ops)?;
//!
//! let cpu = |index| Ok::<_, rondel_status::Status>(Target::new(format!("/job:a/replica:0/task:0/cpu:{index}").parse()?, 1));
//! let targets = [cpu(0)?, cpu(1)?];
//! place(&mut graph, &targets, &Placement::default())?;
//! let ops_of = |part: &Graph| part.nodes().iter().map(|node| node.op().to_owned()).collect::<Vec<_>>();
//! let parts: Vec<_> = split(graph, &targets)?.iter().map(|part| ops_of(&part.graph)).collect();
//! assert_eq!(parts, [vec!["_Arg", "_Send"], vec!["Identity", "_Retval", "_Recv"]]);
//! # Ok::<(), rondel_status::Status>(())
//! ```
//!
//! The order is [`Source::extract`], which also inlines functions, then
//! [`Graph::resolve`](rondel_graph::Graph::resolve), [`place`], [`optimize`], [`split`] and
//! [`delay_recvs`].
#![forbid(unsafe_code)]

mod colocate;
mod delay;
mod extract;
mod inline;
mod optimize;
mod place;
mod roots;
mod skip;
mod split;
#[cfg(test)]
mod tests;

pub use delay::delay_recvs;
pub use extract::{Request, Source};
pub use inline::{MAX_CALL_DEPTH, MAX_INLINED_NODES, is_inlined};
pub use optimize::{Evaluate, optimize};
pub use place::{Placement, Target, place};
pub use roots::{is_root, make_root};
pub use split::{Partition, split};
