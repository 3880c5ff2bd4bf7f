//! Copying a function's body into the graph.

use std::sync::Arc;

use foldhash::HashMap;
use rondel_device::DeviceName;
use rondel_graph::{
    Attr, Attrs, FunctionDef, FunctionRef, NodeDef, Role, Signature, TensorName, did_you_mean,
};
use rondel_status::{Result, ResultExt, ensure, status};

use super::{Inliner, Scope, Use, after, limits, output_name};
use crate::colocate::colocate;

/// A function with values for its attributes.
pub(super) struct Callee {
    pub def: Arc<FunctionDef>,
    pub attrs: Attrs,
    /// Whether all its stateful nodes run, as they do for the oldest form of call, which has no
    /// control returns.
    pub runs_all_effects: bool,
}

/// A copy of a body.
pub(super) struct Instance {
    pub results: Vec<String>,
    /// Control inputs that stand for its side effects.
    pub effects: Vec<String>,
}

impl Inliner<'_> {
    pub(super) fn callee(&self, function: FunctionRef, how: Use) -> Result<Callee> {
        let FunctionRef { name, mut attrs } = function;
        let def = self.library.get(&name).cloned().ok_or_else(|| {
            status!(
                NotFound,
                "the library has no function '{name}'{}",
                did_you_mean(&name, self.library.keys().map(|key| &**key))
            )
        })?;
        def.signature.fill_defaults(&mut attrs);
        Ok(Callee {
            runs_all_effects: how == Use::Direct && def.control_returns.is_empty(),
            def,
            attrs,
        })
    }

    /// Copies the body under `prefix`, on `device` where its nodes leave that open.
    pub(super) fn instantiate(
        &mut self,
        callee: &Callee,
        prefix: &str,
        device: &str,
        args: &[String],
        scope: Scope,
    ) -> Result<Instance> {
        let name = &callee.def.signature.name;
        limits::ensure_depth(scope.depth, name)?;
        limits::ensure_size(self.nodes.len() + callee.def.nodes.len() <= self.limit)?;
        let (nodes, instance) = self
            .copy(callee, prefix, device, args, &scope)
            .context(|| format!("the function '{name}'"))?;
        self.expand(nodes, &Scope { depth: scope.depth + 1, ..scope })?;
        Ok(instance)
    }

    fn copy(
        &self,
        callee: &Callee,
        prefix: &str,
        device: &str,
        args: &[String],
        scope: &Scope,
    ) -> Result<(Vec<NodeDef>, Instance)> {
        let def = &callee.def;
        let mut nodes = callee.def.nodes.clone();
        colocate(&mut nodes);
        for node in &mut nodes {
            node.attrs = substitute(&node.attrs, &callee.attrs)?;
        }
        let names = Names {
            inliner: self,
            prefix,
            args: bind(callee, args)?,
            nodes: nodes.iter().map(|node| (&*node.name, node)).collect(),
            scope,
        };

        let mut results = Vec::new();
        for output in &def.signature.outputs {
            let returned = def
                .returns
                .get(&output.name)
                .ok_or_else(|| status!(InvalidArgument, "it does not return '{}'", output.name))?;
            results.extend(names.resolve(returned)?);
        }
        let mut effects: Vec<&String> = def.control_returns.iter().collect();
        if callee.runs_all_effects && nodes.iter().all(|node| Role::of(&node.op) != Role::Enter) {
            effects.extend(
                nodes
                    .iter()
                    .filter(|node| self.signature_of(node).is_some_and(|op| op.stateful))
                    .map(|node| &node.name),
            );
        }
        let effects = effects.into_iter().map(|node| format!("^{prefix}/{node}")).collect();

        let inputs = |node: &NodeDef| {
            node.inputs.iter().map(|input| names.resolve(input)).collect::<Result<Vec<_>>>()
        };
        let inputs = nodes
            .iter()
            .map(|node| inputs(node).context(|| format!("node '{}'", node.name)))
            .collect::<Result<Vec<_>>>()?;
        for (node, inputs) in nodes.iter_mut().zip(inputs) {
            node.name = format!("{prefix}/{}", node.name);
            node.inputs = inputs.concat();
            if node.inputs.is_empty() {
                node.inputs.extend(scope.pivot.as_deref().map(after));
            }
            if let (Role::Enter, Ok(frame)) =
                (Role::of(&node.op), node.attrs.get::<String>("frame_name"))
            {
                node.attrs.set("frame_name", format!("{prefix}/{frame}")); // Each copy of a loop is a loop of its own.
            }
            if node.device.is_empty() {
                node.device = device.into();
            } else if let (Ok(own), Ok(outer)) =
                (node.device.parse::<DeviceName>(), device.parse::<DeviceName>())
            {
                node.device = own.or(&outer).to_string();
            }
        }
        Ok((nodes, Instance { results, effects }))
    }

    fn signature_of(&self, node: &NodeDef) -> Option<&Signature> {
        self.library
            .get(&node.op)
            .map(|function| &function.signature)
            .or_else(|| Some(&**self.ops.find(&node.op)?))
    }
}

/// The tensors that each argument stands for.
fn bind<'a>(callee: &'a Callee, mut args: &'a [String]) -> Result<HashMap<&'a str, &'a [String]>> {
    let inputs = &callee.def.signature.inputs;
    let lens = inputs.iter().map(|input| input.len(&callee.attrs)).collect::<Result<Vec<_>>>()?;
    let wanted = lens.iter().sum::<usize>();
    let given = args.len();
    ensure!(wanted == given, InvalidArgument, "it takes {wanted} arguments, but was given {given}");
    Ok(inputs
        .iter()
        .zip(lens)
        .map(|(input, len)| (&*input.name, args.split_off(..len).unwrap_or_default()))
        .collect())
}

/// Replaces placeholders by the caller's values.
fn substitute(attrs: &Attrs, values: &Attrs) -> Result<Attrs> {
    fn one(attr: &Attr, values: &Attrs) -> Result<Attr> {
        Ok(match attr {
            Attr::Placeholder(name) => values
                .raw(name)
                .cloned()
                .ok_or_else(|| status!(InvalidArgument, "the call lacks the attribute '{name}'"))?,
            Attr::Function(inner) => {
                FunctionRef { name: inner.name.clone(), attrs: substitute(&inner.attrs, values)? }
                    .into()
            }
            Attr::List(items) => {
                Attr::List(items.iter().map(|item| one(item, values)).collect::<Result<_>>()?)
            }
            other => other.clone(),
        })
    }
    attrs.iter().map(|(name, attr)| Ok((name, one(attr, values)?))).collect()
}

/// What the names in a body mean in one copy of it.
struct Names<'a> {
    inliner: &'a Inliner<'a>,
    prefix: &'a str,
    args: HashMap<&'a str, &'a [String]>,
    nodes: HashMap<&'a str, &'a NodeDef>,
    scope: &'a Scope,
}

impl Names<'_> {
    /// An input of the body is `^node`, `argument`, `argument:index`, `node:output` or
    /// `node:output:index`. For bodies that were written like graphs, `node` and `node:index` work
    /// too.
    fn resolve(&self, input: &str) -> Result<Vec<String>> {
        let unknown = || status!(InvalidArgument, "'{input}' names no argument or node's output");
        if let Some(name) = input.strip_prefix('^') {
            return match self.args.get(name) {
                // The argument may come straight from a Switch, whose control edges are live on
                // both branches.
                Some(tensors) => Ok(tensors
                    .iter()
                    .chain(&self.scope.pivot)
                    .map(|tensor| after(tensor))
                    .collect()),
                None => Ok(vec![format!("^{}/{name}", self.prefix)]),
            };
        }
        let TensorName { node: head, output: index } = TensorName::parse(input);
        let index = (head.len() < input.len()).then_some(index);
        if let Some(tensors) = self.args.get(head) {
            return index
                .map_or(Some(&tensors[..]), |index| tensors.get(index..=index))
                .map(<[_]>::to_vec)
                .ok_or_else(unknown);
        }
        let (name, output) =
            head.split_once(':').map_or((head, None), |(name, output)| (name, Some(output)));
        let node = self.nodes.get(name).ok_or_else(unknown)?;

        // The ops that use the library have one list of outputs. An unknown op is reported later,
        // if it is needed.
        let mut first = 0;
        let mut len = 1;
        if let (Some(output), Some(signature)) = (output, self.inliner.signature_of(node)) {
            let mut attrs = node.attrs.clone();
            signature.fill_defaults(&mut attrs);
            let position =
                signature.outputs.iter().position(|arg| arg.name == output).ok_or_else(unknown)?;
            first = signature.outputs[..position]
                .iter()
                .map(|arg| arg.len(&attrs))
                .sum::<Result<_>>()?;
            len = if index.is_some() { 1 } else { signature.outputs[position].len(&attrs)? };
        }
        let name = format!("{}/{name}", self.prefix);
        let first = index.unwrap_or(0).saturating_add(first);
        let is_caller = self.inliner.use_of(node).is_some();
        Ok((first..first.saturating_add(len))
            .map(
                |index| {
                    if is_caller { output_name(&name, index) } else { format!("{name}:{index}") }
                },
            )
            .collect())
    }
}

impl Callee {
    /// For each argument, whether the result in its position is that argument, unchanged.
    pub(super) fn unchanged_arguments(&self) -> Vec<bool> {
        const MAX_COPIES: usize = 8;
        let def = &self.def;
        // Without control returns, an `Identity` with control inputs may be all that keeps a side
        // effect alive.
        let is_copy = |node: &&NodeDef| {
            node.op == "Identity"
                && (node.inputs.len() == 1
                    || node.inputs.len() > 1 && !def.control_returns.is_empty())
        };
        let copies: HashMap<&str, &str> =
            def.nodes.iter().filter(is_copy).map(|node| (&*node.name, &*node.inputs[0])).collect();
        let origin = |output: &str| {
            let first = def.returns.get(output).map(String::as_str);
            std::iter::successors(first, |tensor| copies.get(tensor.split(':').next()?).copied())
                .take(MAX_COPIES)
                .last()
        };
        let pairs = def.signature.inputs.iter().zip(&def.signature.outputs);
        pairs.map(|(input, output)| origin(&output.name) == Some(&input.name)).collect()
    }
}
