//! Runs TensorFlow graphs and SavedModels over devices, without TensorFlow.
//!
//! Most users want a [`Session`], which takes feeds and fetches by name:
//!
//! ```
//! use rondel_graph_mgr::{DType, GraphBuilder, Session, Tensor};
//!
//! let mut graph = GraphBuilder::new();
//! let x = graph.on("/cpu:0").placeholder("x", DType::F32, [2]);
//! let y = graph.on("/cpu:1").apply("Square", &[&x]);
//!
//! let session = Session::builder().build(graph.finish())?;
//! let fetched = session.run(&[("x", [3.0f32, 4.0].into())], &[&y], &[])?;
//! assert_eq!(fetched, [Tensor::from([9.0f32, 16.0])]);
//! # Ok::<(), rondel_graph_mgr::Status>(())
//! ```
//!
//! ```no_run
//! use rondel_graph_mgr::{Session, Tensor};
//!
//! let session = Session::load("saved_model")?;
//! let image = Tensor::from_slice([1, 64], &[0.5f32; 64])?;
//! let outputs = session.call("serving_default", &[("image", image)])?;
//! println!("{}", outputs["scores"]);
//! # Ok::<(), rondel_graph_mgr::Status>(())
//! ```
//!
//! A [`GraphMgr`] is the level below, for whoever drives a worker: graphs that are already placed,
//! handles, step ids and rendezvous keys.
//!
//! The common types are exported by name, and the layers below as modules, so this crate is the only
//! one that a program needs.
#![forbid(unsafe_code)]

#[cfg(all(test, rondel_loom))]
mod loom_tests;
mod manager;
mod options;
mod session;
#[cfg(all(test, not(rondel_loom)))]
mod tests;

pub use manager::GraphMgr;
pub use options::StepOptions;
pub use rondel_device as device;
pub use rondel_device::Client;
pub use rondel_executor::{Collector, NodeEvent};
pub use rondel_formats as formats;
pub use rondel_formats::{Model, SignatureDef};
pub use rondel_graph as graph;
pub use rondel_graph::{Attr, FunctionDef, GraphBuilder, GraphDef};
pub use rondel_kernel as kernel;
pub use rondel_rendezvous as rendezvous;
pub use rondel_rendezvous::Key;
pub use rondel_runtime as runtime;
pub use rondel_runtime::{Algorithm, CompileOptions, Runtime, RuntimeBuilder};
pub use rondel_status::{Code, Result, Status};
pub use rondel_sync::CancelToken;
pub use rondel_tensor::{DType, Element, PartialShape, Shape, Tensor, bf16, f16};
pub use session::{Callable, RunningStep, Session, SessionBuilder, Translation, cpus_named_by};
