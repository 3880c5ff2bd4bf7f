//! Loading a graph file or a SavedModel.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use rondel_graph::GraphDef;
use rondel_status::{Result, ResultExt, bail, ensure};
use rondel_tensor::{DType, PartialShape, Tensor};

use crate::limits::MAX_FILE_BYTES;
use crate::saved_model;
use crate::sniff::{Content, identify};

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
    /// The node to run once after the variables are restored.
    pub init_op: Option<String>,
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
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// The tensor's name in the graph. It is empty for a sparse or ragged tensor, which is several.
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

const MODEL_FILES: [&str; 2] = ["saved_model.pb", "saved_model.pbtxt"];

impl Model {
    /// Loads a binary or text `GraphDef`, a SavedModel's folder or its `saved_model.pb`, told apart
    /// by content.
    ///
    /// A SavedModel's only MetaGraph is used whatever its tags; among several, the one tagged
    /// `serve`.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::load_tagged(path.as_ref(), &[])
    }

    /// As [`load`](Self::load), but takes the MetaGraph with exactly these tags, if any are given.
    pub fn load_with_tags(path: impl AsRef<Path>, tags: &[impl AsRef<str>]) -> Result<Self> {
        Self::load_tagged(path.as_ref(), &tags.iter().map(AsRef::as_ref).collect::<Vec<_>>())
    }

    fn load_tagged(path: &Path, tags: &[&str]) -> Result<Self> {
        let file = if path.is_dir() {
            model_file(path).context(|| path.display())?
        } else {
            path.to_owned()
        };
        let attempt = || match identify(&read(&file)?)? {
            Content::SavedModel(bytes) => {
                let folder = file.parent().filter(|folder| !folder.as_os_str().is_empty());
                saved_model::decode(&bytes, folder.unwrap_or(Path::new(".")), tags)
            }
            Content::Graph(bytes) => {
                ensure!(
                    tags.is_empty(),
                    InvalidArgument,
                    "tags were given, but this is a GraphDef, which has none"
                );
                let graph = crate::decode_graph(&bytes)?;
                let empty = graph.nodes.is_empty() && graph.library.is_empty();
                ensure!(!empty, InvalidArgument, "the file holds no nodes; is it a GraphDef?");
                Ok(Self::from(graph))
            }
        };
        attempt().context(|| file.display())
    }
}

impl From<GraphDef> for Model {
    fn from(graph: GraphDef) -> Self {
        Self { graph, ..Self::default() }
    }
}

fn model_file(folder: &Path) -> Result<PathBuf> {
    let find =
        |folder: &Path| MODEL_FILES.iter().map(|name| folder.join(name)).find(|file| file.exists());
    if let Some(file) = find(folder) {
        return Ok(file);
    }
    let inner = fs::read_dir(folder)?
        .flatten()
        .map(|entry| entry.path())
        .filter(|path| find(path).is_some())
        .max();
    match inner {
        Some(inner) => {
            bail!(NotFound, "the folder holds no saved_model.pb; did you mean {}?", inner.display())
        }
        None if folder.join("config.json").exists() && folder.join("model.weights.h5").exists() => {
            bail!(
                InvalidArgument,
                "this is an unpacked Keras model; in Keras, load it and call model.export(folder)"
            )
        }
        None => bail!(NotFound, "the folder holds no saved_model.pb, so it is not a SavedModel"),
    }
}

pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    let check = |len: u64| {
        ensure!(
            len <= MAX_FILE_BYTES,
            ResourceExhausted,
            "the file exceeds the limit of {MAX_FILE_BYTES} bytes"
        );
        Ok(())
    };
    let file = File::open(path)?;
    let len = file.metadata()?.len();
    check(len)?;
    let mut bytes = Vec::with_capacity(len as usize + 1);
    check(file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64)?; // A pipe has no length beforehand.
    Ok(bytes)
}
