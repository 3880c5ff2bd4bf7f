//! TensorFlow's files: graphs in binary and text, SavedModels and checkpoints. It needs neither
//! TensorFlow nor protoc.
//!
//! [`Model::load`] takes any graph file or SavedModel and tells by content what it is. The
//! functions work on bytes:
//!
//! ```
//! use rondel_formats::{decode_graph, encode_graph, parse_graph};
//! use rondel_tensor::Tensor;
//!
//! let graph = parse_graph(
//!     r#"node {
//!          name: "answer" op: "Const"
//!          attr { key: "value" value { tensor { dtype: DT_INT32 int_val: 42 } } }
//!        }"#,
//! )?;
//! assert_eq!(graph.nodes[0].attrs.get::<Tensor>("value")?, Tensor::scalar(42));
//! assert_eq!(decode_graph(&encode_graph(&graph)?)?, graph);
//! # Ok::<(), rondel_status::Status>(())
//! ```
//!
//! Binary messages are decoded straight into their final form, in one pass and within the
//! [`limits`]. Text is first translated to binary, so there is one decoder.
#![forbid(unsafe_code)]
#![warn(missing_debug_implementations)]

mod checkpoint;
mod decode;
mod encode;
mod keras;
pub mod limits;
mod load;
mod model;
mod saved_model;
mod schema;
mod sniff;
mod tensor;
#[cfg(test)]
mod tests;
mod text;
pub mod wire;

pub use checkpoint::{Checkpoint, CheckpointWriter, Slice, Transaction};
pub use model::{Asset, Model, Saver, SignatureDef, TensorInfo};
use rondel_graph::GraphDef;
use rondel_status::Result;
use rondel_tensor::Tensor;

/// Reads a binary `GraphDef`. What old producers meant differently is upgraded, so the result needs
/// no version.
pub fn decode_graph(bytes: &[u8]) -> Result<GraphDef> {
    decode::Decoder::default().graph(bytes)
}

/// Reads a `GraphDef` in protobuf's text format. Unknown fields are skipped.
pub fn parse_graph(text: impl AsRef<[u8]>) -> Result<GraphDef> {
    decode_graph(&text::to_wire(text.as_ref(), &schema::graph_def::SCHEMA)?)
}

/// Writes a binary `GraphDef`. It fails on an attribute that has no stored form, such as a
/// resource.
pub fn encode_graph(graph: &GraphDef) -> Result<Vec<u8>> {
    encode::graph(graph)
}

/// Writes a `GraphDef` in protobuf's text format.
pub fn print_graph(graph: &GraphDef) -> Result<String> {
    text::from_wire(&encode_graph(graph)?, &schema::graph_def::SCHEMA)
}

/// Reads a `TensorProto` of numbers, booleans or strings.
pub fn decode_tensor(bytes: &[u8]) -> Result<Tensor> {
    tensor::decode(bytes, &mut limits::Budget::default())
}

/// Writes a `TensorProto`.
pub fn encode_tensor(tensor: &Tensor) -> Result<Vec<u8>> {
    let mut writer = wire::Writer::default();
    tensor::encode(&mut writer, tensor, tensor::Single::Packed)?;
    Ok(writer.finish())
}
