//! From a binary `GraphDef` to the graph. The field numbers are named in [`crate::text::schema`].

use std::collections::BTreeMap;
use std::sync::Arc;

use rondel_graph::{
    Arg, ArgType, Attr, AttrSpec, Attrs, FunctionDef, FunctionRef, GraphDef, NodeDef, Signature,
};
use rondel_status::{Code, Result, ResultExt, ensure};
use rondel_tensor::{DType, PartialShape};

use crate::limits::{Budget, MAX_LIST_ITEMS, check_depth};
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
                (1, node) => graph.nodes.push(self.node(node.bytes()?, graph.nodes.last())?),
                (2, library) => {
                    for function in wire::repeated(library.bytes()?, 1) {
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
                (4, versions) => producer = wire::int(versions.bytes()?, 1)?,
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
                    (1, name) => node.name = name.text()?.into(),
                    (2, op) => node.op = op.text()?.into(),
                    (3, input) => node.inputs.push(input.text()?.into()),
                    (4, device) => node.device = device.text()?.into(),
                    (5, entry) => attrs.push(self.named_attr(entry.bytes()?, 0)?),
                    _ => {}
                }
            }
            ensure!(!node.name.is_empty(), InvalidArgument, "it has no name");
            ensure!(!node.op.is_empty(), InvalidArgument, "it has no op");
            Ok(())
        };
        read().context(|| match (wire::text(message, 1), previous) {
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
        let attr = self.attr(value, depth + 2);
        Ok((
            name,
            if depth == 0 { attr.context(|| format!("the attribute '{name}'"))? } else { attr? },
        ))
    }

    fn attr(&mut self, message: &[u8], depth: usize) -> Result<Attr> {
        check_depth(depth)?;
        let mut attr = Attr::List(Vec::new()); // Some producers write an empty list as an empty value.
        for field in wire::fields(message) {
            match field? {
                (1, list) => attr = self.list(list.bytes()?, depth + 1)?,
                (9, name) => attr = Attr::Placeholder(name.text()?.into()),
                (10, function) => attr = self.function_ref(function.bytes()?, depth + 1)?,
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
                (9, function) => push(self.function_ref(function.bytes()?, depth + 1)?)?,
                (number, value) => self.values(number, value, &mut push)?,
            }
        }
        items.shrink_to_fit();
        let invalid = items.iter().find(|item| matches!(item, Attr::Invalid(_))).cloned();
        Ok(invalid.unwrap_or(Attr::List(items)))
    }

    /// The fields that a value and a list of values have in common.
    fn values(
        &mut self,
        number: u32,
        value: Value,
        emit: &mut dyn FnMut(Attr) -> Result<()>,
    ) -> Result<()> {
        match number {
            2 => emit(Attr::String(value.bytes()?.into())),
            3 => value.numbers(Number::Varint, |bits| emit(Attr::Int(bits as i64))),
            4 => value
                .numbers(Number::Fixed32, |bits| emit(Attr::Float(f32::from_bits(bits as u32)))),
            5 => value.numbers(Number::Varint, |bits| emit(Attr::Bool(bits != 0))),
            6 => value
                .numbers(Number::Varint, |bits| emit(Attr::Type(DType::from_number(bits as i32)))),
            7 => emit(Attr::Shape(tensor::decode_shape(value.bytes()?)?)),
            8 => emit(match tensor::decode(value.bytes()?, &mut self.budget) {
                Err(foreign) if foreign.code() == Code::Unimplemented => Attr::Invalid(foreign),
                tensor => Attr::Tensor(tensor?),
            }),
            _ => Ok(()),
        }
    }

    fn function_ref(&mut self, message: &[u8], depth: usize) -> Result<Attr> {
        let attrs: Result<Attrs> =
            wire::repeated(message, 2).map(|entry| self.named_attr(entry?, depth)).collect();
        Ok(Attr::Function(FunctionRef { name: wire::text(message, 1)?.into(), attrs: attrs? }))
    }

    fn function(&mut self, message: &[u8]) -> Result<FunctionDef> {
        let signature = wire::bytes(message, 1)?;
        let name = wire::text(signature, 1)?;
        ensure!(!name.is_empty(), InvalidArgument, "a function has no name");
        let mut read = || -> Result<_> {
            let mut function = FunctionDef::new(self.signature(name, signature)?);
            for node in wire::repeated(message, 3) {
                function.nodes.push(self.node(node?, function.nodes.last())?);
            }
            function.returns = text_map(message, 4)?;
            function.control_returns = text_map(message, 6)?.into_values().collect();
            Ok(function)
        };
        read().context(|| format!("function '{name}'"))
    }

    fn signature(&mut self, name: &str, message: &[u8]) -> Result<Signature> {
        let mut signature = Signature::new(name);
        for field in wire::fields(message) {
            match field? {
                (2, input) => signature.inputs.push(arg(input.bytes()?)?),
                (3, output) => signature.outputs.push(arg(output.bytes()?)?),
                (4, attr) => {
                    let attr = attr.bytes()?;
                    let mut spec = AttrSpec::new(wire::text(attr, 1)?, wire::text(attr, 2)?)?;
                    spec.default = wire::repeated(attr, 3)
                        .last()
                        .map(|value| self.attr(value?, 1))
                        .transpose()?;
                    signature.attrs.push(spec);
                }
                (17, stateful) => signature.stateful = stateful.int()? != 0,
                _ => {}
            }
        }
        Ok(signature)
    }
}

fn arg(message: &[u8]) -> Result<Arg> {
    let dtype = match (wire::text(message, 4)?, wire::text(message, 6)?) {
        ("", "") => ArgType::Fixed(DType::from_number(wire::int(message, 3)? as i32)),
        ("", list) => ArgType::List(list.into()),
        (attr, _) => ArgType::Attr(attr.into()),
    };
    let mut arg = Arg::new(wire::text(message, 1)?, dtype);
    ensure!(!arg.name.is_empty(), InvalidArgument, "an argument has no name");
    arg.count = Some(wire::text(message, 5)?).filter(|count| !count.is_empty()).map(Into::into);
    arg.is_ref = wire::int(message, 16)? != 0;
    Ok(arg)
}

fn text_map(message: &[u8], number: u32) -> Result<BTreeMap<String, String>> {
    let pair = |entry| Ok((wire::text(entry, 1)?.into(), wire::text(entry, 2)?.into()));
    wire::repeated(message, number).map(|entry| pair(entry?)).collect()
}
