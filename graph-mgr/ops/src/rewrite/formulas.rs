//! Gathers elementwise nodes and reductions into [formulas](crate::math::formula), so that an
//! activation or a normalisation makes one pass over its tensor.
//!
//! A node joins a formula if all its users are in that. So only the formula's last node is seen
//! from outside, and no cycle can form.

use std::collections::HashMap;

use rondel_graph::{Attrs, Endpoint, Graph, Node, NodeId};

use super::{Passes, constant, constant_ints, is_plain, users, wait_for};
use crate::math::formula::{MAX_INSTRUCTIONS, Operator};
use crate::support::prelude::*;

/// What a node is in a formula.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    /// It passes on one of its inputs, and waits for any others.
    Alias(usize),
    Elementwise,
    Reduction {
        axis: i64,
    },
}

impl Part {
    fn of(graph: &Graph, id: NodeId, users: &[NodeId]) -> Option<Self> {
        let node = Some(&graph[id]).filter(|node| is_plain(graph, node))?;
        if matches!(node.op(), "Identity" | "IdentityN" | "StopGradient") {
            let mut edges = users.iter().flat_map(|&user| &graph[user].inputs);
            let gives_more = edges.any(|input| input.node == id && input.output > 0);
            return (!gives_more).then_some(Self::Alias(0));
        }
        // Swish multiplies by a factor that is usually 1.
        if node.op() == "Mul"
            && let Some(one) = node.inputs.iter().position(|&input| is_one(graph, input))
        {
            return Some(Self::Alias(1 - one));
        }
        let Operator::Reduce(_) = Operator::named(node.op())? else {
            return Some(Self::Elementwise);
        };
        match constant_ints(graph, node.inputs[1])? {
            (shape, axes) if shape.rank() <= 1 && node.attrs.get("keep_dims").ok()? => {
                <[i64; 1]>::try_from(axes).ok().map(|[axis]| Self::Reduction { axis })
            }
            _ => None,
        }
    }

    /// Whether a user of `from` that is this part computes with its result.
    fn takes(self, node: &Node, from: NodeId) -> bool {
        match self {
            Self::Alias(input) => node.inputs[input].node == from,
            _ => true,
        }
    }
}

fn is_one(graph: &Graph, tensor: Endpoint) -> bool {
    constant(graph, tensor).is_some_and(|value| value.as_scalar() == Some(1f32))
}

pub(super) fn rewrite(passes: &Passes, graph: &mut Graph) -> Result<()> {
    let users = users(graph);
    let parts = Vec::from_iter(graph.ids().map(|id| Part::of(graph, id, &users[id])));
    // For each node the last one of its formula, and for that one all of them, in reverse order.
    let mut roots: Vec<Option<NodeId>> = vec![None; users.len()];
    let mut members: Vec<Vec<(NodeId, Part)>> = vec![Vec::new(); users.len()];
    let order = graph.order()?;
    for &id in order.iter().rev() {
        let Some(part) = parts[id] else { continue };
        let shared = users[id].first().and_then(|&user| roots[user]).filter(|&root| {
            let takes = |&user: &NodeId| parts[user].is_some_and(|it| it.takes(&graph[user], id));
            members[root].len() < MAX_INSTRUCTIONS
                && users[id].iter().all(|&user| roots[user] == Some(root))
                && users[id].iter().any(takes)
                && !users[id].iter().any(|&user| graph[user].controls.contains(&id))
        });
        roots[id] = shared.or((!matches!(part, Part::Reduction { .. })).then_some(id));
        if let Some(root) = roots[id] {
            members[root].push((id, part));
        }
    }

    let steady = steady(graph, &order, &parts);
    let mut kept = vec![true; users.len()];
    for (root, mut members) in members.into_iter().enumerate() {
        if members.iter().filter(|(_, part)| !matches!(part, Part::Alias(_))).count() > 1 {
            members.reverse();
            graph[root] = formula(passes, graph, &members)?;
            graph[root].attrs.set("is_steady", steady[root]);
            for (id, _) in members {
                kept[id] = id == root;
            }
        }
    }
    graph.retain(&kept);
    Ok(())
}

/// For each node, whether it gives the same in every step in which no variable is assigned.
fn steady(graph: &Graph, order: &[NodeId], parts: &[Option<Part>]) -> Vec<bool> {
    let mut steady = vec![false; parts.len()];
    for &id in order {
        let node = &graph[id];
        let is_source = matches!(node.op(), "Const" | "ReadVariableOp" | "_ReadNamedVariable");
        let is_pure =
            parts[id].is_some() || matches!(node.op(), "Reshape" | "Squeeze" | "ExpandDims");
        steady[id] = is_source || is_pure && node.inputs.iter().all(|input| steady[input.node]);
    }
    steady
}

/// One node that does what the members do, which are in order. It bears the name of the last.
fn formula(passes: &Passes, graph: &Graph, members: &[(NodeId, Part)]) -> Result<Node> {
    let is_member = |id: NodeId| members.iter().any(|&(member, _)| member == id);
    let mut inputs: Vec<Endpoint> = Vec::new();
    let mut controls = Vec::new();
    for &(id, part) in members {
        let mut taken = &graph[id].inputs[..];
        if let Part::Reduction { .. } = part {
            controls.push(taken[1].node);
            taken = &taken[..1];
        }
        for input in taken {
            if !is_member(input.node) && !inputs.contains(input) {
                inputs.push(*input);
            }
        }
        controls.extend(&graph[id].controls);
    }

    let mut values: HashMap<Endpoint, i64> = inputs.iter().copied().zip(0..).collect();
    let mut operators = Vec::new();
    let mut operands = Vec::new();
    let mut names = Vec::new();
    for &(id, part) in members {
        let node = &graph[id];
        let second = match part {
            Part::Alias(input) => {
                values.insert(Endpoint::new(id, 0), values[&node.inputs[input]]);
                continue;
            }
            Part::Elementwise => node.inputs.get(1).map_or(0, |input| values[input]),
            Part::Reduction { axis } => axis,
        };
        values.insert(Endpoint::new(id, 0), (inputs.len() + operators.len()) as i64);
        operators.push(node.op());
        operands.extend([values[&node.inputs[0]], second]);
        names.push(node.to_string());
    }

    let attrs = Attrs::new()
        .with("N", inputs.len())
        .with("operators", operators)
        .with("operands", operands)
        .with("_fused_nodes", names);
    let mut node = passes.node("_Formula", &graph[members[members.len() - 1].0], attrs)?;
    node.inputs = inputs.into();
    wait_for(&mut node, controls);
    Ok(node)
}
