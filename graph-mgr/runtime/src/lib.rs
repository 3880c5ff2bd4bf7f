//! The compiler behind graphs and eager functions alike. A [`Runtime`] turns nodes into a
//! [`Program`]: it places, optimises and partitions them, makes their kernels, and plans an
//! executor for each partition.
//!
//! ```
//! use rondel_runtime::{CompileOptions, Runtime};
//! use rondel_graph::GraphBuilder;
//! use rondel_kernel::Step;
//! use rondel_partition::{Request, Source};
//! use rondel_tensor::DType;
//!
//! let mut builder = GraphBuilder::new();
//! let x = builder.on("/cpu:0").placeholder("x", DType::F32, []);
//! let y = builder.on("/cpu:1").apply("Square", &[&x]);
//!
//! let runtime = Runtime::with_cpus(2)?;
//! let request = Request::new().feed(&x, DType::F32).fetch(&y);
//! let nodes = Source::new(builder.finish())?.extract(&request, runtime.ops())?;
//! let program = runtime.compile(nodes, &CompileOptions::default())?;
//!
//! let fetched = program.executor().run(Step::builder(1).build(), &[3.0f32.into()], Default::default())?;
//! assert_eq!(fetched, [Some(9.0f32.into())]);
//! # Ok::<(), rondel_status::Status>(())
//! ```
#![forbid(unsafe_code)]

mod builtin;
mod families;
mod memory;
mod program;
mod runtime;
#[cfg(all(test, not(rondel_loom)))]
mod tests;

pub use program::{CompileOptions, Fetch, Program};
pub use rondel_collective_executor as collectives;
pub use rondel_collective_executor::Algorithm;
pub use rondel_executor as executor;
pub use rondel_partition as partition;
pub use rondel_replicas as replicas;
pub use runtime::{Runtime, RuntimeBuilder};
