//! From the graph to a binary `GraphDef`.

use rondel_graph::{
    Arg, ArgType, Attr, AttrSpec, Attrs, FunctionDef, FunctionRef, GraphDef, NodeDef,
};
use rondel_status::{Result, ResultExt, bail, ensure};

use crate::limits::{MAX_FILE_BYTES, check_depth};
use crate::schema::{
    arg_def, attr_def, attr_value, entry, function_def, graph_def, library, list_value,
    name_attr_list, node_def, op_def, versions,
};
use crate::tensor;
use crate::wire::{Number, Writer};

/// The version of TensorFlow's graph semantics that we write: that of its release 1.15, which
/// nothing since changes for our ops.
const PRODUCER: i32 = 134;

pub(crate) fn graph(graph: &GraphDef) -> Result<Vec<u8>> {
    let mut out = Writer::default();
    for def in &graph.nodes {
        out.message(graph_def::NODE, |out| node(out, def))?;
    }
    if !graph.library.is_empty() {
        out.message(graph_def::LIBRARY, |out| functions(out, graph))?;
    }
    out.message(graph_def::VERSIONS, |out| out.int(versions::PRODUCER, PRODUCER));
    let bytes = out.finish();
    let fits = bytes.len() as u64 <= MAX_FILE_BYTES;
    ensure!(fits, ResourceExhausted, "the graph exceeds the limit of {MAX_FILE_BYTES} bytes");
    Ok(bytes)
}

fn node(out: &mut Writer, node: &NodeDef) -> Result<()> {
    out.bytes(node_def::NAME, &node.name);
    out.bytes(node_def::OP, &node.op);
    for input in &node.inputs {
        out.bytes(node_def::INPUT, input);
    }
    if !node.device.is_empty() {
        out.bytes(node_def::DEVICE, &node.device);
    }
    attrs(out, node_def::ATTR, &node.attrs, 0).context(|| format!("node '{}'", node.name))
}

fn attrs(out: &mut Writer, field: u32, attrs: &Attrs, depth: usize) -> Result<()> {
    check_depth(depth)?;
    for (name, value) in attrs.iter() {
        out.message(field, |out| {
            out.bytes(entry::KEY, name);
            out.message(entry::VALUE, |out| attr(out, value, depth + 2))
        })?;
    }
    Ok(())
}

fn attr(out: &mut Writer, value: &Attr, depth: usize) -> Result<()> {
    match value {
        Attr::List(items) => out.message(attr_value::LIST, |out| list(out, items, depth + 1)),
        Attr::Function(function) => {
            out.message(attr_value::FUNC, |out| function_ref(out, function, depth + 1))
        }
        Attr::Placeholder(name) => {
            out.bytes(attr_value::PLACEHOLDER, name);
            Ok(())
        }
        _ => plain_value(out, value),
    }
}

fn list(out: &mut Writer, items: &[Attr], depth: usize) -> Result<()> {
    for item in items {
        match item {
            Attr::Function(function) => {
                out.message(list_value::FUNC, |out| function_ref(out, function, depth + 1))?;
            }
            _ => plain_value(out, item)?,
        }
    }
    Ok(())
}

/// The fields that a value and a list of values have in common, under the same numbers.
fn plain_value(out: &mut Writer, value: &Attr) -> Result<()> {
    match value {
        Attr::String(bytes) => out.bytes(attr_value::S, bytes),
        Attr::Int(value) => out.int(attr_value::I, *value),
        Attr::Float(value) => out.number(attr_value::F, Number::Fixed32, value.to_bits().into()),
        Attr::Bool(value) => out.int(attr_value::B, *value),
        Attr::Type(dtype) => out.int(attr_value::TYPE, dtype.number()),
        Attr::Shape(shape) => {
            out.message(attr_value::SHAPE, |out| tensor::encode_shape(out, shape));
        }
        Attr::Tensor(value) => out.message(attr_value::TENSOR, |out| {
            tensor::encode(out, value, tensor::Single::Listed)
        })?,
        Attr::Invalid(cause) => return Err(cause.clone()),
        _ => bail!(InvalidArgument, "the value {value} has no stored form"),
    }
    Ok(())
}

fn function_ref(out: &mut Writer, function: &FunctionRef, depth: usize) -> Result<()> {
    out.bytes(name_attr_list::NAME, &function.name);
    attrs(out, name_attr_list::ATTR, &function.attrs, depth)
}

fn functions(out: &mut Writer, graph: &GraphDef) -> Result<()> {
    for (name, def) in &graph.library {
        out.message(library::FUNCTION, |out| function(out, def))
            .context(|| format!("function '{name}'"))?;
    }
    Ok(())
}

fn function(out: &mut Writer, function: &FunctionDef) -> Result<()> {
    out.message(function_def::SIGNATURE, |out| signature(out, function))?;
    for def in &function.nodes {
        out.message(function_def::NODE_DEF, |out| node(out, def))?;
    }
    for (name, source) in &function.returns {
        out.message(function_def::RET, |out| text_entry(out, name, source));
    }
    for name in &function.control_returns {
        out.message(function_def::CONTROL_RET, |out| text_entry(out, name, name));
    }
    Ok(())
}

fn text_entry(out: &mut Writer, key: &str, value: &str) {
    out.bytes(entry::KEY, key);
    out.bytes(entry::VALUE, value);
}

fn signature(out: &mut Writer, function: &FunctionDef) -> Result<()> {
    let signature = &function.signature;
    out.bytes(op_def::NAME, &signature.name);
    for input in &signature.inputs {
        out.message(op_def::INPUT_ARG, |out| arg(out, input));
    }
    for output in &signature.outputs {
        out.message(op_def::OUTPUT_ARG, |out| arg(out, output));
    }
    for spec in &signature.attrs {
        out.message(op_def::ATTR, |out| attr_spec(out, spec))?;
    }
    if signature.stateful {
        out.int(op_def::IS_STATEFUL, true);
    }
    for name in &function.control_returns {
        out.bytes(op_def::CONTROL_OUTPUT, name);
    }
    Ok(())
}

fn arg(out: &mut Writer, arg: &Arg) {
    out.bytes(arg_def::NAME, &arg.name);
    match &arg.dtype {
        ArgType::Fixed(dtype) => out.int(arg_def::TYPE, dtype.number()),
        ArgType::Attr(name) => out.bytes(arg_def::TYPE_ATTR, name),
        ArgType::List(name) => out.bytes(arg_def::TYPE_LIST_ATTR, name),
    }
    if let Some(count) = &arg.count {
        out.bytes(arg_def::NUMBER_ATTR, count);
    }
    if arg.is_ref {
        out.int(arg_def::IS_REF, true);
    }
}

fn attr_spec(out: &mut Writer, spec: &AttrSpec) -> Result<()> {
    let kind = if spec.is_list { format!("list({})", spec.kind) } else { spec.kind.to_string() };
    out.bytes(attr_def::NAME, &spec.name);
    out.bytes(attr_def::TYPE, kind);
    if let Some(default) = &spec.default {
        out.message(attr_def::DEFAULT_VALUE, |out| attr(out, default, 1))?;
    }
    Ok(())
}
