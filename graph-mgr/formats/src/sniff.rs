//! Tells by content what a file is.

use std::borrow::Cow;

use rondel_status::{Result, bail, ensure};

use crate::schema::{graph_def, meta_graph, node_def, onnx_model, saved_model};
use crate::text;
use crate::wire::{self, Value};

/// A file that we can load, in the binary encoding.
pub(crate) enum Content<'a> {
    Graph(Cow<'a, [u8]>),
    SavedModel(Cow<'a, [u8]>),
}

const NEITHER: &str = "not a GraphDef or a SavedModel";
const FROM_KERAS: &str = "in Keras, load it and call model.export(folder)";
const META_GRAPH: (&str, &str) =
    ("a MetaGraph (.meta)", "in TensorFlow, import it and export a SavedModel");
const ONNX: (&str, &str) = ("an ONNX model", "use the TensorFlow model that it came from");

pub(crate) fn identify(bytes: &[u8]) -> Result<Content<'_>> {
    ensure!(!bytes.is_empty(), InvalidArgument, "the file is empty");
    refuse(by_magic(bytes))?;
    if let Some(text) = from_utf16(bytes) {
        return of_text(text.as_bytes());
    }
    // A binary graph has a control byte after its first name. Old editors end text with Ctrl-Z.
    let is_text = |byte: &u8| !byte.is_ascii_control() || matches!(byte, b'\t'..=b'\r' | 0x1a);
    if bytes.iter().take(4096).all(is_text) { of_text(bytes) } else { of_binary(bytes) }
}

fn refuse(foreign: Option<(&str, &str)>) -> Result<()> {
    let Some((what, advice)) = foreign else { return Ok(()) };
    bail!(InvalidArgument, "this is {what}, {NEITHER}; {advice}")
}

fn by_magic(bytes: &[u8]) -> Option<(&'static str, &'static str)> {
    let at = |offset: usize, magic: &[u8]| {
        bytes.get(offset..).is_some_and(|rest| rest.starts_with(magic))
    };
    let tail = &bytes[bytes.len().saturating_sub(1 << 16)..];
    let lists = |name: &[u8]| tail.windows(name.len()).any(|window| window == name);
    let zip = at(0, b"PK\x03\x04");
    Some(match () {
        () if zip && (lists(b"config.json") || lists(b".weights.h5")) => {
            ("a Keras archive (.keras)", FROM_KERAS)
        }
        () if zip && lists(b".pkl") => ("a PyTorch file", "only TensorFlow's graphs can be run"),
        () if zip && lists(b".npy") => ("a NumPy archive (.npz)", "give it as a feed"),
        () if zip => ("a zip archive", "unpack it first"),
        () if at(0, b"\x89HDF\r\n") => ("an HDF5 file, such as Keras's .h5", FROM_KERAS),
        () if at(4, b"TFL3") => {
            ("a TensorFlow Lite model (.tflite)", "use the SavedModel that it came from")
        }
        () if at(0, b"version https://git-lfs") => {
            ("a Git LFS pointer", "fetch the file with `git lfs pull`")
        }
        () if at(0, b"\x93NUMPY") => ("a NumPy array (.npy)", "give it as a feed"),
        () if at(0, b"\x1f\x8b") || at(257, b"ustar") => {
            ("a gzip or tar archive", "unpack it first")
        }
        () if at(0, b"GGUF") || at(8, b"{\"") && at(4, &[0; 4]) => {
            ("a file of weights", "it holds no graph")
        }
        () if matches!(bytes, [0x80, 2..=5, ..]) => ("a Python pickle", "export a SavedModel"),
        () if bytes.ends_with(&0xdb47_7524_8b80_fb57_u64.to_le_bytes()) => {
            ("a checkpoint's index", "restore it into the graph that it belongs to")
        }
        () => return None,
    })
}

/// The text of a file that Windows tools saved as UTF-16.
fn from_utf16(bytes: &[u8]) -> Option<String> {
    let unit = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return None,
    };
    String::from_utf16(&bytes.as_chunks().0.iter().map(|&pair| unit(pair)).collect::<Vec<_>>()).ok()
}

fn of_text(bytes: &[u8]) -> Result<Content<'static>> {
    refuse(match (text::first_field(bytes), bytes.trim_ascii_start().first()) {
        (Some("saved_model_schema_version" | "meta_graphs"), _) => {
            return Ok(Content::SavedModel(text::to_wire(bytes, &saved_model::SCHEMA)?.into()));
        }
        (Some("meta_info_def" | "graph_def"), _) => Some(META_GRAPH),
        (Some("ir_version"), _) => Some(ONNX),
        (Some("model_checkpoint_path"), _) => {
            Some(("a list of checkpoints", "restore one into its graph"))
        }
        (_, Some(b'{' | b'[')) => {
            Some(("JSON", "if it describes a model, export that as a SavedModel"))
        }
        (_, Some(b'<')) => {
            Some(("HTML or XML", "a download may have saved a web page in place of the file"))
        }
        _ => None,
    })?;
    match text::to_wire(bytes, &graph_def::SCHEMA) {
        Err(error) if text::first_field(bytes).is_none() => {
            Err(error.context(format_args!("this is text, {NEITHER}")))
        }
        graph => Ok(Content::Graph(graph?.into())),
    }
}

fn of_binary(bytes: &[u8]) -> Result<Content<'_>> {
    let names_an_op = |node| {
        wire::text(node, node_def::OP)
            .is_ok_and(|op| !op.is_empty() && !op.contains(char::is_control))
    };
    let starts_with_node = |graph| {
        wire::repeated(graph, graph_def::NODE)
            .next()
            .is_some_and(|node| node.is_ok_and(names_an_op))
    };
    let holds_graph = |meta| {
        wire::repeated(meta, meta_graph::GRAPH_DEF)
            .next()
            .is_some_and(|graph| graph.is_ok_and(starts_with_node))
    };
    let has_onnx_fields = || {
        let mut numbers = wire::fields(bytes).map_while(Result::ok).map(|(number, _)| number);
        numbers.any(|number| matches!(number, onnx_model::GRAPH | onnx_model::OPSET_IMPORT))
    };
    // The key of `meta_graphs` is looked for by itself, since that field may be cut short.
    let meta_graphs_follow = bytes.get(2) == Some(&wire::key_of_message(saved_model::META_GRAPHS));
    match wire::fields(bytes).map_while(Result::ok).next() {
        Some((onnx_model::IR_VERSION, Value::Varint(_))) if has_onnx_fields() => {
            refuse(Some(ONNX))?;
        }
        Some((saved_model::SAVED_MODEL_SCHEMA_VERSION, Value::Varint(1))) if meta_graphs_follow => {
            return Ok(Content::SavedModel(bytes.into()));
        }
        Some((onnx_model::IR_VERSION, Value::Varint(2..=30))) => refuse(Some(ONNX))?,
        Some((graph_def::NODE, Value::Bytes(node))) if names_an_op(node) => {}
        Some((meta_graph::META_INFO_DEF | meta_graph::GRAPH_DEF, Value::Bytes(_)))
            if holds_graph(bytes) =>
        {
            refuse(Some(META_GRAPH))?;
        }
        Some((saved_model::META_GRAPHS, Value::Bytes(meta))) if holds_graph(meta) => {
            return Ok(Content::SavedModel(bytes.into()));
        }
        Some((graph_def::NODE | graph_def::LIBRARY | graph_def::VERSIONS, Value::Bytes(_))) => {}
        // The first node is cut short, which the decoder will say.
        None if bytes[0] == wire::key_of_message(graph_def::NODE) => {}
        _ => bail!(InvalidArgument, "this is {NEITHER}, nor any other format that we know"),
    }
    Ok(Content::Graph(bytes.into()))
}
