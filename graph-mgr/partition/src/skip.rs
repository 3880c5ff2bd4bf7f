//! Leaving out of a step what cannot run.

use foldhash::{HashMap, HashSet};
use rondel_graph::{Attr, Attrs, NodeDef, Role, Signatures, TensorName};
use rondel_tensor::DType;

use crate::roots::TARGET;

/// Turns each unsupported node, and each that uses the output of one, into a `NoOp` that waits for
/// its inputs.
///
/// If that would leave a variable wrong or a loop broken, nothing changes, and resolving the nodes
/// then reports the op.
pub(crate) fn skip_unsupported(nodes: &mut [NodeDef], ops: &dyn Signatures) {
    let by_name: HashMap<&str, &NodeDef> = nodes.iter().map(|node| (&*node.name, node)).collect();
    let mut users = HashMap::<&str, Vec<&NodeDef>>::default();
    for node in &*nodes {
        for source in data_sources(node) {
            users.entry(source).or_default().push(node);
        }
    }
    let mut skipped = HashSet::default();
    let mut stack = Vec::from_iter(nodes.iter().filter(|node| is_unsupported(node, ops)));
    while let Some(node) = stack.pop() {
        if skipped.insert(node.name.clone()) {
            stack.extend(users.get(&*node.name).into_iter().flatten());
        }
    }

    let is_needed = |node: &NodeDef| {
        let variable = variable_behind_first_input(node, &by_name);
        Role::of(&node.op) != Role::Compute
            || variable.is_some_and(|variable| !skipped.contains(&variable.name))
    };
    if skipped.iter().any(|name| is_needed(by_name[&**name])) {
        return;
    }
    for node in nodes.iter_mut().filter(|node| skipped.contains(&node.name)) {
        node.op = "NoOp".into();
        node.inputs = node.input_nodes().map(|source| format!("^{source}")).collect();
        node.attrs = match node.attrs.remove(TARGET) {
            Some(mark) => Attrs::new().with(TARGET, mark),
            None => Attrs::new(),
        };
    }
}

fn is_unsupported(node: &NodeDef, ops: &dyn Signatures) -> bool {
    let is_foreign = |attr: &Attr| matches!(attr, Attr::Type(DType::Foreign(_)) | Attr::Invalid(_));
    ops.find(&node.op).is_none() || node.attrs.iter().any(|(_, attr)| is_foreign(attr))
}

fn data_sources(node: &NodeDef) -> impl Iterator<Item = &str> {
    let data = node.inputs.iter().filter(|input| !input.starts_with('^'));
    data.map(|input| TensorName::parse(input).node)
}

/// An op that writes a variable has it as its first input: a reference itself, or a handle that
/// may have passed through identities.
fn variable_behind_first_input<'a>(
    node: &NodeDef,
    by_name: &HashMap<&str, &'a NodeDef>,
) -> Option<&'a NodeDef> {
    let first_source = |node: &NodeDef| by_name.get(data_sources(node).next()?).copied();
    let source = first_source(node)?;
    if source.is_variable() {
        return Some(source);
    }
    let through_identity = |node: &&NodeDef| first_source(node).filter(|_| node.op == "Identity");
    let origin =
        std::iter::successors(Some(source), through_identity).take(by_name.len()).last()?;
    (origin.op == "VarHandleOp").then_some(origin)
}
