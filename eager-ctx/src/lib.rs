//! Runs ops one at a time, and registered functions, on the kernels and executors that graphs use.
//!
//! ```
//! use rondel_eager_ctx::Context;
//!
//! let ctx = Context::new()?;
//! let x = ctx.tensor([2, 2], &[1.0f32, 2.0, 3.0, 4.0])?;
//! let y = (ctx.matmul(&x, &x)? + ctx.constant(0.5f32))?;
//! assert_eq!(y.to_vec::<f32>()?, [7.5, 10.5, 15.5, 22.5]);
//!
//! // Any op, with attributes. Those for types and counts follow from the inputs.
//! let gram = ctx.op("MatMul").inputs([&x, &x]).attr("transpose_b", true).output()?;
//! assert_eq!(ctx.sum(&gram)?.item::<f32>()?, 52.0);
//! # Ok::<(), rondel_eager_ctx::Status>(())
//! ```
//!
//! The common types are exported by name, and the layers below as modules, so this crate is the only
//! one that a program needs.
#![forbid(unsafe_code)]

mod builder;
mod cache;
mod context;
mod execute;
mod handle;
mod key;
#[cfg(all(test, rondel_loom))]
mod loom_tests;
mod op;
mod operators;
mod options;
mod prepare;
mod prepared;
mod queues;
mod shorthands;
mod steps;
#[cfg(all(test, not(rondel_loom)))]
mod tests;
mod wrap;

pub use builder::ContextBuilder;
pub use context::Context;
pub use handle::Handle;
pub use op::Op;
pub use options::{Mode, PlacementPolicy};
pub use rondel_device as device;
pub use rondel_device::Client;
pub use rondel_graph as graph;
pub use rondel_graph::{Attr, FunctionDef, GraphBuilder};
pub use rondel_kernel as kernel;
pub use rondel_rendezvous as rendezvous;
pub use rondel_runtime as runtime;
pub use rondel_runtime::Runtime;
pub use rondel_status::{Code, Result, Status};
pub use rondel_tensor::{DType, Element, PartialShape, Shape, Tensor, bf16, f16};
