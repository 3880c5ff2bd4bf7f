//! What a graph file or a SavedModel holds.

use std::collections::BTreeMap;
use std::path::PathBuf;

use rondel_graph::GraphDef;
use rondel_tensor::{DType, PartialShape, Tensor};

/// A graph, and what a SavedModel says about using it. For a plain graph, all but `graph` is empty.
///
/// To start a SavedModel: if it has `variables`, run the saver's `restore_op` with that prefix fed
/// to its `filename_tensor`; then run `init_op`. Feed the `assets` to both.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Model {
    /// The graph and its functions.
    pub graph: GraphDef,
    /// The SavedModel's folder.
    pub folder: Option<PathBuf>,
    /// The tags of the MetaGraph that was chosen.
    pub tags: Vec<String>,
    /// The ways to call the model, by name.
    pub signatures: BTreeMap<String, SignatureDef>,
    /// The nodes that save and restore its variables.
    pub saver: Option<Saver>,
    /// The prefix of the checkpoint that holds the variables' first values.
    pub variables: Option<PathBuf>,
    /// The files that the graph reads.
    pub assets: Vec<Asset>,
    /// If the SavedModel's files are links into one other folder, as in the cache of a model hub:
    /// the files that they lead to.
    pub linked_files: Vec<PathBuf>,
    /// The node to run once after the variables are restored.
    pub init_op: Option<String>,
}

impl From<GraphDef> for Model {
    fn from(graph: GraphDef) -> Self {
        Self { graph, ..Self::default() }
    }
}

/// One way to call a model.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SignatureDef {
    /// The tensors to feed, by key.
    pub inputs: BTreeMap<String, TensorInfo>,
    /// The tensors to fetch, by key.
    pub outputs: BTreeMap<String, TensorInfo>,
    /// The values of the inputs that a caller may leave out.
    pub defaults: BTreeMap<String, Tensor>,
}

/// An input or output of a [`SignatureDef`].
///
/// A sparse tensor `x` is three of these: `x.indices`, `x.values` and `x.dense_shape`. A ragged one
/// is `x.values` and `x.row_splits`, with `x.row_splits_1` and so on for its inner levels.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// The tensor's name in the graph.
    pub name: String,
    /// The element type.
    pub dtype: DType,
    /// The declared shape.
    pub shape: PartialShape,
}

/// The part of a graph that saves and restores its variables.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Saver {
    /// The string tensor that takes a checkpoint's prefix.
    pub filename_tensor: String,
    /// The tensor whose computation writes a checkpoint.
    pub save_tensor: String,
    /// The node that reads one.
    pub restore_op: String,
}

/// A file that belongs to a SavedModel.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Asset {
    /// The string tensor that takes the file's path.
    pub tensor: String,
    /// The path, inside the model's `assets` folder.
    pub path: PathBuf,
}
