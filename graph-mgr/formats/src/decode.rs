//! From a binary `GraphDef` to the graph.

use std::collections::BTreeMap;
use std::sync::Arc;

use rondel_graph::{
    Arg, ArgType, Attr, AttrSpec, Attrs, FunctionDef, FunctionRef, GraphDef, NodeDef, Signature,
};
use rondel_status::{Code, Result, ResultExt, ensure};
use rondel_tensor::{DType, PartialShape};

use crate::limits::{Budget, MAX_LIST_ITEMS, check_depth};
use crate::schema::{
    arg_def, attr_def, attr_value, entry, function_def, graph_def, library, list_value,
    name_attr_list, node_def, op_def, versions,
};
use crate::tensor;
use crate::wire::{self, Number, Value};

/// The first producer for which a placeholder's empty shape means a scalar, not an unknown shape.
const SCALAR_PLACEHOLDERS: i64 = 22;

/// Decodes the messages of one file, which share a budget.
#[derive(Default)]
pub(crate) struct Decoder {
    pub budget: Budget,
}

impl Decoder {
    pub fn graph(&mut self, message: &[u8]) -> Result<GraphDef> {
        let mut graph = GraphDef::default();
        let mut producer = 0;
        for field in wire::fields(message) {
            match field? {
                (graph_def::NODE, node) => {
                    graph.nodes.push(self.node(node.bytes()?, graph.nodes.last())?);
                }
                (graph_def::LIBRARY, functions) => {
                    for function in wire::repeated(functions.bytes()?, library::FUNCTION) {
                        let function = self.function(function?)?;
                        let name = function.signature.name.clone();
                        let same =
                            graph.library.get(&name).is_none_or(|earlier| **earlier == function);
                        ensure!(
                            same,
                            InvalidArgument,
                            "two different functions are called '{name}'"
                        );
                        graph.library.insert(name, Arc::new(function));
                    }
                }
                (graph_def::VERSIONS, version) => {
                    producer = wire::int(version.bytes()?, versions::PRODUCER)?;
                }
                _ => {}
            }
        }
        if producer < SCALAR_PLACEHOLDERS {
            for node in graph.nodes.iter_mut().filter(|node| node.op == "Placeholder") {
                if node.attrs.raw("shape") == Some(&Attr::Shape(PartialShape::new([]))) {
                    node.attrs.set("shape", PartialShape::UNKNOWN);
                }
            }
        }
        Ok(graph)
    }

    fn node(&mut self, message: &[u8], previous: Option<&NodeDef>) -> Result<NodeDef> {
        let mut node = NodeDef::default();
        let mut attrs = Vec::new();
        let mut read = || {
            for field in wire::fields(message) {
                match field? {
                    (node_def::NAME, name) => node.name = name.text()?.into(),
                    (node_def::OP, op) => node.op = op.text()?.into(),
                    (node_def::INPUT, input) => node.inputs.push(input.text()?.into()),
                    (node_def::DEVICE, device) => node.device = device.text()?.into(),
                    (node_def::ATTR, entry) => attrs.push(self.named_attr(entry.bytes()?, 0)?),
                    _ => {}
                }
            }
            ensure!(!node.name.is_empty(), InvalidArgument, "it has no name");
            ensure!(!node.op.is_empty(), InvalidArgument, "it has no op");
            Ok(())
        };
        read().context(|| match (wire::text(message, node_def::NAME), previous) {
            (Ok(name), _) if !name.is_empty() => format!("node '{name}'"),
            (_, Some(previous)) => format!("the node after '{}'", previous.name),
            (_, None) => "the first node".into(),
        })?;
        node.inputs.shrink_to_fit();
        node.attrs = attrs.into_iter().collect();
        Ok(node)
    }

    fn named_attr<'a>(&mut self, entry: &'a [u8], depth: usize) -> Result<(&'a str, Attr)> {
        let (name, value) = wire::entry(entry)?;
        let mut attr = self.attr(value, depth + 2);
        // Only the outermost is named, or deep nesting would make a long error.
        if depth == 0 {
            attr = attr.context(|| format!("the attribute '{name}'"));
        }
        Ok((name, attr?))
    }

    fn attr(&mut self, message: &[u8], depth: usize) -> Result<Attr> {
        check_depth(depth)?;
        // Some producers write an empty list as an empty value.
        let mut attr = Attr::List(Vec::new());
        for field in wire::fields(message) {
            match field? {
                (attr_value::LIST, list) => attr = self.list(list.bytes()?, depth + 1)?,
                (attr_value::PLACEHOLDER, name) => attr = Attr::Placeholder(name.text()?.into()),
                (attr_value::FUNC, function) => {
                    attr = self.function_ref(function.bytes()?, depth + 1)?;
                }
                (number, value) => self.values(number, value, &mut |value| {
                    attr = value;
                    Ok(())
                })?,
            }
        }
        Ok(attr)
    }

    fn list(&mut self, message: &[u8], depth: usize) -> Result<Attr> {
        let mut items = Vec::new();
        let mut push = |item| {
            ensure!(
                items.len() < MAX_LIST_ITEMS,
                InvalidArgument,
                "a list exceeds the limit of {MAX_LIST_ITEMS} items"
            );
            items.push(item);
            Ok(())
        };
        for field in wire::fields(message) {
            match field? {
                (list_value::FUNC, function) => {
                    push(self.function_ref(function.bytes()?, depth + 1)?)?;
                }
                (number, value) => self.values(number, value, &mut push)?,
            }
        }
        items.shrink_to_fit();
        let invalid = items.iter().find(|item| matches!(item, Attr::Invalid(_))).cloned();
        Ok(invalid.unwrap_or(Attr::List(items)))
    }

    /// The fields that a value and a list of values have in common, under the same numbers.
    fn values(
        &mut self,
        number: u32,
        value: Value,
        emit: &mut dyn FnMut(Attr) -> Result<()>,
    ) -> Result<()> {
        match number {
            attr_value::S => emit(Attr::String(value.bytes()?.into())),
            attr_value::I => value.numbers(Number::Varint, |bits| emit(Attr::Int(bits as i64))),
            attr_value::F => value
                .numbers(Number::Fixed32, |bits| emit(Attr::Float(f32::from_bits(bits as u32)))),
            attr_value::B => value.numbers(Number::Varint, |bits| emit(Attr::Bool(bits != 0))),
            attr_value::TYPE => value
                .numbers(Number::Varint, |bits| emit(Attr::Type(DType::from_number(bits as i32)))),
            attr_value::SHAPE => emit(Attr::Shape(tensor::decode_shape(value.bytes()?)?)),
            attr_value::TENSOR => emit(match tensor::decode(value.bytes()?, &mut self.budget) {
                Err(foreign) if foreign.code() == Code::Unimplemented => Attr::Invalid(foreign),
                tensor => Attr::Tensor(tensor?),
            }),
            _ => Ok(()),
        }
    }

    fn function_ref(&mut self, message: &[u8], depth: usize) -> Result<Attr> {
        let attrs: Result<Attrs> = wire::repeated(message, name_attr_list::ATTR)
            .map(|entry| self.named_attr(entry?, depth))
            .collect();
        Ok(Attr::Function(FunctionRef {
            name: wire::text(message, name_attr_list::NAME)?.into(),
            attrs: attrs?,
        }))
    }

    fn function(&mut self, message: &[u8]) -> Result<FunctionDef> {
        let signature = wire::bytes(message, function_def::SIGNATURE)?;
        let name = wire::text(signature, op_def::NAME)?;
        ensure!(!name.is_empty(), InvalidArgument, "a function has no name");
        let mut read = || -> Result<_> {
            let mut function = FunctionDef::new(self.signature(name, signature)?);
            for node in wire::repeated(message, function_def::NODE_DEF) {
                function.nodes.push(self.node(node?, function.nodes.last())?);
            }
            function.returns = text_map(message, function_def::RET)?;
            function.control_returns =
                text_map(message, function_def::CONTROL_RET)?.into_values().collect();
            Ok(function)
        };
        read().context(|| format!("function '{name}'"))
    }

    fn signature(&mut self, name: &str, message: &[u8]) -> Result<Signature> {
        let mut signature = Signature::new(name);
        for field in wire::fields(message) {
            match field? {
                (op_def::INPUT_ARG, input) => signature.inputs.push(arg(input.bytes()?)?),
                (op_def::OUTPUT_ARG, output) => signature.outputs.push(arg(output.bytes()?)?),
                (op_def::ATTR, attr) => {
                    let attr = attr.bytes()?;
                    let mut spec = AttrSpec::new(
                        wire::text(attr, attr_def::NAME)?,
                        wire::text(attr, attr_def::TYPE)?,
                    )?;
                    if let Some(default) = wire::optional(attr, attr_def::DEFAULT_VALUE)? {
                        spec.default = Some(self.attr(default, 1)?);
                    }
                    signature.attrs.push(spec);
                }
                (op_def::IS_STATEFUL, stateful) => signature.stateful = stateful.int()? != 0,
                _ => {}
            }
        }
        Ok(signature)
    }
}

fn arg(message: &[u8]) -> Result<Arg> {
    let dtype = match (
        wire::text(message, arg_def::TYPE_ATTR)?,
        wire::text(message, arg_def::TYPE_LIST_ATTR)?,
    ) {
        ("", "") => ArgType::Fixed(DType::from_number(wire::int(message, arg_def::TYPE)? as i32)),
        ("", list) => ArgType::List(list.into()),
        (attr, _) => ArgType::Attr(attr.into()),
    };
    let mut arg = Arg::new(wire::text(message, arg_def::NAME)?, dtype);
    ensure!(!arg.name.is_empty(), InvalidArgument, "an argument has no name");
    let count = wire::text(message, arg_def::NUMBER_ATTR)?;
    arg.count = (!count.is_empty()).then(|| count.into());
    arg.is_ref = wire::int(message, arg_def::IS_REF)? != 0;
    Ok(arg)
}

fn text_map(message: &[u8], number: u32) -> Result<BTreeMap<String, String>> {
    let mut map = BTreeMap::new();
    for pair in wire::repeated(message, number) {
        let pair = pair?;
        map.insert(wire::text(pair, entry::KEY)?.into(), wire::text(pair, entry::VALUE)?.into());
    }
    Ok(map)
}
