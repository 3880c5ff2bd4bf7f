//! From the graph to a binary `GraphDef`. The field numbers are named in [`crate::text::schema`].

use rondel_graph::{Arg, ArgType, Attr, Attrs, FunctionDef, GraphDef, NodeDef};
use rondel_status::{Result, ResultExt, bail, ensure};

use crate::limits::{MAX_FILE_BYTES, check_depth};
use crate::tensor;
use crate::wire::{Number, Writer};

/// The version of TensorFlow's graph semantics that we write: that of its release 1.15, which
/// nothing since changes for our ops.
const PRODUCER: i32 = 134;

pub(crate) fn graph(graph: &GraphDef) -> Result<Vec<u8>> {
    let mut out = Writer::default();
    for def in &graph.nodes {
        out.message(1, |out| node(out, def))?;
    }
    if !graph.library.is_empty() {
        out.message(2, |out| {
            graph.library.values().try_for_each(|def| out.message(1, |out| function(out, def)))
        })?;
    }
    out.message(4, |out| out.int(1, PRODUCER));
    let bytes = out.finish();
    let fits = bytes.len() as u64 <= MAX_FILE_BYTES;
    ensure!(fits, ResourceExhausted, "the graph exceeds the limit of {MAX_FILE_BYTES} bytes");
    Ok(bytes)
}

fn node(out: &mut Writer, node: &NodeDef) -> Result<()> {
    out.bytes(1, &node.name);
    out.bytes(2, &node.op);
    node.inputs.iter().for_each(|input| out.bytes(3, input));
    if !node.device.is_empty() {
        out.bytes(4, &node.device);
    }
    attrs(out, 5, &node.attrs, 0).context(|| format!("node '{}'", node.name))
}

fn attrs(out: &mut Writer, field: u32, attrs: &Attrs, depth: usize) -> Result<()> {
    check_depth(depth)?;
    attrs.iter().try_for_each(|(name, value)| {
        out.message(field, |out| {
            out.bytes(1, name);
            out.message(2, |out| attr(out, value, false, depth + 2))
        })
    })
}

fn attr(out: &mut Writer, value: &Attr, in_list: bool, depth: usize) -> Result<()> {
    match value {
        Attr::List(items) if !in_list => {
            out.message(1, |out| {
                items.iter().try_for_each(|item| attr(out, item, true, depth + 1))
            })?;
        }
        Attr::String(bytes) => out.bytes(2, bytes),
        Attr::Int(value) => out.int(3, *value),
        Attr::Float(value) => out.number(4, Number::Fixed32, value.to_bits().into()),
        Attr::Bool(value) => out.int(5, *value),
        Attr::Type(dtype) => out.int(6, dtype.number()),
        Attr::Shape(shape) => out.message(7, |out| tensor::encode_shape(out, shape)),
        Attr::Tensor(value) => out.message(8, |out| tensor::encode(out, value))?,
        Attr::Placeholder(name) if !in_list => out.bytes(9, name),
        Attr::Function(function) => out.message(if in_list { 9 } else { 10 }, |out| {
            out.bytes(1, &function.name);
            attrs(out, 2, &function.attrs, depth + 1)
        })?,
        Attr::Invalid(cause) => return Err(cause.clone()),
        _ => bail!(InvalidArgument, "the value {value} has no stored form"),
    }
    Ok(())
}

fn function(out: &mut Writer, function: &FunctionDef) -> Result<()> {
    let signature = &function.signature;
    out.message(1, |out| -> Result<()> {
        out.bytes(1, &signature.name);
        signature.inputs.iter().for_each(|input| out.message(2, |out| arg(out, input)));
        signature.outputs.iter().for_each(|output| out.message(3, |out| arg(out, output)));
        for spec in &signature.attrs {
            out.message(4, |out| {
                out.bytes(1, &spec.name);
                out.bytes(
                    2,
                    if spec.is_list {
                        format!("list({})", spec.kind)
                    } else {
                        spec.kind.to_string()
                    },
                );
                spec.default
                    .iter()
                    .try_for_each(|default| out.message(3, |out| attr(out, default, false, 1)))
            })?;
        }
        if signature.stateful {
            out.int(17, true);
        }
        function.control_returns.iter().for_each(|name| out.bytes(20, name));
        Ok(())
    })?;
    for def in &function.nodes {
        out.message(3, |out| node(out, def))
            .context(|| format!("function '{}'", signature.name))?;
    }
    let returns = function.returns.iter().map(|(name, source)| (4, name, source));
    for (field, key, value) in
        returns.chain(function.control_returns.iter().map(|name| (6, name, name)))
    {
        out.message(field, |out| {
            out.bytes(1, key);
            out.bytes(2, value);
        });
    }
    Ok(())
}

fn arg(out: &mut Writer, arg: &Arg) {
    out.bytes(1, &arg.name);
    match &arg.dtype {
        ArgType::Fixed(dtype) => out.int(3, dtype.number()),
        ArgType::Attr(name) => out.bytes(4, name),
        ArgType::List(name) => out.bytes(6, name),
    }
    arg.count.iter().for_each(|count| out.bytes(5, count));
    if arg.is_ref {
        out.int(16, true);
    }
}
