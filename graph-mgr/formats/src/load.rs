//! Finding and loading a graph file or a SavedModel.

use std::fs;
use std::path::{Path, PathBuf};

use rondel_status::{Result, ResultExt, bail, ensure};

use crate::decode::Decoder;
use crate::limits::read_file;
use crate::model::Model;
use crate::saved_model;
use crate::sniff::{Content, identify};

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
        let attempt = || match identify(&read_file(&file)?)? {
            Content::SavedModel(bytes) => {
                let folder = file.parent().filter(|folder| !folder.as_os_str().is_empty());
                let folder = folder.unwrap_or(Path::new("."));
                let mut model = saved_model::decode(&bytes, folder, tags)?;
                model.linked_files = linked_files(folder, &file);
                Ok(model)
            }
            Content::Graph(bytes) => {
                ensure!(
                    tags.is_empty(),
                    InvalidArgument,
                    "tags were given, but this is a GraphDef, which has none"
                );
                let graph = Decoder::default().graph(&bytes)?;
                let empty = graph.nodes.is_empty() && graph.library.is_empty();
                ensure!(!empty, InvalidArgument, "the file holds no nodes; is it a GraphDef?");
                Ok(Self::from(graph))
            }
        };
        attempt().context(|| file.display())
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

/// If `graph_file` is a link into another folder: the files there that `folder` has links to. Each
/// must lie beside the graph, or at the same place below it as its link does in `folder`.
fn linked_files(folder: &Path, graph_file: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    let Ok(graph) = graph_file.canonicalize() else { return files };
    let Some(store) = graph.parent().filter(|_| graph_file.is_symlink()) else { return files };
    let mut unvisited = vec![PathBuf::new()];
    while let Some(subfolder) = unvisited.pop() {
        for entry in fs::read_dir(folder.join(&subfolder)).into_iter().flatten().flatten() {
            let place = subfolder.join(entry.file_name());
            // A link to a folder is not followed.
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                unvisited.push(place);
            } else if let Ok(target) = entry.path().canonicalize()
                && target.is_file()
                && (target.parent() == Some(store) || target == store.join(place))
            {
                files.push(target);
            }
        }
    }
    files
}
